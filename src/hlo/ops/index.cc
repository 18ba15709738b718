#include <algorithm>
#include <array>

#include "hlo/ops/ops.h"

namespace podling::hlo {
namespace {

// Which elements of an operand a gather reads or a scatter writes.
struct Selection {
  Value indices;  // the last dimension runs over `indexed`
  Ints indexed;   // dimensions of the operand that the indices address
  Ints batched;   // dimensions that the operand and the indices share
  Ints shape;     // of the selected elements
  Ints whole;     // dimensions of `shape` that span a whole dimension of the operand
};

// 32 bits wherever they are enough: TPUs emulate 64.
Value as_index(const Value& index, const Value& x) {
  decline_unless(is_integer(index.dtype()), "an index cannot be {}", name(index.dtype()));
  return convert(index, x.numel() > INT32_MAX ? kI64 : kI32);
}

Selection select_dims(const Value& x, const Ints& dims, const Values& indices) {
  require(!dims.empty() && dims.size() == indices.size(), "expected one index per dimension");
  Ints shape;
  for (const Value& index : indices) shape = broadcast_shapes(shape, index.shape());
  const int64_t rank = std::ssize(shape);
  Values columns;
  for (const Value& index : indices) {
    columns.push_back(unsqueeze(broadcast(as_index(index, x), shape), rank));
  }
  shape = concat(shape, pick(x.shape(), other_dims(x.rank(), dims)));
  return {concatenate(columns, rank), dims, {}, shape, other_dims(std::ssize(shape), range(rank))};
}

// Batching dimensions keep the other dimensions' sharding, which explicit iotas would not.
Selection select_along(const Value& x, int64_t dim, const Value& index) {
  const Ints batched = other_dims(x.rank(), {dim});
  require(x.rank() == index.rank() && pick(x.shape(), batched) == pick(index.shape(), batched),
          "an index of {} does not suit {}", to_string(index.shape()), to_string(x.shape()));
  return {unsqueeze(as_index(index, x), index.rank()), {dim}, batched, index.shape(), {}};
}

Ints sorted(Ints dims) {
  std::ranges::sort(dims);
  return dims;
}

// The factors of the operand, the indices and the selected elements.
std::array<Ints, 3> factors_of(const Value& x, const Selection& s) {
  Ints operand(x.rank(), Rule::kWhole);
  for (const int64_t dim : s.batched) operand[dim] = dim;
  const Ints unindexed = other_dims(x.rank(), concat(s.indexed, s.batched));
  for (size_t i = 0; i < unindexed.size(); ++i) operand[unindexed[i]] = s.whole[i];
  return {operand, concat(range(s.indices.rank() - 1), {Rule::kWhole}), range(std::ssize(s.shape))};
}

Value read(const Value& x, const Selection& s) {
  if (x.numel() == 0 || product(s.shape) == 0) return full(s.shape, 0, x.dtype());
  Ints sizes = x.shape();
  for (const int64_t dim : concat(s.indexed, s.batched)) sizes.at(dim) = 1;
  const auto [operand, indices, selected] = factors_of(x, s);
  return emit({"stablehlo.gather",
               format("dimension_numbers = #stablehlo.gather<offset_dims = {0}, "
                      "collapsed_slice_dims = {1}, operand_batching_dims = {2}, "
                      "start_indices_batching_dims = {2}, start_index_map = {3}, "
                      "index_vector_dim = {4}>, slice_sizes = {5}",
                      to_string(s.whole), to_string(sorted(s.indexed)), to_string(s.batched),
                      to_string(s.indexed), s.indices.rank() - 1, array_attribute(sizes)),
               Form::kGather,
               {{operand, indices}, {selected}}},
              {x, s.indices}, {x.dtype(), s.shape});
}

Value write(const Value& x, const Selection& s, const Value& updates, const Combine& combine) {
  const Value elements = broadcast(Operand(updates).as(x.dtype()), s.shape);
  if (x.numel() == 0 || elements.numel() == 0) return x;
  const auto [operand, indices, selected] = factors_of(x, s);
  return Builder::current().emit(
      {"stablehlo.scatter",
       format("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = {0}, "
              "inserted_window_dims = {1}, input_batching_dims = {2}, "
              "scatter_indices_batching_dims = {2}, scatter_dims_to_operand_dims = {3}, "
              "index_vector_dim = {4}>",
              to_string(s.whole), to_string(sorted(s.indexed)), to_string(s.batched),
              to_string(s.indexed), s.indices.rank() - 1),
       Form::kScatter,
       {{operand, indices, selected}, {operand}}},
      {x, s.indices, elements}, {x.type}, {combiner(x, combine)})[0];
}

}  // namespace

Value gather(const Value& x, const Ints& dims, const Values& indices) {
  return read(x, select_dims(x, dims, indices));
}

Value scatter(const Value& x, const Ints& dims, const Values& indices, const Value& updates,
              const Combine& combine) {
  return write(x, select_dims(x, dims, indices), updates, combine);
}

Value gather_along(const Value& x, int64_t dim, const Value& index) {
  return read(x, select_along(x, dim, index));
}

Value scatter_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                    const Combine& combine) {
  return write(x, select_along(x, dim, index), updates, combine);
}

Values sort(const Values& xs, int64_t dim,
            const std::function<Value(const Values&, const Values&)>& before) {
  require(dim >= 0 && dim < xs.at(0).rank(), "sort: there is no dimension {}", dim);
  Region comparator;
  for (const Value& x : xs) {
    require(x.shape() == xs[0].shape(), "sort: the operands differ in shape");
    comparator.parameters.insert(comparator.parameters.end(), 2, {x.dtype(), {}});
  }
  comparator.body = [&](const Values& pairs) {
    Values left;
    Values right;
    for (size_t i = 0; i < pairs.size(); ++i) (i % 2 == 0 ? left : right).push_back(pairs[i]);
    return Values{before(left, right)};
  };
  return Builder::current().emit(
      {"stablehlo.sort", format("dimension = {} : i64, is_stable = true", dim)}, xs, types_of(xs),
      {comparator});
}

Value top_k(const Value& x, int64_t k) {
  require(x.rank() > 0 && k >= 0 && k <= x.size(-1), "cannot take the top {} of {}", k,
          to_string(x.shape()));
  const Ints shape = spliced(x.shape(), x.rank() - 1, {k});
  return Builder::current().emit({"chlo.top_k", format("k = {} : i64", k)}, {x},
                                 {{x.dtype(), shape}, {kI32, shape}})[1];
}

}  // namespace podling::hlo
