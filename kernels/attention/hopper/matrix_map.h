#pragma once

#include "kernels/gpu/sm90/tile.h"
#include "kernels/gpu/tensor_map.h"

namespace twinattn::attention::hopper {

// Four axes of 16-bit elements: (column, row, head, batch). Strides count elements. FP8 goes in pairs.
struct MatrixStack {
  void* data;
  int64_t sizes[4], strides[4];
};

// Describes swizzled boxes of `rows` by `panel_width`.
gpu::MapShape map_shape(const MatrixStack& stack, int rows, int panel_width);

// Lets TMA read from a bias or a cache, with zeros past its edges. It is absent where TMA cannot
// follow the strides, and the kernel must then load the elements itself.
struct MatrixMap {
  CUtensorMap map;
  int head_step, batch_step;  // 0 on an axis that broadcasts
  bool present;

  TWINATTN_HOST_DEVICE explicit operator bool() const { return present; }
  TWINATTN_DEVICE sm90::Coordinates at(int b, int head, int row, int column) const {
    return {column, row, head * head_step, b * batch_step};
  }
  // Fills the map's number of rows, from `first_row` of the tile on. `done` expects their bytes.
  template <class Tile, class... Policy>
  TWINATTN_DEVICE void load(Tile& tile, int first_row, sm90::Coordinates from, sm90::Barrier& done,
                            Policy... policy) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      sm90::tensor_load(tile.panel(panel) + first_row * Tile::kRowBytes, map,
                        from.moved(panel * Tile::kRowBytes / 2), done, policy...);
    }
  }
  template <class Tile>
  TWINATTN_DEVICE void prefetch(sm90::Coordinates from) const {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel)
      sm90::tensor_prefetch(map, from.moved(panel * Tile::kRowBytes / 2));
  }
};

MatrixMap make_matrix_map(MatrixStack stack, int rows, int panel_width);

}  // namespace twinattn::attention::hopper
