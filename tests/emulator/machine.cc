#include "tests/emulator/machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <cstring>
#include <memory>
#include <vector>

#include "kernels/core/error.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

int shared_limit = 0;

namespace {

constexpr int kMaxThreads = 1024, kMaxSharedBytes = 256 * 1024, kStackBytes = 64 * 1024;
constexpr unsigned char kPoison = 0xff;

enum class State { ready, at_instruction, at_barrier, returned };

struct Copy {
  void* shared;
  const void* global;
};

// swapcontext makes a system call, so it only starts a fiber, and _longjmp does the switching.
struct Fiber {
  jmp_buf resume;
  std::unique_ptr<char[]> stack;
  State state;
  Instruction instruction;
  void* operands;
  std::vector<Copy> copies;
};

struct Span {
  uintptr_t begin, end;

  bool holds(const void* pointer, size_t bytes) const {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    return address >= begin && address + bytes <= end && address % bytes == 0;
  }
};

Fiber fibers[kMaxThreads];
Fiber* current;
jmp_buf scheduler;
const std::function<void()>* running;
const char* broken_rule;
alignas(128) unsigned char shared[kMaxSharedBytes];
Span shared_span;
std::vector<Span> allocations;

void pause(State state) {
  current->state = state;
  if (!_setjmp(current->resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  while (true) {
    pause(State::returned);
    (*running)();
    expect(current->copies.empty(), "a lane returned with copies in flight");
  }
}

void create(Fiber& fiber) {
  fiber.stack.reset(new char[kStackBytes]);
  fiber.copies.clear();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  current = &fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
}

[[noreturn]] void stop(const char* rule) {
  // The fibers are in the middle of a kernel, so the next launch needs new ones.
  for (Fiber& fiber : fibers) fiber.stack.reset();
  broken_rule = nullptr;
  twinattn::fail(twinattn::Fault::runtime, "block ", blockIdx.x, ", thread ", threadIdx.x, ": ", rule);
}

__attribute__((noinline)) void resume(int thread) {
  threadIdx.x = thread;
  current = &fibers[thread];
  if (!_setjmp(scheduler)) _longjmp(current->resume, 1);
  current = nullptr;
  if (broken_rule) stop(broken_rule);
}

// Runs a warp until each of its lanes has returned or reached the barrier.
void run_warp(int first, bool reversed) {
  while (true) {
    void* operands[kWidth] = {};
    const Fiber* leader = nullptr;
    for (int step = 0; step < kWidth; ++step) {
      const int lane = reversed ? kWidth - 1 - step : step;
      const Fiber& fiber = fibers[first + lane];
      if (fiber.state == State::returned) continue;
      resume(first + lane);
      if (fiber.state == State::returned) continue;
      if (!leader) leader = &fiber;
      if (fiber.instruction != leader->instruction)
        stop("the lanes of a warp wait at different instructions");
      operands[lane] = fiber.operands;
    }
    if (!leader || leader->state == State::at_barrier) return;
    leader->instruction(operands);
  }
}

void run_block(int threads, bool reversed) {
  for (int thread = 0; thread < threads; ++thread) fibers[thread].state = State::ready;
  for (int waiting = threads; waiting > 0;) {
    for (int first = 0; first < threads; first += kWidth)
      run_warp(reversed ? threads - kWidth - first : first, reversed);
    waiting = 0;
    for (int thread = 0; thread < threads; ++thread) waiting += fibers[thread].state == State::at_barrier;
  }
}

}  // namespace

void run_grid(dim3 grid, int threads, int shared_bytes, const std::function<void()>& kernel) {
  constexpr int kGuardBytes = 4096;
  if (threads <= 0 || threads > kMaxThreads || threads % kWidth != 0) stop("a block must be whole warps");
  if (shared_bytes > shared_limit) stop("the block asks for more shared memory than the GPU has");
  for (int thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].stack) create(fibers[thread]);
  }
  running = &kernel;
  gridDim = grid;
  blockDim = dim3(threads);
  threadIdx = blockIdx = dim3(0, 0, 0);
  shared_span = {reinterpret_cast<uintptr_t>(shared), reinterpret_cast<uintptr_t>(shared + shared_bytes)};
  for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) {
      std::memset(shared, kPoison, shared_bytes + kGuardBytes);
      run_block(threads, blockIdx.x % 2);
      for (int byte = 0; byte < kGuardBytes; ++byte) {
        if (shared[shared_bytes + byte] != kPoison) stop("a write past the end of shared memory");
      }
    }
  }
}

void execute(Instruction instruction, void* operands) {
  current->instruction = instruction;
  current->operands = operands;
  pause(State::at_instruction);
}

void block_barrier() {
  current->instruction = nullptr;
  pause(State::at_barrier);
}

char* shared_memory() { return reinterpret_cast<char*>(shared); }

void start_copy(void* target, const void* global) {
  expect_shared(target, 16);
  if (global) expect_global(global, 16);
  std::memset(target, kPoison, 16);
  current->copies.push_back({target, global});
}

void finish_copies() {
  constexpr char kZeros[16] = {};
  for (const Copy& copy : current->copies) std::memcpy(copy.shared, copy.global ? copy.global : kZeros, 16);
  current->copies.clear();
}

void expect(bool condition, const char* rule) {
  if (condition) return;
  if (!current) stop(rule);
  broken_rule = rule;
  pause(State::returned);
}

void expect_shared(const void* pointer, size_t bytes) {
  expect(shared_span.holds(pointer, bytes), "a shared address is misaligned or out of bounds");
}

void expect_global(const void* pointer, size_t bytes) {
  for (const Span& span : allocations) {
    if (span.holds(pointer, bytes)) return;
  }
  expect(false, "a global address is misaligned or out of bounds");
}

void forget_allocations() { allocations.clear(); }

void add_allocation(const void* begin, size_t bytes) {
  allocations.push_back({reinterpret_cast<uintptr_t>(begin), reinterpret_cast<uintptr_t>(begin) + bytes});
}

}  // namespace emulator
