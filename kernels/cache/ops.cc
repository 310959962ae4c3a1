#include "kernels/cache/ops.h"

#include "kernels/cache/portable.h"
#include "kernels/core/backend.h"
#include "kernels/core/readback.h"
#include "kernels/gpu/runtime.h"
#include "kernels/layout/transfer_cpu.h"

namespace twinattn::cache {
namespace {

using layout::count_along;

void expect_same_tokens(const Tensor& values, const Tensor& keys) {
  require(values.rank == keys.rank && std::equal(keys.shape, keys.shape + keys.rank - 1, values.shape),
          values.name, " must match ", keys.name, " in all but its last axis, got shapes ", values, " and ",
          keys);
}

Append parse_append(const Arguments& arguments) {
  const Tensor *cu_seqlens = arguments.find("cu_seqlens"), *table = arguments.find("page_table");
  const Tensor &k_cache = arguments.output("k_cache").expect_rank(4), &v_cache = arguments.output("v_cache");
  const Tensor &k = arguments.input("k").expect_rank(cu_seqlens ? 3 : 4), &v = arguments.input("v");
  expect_same_tokens(v_cache, k_cache);
  expect_same_tokens(v, k);

  AppendRoute route{};
  layout::Packing& packing = route.packing;
  if (cu_seqlens) {
    require(cu_seqlens->expect_rank(1).size() > 0, "cu_seqlens must not be empty");
    packing = {integers_of(*cu_seqlens), count_along(*cu_seqlens, 0) - 1, count_along(k, 0)};
    route.tokens = packing.tokens;
  } else {
    packing = {{}, count_along(k, 0), count_along(k, 1)};
    route.tokens = int64_t{packing.sequences} * packing.tokens;
  }
  route.starts = integers_of(arguments.input("starts").expect_broadcastable({packing.sequences}));
  route.capacity = count_along(k_cache, 1);
  if (table) {
    route.page_table = integers_of(table->expect_rank(2).expect_shape({packing.sequences, table->shape[1]}));
    route.pages = count_along(k_cache, 0);
    route.page_size = route.capacity;
    require(route.page_size > 0, "k_cache's page size must be at least 1, got shape ", k_cache);
    require(table->shape[1] <= kMaxTokens / route.page_size, "a row of page_table must address at most ",
            kMaxTokens, " tokens, got ", table->shape[1], " pages of ", route.page_size);
    route.capacity = route.page_size * int(table->shape[1]);
  } else {
    require(k_cache.shape[0] == packing.sequences, "k_cache must hold ", packing.sequences,
            " sequences, got shape ", k_cache);
  }
  return {route, {layout::channel_between(k, k_cache), layout::channel_between(v, v_cache)}};
}

void check_indices(AppendRoute route, const Context& context) {
  Readback readback(context);
  if (!readback.wanted()) return;
  layout::Packing& packing = route.packing;
  packing.cu_seqlens = readback(packing.cu_seqlens, packing.sequences + 1);
  if (packing.cu_seqlens)
    check_boundaries("cu_seqlens", packing.cu_seqlens, packing.sequences, packing.tokens);
  route.starts = readback(route.starts, packing.sequences);
  if (route.page_table) {
    route.page_table = readback(route.page_table, packing.sequences, route.capacity / route.page_size);
  }
  for (int b = 0; b < packing.sequences; ++b) {
    if (route.starts(b) < 0) continue;
    const TokenRange range = route.new_tokens(b);
    require(route.fits(b, range), "starts must leave room for the new tokens in a cache of ", route.capacity,
            ", got ", route.starts(b), " with ", range.length, " new tokens at index ", b);
    if (const int entry = route.bad_entry(b, range); entry >= 0) {
      fail(Fault::value, "page_table must name one of the ", route.pages, " pages, got ",
           route.page_table(b, entry), " at index (", b, ", ", entry, ")");
    }
  }
}

void append_on_cpu(Append transfer, Context& context) {
  AppendRoute& route = transfer.route;
  // Every sequence has been checked, so no token needs to look at its sequence's pages again.
  bool* verdicts = context.scratch<bool>(route.packing.sequences);
  if (context.sizing) return;
  for (int b = 0; b < route.packing.sequences; ++b) verdicts[b] = route.starts(b) >= 0;
  route.verdicts = verdicts;
  layout::transfer_on_cpu(transfer, context);
}

}  // namespace

void append_op(const Arguments& arguments, Context& context) {
  const Append transfer = parse_append(arguments);
  choose_backend(requested_backend(arguments), {{Backend::portable}, {Backend::cpu}}, context);
  check_indices(transfer.route, context);
  if constexpr (gpu::kBuilt) {
    if (context.on_gpu()) return portable::append(transfer, context);
  }
  append_on_cpu(transfer, context);
}

}  // namespace twinattn::cache
