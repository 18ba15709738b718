// Finding numbers among others: sorted sequences, sets and bins.
#include <algorithm>
#include <bit>

#include "ops/indexing/indices.h"
#include "ops/indexing/sorting.h"

namespace podling::ops {
namespace {

int category(DType dtype) { return is_inexact(dtype) ? 2 : static_cast<int>(is_integer(dtype)); }

// A dtype in which two tensors compare as they do after PyTorch's promotion.
DType comparison_dtype(const Value& a, const Value& b) {
  const DType x = a.dtype();
  const DType y = b.dtype();
  require(!is_complex(x) && !is_complex(y), "complex numbers have no order");
  if (x == y) return x;
  if (category(x) != category(y)) return category(x) > category(y) ? x : y;
  if ((a.rank() == 0) != (b.rank() == 0)) return a.rank() == 0 ? y : x;
  return is_integer(x) ? kI64 : std::max({x, y, kF32});
}

// The number of elements in the last dimension of `sorted` that come before each value.
Value binary_search(const Value& sorted, const Value& values, bool after_equal) {
  const int64_t size = sorted.size(-1);
  const Value zeros = full(values.shape(), 0, position_dtype(2 * size));
  const auto halve = [&](const Value& /*step*/, const Values& ends) {
    const Value& low = ends[0];
    const Value& high = ends[1];
    const Value middle = (low + high) >> 1;
    const Value probe = sorted.rank() == 1 ? gather(sorted, {0}, {middle})
                                           : gather_along(sorted, sorted.rank() - 1, middle);
    const Value left = (low == high) | (after_equal ? probe > values : probe >= values);
    return Values{select(left, low, middle + 1), select(left, middle, high)};
  };
  const auto steps = static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(size)));
  return counted_loop(steps, {zeros, full_like(zeros, size)}, halve)[0];
}

// A Python number is rounded once, to the dtype that it is compared in.
Value beside(const Scalar& number, const Value& x) {
  return number.cast(comparison_dtype(scalar(0, number.dtype()), x));
}

Value search_sorted(Value sequence, const Value& values, bool int32, bool right,
                    const std::optional<std::string>& side, const std::optional<Value>& sorter) {
  require(sequence.rank() > 0, "the sequence is 0-d");
  require(!side || side == "right" || (side == "left" && !right), "the side is not valid");
  if (sorter) {
    require(sorter->type == Type{kI64, sequence.shape()}, "the sorter does not suit the sequence");
    sequence = gather_along(sequence, sequence.rank() - 1,
                            checked(*sorter, sequence.size(-1), DeviceAssert::kRuntimeError));
  }
  const DType dtype = comparison_dtype(sequence, values);
  require(dtype != kBool, "expected numbers");
  const Value points =
      binary_search(convert(sequence, dtype), convert(values, dtype), right || side == "right");
  return convert(points, int32 ? kI32 : kI64);
}

LOWER_AS(search_sorted, "searchsorted.Tensor", kWithoutMeta);

LOWER("searchsorted.Scalar", kWithoutMeta)
(Value sequence, Scalar value, bool int32, bool right, std::optional<std::string> side,
 std::optional<Value> sorter) {
  return search_sorted(sequence, beside(value, sequence), int32, right, side, sorter);
};

Value bucketize(const Value& values, const Value& boundaries, bool int32, bool right) {
  require(boundaries.rank() == 1, "the boundaries must be a vector");
  return search_sorted(boundaries, values, int32, right, {}, {});
}

LOWER_AS(bucketize, "bucketize.Tensor", kWithoutMeta);
LOWER("bucketize.Scalar", kWithoutMeta)(Scalar value, Value boundaries, bool int32, bool right) {
  return bucketize(beside(value, boundaries), boundaries, int32, right);
};

Value is_in(const Value& elements, const Value& candidates, bool invert) {
  require(elements.dtype() != kBool && candidates.dtype() != kBool, "expected numbers");
  const DType dtype = comparison_dtype(elements, candidates);
  const Value x = convert(elements, dtype);
  Value set = flatten(convert(candidates, dtype));
  // Up to here, comparing every pair is cheaper than sorting.
  constexpr int64_t kFew = 64;
  if (std::min(x.numel(), set.numel()) <= kFew) {
    return max(unsqueeze(x, x.rank()) == set, {x.rank()}) ^ invert;
  }
  set = sorted_with_positions(set, 0)[0];
  const Value searched = select(is_nan(set), highest(dtype), set);
  return (gather(set, {0}, {binary_search(searched, x, /*after_equal=*/false)}) == x) ^ invert;
}

LOWER("isin.Tensor_Tensor", kWithoutMeta)(Value x, Value set, Unused /*unique*/, bool invert) {
  return is_in(x, set, invert);
};

LOWER("isin.Tensor_Scalar", kWithoutMeta)(Value x, Scalar one, Unused /*unique*/, bool invert) {
  require(one.dtype() != kBool, "expected a number");
  return is_in(x, beside(one, x), invert);
};

LOWER("isin.Scalar_Tensor", kWithoutMeta)(Scalar x, Value set, Unused /*unique*/, bool invert) {
  require(x.dtype() != kBool, "expected a number");
  return is_in(beside(x, set), set, invert);
};

// XLA may divide by multiplying with a rounded reciprocal, which can fall short of an integer.
Value whole_times(const Value& dividend, const Value& divisor) {
  const Value nearest = round_even(dividend / divisor);
  return convert(nearest, kI32) - convert(nearest * divisor > dividend, kI32);
}

LOWER("histc", kWithoutMeta)(Wide x, int64_t bins, Scalar from, Scalar to) {
  // The CPU refuses integers, but libraries count experts with them on every accelerator.
  if (is_integer(x.dtype())) x = {convert(x, kF32), x.narrow};
  require_float(x);
  require(bins > 0, "expected at least one bin");
  const auto is_open = [has_data = x.numel() > 0](double first, double last) {
    require(first <= last, "torch.histc: max must be larger than min");
    return first == last && has_data;
  };
  const Value from_data = derive(is_open, from, to).cast(kBool);
  const auto edge = [&](const Scalar& number) {
    return convert(number.cast(is_float(x.narrow) ? x.narrow : kF32), x.dtype());
  };
  Value low = select(from_data, min(x, all_dims(x)), edge(from));
  Value high = select(from_data, max(x, all_dims(x)), edge(to));
  assert_all(is_finite(low) & is_finite(high),
             {DeviceAssert::kRuntimeError, "the range is not finite"});
  const Value margin = convert(low == high, x.dtype());
  low = low - margin;
  high = high + margin;
  const Value bin = minimum(whole_times((x - low) * bins, high - low), bins - 1);
  return convert(occurrences(select((x >= low) & (x <= high), bin, bins), bins), x.narrow);
};

// src/aten/kernels/sized_by_values.cc has raised `bins` to cover every element.
LOWER("bincount", kWithoutMeta)(Value x, std::optional<Value> weights, int64_t bins) {
  require(is_integer(x.dtype()) && x.rank() == 1 && bins >= 0, "expected a vector of integers");
  const Value bin = checked(convert(x, kI64), bins, DeviceAssert::kRuntimeError);
  require(!weights || weights->shape() == x.shape(), "expected one weight per element");
  if (!weights || x.numel() == 0) return convert(occurrences(bin, bins), kI64);
  const DType dtype = weights->dtype() == kF32 ? kF32 : kF64;
  return scatter(full({bins}, 0, dtype), {0}, {bin}, convert(*weights, dtype), std::plus<>());
};

}  // namespace
}  // namespace podling::ops
