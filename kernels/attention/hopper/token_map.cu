#include "kernels/attention/hopper/token_map.h"

#include <algorithm>

#include "kernels/attention/hopper/matrix_map.h"

namespace twinattn::attention::hopper {

TokenMap make_token_map(const Params& p, Axis axis, const Rows& rows, int features, int tile_rows,
                        int panel_width) {
  const int tokens = axis == Axis::queries ? p.q_tokens : p.kv_tokens;
  const int heads = axis == Axis::queries ? p.heads : p.kv_heads;

  // An axis cannot be empty. An empty tensor borrows the other side's memory, and all its rows are out of
  // bounds.
  void* const base = tokens ? rows.data : axis == Axis::queries ? p.k.data : p.q.data;
  auto units = [&](int64_t stride) { return tokens ? stride / 8 : 0; };
  TokenMap result{{},
                  units(rows.batch_stride),
                  std::max<int64_t>(units(rows.token_stride), 1),
                  units(rows.head_stride),
                  std::max(tokens, 1)};
  // Only a ragged map can broadcast.
  result.ragged = is_ragged(p) || tokens == 0 || (result.head_stride == 0 && heads > 1) ||
                  (result.batch_stride == 0 && p.batch > 1);

  constexpr int64_t kDigit = int64_t{1} << TokenMap::kDigitBits;
  const MatrixStack stack{base,
                          {features, result.tokens, result.ragged ? kDigit : heads,
                           result.ragged ? kDigit : std::max(p.batch, 1)},
                          {1, 8 * result.token_stride, 8 * (result.ragged ? 1 : result.head_stride),
                           8 * (result.ragged ? kDigit : result.batch_stride)}};
  const CUresult status = encode_map(result.map, stack, tile_rows, panel_width);
  if (status != CUDA_SUCCESS) {
    fail(Fault::runtime, "the copy engine refused a tensor with strides (", rows.batch_stride, ", ",
         rows.token_stride, ", ", rows.head_stride, "): driver error ", int(status));
  }
  return result;
}

}  // namespace twinattn::attention::hopper
