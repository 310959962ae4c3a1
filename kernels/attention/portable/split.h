#pragma once

#include "kernels/attention/online_softmax.h"
#include "kernels/attention/portable/scores.h"

// Cuts a long cache into parts for several blocks, and merges their results in order.
namespace twinattn::attention::portable {

// How a cache is cut depends on the shapes and on its own length, never on the GPU or on other sequences.
struct Split {
  int most_parts, least_keys;
  // For each (query row, part): the unnormalised output, then the maximum and the sum.
  float* partials;

  static constexpr int kKeyStep = 64;

  struct Parts {
    int first_key, keys_each, count;

    TWINATTN_DEVICE Range keys(int part) const {
      return {first_key + part * keys_each, first_key + (part + 1) * keys_each};
    }
  };

  TWINATTN_DEVICE Parts parts_of(const Params& p, const Sequence& s) const {
    const Range steps = tiles_of(keys_of_any(p, s, 0, s.q_length), kKeyStep);
    const int total = steps.end - steps.begin,
              each = greater(ceil_div(total, most_parts), least_keys / kKeyStep);
    return {steps.begin * kKeyStep, each * kKeyStep, greater(ceil_div(total, each), 1)};
  }

  TWINATTN_DEVICE float* partial(const Params& p, int b, int token, int h, int part) const {
    const int64_t row = (int64_t(p.cu_seqlens_q ? 0 : b) * p.q_tokens + token) * p.heads + h;
    return partials + (row * most_parts + part) * (p.value_size + 2);
  }
};

// `blocks` is how many the call would have without splitting.
Split plan_split(const Params& p, int64_t blocks, Context& context);

// Writes the results of the sequences that have more than one part.
void merge_parts(const Params& p, const Split& split, Context& context);

}  // namespace twinattn::attention::portable
