// Sums, extrema and the like over dimensions.
#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

// As PyTorch reduces: in the result's dtype, widened.
Value summand(const Value& x) { return widened(convert(x, result_dtype())); }

LOWER("sum")(Value x) { return sum(summand(x), all_dims(x)); };
LOWER("sum.dim_IntList")(Value x, Dims dims) { return sum(summand(x), dims); };
LOWER("prod")(Value x) { return prod(summand(x), all_dims(x)); };
LOWER("prod.dim_int")(Value x, Dim dim) { return prod(summand(x), {dim}); };
LOWER("mean")(Value x) { return mean(summand(x), all_dims(x)); };
LOWER("mean.dim")(Value x, Dims dims) { return mean(summand(x), dims); };

LOWER("nansum")(Value x, Dims dims) { return sum(summand(select(is_nan(x), 0, x)), dims); };

LOWER("count_nonzero.dim_IntList")(Value x, Dims dims) {
  return sum(convert(x != 0, position_dtype(x.numel())), dims);
};

Value extremum(const Value& x, const Ints& dims, bool largest, bool keep_dims = false) {
  require(product(pick(x.shape(), dims)) > 0, "an extremum needs elements");
  return largest ? max(x, dims, keep_dims) : min(x, dims, keep_dims);
}

LOWER("amax")(Value x, Dims dims) { return extremum(x, dims, true); };
LOWER("amin")(Value x, Dims dims) { return extremum(x, dims, false); };
LOWER("max")(Value x) { return extremum(x, all_dims(x), true); };
LOWER("min")(Value x) { return extremum(x, all_dims(x), false); };

LOWER("aminmax")(Value x, Dims dims) {
  return Values{extremum(x, dims, false), extremum(x, dims, true)};
};

// The extremum and its first position. NaN beats every number.
Values find_extremum(const Value& x, int64_t dim, bool largest) {
  const DType index = position_dtype(x.size(dim));
  const Value best = extremum(x, {dim}, largest, kKeepDim);
  const Value hits = (x == best) | is_nan(x);
  return {best, min(select(hits, iota(x.shape(), dim, index), highest(index)), {dim})};
}

Value position_of_extremum(const Value& x, const std::optional<Dim>& dim, bool largest) {
  require(x.dtype() != kBool, "booleans have no argmax");
  if (!dim || x.rank() == 0) return find_extremum(flatten(x), 0, largest)[1];
  return find_extremum(x, *dim, largest)[1];
}

LOWER("max.dim")(Value x, Dim dim) { return find_extremum(x, dim, true); };
LOWER("min.dim")(Value x, Dim dim) { return find_extremum(x, dim, false); };
LOWER("argmax")(Value x, std::optional<Dim> dim) { return position_of_extremum(x, dim, true); };
LOWER("argmin")(Value x, std::optional<Dim> dim) { return position_of_extremum(x, dim, false); };

LOWER("any")(Value x) { return max(convert(x, kBool), all_dims(x)); };
LOWER("all")(Value x) { return min(convert(x, kBool), all_dims(x)); };

// For these two an empty list means no dimension.
Ints listed(const Dims& dims) {
  const auto* list = std::get_if<List>(&Call::current().arguments.at(1));
  return list != nullptr && list->empty() ? Ints{} : Ints(dims);
}

LOWER("any.dim any.dims")(Value x, Dims dims) { return max(convert(x, kBool), listed(dims)); };
LOWER("all.dim all.dims")(Value x, Dims dims) { return min(convert(x, kBool), listed(dims)); };

LOWER("cumsum")(Value x, Dim dim) { return running_sum(summand(x), dim); };

LOWER("cumprod")(Value x, Dim dim) {
  const Value terms = summand(x);
  return scan(terms, scalar(1, terms.dtype()), dim, std::multiplies<>());
};

}  // namespace
}  // namespace podling::ops
