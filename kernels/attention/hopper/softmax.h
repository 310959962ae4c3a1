#pragma once

#include "kernels/attention/hopper/scores.h"
#include "kernels/attention/online_softmax.h"

namespace twinattn::attention::hopper {

template <int kCount>
TWINATTN_DEVICE void scale_rows(float (&values)[kCount], const float (&factor)[2]) {
#pragma unroll
  for (int e = 0; e < kCount; ++e) values[e] *= factor[row_of(e)];
}

// Raises each row's `highest` to its scores' bits. As integers, three at a time, floats keep their order
// against any that is not negative.
template <int kCount>
TWINATTN_DEVICE void raise_as_integers(int (&highest)[2], const float (&scores)[kCount]) {
#pragma unroll
  for (int e = 0; e < kCount; e += 2) {
    highest[row_of(e)] =
        __vimax3_s32(highest[row_of(e)], __float_as_int(scores[e]), __float_as_int(scores[e + 1]));
  }
}

// The online softmax of a thread's two rows.
//
// The reference that scores are measured from need not be their exact maximum. It moves only when a score
// passes it by far, so most tiles pay for no shuffles and no rescaling of the output. The three ways to
// absorb a tile differ in how they find that out. `unit_log2e` is the scaling's, which the caller has read
// ahead. With kInvariant, a row's bits do not depend on the warp's other rows.
class RunningSoftmax {
  static constexpr float kHeadroom = 3;    // of a score
  static constexpr float kMostSum = 1024;  // of a thread's weights in one tile, well inside float16's range

 public:
  // Turns scores into unnormalised weights. Returns whether the output so far must now be rescale()d.
  template <bool kMayKeepReference, bool kInvariant = false, int kCount>
  TWINATTN_DEVICE bool absorb(float (&scores)[kCount], const Scaling& scaling, float unit_log2e) {
    const bool moves = !kMayKeepReference || passes_limit(scores);
    if (moves) move_reference<kInvariant>(scores, scaling);
    weigh<0>(scores, unit_log2e);
    return moves;
  }

  // The same, but it computes the first weights while it still tests the scores, and leaves them in `early`.
  // It calls on_move() if the output must be rescale()d.
  template <bool kInvariant, int kEarly, int kCount, class OnMove>
  TWINATTN_DEVICE void absorb_eagerly(float (&early)[kEarly], float (&scores)[kCount], const Scaling& scaling,
                                      float unit_log2e, OnMove on_move) {
    float sums[2];
    auto start = [&] {
      sums[0] = sum_[0], sums[1] = sum_[1];
#pragma unroll
      for (int e = 0; e < kEarly; ++e) sums[row_of(e)] += early[e] = weight(scores, e, unit_log2e);
      sm90::pin(early), sm90::pin(sums);
    };
    start();
    if (passes_limit(scores)) move_reference<kInvariant>(scores, scaling), on_move(), start();
    sum_[0] = sums[0], sum_[1] = sums[1];
    sm90::pin(scores);  // without it, ptxas serialises the products
    weigh<kEarly>(scores, unit_log2e);
  }

  // This one does not test the scores, which saves an eighth of the instructions. It rounds the weights into
  // `pairs`, and starts again from a new reference if they add up to too much. It rescales `out` itself.
  template <class T, int kCount, int kOut>
  TWINATTN_DEVICE void absorb_by_sums(uint32_t (&pairs)[kCount / 2], float (&out)[kOut],
                                      float (&scores)[kCount], const Scaling& scaling, float unit_log2e) {
    float sums[2];
#pragma unroll 1
    for (bool moves = false;; moves = true) {
      if (moves) move_reference<false>(scores, scaling), rescale(out);
#pragma unroll
      for (int e = 0; e < kCount; e += 2) {
        const float left = weight(scores, e, unit_log2e), right = weight(scores, e + 1, unit_log2e);
        sums[row_of(e)] = (e < 4 ? left : sums[row_of(e)] + left) + right;
        pairs[e / 2] = sm90::pack<T>(left, right);
      }
      sm90::pin(pairs);
      if (!__any_sync(sm90::kAllLanes, (sums[0] > most_sum_[0]) | (sums[1] > most_sum_[1])) | moves) break;
    }
    sum_[0] += sums[0], sum_[1] += sums[1];
  }

  template <int kCount>
  TWINATTN_DEVICE void rescale(float (&out)[kCount]) const {
    scale_rows(out, shrink_);
  }

  TWINATTN_DEVICE float reference(int r) const { return reference_[r]; }
  TWINATTN_DEVICE float row_sum(int r) const {
    const float half = sum_[r] + __shfl_xor_sync(sm90::kAllLanes, sum_[r], 1);
    return half + __shfl_xor_sync(sm90::kAllLanes, half, 2);
  }

 private:
  // A negative limit is stored as the lowest integer, which every score passes.
  template <int kCount>
  TWINATTN_DEVICE bool passes_limit(const float (&scores)[kCount]) const {
    int highest[2] = {INT_MIN, INT_MIN};
    raise_as_integers(highest, scores);
    return __any_sync(sm90::kAllLanes, highest[0] >= limit_[0] || highest[1] >= limit_[1]);
  }

  TWINATTN_DEVICE float weight(const float* scores, int e, float unit_log2e) const {
    return gpu::fast_exp2(fmaf(scores[e], unit_log2e, offset_[row_of(e)]));
  }

  template <int kFirst, int kCount>
  TWINATTN_DEVICE void weigh(float (&scores)[kCount], float unit_log2e) {
#pragma unroll
    for (int e = kFirst; e < kCount; ++e) scores[e] = weight(scores, e, unit_log2e);
#pragma unroll
    for (int e = kFirst; e < kCount; ++e) sum_[row_of(e)] += scores[e];
  }

  template <bool kInvariant, int kCount>
  TWINATTN_DEVICE void move_reference(float (&scores)[kCount], const Scaling& scaling) {
    float chains[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int e = 4; e < kCount; ++e) chains[e % 4] = fmaxf(chains[e % 4], scores[e]);
    float highest[2] = {fmaxf(chains[0], chains[1]), fmaxf(chains[2], chains[3])}, finite[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      highest[r] = fmaxf(highest[r], __shfl_xor_sync(sm90::kAllLanes, highest[r], 1));
      highest[r] = fmaxf(highest[r], __shfl_xor_sync(sm90::kAllLanes, highest[r], 2));
      const bool stays = kInvariant && __float_as_int(highest[r]) < limit_[r];
      // Computed on all lanes, since a branch among them would cost the caller's loop its uniform registers.
      const float raised = fmaxf(reference_[r], __fmul_rn(highest[r], scaling.unit));
      const float moved = stays ? reference_[r] : raised;
      finite[r] = finite_maximum(moved);
      shrink_[r] = gpu::fast_exp2((reference_[r] - finite[r]) * kLog2E);
      sum_[r] = __fmul_rn(sum_[r], shrink_[r]);  // never fused, so that all kernels agree
      reference_[r] = moved;
      offset_[r] = -finite[r] * kLog2E;
      limit_[r] =
          moved + kHeadroom > 0 ? __float_as_int((moved + kHeadroom) * scaling.inverse_unit) : INT_MIN;
      most_sum_[r] = moved == -kInfinity ? -1 : kMostSum;
    }
    if (__any_sync(sm90::kAllLanes, fmaxf(fabsf(finite[0]), fabsf(finite[1])) > Scaling::kLargeMaximum)) {
      const bool large[2] = {!kInvariant || fabsf(finite[0]) > Scaling::kLargeMaximum,
                             !kInvariant || fabsf(finite[1]) > Scaling::kLargeMaximum};
      // The other rows get a subtraction that changes no bit. Unlike a choice, it works in place.
      Scaling own[2] = {scaling, scaling};
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (!large[r]) own[r].unit = own[r].inverse_unit = 1, finite[r] = 0;
      }
#pragma unroll
      for (int e = 0; e < kCount; ++e) scores[e] = own[row_of(e)].subtract(scores[e], finite[row_of(e)]);
      if (large[0]) offset_[0] = 0, most_sum_[0] = -1, limit_[0] = INT_MIN;
      if (large[1]) offset_[1] = 0, most_sum_[1] = -1;
      if (kInvariant && large[1]) limit_[1] = INT_MIN;
    }
  }

  float reference_[2] = {-kInfinity, -kInfinity};
  float sum_[2] = {0, 0};  // over this thread's columns
  float offset_[2] = {0, 0}, shrink_[2] = {0, 0};
  int limit_[2] = {INT_MIN, INT_MIN};
  float most_sum_[2] = {-1, -1};  // negative where every tile must move the reference
};

}  // namespace twinattn::attention::hopper
