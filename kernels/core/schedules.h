#pragma once

#include <cstdint>

#include "kernels/core/context.h"

// Counts the choices that the GPU backends' plans make, so that a test can tell which schedule ran.
namespace twinattn {

// One call may count several.
enum class ScheduleKind {
  tiles,           // the main loop, forward
  grouped_rows,    // a tile holds several query heads of one KV head
  split_kv,        // several blocks share a row's keys
  paged,           // the main loop reads pages
  gathered,        // the main loop reads keys row by row
  decode,          // a kernel for few rows
  short_keys,      // the kernels that hold all of a sequence's keys, in either pass
  one_pass,        // backward, adding up dq as it goes
  many_passes,     // backward, with a pass of its own for dq
  gradient_parts,  // several blocks share a row of dq, dk or dv
  bias_parts,      // several blocks share an element of the bias's gradient
  fp8,             // the main loop, with both products in E4M3
  swept_blocks,    // neighbouring queries share the loads of the key blocks that they name, in either pass
  stored_ds,       // the pass for dq reads dS from memory, and does not compute it again
  kept_dq,         // the single pass clears and rounds its float32 dq as it goes
  warp_decode,     // the kernel for few rows whose warps each read their own keys
  exact_rows,      // grouped rows fill their tiles, whatever the group
  short_steps,     // the single pass streams fewer queries at a time
  joined_splits,   // the blocks that share a row's keys are a cluster, and need no second kernel
};

inline constexpr const char* kScheduleNames[] = {
    "tiles",    "grouped_rows", "split_kv",       "paged",       "gathered",     "decode",       "short_keys",
    "one_pass", "many_passes",  "gradient_parts", "bias_parts",  "fp8",          "swept_blocks", "stored_ds",
    "kept_dq",  "warp_decode",  "exact_rows",     "short_steps", "joined_splits"};

// Does nothing in the sizing pass.
void record_schedule(ScheduleKind kind, const Context& context);
uint64_t schedules_run(ScheduleKind kind);

}  // namespace twinattn
