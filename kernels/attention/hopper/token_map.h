#pragma once

#include "kernels/attention/sequence.h"
#include "kernels/gpu/sm90/tile.h"

namespace twinattn::attention::hopper {

// The tokens of one sequence and head.
struct Span {
  int b, head, start, length;
};

// Lets the copy engine move tiles of a tensor, reading zeros and writing nothing past a sequence's end.
//
// The engine checks only against sizes fixed on the host, and lengths live on the device. So a ragged map
// starts one whole token axis before the tensor and has a fifth axis that also steps by one token. Row r of a
// sequence is then (tokens - length + r) on the token axis, which is out of bounds just when r >= length,
// and (start + length) on the fifth, which brings the address back to the right token.
struct TokenMap {
  CUtensorMap map;
  int tokens;
  bool ragged, one_head, one_batch;

  TWINATTN_DEVICE sm90::Coordinates at(Span span, int row, int column) const {
    return {column, ragged ? tokens - span.length + row : row, one_head ? 0 : span.head,
            one_batch ? 0 : span.b, ragged ? span.start + span.length : 0};
  }
  // The caller has told `done` to expect the tile's bytes.
  template <class Tile>
  TWINATTN_DEVICE void load(Tile& tile, Span span, int row, sm90::Barrier& done) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      sm90::tensor_load(tile.panel(panel), map, at(span, row, panel * Tile::kPanelWidth), done);
    }
  }
  template <class Tile>
  TWINATTN_DEVICE void prefetch(Span span, int row) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      sm90::tensor_prefetch(map, at(span, row, panel * Tile::kPanelWidth));
    }
  }
  template <class Tile>
  TWINATTN_DEVICE void store(const Tile& tile, Span span, int row) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      sm90::tensor_store(map, at(span, row, panel * Tile::kPanelWidth), tile.panel(panel));
    }
    sm90::bulk_commit();
  }
};

// Calls run(T{}) with the device type of float16 or bfloat16.
template <class Run>
void with_half_type(DType dtype, Run run) {
  dtype == DType::float16 ? run(gpu::Half{}) : run(gpu::BFloat16{});
}

enum class Axis { queries, keys };

inline bool is_ragged(const Params& p) {
  return p.cu_seqlens_q || p.q_lengths || p.kv_lengths || p.q_offsets;
}

TokenMap make_token_map(const Params& p, Axis axis, const Rows& rows, int features, int tile_rows,
                        int panel_width);

template <class Tile>
TokenMap make_token_map(const Params& p, Axis axis, const Rows& rows, int features) {
  return make_token_map(p, axis, rows, features, Tile::kRows, Tile::kPanelWidth);
}

}  // namespace twinattn::attention::hopper
