// Sorting, and the statistics that pick an element by its rank.
#include "ops/indexing/sorting.h"

#include "ops/indexing/indices.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {

Values sorted_with_positions(const Value& x, int64_t dim, bool descending) {
  return sort({x, positions_along(x, dim)}, dim, [&](const Values& left, const Values& right) {
    const Value& a = descending ? right[0] : left[0];
    const Value& b = descending ? left[0] : right[0];
    return is_float(x.dtype()) ? (a < b) | (is_nan(b) & ~is_nan(a)) : a < b;
  });
}

namespace {

void require_numbers(const Value& x) { require(x.dtype() != kBool, "expected numbers"); }

Values picked(const Values& pair, int64_t dim, const Value& rank) {
  require(pair[0].size(dim) > 0, "the dimension is empty");
  return {gather_along(pair[0], dim, rank), gather_along(pair[1], dim, rank)};
}

LOWER("sort.stable")(Value x, Unused /*stable*/, Dim dim, bool descending) {
  return sorted_with_positions(x, dim, descending);
};

LOWER("topk", kContiguous)(Value x, int64_t k, Dim dim, bool largest) {
  require_numbers(x);
  require(k > 0 || !result_type().shape.empty(), "a 0-d result cannot be empty");
  // Backends have a fast selection for float32, which is what sampling and routing use.
  if (math_dtype(x.dtype()) != kF32 || x.numel() == 0 || k == 0) {
    const Values sorted = sorted_with_positions(x, dim, largest);
    return Values{slice_in_dim(sorted[0], dim, 0, k), slice_in_dim(sorted[1], dim, 0, k)};
  }
  const int64_t last = x.rank() - 1;
  const Value wide = convert(move_dim(x, dim, last), kF32);
  const Value keys = select(is_nan(wide), largest ? kNaN : -kNaN, largest ? wide : -wide);
  const Value positions = move_dim(top_k(keys, k), last, dim);
  return Values{gather_along(x, dim, positions), positions};
};

LOWER("kthvalue")(Value x, Scalar k, Dim dim) {
  require_numbers(x);
  const auto from_zero = [size = x.size(dim), dim = dim.value](double given) {
    require(given >= 1 && given <= static_cast<double>(size),
            "kthvalue(): selected number k out of range for dimension {}", dim);
    return given - 1;
  };
  const Value rank = derive(from_zero, k).cast(position_dtype(x.size(dim)));
  const Values sorted = sorted_with_positions(x, dim);
  return Values{dynamic_slice_in_dim(sorted[0], dim, rank, 1),
                dynamic_slice_in_dim(sorted[1], dim, rank, 1)};
};

// The lower of two middle elements. A NaN that is not ignored is the median.
Values median(const Value& x, int64_t dim, bool ignore_nan) {
  require_numbers(x);
  const int64_t size = x.size(dim);
  const Value numbers = sum(convert(~is_nan(x), position_dtype(size)), {dim}, kKeepDim);
  const Value rank = ignore_nan ? (select(numbers == 0, size, numbers) - 1) / 2
                                : select(numbers < size, numbers, (size - 1) / 2);
  return picked(sorted_with_positions(x, dim), dim, rank);
}

Value median_of_all(const Value& x, bool ignore_nan) {
  if (x.numel() == 0) return scalar(kNaN, x.dtype());
  return median(flatten(x), 0, ignore_nan)[0];
}

LOWER("median")(Value x) { return median_of_all(x, false); };
LOWER("nanmedian")(Value x) { return median_of_all(x, true); };
LOWER("median.dim")(Value x, Dim dim) { return median(x, dim, false); };
LOWER("nanmedian.dim")(Value x, Dim dim) { return median(x, dim, true); };

// For each element, the last position up to its own at which `holds`.
Value last_position_where(const Value& holds, int64_t dim) {
  const Value position = positions_along(holds, dim);
  return scan(select(holds, position, 0), scalar(0, position.dtype()), dim, maximum);
}

// The smallest of the most frequent values, and its last position.
LOWER("mode")(Value x, Dim dim) {
  const Values sorted = sorted_with_positions(x, dim);
  const Value previous = concatenate(
      {slice_in_dim(sorted[0], dim, 0, 1), slice_in_dim(sorted[0], dim, 0, x.size(dim) - 1)}, dim);
  const Value position = positions_along(x, dim);
  const Value run = position - last_position_where(sorted[0] != previous, dim);
  const Value longest = run == max(run, {dim}, kKeepDim);
  return picked(sorted, dim, min(select(longest, position, x.size(dim)), {dim}, kKeepDim));
};

Values running_extremum(const Value& x, int64_t dim, const Value& initial, const Combine& combine) {
  const Value best = scan(x, initial, dim, combine);
  return {best, last_position_where((x == best) | is_nan(x), dim)};
}

LOWER("cummax")(Value x, Dim dim) { return running_extremum(x, dim, lowest(x.dtype()), maximum); };
LOWER("cummin")(Value x, Dim dim) { return running_extremum(x, dim, highest(x.dtype()), minimum); };

}  // namespace
}  // namespace podling::ops
