#pragma once

#include "kernels/attention/fp8/job.h"
#include "kernels/attention/online_softmax.h"

// The passes around an FP8 call, each written once for the CPU and the GPUs. A pass has tasks(), and a team
// (see quantizer.h) runs each.
namespace twinattn::attention::fp8 {

// Calls use(row) for a team's share of `count` rows. Its threads keep in step, so `row` may be past them.
template <class Team, class Use>
TWINATTN_HOST_DEVICE void for_each_row(const Team& team, int count, Use use) {
  for (int first = 0; first < count; first += team.rows()) use(first + team.own_row());
}

// Finds each sequence's slots and centres.
struct Prepare {
  Job job;

  TWINATTN_HOST_DEVICE int64_t tasks() const { return int64_t(job.p.batch) * job.p.kv_heads; }

  template <class Team>
  TWINATTN_HOST_DEVICE void run(Team team, int64_t task) const {
    const Params& p = job.p;
    const int b = int(task / p.kv_heads), kv_head = int(task % p.kv_heads);
    const Sequence s = sequence_of(p, b);
    if (task == 0 && team.thread() == 0 && job.scale_array)
      *job.scale_array = p.score_scale<float>() * score_gain(job.width);
    auto claim = [&](const Blocks& blocks) {
      for (int index = team.thread(); index < blocks.count(s); index += team.kThreads)
        blocks.owners[blocks.first_slot(s, b) + index] = b;
    };
    if (kv_head == 0 && job.keys.owners) claim(job.queries), claim(job.keys);
    if (kv_head == 0 && team.thread() == 0 && job.repeated_lengths) job.repeated_lengths[b] = 0;
    if (!job.centers) return;
    for (int feature = team.thread(); feature < job.width; feature += team.kThreads) {
      const int64_t first = p.k.offset(b, s.k_start, kv_head) + feature * p.k.feature_stride;
      auto key = [&](int j) { return team.element(p.k.data, first + j * p.k.token_stride); };
      job.center(b, kv_head)[feature] = feature < p.head_size ? center_of(s, key) : 0;
    }
  }
};

// Calls put(row, values, scale) for the first `rows` rows of one head's block. The values are ready to be
// rounded to E4M3. read(row, values) gives the caller's, or zeros where the row is not real.
template <class Team, class Read, class Put>
TWINATTN_HOST_DEVICE void quantize_block(const Team& team, const Job& job, Operand operand,
                                         const TokenBlock& block, int head, int rows, Read read, Put put) {
  const Params& p = job.p;
  const bool is_query = operand == Operand::q;
  const bool reads_center = is_query ? bool(job.shifts) : operand == Operand::k && job.centers;
  float center[Team::kHeld], values[Team::kHeld];
  for (int e = 0; e < team.held(); ++e) center[e] = 0;
  if (reads_center) {
    const float* own = job.center(block.b, is_query ? head / p.group : head) + team.first_feature();
    for (int e = 0; e < team.held(); ++e) center[e] = own[e];
  }
  auto load = [&](int row) {
    read(row, values);
    if (operand == Operand::k && block.holds(row)) {
      for (int e = 0; e < team.held(); ++e) values[e] -= center[e];
    }
  };

  float largest = 0;
  if (!is_query) {
    for_each_row(team, block.end,
                 [&](int row) { load(row), largest = team.raised(largest, largest_finite(team, values)); });
    largest = team.block_max(largest);
  }
  for_each_row(team, rows, [&](int row) {
    load(row);
    if (is_query) largest = team.row_max(largest_finite(team, values));
    if (is_query && job.shifts) {
      float dot = 0;
      for (int e = 0; e < team.held(); ++e) dot = fmaf(values[e], center[e], dot);
      dot = finite_or_zero(team.row_sum(dot) * p.score_scale<float>());
      if (block.holds(row) && team.first_feature() == 0)
        *job.shifts.row<float>(block.b, block.token + row, head) = dot;
    }
    const Scale scale(operand, largest, p.dtype);
    prepare_row(team, operand, scale, values);
    put(row, values, scale.factor);
  });
}

// Writes the real values of the E4M3 operands in a wider type: those that `fp8` rounds, or float8 inputs.
template <bool kQuantizes>
struct Widen {
  Job job;
  Rows q, k, v;

  TWINATTN_HOST_DEVICE int64_t tasks() const { return job.tasks(Operand::q) + 2 * job.tasks(Operand::k); }

  template <class Team>
  TWINATTN_HOST_DEVICE void run(Team team, int64_t task) const {
    const Params& p = job.p;
    const Operand operand = job.operand_of(task);
    const Source source = job.source(operand);
    const int head = int(task % source.heads);
    const TokenBlock block = job.blocks(operand).at(p, task / source.heads);
    if (block.end == 0) return;
    team.width = width_of(source.features);
    // Choosing among references would make the AMD compiler copy the whole pass to scratch memory.
    const Rows to = operand == Operand::q ? Rows(q) : operand == Operand::k ? Rows(k) : Rows(v);
    auto put = [&](int row, float* values, float scale) {
      for (int e = 0; e < team.held(); ++e)
        values[e] = (kQuantizes ? from_e4m3(to_e4m3(values[e])) : values[e]) * scale;
      if (row < block.end)
        team.store(values, to, to.offset(block.b, block.token + row, head), int(to.head_stride));
    };
    if constexpr (kQuantizes) {
      const int64_t first = source.rows.offset(block.b, block.token, head);
      auto read = [&](int row, float* values) {
        team.load(values, source.rows, first + row * source.rows.token_stride,
                  block.holds(row) ? source.features : 0);
      };
      quantize_block(team, job, operand, block, head, block.end, read, put);
    } else {
      // The queries take the keys' scale too, so that only they are rounded.
      const int kv_head = operand == Operand::q ? head / p.group : head;
      const float of_scores = p.q_scale(block.b, kv_head) * p.k_scale(block.b, kv_head),
                  of_values = p.v_scale(block.b, kv_head);
      const float scale = operand == Operand::q ? of_scores : operand == Operand::v ? of_values : 1;
      for_each_row(team, block.end, [&](int row) {
        float values[Team::kHeld];
        team.load_float8(values, source.rows, source.rows.offset(block.b, block.token + row, head),
                         block.holds(row) ? source.features : 0);
        put(row, values, scale);
      });
    }
  }
};

// Puts the centre back into the LSE, and adds the sinks. The saved statistics stay those of the centred
// scores, which the backward pass sees.
struct Finish {
  Job job;
  Rows stats;

  TWINATTN_HOST_DEVICE int64_t tasks() const { return job.tasks(Operand::q); }

  template <class Team>
  TWINATTN_HOST_DEVICE void run(Team team, int64_t task) const {
    const Params& p = job.p;
    const int h = int(task % p.heads);
    const TokenBlock block = job.queries.at(p, task / p.heads);
    if (block.end == 0) return;
    float* factors = team.row_memory();
    for (int row = team.thread(); row < block.end; row += team.kThreads) {
      const int token = block.token + row;
      float* saved = stats.row<float>(block.b, token, h);
      const RowStats<float> centered{saved[0], saved[stats.feature_stride]};
      const float shift = *job.shifts.row<float>(block.b, token, h);
      RowStats<float> real{centered.maximum + shift, centered.log_sum};
      if (p.sinks) {
        const float sum = centered.empty() ? 0 : expf(centered.log_sum);
        const FinishedRow<float> finished = finish_row(p, block.b, h, real.maximum, sum);
        factors[row] = finished.out_scale * sum;
        if (finished.stats.maximum != real.maximum) saved[0] = finished.stats.maximum - shift;
        saved[stats.feature_stride] = finished.stats.log_sum;
        real = finished.stats;
      }
      if (p.lse) *p.lse.row<float>(block.b, token, h) = real.lse();
    }
    if (!p.sinks) return;
    team.synchronize();
    team.width = width_of(p.value_size);
    for_each_row(team, block.end, [&](int row) {
      if (row >= block.end) return;
      const int64_t offset = p.out.offset(block.b, block.token + row, h);
      float values[Team::kHeld];
      team.load(values, p.out, offset, p.value_size);
      for (int e = 0; e < team.held(); ++e) values[e] *= factors[row];
      team.store(values, p.out, offset, p.value_size);
    });
  }
};

// The tensor cores' E4M3 sums are off by up to 0.2%, and in a large score that would spoil the weights that
// the backward pass computes. This marks the sequences whose forward pass must be repeated with exact sums,
// and copies what that will overwrite.
struct FindLargeScores {
  static constexpr float kLarge = 32;

  Job job;
  Rows out, stats;

  TWINATTN_HOST_DEVICE int64_t tasks() const { return job.tasks(Operand::q); }

  template <class Team>
  TWINATTN_HOST_DEVICE void run(Team team, int64_t task) const {
    const Params& p = job.p;
    const int h = int(task % p.heads);
    const TokenBlock block = job.queries.at(p, task / p.heads);
    team.width = width_of(p.value_size);
    for_each_row(team, block.end, [&](int row) {
      if (row >= block.end) return;
      const int b = block.b, token = block.token + row;
      float values[Team::kHeld];
      team.load(values, p.out, p.out.offset(b, token, h), p.value_size);
      team.store(values, out, out.offset(b, token, h), int(out.head_stride));
      if (team.first_feature() != 0) return;
      const RowStats<float> saved = load_stats<float>(p, b, token, h);
      float* copy = stats.row<float>(b, token, h);
      copy[0] = saved.maximum, copy[1] = saved.log_sum;
      if (finite_or_zero(fabsf(saved.maximum)) > kLarge) job.repeated_lengths[b] = sequence_of(p, b).q_length;
    });
  }
};

// Copies every row of a tensor in scratch to the caller's, padding too. Gradients are rotated back.
template <bool kRotates>
struct CopyBack {
  Operand operand;
  Rows from;
  Source to;
  int batch, tokens;

  TWINATTN_HOST_DEVICE int64_t tasks() const {
    return int64_t(batch) * ceil_div(tokens, kBlockTokens) * to.heads;
  }

  template <class Team>
  TWINATTN_HOST_DEVICE void run(Team team, int64_t task) const {
    const int head = int(task % to.heads), blocks = ceil_div(tokens, kBlockTokens);
    const int b = int(task / to.heads / blocks), first = int(task / to.heads % blocks) * kBlockTokens;
    const int count = lesser(tokens - first, kBlockTokens);
    team.width = width_of(to.features);
    for_each_row(team, count, [&](int row) {
      float values[Team::kHeld];
      const int features = row >= count ? 0 : kRotates ? team.width : to.features;
      team.load(values, from, from.offset(b, first + row, head), features);
      if constexpr (kRotates) rotate_back(team, operand, values);
      if (row < count) team.store(values, to.rows, to.rows.offset(b, first + row, head), to.features);
    });
  }
};

// The gradients that flow through the shifts: dq gains the centre times the sum of a row's dS, which is 0
// without sinks or a gradient of the LSE. Each task also leaves its part of the sinks' gradient.
struct ShiftGradients {
  Job job;
  Gradients g;
  float* sink_parts;

  TWINATTN_HOST_DEVICE int64_t tasks() const { return job.tasks(Operand::q); }

  template <class Team>
  TWINATTN_HOST_DEVICE void run(Team team, int64_t task) const {
    const Params& p = job.p;
    const int h = int(task % p.heads);
    const TokenBlock block = job.queries.at(p, task / p.heads);
    if (block.end == 0) return;
    team.width = width_of(greater(p.head_size, p.value_size));
    const float* center = job.center(block.b, h / p.group);
    float dsink = 0;
    for_each_row(team, block.end, [&](int row) {
      const int b = block.b, token = block.token + row;
      float values[Team::kHeld], others[Team::kHeld], dot = 0;
      if (p.sinks) {
        const int features = row < block.end ? p.value_size : 0;
        team.load(values, p.out, p.out.offset(b, token, h), features);
        team.load(others, g.dout, g.dout.offset(b, token, h), features);
        for (int e = 0; e < team.held(); ++e) dot += values[e] * others[e];
        dot = team.row_sum(dot);
      }
      if (row >= block.end) return;
      const RowStats<float> stats = load_stats<float>(p, b, token, h);
      if (stats.empty()) return;
      float total = g.dlse ? *g.dlse.row<float>(b, token, h) : 0;
      if (p.sinks) {
        // As Finish rounds them, where the sink is the row's maximum and where it is not.
        const float sink = p.sinks.at<float>(b, h), shift = *job.shifts.row<float>(b, token, h);
        const float gap = sink - shift == stats.maximum ? 0 : lesser(sink - (stats.maximum + shift), 0.f);
        const float term = expf(gap - stats.log_sum) * row_delta(g, b, token, h, stats, dot);
        total += term;
        if (team.first_feature() == 0) dsink -= term;
      }
      total *= p.score_scale<float>();
      team.load(values, g.dq, g.dq.offset(b, token, h), p.head_size);
      for (int e = 0; e < team.held(); ++e)
        values[e] += total * center[lesser(team.first_feature() + e, job.width - 1)];
      team.store(values, g.dq, g.dq.offset(b, token, h), p.head_size);
    });
    if (!sink_parts) return;
    dsink = team.block_sum(dsink);
    if (team.thread() == 0) sink_parts[task] = dsink;
  }
};

// Sums those parts in a fixed order.
struct SumSinks {
  Job job;
  PerHead dsinks;
  const float* sink_parts;

  TWINATTN_HOST_DEVICE int64_t tasks() const {
    return int64_t(dsinks.batch_stride ? job.p.batch : 1) * job.p.heads;
  }

  template <class Team>
  TWINATTN_HOST_DEVICE void run(Team team, int64_t task) const {
    const Params& p = job.p;
    const int h = int(task % p.heads), first = int(task / p.heads);
    float sum = 0;
    for (int b = first + team.thread(); b < (dsinks.batch_stride ? first + 1 : p.batch); b += team.kThreads) {
      const Sequence s = sequence_of(p, b);
      for (int index = 0; index < job.queries.count(s); ++index)
        sum += sink_parts[(job.queries.first_slot(s, b) + index) * p.heads + h];
    }
    sum = team.block_sum(sum);
    if (team.thread() == 0) dsinks.at<float>(first, h) = sum;
  }
};

}  // namespace twinattn::attention::fp8
