// x[indices] and x[indices] = values, and the ops that take a mask or a flat index.
#include <algorithm>

#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

using Subscripts = std::vector<std::optional<Value>>;

// The permutation that moves the first `count` dimensions to start at `position`.
Ints leading_dims_at(int64_t position, int64_t count, int64_t rank) {
  Ints order = range(rank);
  std::rotate(order.begin(), order.begin() + count, order.begin() + count + position);
  return order;
}

// Integer subscripts as hlo's gather and scatter take them.
struct Selection {
  Selection(const Value& x, const Subscripts& subscripts) {
    require(std::ssize(subscripts) <= x.rank(), "there are too many indices");
    Ints common;
    for (const int64_t dim : range(std::ssize(subscripts))) {
      if (const auto& index = subscripts[dim]) {
        require_index_dtype(*index);
        dims.push_back(dim);
        indices.push_back(*index);
        common = broadcast_shapes(common, index->shape());
      }
    }
    require(!dims.empty(), "there is no index");
    require(product(common) == 0 || product(pick(x.shape(), dims)) > 0, "a dimension is empty");
    const Ints gathered = concat(common, pick(x.shape(), other_dims(x.rank(), dims)));
    // As in NumPy, neighbouring indices leave their dimensions in place; others put them first.
    const bool adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
    order = leading_dims_at(adjacent ? dims.front() : 0, std::ssize(common), std::ssize(gathered));
    shape = pick(gathered, order);
    if (product(shape) == 0) return;  // PyTorch checks only the indices that it uses
    for (size_t i = 0; i < dims.size(); ++i) indices[i] = wrapped(indices[i], x.size(dims[i]));
  }

  Ints dims;
  Values indices;
  Ints order;  // from gather's dimensions to PyTorch's
  Ints shape;
};

LOWER("index.Tensor")(Value x, Subscripts subscripts) {
  const Selection selection(x, subscripts);
  return transpose(gather(x, selection.dims, selection.indices), selection.order);
};

// The values of x[:, mask] = values, each at the element of x that takes it. The mask begins at
// `dim`. No shape depends on how many elements it selects, so the host need not know.
Value spread(const Value& values, const Value& x, const Value& mask, int64_t dim) {
  const int64_t missing = x.rank() - mask.rank() + 1 - values.rank();
  require(missing >= 0, "the values have too many dimensions");
  const Value rows = reshape(values, concat(Ints(missing, 1), values.shape()));
  const int64_t count = rows.size(dim);
  if (count == 1) {
    const Ints shape = spliced(rows.shape(), dim, Ints(mask.rank(), 1));
    return broadcast(reshape(rows, shape), x.shape());
  }
  assert_all(
      sum(convert(mask, position_dtype(mask.numel())), all_dims(mask)) == count,
      {DeviceAssert::kRuntimeError,
       format("shape mismatch: there are {} values, but the mask selects another number", count)});
  const Value picked = gather(rows, {dim}, {running_count(mask) - 1});
  return broadcast(transpose(picked, leading_dims_at(dim, mask.rank(), x.rank())), x.shape());
}

Value put_where(const Value& x, const Value& mask, int64_t dim, const Value& values,
                const Combine& combine) {
  Ints dims = all_dims(mask);
  for (int64_t& each : dims) each += dim;
  require(!dims.empty() && dims.back() < x.rank() && pick(x.shape(), dims) == mask.shape(),
          "the mask does not have the shape of the dimensions that it indexes");
  return select(broadcast_in_dim(mask, x.shape(), dims), combine(x, spread(values, x, mask, dim)),
                x);
}

Value summable(const Value& x, bool accumulate) {
  return accumulate ? convert(x, math_dtype(x.dtype())) : x;
}

Combine writer(bool accumulate) { return accumulate ? Combine(std::plus<>()) : overwrite; }

LOWER("_index_put_impl_", kWithoutMeta)
(Value self, Subscripts subscripts, Value values, bool accumulate) {
  const auto is_given = [](const std::optional<Value>& index) { return index.has_value(); };
  const auto first = std::ranges::find_if(subscripts, is_given);
  const Value lone = std::ranges::count_if(subscripts, is_given) == 1 ? **first : Value{};
  // Filling through a mask is the one form that converts its value.
  if (lone.dtype() == kBool && !accumulate && values.numel() == 1) {
    values = reshape(values, {});
  } else {
    require_same_dtype({self, values});
  }
  const Value x = summable(self, accumulate);
  values = convert(values, x.dtype());
  if (lone.dtype() == kBool) {
    require(std::ssize(subscripts) <= x.rank(), "there are too many indices");
    return put_where(x, lone, first - subscripts.begin(), values, writer(accumulate));
  }
  const Selection selection(x, subscripts);
  const Value updates = broadcast(values, selection.shape);
  return scatter(x, selection.dims, selection.indices,
                 transpose(updates, inverse_permutation(selection.order)), writer(accumulate));
};

Value flat_index(const Value& index, const Value& x) {
  require(index.dtype() == kI64, "the index must be int64");
  require(x.numel() > 0 || index.numel() == 0, "the tensor is empty");
  return wrapped(index, x.numel());
}

LOWER("take", kWithoutMeta)(Value x, Value index) {
  return gather(flatten(x), {0}, {flat_index(index, x)});
};

LOWER("put_", kWithoutMeta)(Value x, Value index, Value source, bool accumulate) {
  require_same_dtype({x, source});
  return scatter(flatten(summable(x, accumulate)), {0}, {flat_index(index, x)},
                 reshape(summable(source, accumulate), index.shape()), writer(accumulate));
};

LOWER("masked_scatter_", kWithoutMeta)(Value x, Value mask, Value source) {
  require_same_dtype({x, source});
  require(mask.dtype() == kBool, "the mask must be boolean");
  const Value count = running_count(broadcast(mask, x.shape()));
  assert_all(count <= source.numel(),
             {DeviceAssert::kRuntimeError,
              format("the mask selects more elements than the source's {}", source.numel())});
  return select(mask, gather(flatten(source), {0}, {count - 1}), x);
};

// PyTorch's own goes through masked_select, whose size the host would have to read.
LOWER("masked_scatter_backward", kWithoutMeta)(Value grad, Value mask, Ints sizes) {
  const Ints shape = broadcast_shapes(grad.shape(), mask.shape());
  const Value count = flatten(running_count(broadcast(mask, shape)));
  const Value position = segment_of_each(count, product(sizes));
  const Value picked = gather(flatten(broadcast(grad, shape)), {0}, {position});
  return reshape(select(position < count.numel(), picked, 0), sizes);
};

LOWER("nonzero_static", kWithoutMeta)(Value x, int64_t size, Scalar fill) {
  require(size >= 0, "the size is negative");
  if (const auto usual = fill.constant())
    return coordinates_of(convert(x, kBool), size, usual->integer);
  const Value found = coordinates_of(convert(x, kBool), size, -1);
  return select(found < 0, fill.cast(kI64), found);
};

LOWER("repeat_interleave.Tensor", kWithoutMeta)(Value repeats, int64_t output_size) {
  require_index_dtype(repeats);
  require(repeats.rank() == 1 && output_size >= 0, "expected a vector of repeats");
  if (repeats.numel() == 0) return repeats;
  assert_all(repeats >= 0, {DeviceAssert::kRuntimeError, "repeats can not be negative"});
  assert_all(sum(repeats, {0}) == output_size,
             {DeviceAssert::kRuntimeError,
              format("the repeats do not add up to the output_size of {}", output_size)});
  return convert(segment_of_each(running_sum(repeats), output_size), repeats.dtype());
};

}  // namespace
}  // namespace podling::ops
