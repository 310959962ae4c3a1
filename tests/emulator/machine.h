#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

// A GPU on the host. Blocks run one after another, and each lane is a fiber.
//
// It is as unkind as the hardware may be: a warp runs alone until the block's next barrier, the order of
// warps and lanes changes from block to block, shared memory starts as NaN, and an asynchronous copy poisons
// its target at once but lands only when it is waited for.
struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

inline constexpr int kWidth = EMULATOR_WIDTH;

// Gets each lane's operands, or null for a lane that has returned.
using Instruction = void (*)(void* const* lanes);

// Throws twinattn::Error if the kernel breaks a rule.
void run_grid(dim3 grid, int threads, int shared_bytes, const std::function<void()>& kernel);

// What a lane may call.
void execute(Instruction instruction, void* operands);
void block_barrier();
char* shared_memory();
void start_copy(void* shared, const void* global);  // 16 bytes; null writes zeros
void finish_copies();
void expect(bool condition, const char* rule);
void expect_shared(const void* pointer, size_t bytes);
void expect_global(const void* pointer, size_t bytes);

// The memory that expect_global() accepts.
void forget_allocations();
void add_allocation(const void* begin, size_t bytes);

// The most shared memory that a block may ask for.
extern int shared_limit;

}  // namespace emulator
