#pragma once

#include "kernels/attention/sequence.h"
#include "kernels/core/context.h"
#include "kernels/gpu/launch.h"

// Gives each block one tile of one head's queries or keys.
//
// Under a causal mask tiles differ in cost, so the longest go first. They do so within a section of heads
// whose data fits the L2 cache together.
namespace twinattn::attention::portable {

enum class Side { queries, keys };

struct Assignment {
  int b, h, tile;
  bool exists;  // the tile may still lie past its sequence's length
};

struct Schedule {
  // For packed sequences: how many tiles come before each. They count as one long line of tiles for each
  // head.
  const int* tiles_before;
  int batch, heads, tiles;
  int64_t lines, section;
  bool last_first;

  TWINATTN_HOST_DEVICE int64_t blocks() const { return lines * tiles; }

  TWINATTN_DEVICE Assignment assignment() const {
    const int64_t block = gpu::block_index();
    if (block >= blocks()) return {};
    const int64_t first_line = block / (section * tiles) * section;
    const uint32_t within = uint32_t(block - first_line * tiles),
                   width = uint32_t(lesser(section, lines - first_line));
    const int64_t line = first_line + within % width;
    const int tile = last_first ? tiles - 1 - int(within / width) : int(within / width);
    if (!tiles_before) return {int(line / heads), int(line % heads), tile, true};

    if (tile >= tiles_before[batch]) return {};
    int low = 0, high = batch;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      (tiles_before[middle] <= tile ? low : high) = middle;
    }
    return {low, int(line), tile - tiles_before[low], true};
  }
};

Schedule plan_schedule(const Params& p, Side side, int tile_size, Context& context);

}  // namespace twinattn::attention::portable
