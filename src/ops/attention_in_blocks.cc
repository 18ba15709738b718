// Attention for a block of queries at a time, so that memory grows with the length and not with its
// square. A block sees whole rows of scores: the backward pass needs nothing from the forward pass
// but its output, and both round as the plain form does.
#include <algorithm>

#include "hlo/loop.h"
#include "ops/attention.h"
#include "ops/lowering.h"
#include "ops/threefry.h"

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
    return dynamic_slice(x, starts(), {x.size(0), x.size(1), rows, x.size(3)});
  }
  Value into(const Value& x, const Value& part) const {
    return update_slice(x, convert(part, x.dtype()), starts());
  }
  Values starts() const {
    const Value zero = scalar(0, kI32);
    return {zero, zero, first, zero};
  }
};

struct Blocks {
  Blocks(const Value& query, const Value& key, const Value& value,
         const std::optional<Value>& given_mask, Scalar dropout, bool is_causal,
         std::optional<double> scale)
      : query(query),
        key(key),
        value(value),
        dropout(std::move(dropout)),
        is_causal(is_causal),
        scale(scale) {
    require(query.rank() == 4 && key.rank() == 4 && value.rank() == 4, "expected 4 dimensions");
    require(query.numel() > 0 && key.size(2) == value.size(2), "expected a value for each key");
    if (!given_mask) return;
    require(!is_causal && given_mask->rank() <= 4, "the mask does not suit the call");
    mask = reshape(*given_mask, concat(Ints(4 - given_mask->rank(), 1), given_mask->shape()));
    require(mask->size(2) == 1 || mask->size(2) == query.size(2), "the mask has other rows");
  }

  // From the last block to the first.
  Values loop(Values state, const std::function<Values(const Block&, const Values&)>& body) const {
    const int64_t length = query.size(2);
    const int64_t rows = std::min(kBlockRows, length);
    const int64_t count = (length + rows - 1) / rows;
    const int64_t loops = is_causal ? kCausalLoops : 1;
    for (int64_t part = loops; part > 0; --part) {
      const int64_t end = count * part / loops;
      const int64_t keys = is_causal ? std::min(key.size(2), end * rows) : key.size(2);
      state = counted_loop(end - count * (part - 1) / loops, state,
                           [&](const Value& step, const Values& now) {
                             const Value first = (end - 1 - step) * rows;
                             return body({minimum(first, length - rows), rows, keys, first}, now);
                           });
    }
    return state;
  }

  Attention attend(const Block& block) const {
    Attention::Options options{scale};
    if (mask) options.mask = mask->size(2) == 1 ? *mask : block.of(*mask);
    if (is_causal) options.first_row = block.first;
    if (seed) options.kept = kept(block, *seed);
    return {block.of(query), slice_in_dim(key, 2, 0, block.keys),
            slice_in_dim(value, 2, 0, block.keys), options};
  }

  // Each weight's coin depends on its position alone, so the backward pass finds it again.
  Value kept(const Block& block, const Words& words) const {
    const Ints shape = {query.size(0), query.size(1), block.rows, block.keys};
    const auto index = [&](int64_t dim) { return iota(shape, dim, kU32); };
    const Value row =
        (index(0) * shape[1] + index(1)) * query.size(2) + index(2) + convert(block.first, kU32);
    const Value coins = to_uniform(threefry(words.first, words.second, row, index(3)), kF32);
    return select(coins < chance, factor, 0);
  }

  void drop_with(const Words& words) {
    seed = words;
    chance = derive([](double p) { return 1 - p; }, dropout).as(kF32);
    factor = derive([](double p) { return p == 1 ? 0 : 1 / (1 - p); }, dropout)
                 .as(math_dtype(query.dtype()));
  }

  Value query, key, value;
  std::optional<Value> mask;
  Scalar dropout;
  bool is_causal;
  std::optional<double> scale;
  std::optional<Words> seed;
  Value chance, factor;
};

// `total`, with `part` added to its first rows.
Value add_to_front(const Value& total, const Value& part) {
  return update_slice(total, slice_in_dim(total, 2, 0, part.size(2)) + part, Ints(4, 0));
}

constexpr Traits kDropout{.constant_if = [](double p) { return p == 0; }};

LOWER("_scaled_dot_product_efficient_attention", kDropout)
(Value query, Value key, Value value, std::optional<Value> mask, bool wants_log_sum, Scalar dropout,
 bool is_causal, std::optional<double> scale) {
  require(!wants_log_sum, "this form of attention does not return its log-sum-exp");
  Blocks blocks(query, key, value, mask, dropout, is_causal, scale);
  Words seed = {scalar(0, kU32), scalar(0, kU32)};
  if (!dropout.is(0)) blocks.drop_with(seed = random_words({}));
  const Values output = blocks.loop(
      {full(result_type().shape, 0, query.dtype())}, [&](const Block& block, const Values& now) {
        return Values{block.into(now[0], blocks.attend(block).output())};
      });
  return Values{output[0], full(result_type(1).shape, 0, kF32), seed.first, seed.second};
};

LOWER("_scaled_dot_product_efficient_attention_backward", kDropout)
(Value grad, Value query, Value key, Value value, std::optional<Value> mask, Value output,
 Unused /*log_sum*/, Value seed, Value more_seed, Scalar dropout, std::vector<bool> wanted,
 bool is_causal, std::optional<double> scale) {
  Blocks blocks(query, key, value, mask, dropout, is_causal, scale);
  if (!dropout.is(0)) blocks.drop_with({convert(seed, kU32), convert(more_seed, kU32)});
  const DType math = math_dtype(query.dtype());
  Values zeros = {full_like(query, 0), full(key.shape(), 0, math), full(value.shape(), 0, math)};
  if (blocks.mask && wanted.at(3)) zeros.push_back(full(blocks.mask->shape(), 0, math));

  Values gradients = blocks.loop(zeros, [&](const Block& block, const Values& now) {
    // Rows that two blocks share count for nothing here, and the next block overwrites theirs.
    const Value rows = iota({block.rows, 1}, 0, kI32) + block.first;
    const Value dy = select(rows < block.first_new, 0, block.of(grad));
    const Attention::Gradients d = blocks.attend(block).gradients(dy, block.of(output));
    Values next = {block.into(now[0], d.query), add_to_front(now[1], d.key),
                   add_to_front(now[2], d.value)};
    if (now.size() > next.size()) {
      const Value& total = now.back();
      Ints shared = all_dims(total);
      std::erase_if(shared, [&](int64_t dim) { return total.size(dim) > 1; });
      const Value part = sum(d.scores, shared, kKeepDim);
      next.push_back(total.size(2) == 1 ? total + part : block.into(total, part));
    }
    return next;
  });
  gradients.resize(4);
  return gradients;
};

}  // namespace
}  // namespace podling::ops
