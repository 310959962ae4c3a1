#pragma once

#include "kernels/softmax/portable/reduce.h"
#include "kernels/softmax/portable/slice.h"

// A row is read once into registers, reduced, and written.
namespace twinattn::softmax {

struct Job {
  Params p;
  Plan plan;
  int log_lanes;                   // where they are a power of two
  Temperature<float> temperature;  // in base 2
  float scale;
  Published published;
};

// Several running results, so that one instruction need not wait for the last.
inline constexpr int kChains = 4;

template <class SliceType>
struct Forward {
  using Slice = SliceType;
  static constexpr bool kHasPeak = true;

  float weights[Slice::kCount];

  TWINATTN_DEVICE Summary read(const Job& job, const Slice& slice) {
    const typename Slice::Held x = slice.load(kInput);
    const auto hidden = slice.hidden();
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) weights[i] = x[i] * job.temperature.sign;
    if (hidden.bits) {
#pragma unroll
      for (int i = 0; i < Slice::kSpan; ++i) weights[i] = hidden.bits >> i & 1 ? -kInfinity : weights[i];
    }
    if (hidden.loose) weights[Slice::kCount - 1] = -kInfinity;

    float peaks[kChains] = {kNoPeak, kNoPeak, kNoPeak, kNoPeak}, sums[kChains] = {};
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) peaks[i % kChains] = fmaxf(peaks[i % kChains], weights[i]);
    const float peak = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3]));
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) {
      weights[i] = gpu::fast_exp2((weights[i] - peak) * job.temperature.magnitude);
      sums[i % kChains] += weights[i];
    }
    return {peak, (sums[0] + sums[1]) + (sums[2] + sums[3])};
  }

  TWINATTN_DEVICE void write(const Job& job, const Slice& slice, Summary own, Summary row) {
    const float decay = Merger<true>{job.temperature.magnitude}.decay(own.peak, row.peak);
    const float factor = row.sum == 0 ? 0 : decay * gpu::fast_reciprocal(row.sum);
    slice.store([&](int i) { return weights[i] * factor; });
  }
};

// dx = scale * y * (dy - sum(y * dy)), over the elements whose y is not 0.
template <class SliceType>
struct Backward {
  using Slice = SliceType;
  static constexpr bool kHasPeak = false;

  typename Slice::Held y, dy;

  TWINATTN_DEVICE Summary read(const Job&, const Slice& slice) {
    y = slice.load(kInput);
    dy = slice.load(kSecond);
    float sums[kChains] = {};
#pragma unroll
    for (int i = 0; i < Slice::kCount; ++i) {
      if (y[i] != 0) sums[i % kChains] += y[i] * dy[i];
    }
    return {0, (sums[0] + sums[1]) + (sums[2] + sums[3])};
  }

  TWINATTN_DEVICE void write(const Job& job, const Slice& slice, Summary, Summary row) {
    slice.store([&](int i) { return y[i] == 0 ? 0 : (dy[i] - row.sum) * y[i] * job.scale; });
  }
};

template <class Step, int Threads = kMaxThreads>
TWINATTN_KERNEL(Threads, 1)
void softmax_kernel(const TWINATTN_GRID_CONSTANT Job job) {
  using Index = typename Step::Slice::Index;
  __shared__ cluster::Mailbox mailbox;
  const Plan& plan = job.plan;
  const Index block = Index(gpu::block_index());
  Seat<Index> seat{block, 0, int(threadIdx.x), plan.lanes};
  if (plan.exchange == Exchange::warp) {
    seat.row = block * (plan.threads >> job.log_lanes) + (threadIdx.x >> job.log_lanes);
    seat.lane &= plan.lanes - 1;
  } else {
    if (plan.exchange == Exchange::cluster) mailbox.open();
    if (plan.parts > 1) {
      seat.row = block / unsigned(plan.parts);
      seat.part = int(block - seat.row * plan.parts);
    }
    if (seat.row >= Index(job.p.rows)) return;
  }

  const typename Step::Slice slice(job.p, seat);
  Step step;
  const Summary own = step.read(job, slice);
  const Merger<Step::kHasPeak> merger{job.temperature.magnitude};
  const Summary row = plan.exchange == Exchange::collect
                          ? job.published.rows[seat.row]
                          : merger.across_threads(own, plan, seat.part, mailbox);
  if (plan.exchange != Exchange::publish) return step.write(job, slice, own, row);
  if (threadIdx.x == 0) job.published.parts[block] = row;
}

template <bool HasPeak>
TWINATTN_KERNEL(gpu::kWarpSize, 1)
void merge_parts(Published published, int64_t rows, int parts, float rate) {
  const int64_t row = gpu::block_index();
  if (row >= rows) return;
  const Summary all = Merger<HasPeak>{rate}.across_list(published.parts + row * parts, parts);
  if (threadIdx.x == 0) published.rows[row] = all;
}

template <class Step, int Threads = kMaxThreads>
void launch_plan(const Params& p, const Plan& plan, Context& context) {
  constexpr const char* kAction = "launching softmax";
  Job job{
      p, plan, __builtin_ctz(plan.lanes), temperature_of<float>(p.scale, 1.4426950408889634), float(p.scale),
      {}};
  const gpu::Launch shape{ceil_div(p.rows, plan.threads / plan.lanes) * plan.parts, plan.threads};
  if (plan.exchange == Exchange::cluster) {
    return cluster::launch<softmax_kernel<Step, Threads>>(kAction, shape, plan.parts, context, job);
  }
  if (plan.exchange == Exchange::publish) {
    job.published = {context.scratch<Summary>(shape.blocks), context.scratch<Summary>(p.rows)};
    gpu::launch<softmax_kernel<Step, Threads>>(kAction, shape, context, job);
    gpu::launch<merge_parts<Step::kHasPeak>>(kAction, {p.rows, gpu::kWarpSize}, context, job.published,
                                             p.rows, plan.parts, job.temperature.magnitude);
    job.plan.exchange = Exchange::collect;
  }
  gpu::launch<softmax_kernel<Step, Threads>>(kAction, shape, context, job);
}

}  // namespace twinattn::softmax
