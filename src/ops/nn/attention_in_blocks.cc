#include "ops/nn/attention_in_blocks.h"

#include <algorithm>

namespace podling::ops {
namespace {

// A multiple of every TPU's matrix unit.
constexpr int64_t kBlockRows = 256;
// Causal attention has a loop for each quarter of the queries, which leaves out the keys after it.
// That saves 3/8 of the work; more loops would save little more, and each must be compiled.
constexpr int64_t kCausalLoops = 4;

struct Block {
  Value first;  // row
  int64_t rows;
  int64_t keys;
  // The last block is moved back to fit. This is the first row that the one before does not have.
  Value first_new;

  Value of(const Value& x) const {
    return x.size(2) == rows ? x : dynamic_slice_in_dim(x, 2, first, rows);
  }
  Value into(const Value& x, const Value& part) const {
    return update_slice_in_dim(x, 2, first, convert(part, x.dtype()));
  }
};

// From the last block to the first.
Values for_each_block(const BlockedAttention& call, Values state,
                      const std::function<Values(const Block&, const Values&)>& body) {
  const int64_t length = call.query.size(2);
  const int64_t all_keys = call.key.size(2);
  if (!is_long_attention(length, all_keys)) {
    return body({scalar(0, kI32), length, all_keys, scalar(0, kI32)}, state);
  }
  const int64_t count = (length + kBlockRows - 1) / kBlockRows;
  const int64_t loops = call.mask.is_causal ? kCausalLoops : 1;
  for (int64_t part = loops; part > 0; --part) {
    const int64_t end = count * part / loops;
    const int64_t keys = call.mask.is_causal ? std::min(all_keys, end * kBlockRows) : all_keys;
    state = counted_loop(
        end - count * (part - 1) / loops, state, [&](const Value& step, const Values& now) {
          const Value first = (end - 1 - step) * kBlockRows;
          return body({minimum(first, length - kBlockRows), kBlockRows, keys, first}, now);
        });
  }
  return state;
}

// Each weight's coin depends on its position alone, so the backward pass finds it again.
Value kept(const Value& query, const Block& block, const BlockedAttention::Dropout& dropout) {
  const Ints shape = {query.size(0), query.size(1), block.rows, block.keys};
  const auto index = [&](int64_t dim) { return iota(shape, dim, kU32); };
  const Value row =
      (index(0) * shape[1] + index(1)) * query.size(2) + index(2) + convert(block.first, kU32);
  const Value coins =
      to_uniform(threefry(dropout.seed.first, dropout.seed.second, row, index(3)), kF32);
  return coins < dropout.chance;
}

Attention attend(const BlockedAttention& call, const Block& block) {
  Attention::Options options{call.scale, call.precision};
  if (call.mask.bias) {
    options.bias = block_of_mask(*call.mask.bias, block.first, block.rows, block.keys);
  }
  options.allowed = call.mask.allowed(block.first, block.rows, block.keys);
  if (call.dropout) {
    options.kept = kept(call.query, block, *call.dropout);
    options.factor = call.dropout->factor;
  }
  // Only of a short one are the terms kept.
  options.packs_terms = call.query.dtype() == kBF16 && block.rows == call.query.size(2);
  return {block.of(call.query), slice_in_dim(call.key, 2, 0, block.keys),
          slice_in_dim(call.value, 2, 0, block.keys), options};
}

// `total`, with `part` added to its first rows.
Value add_to_front(const Value& total, const Value& part) {
  return update_slice(total, slice_in_dim(total, 2, 0, part.size(2)) + part, Ints(4, 0));
}

}  // namespace

Values BlockedAttention::forward() const {
  const Ints rows = {query.size(0), query.size(1), query.size(2)};
  const Values zeros = {full(concat(rows, {value.size(3)}), 0, query.dtype()), full(rows, 0, kF32)};
  return for_each_block(*this, zeros, [&](const Block& block, const Values& now) {
    const Attention attention = attend(*this, block);
    return Values{block.into(now[0], attention.output()), block.into(now[1], attention.log_sum())};
  });
}

Values BlockedAttention::gradients(bool wants_bias) const {
  const Value& grad = backward->grad;
  const DType math = math_dtype(query.dtype());
  Values zeros = {full_like(query, 0), full(key.shape(), 0, math), full(value.shape(), 0, math)};
  if (wants_bias) zeros.push_back(full(mask.bias->shape(), 0, math));

  Values results = for_each_block(*this, zeros, [&](const Block& block, const Values& now) {
    // Rows that two blocks share count for nothing here, and the next block overwrites theirs.
    const Value rows = iota({block.rows, 1}, 0, kI32) + block.first;
    const Value dy =
        block.rows == grad.size(2) ? grad : select(rows < block.first_new, 0, block.of(grad));
    const Attention::Gradients d = attend(*this, block).gradients(dy, block.of(backward->output));
    Values next = {block.into(now[0], d.query), add_to_front(now[1], d.key),
                   add_to_front(now[2], d.value)};
    if (wants_bias) {
      const Value& total = now.back();
      Ints shared = all_dims(total);
      std::erase_if(shared, [&](int64_t dim) { return total.size(dim) > 1; });
      const Value part = sum(d.scores, shared, kKeepDim);
      next.push_back(total.size(2) == 1 ? total + part : block.into(total, part));
    }
    return next;
  });
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = convert(results[i], i < 3 ? query.dtype() : mask.bias->dtype());
  }
  return results;
}

}  // namespace podling::ops
