// Attention over a KV cache: the main loop, with a KV head's group as its rows and the cache as its keys.
// Batch-invariant calls without a cache run here too, since one binary cannot round in two ways.
#include "kernels/attention/backends.h"
#include "kernels/attention/portable/forward_tilings.h"
#include "kernels/attention/portable/kv_splits.h"
#include "kernels/attention/portable/passes.h"
#include "kernels/attention/portable/variants.h"

namespace twinattn::attention::portable {
namespace {

template <class Tiling>
TWINATTN_KERNEL(Tiling::kThreads, Tiling::kBlocks)
void cached_kernel(const TWINATTN_GRID_CONSTANT Params p, const TWINATTN_GRID_CONSTANT KvSplits kv_splits) {
  for_each_kv_split<Tiling>(p, kv_splits, [&](const TileSplit& kv_split) {
    const QueryBlock<GroupRows> block{p, kv_split.sequence, kv_split.b, kv_split.rows};
    const KeyTiles<Tiling::kKeys> tiles = key_tiles_of<Tiling>(p, kv_splits, kv_split);
    const CachedKeys<Tiling> source(block, tiles.keys, kv_splits.vectorized);
    WarpSoftmax<Tiling> softmax(p);
    softmax.scale *= source.key_scale();
    attend(softmax, block, tiles, source, kv_splits.vectorized.q);
    softmax.out.scale(source.value_scale());
    write_kv_split(softmax, p, kv_splits, kv_split, 0);
  });
}

}  // namespace

void forward_in_kv_splits(const Params& p, bool on_cache, Context& context) {
  if (p.is_wide()) return wide_forward(p, on_cache, context);
  with_type_and_width(p, GeneralWidths{}, [&](auto type, auto width) {
    using Tiling = decltype(small_forward_tiling<decltype(type), decltype(width)::value, Features::cached>());
    launch_kv_splits<Tiling, cached_kernel<Tiling>>("the portable kernel for a cache", p, on_cache, context);
  });
}

void cached(const Params& p, Context& context) { forward_in_kv_splits(p, true, context); }

}  // namespace twinattn::attention::portable
