// Random choices among positions.
#include <bit>

#include "ops/indexing/indices.h"
#include "ops/random/threefry.h"

namespace podling::ops {
namespace {

// PyTorch's limit on categories: the last integer that float32 counts up to.
constexpr int64_t kMostCategories = 1 << 24;

LOWER("randperm.generator_out", kFresh)(int64_t n, Unused /*generator*/, Value out) {
  const DType dtype = out.dtype();
  require(dtype != kBool && n >= 0 && n <= INT32_MAX, "it cannot count to {}", n);
  const int64_t exact_bits = is_inexact(dtype) ? significand_bits(dtype) : 8 * byte_size(dtype) - 1;
  require(exact_bits > 31 || n <= int64_t{1} << exact_bits, "{} cannot hold {}", name(dtype), n);
  const auto [high, low] = random_words({n});
  const auto before = [](const Values& a, const Values& b) {
    return select(a[0] == b[0], a[1] < b[1], a[0] < b[0]);
  };
  return convert(sort({high, low, iota({n}, 0, kI32)}, 0, before)[2], dtype);
};

// Each category waits for an exponential time at the rate of its weight; the first to arrive win.
Value first_to_arrive(const Value& weights, int64_t count) {
  return top_k(weights / to_exponential(random_words(weights.shape()), weights.dtype()), count);
}

// Looks uniform numbers up in the running total, by bisection.
Value with_replacement(const Value& weights, int64_t count) {
  const int64_t last = weights.rank() - 1;
  const int64_t categories = weights.size(last);
  const Value sums = running_sum(weights, last);
  // Sums rounded in different orders could fall, or rise at a weight of 0, which must never be
  // drawn.
  const Value totals = scan(select(weights > 0, sums, 0), scalar(0, sums.dtype()), last, maximum);
  const Ints shape = spliced(weights.shape(), last, {count});
  const Value target = random_uniform(shape, weights.dtype()) *
                       slice_in_dim(totals, last, categories - 1, categories);
  Value passed = full(shape, 0, kI32);
  for (uint64_t step = std::bit_floor<uint64_t>(categories); step > 0; step /= 2) {
    const Value further = minimum(passed + step, categories);
    passed = select(gather_along(totals, last, further - 1) <= target, further, passed);
  }
  return minimum(passed, categories - 1);
}

LOWER("multinomial", kFresh)(Wide weights, int64_t count, bool replacement) {
  require_float(weights);
  require(weights.rank() == 1 || weights.rank() == 2, "expected 1 or 2 dimensions");
  const int64_t last = weights.rank() - 1;
  const int64_t categories = weights.size(last);
  require(count > 0 && categories > 0 && categories <= kMostCategories &&
              (replacement || count <= categories),
          "it cannot draw {} of {} categories", count, categories);
  assert_all(is_finite(weights) & (weights >= 0),
             {.message = "probability tensor contains either `inf`, `nan` or element < 0"});
  const Value largest = max(weights, {last}, kKeepDim);
  assert_all(largest != 0,
             {.message = "invalid multinomial distribution (sum of probabilities <= 0)"});
  const Value scaled = weights / largest;  // keeps sums and speeds finite
  return convert(
      replacement && count > 1 ? with_replacement(scaled, count) : first_to_arrive(scaled, count),
      kI64);
};

}  // namespace
}  // namespace podling::ops
