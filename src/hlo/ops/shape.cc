#include <algorithm>

#include "hlo/ops/ops.h"
#include "hlo/ops/slice_starts.h"

namespace podling::hlo {
namespace {

void require_dim(const Value& x, int64_t dim, int64_t extra = 0) {
  require(dim >= 0 && dim < x.rank() + extra, "a tensor of rank {} has no dimension {}", x.rank(),
          dim);
}

void require_rank(const Value& x, std::initializer_list<size_t> lengths) {
  for (const size_t length : lengths) {
    require(length == x.shape().size(), "expected {} entries, got {}", x.rank(), length);
  }
}

void require_window_fits(const Value& x, const Values& starts, const Ints& sizes) {
  require_rank(x, {starts.size(), sizes.size()});
  for (const int64_t dim : all_dims(x)) {
    require(sizes[dim] <= x.size(dim), "{} does not fit in {}", to_string(sizes),
            to_string(x.shape()));
  }
}

Values starts_at(const Value& x, int64_t dim, const Value& start) {
  Values starts(x.rank(), scalar(0, start.dtype()));
  starts.at(dim) = start;
  return starts;
}

}  // namespace

Value reshape(const Value& x, const Ints& shape) {
  if (x.shape() == shape) return x;
  require(x.numel() == product(shape), "cannot reshape {} to {}", to_string(x.shape()),
          to_string(shape));
  return emit({.name = "stablehlo.reshape", .form = Form::kReshape}, {x}, {x.dtype(), shape});
}

Value transpose(const Value& x, const Ints& permutation) {
  if (permutation == all_dims(x)) return x;
  require(std::ranges::is_permutation(permutation, all_dims(x)),
          "{} does not permute {} dimensions", to_string(permutation), x.rank());
  return emit({"stablehlo.transpose",
               "permutation = " + array_attribute(permutation),
               Form::kTranspose,
               {{all_dims(x)}, {permutation}}},
              {x}, {x.dtype(), pick(x.shape(), permutation)});
}

Value move_dim(const Value& x, int64_t from, int64_t to) {
  require_dim(x, from);
  require_dim(x, to);
  Ints permutation = other_dims(x.rank(), {from});
  permutation.insert(permutation.begin() + to, from);
  return transpose(x, permutation);
}

Value unsqueeze(const Value& x, int64_t dim) {
  require_dim(x, dim, 1);
  Ints shape = x.shape();
  shape.insert(shape.begin() + dim, 1);
  return reshape(x, shape);
}

Value squeeze(const Value& x, int64_t dim) {
  require_dim(x, dim);
  return reshape(x, pick(x.shape(), other_dims(x.rank(), {dim})));
}

Value broadcast_in_dim(const Value& x, const Ints& shape, const Ints& dims) {
  if (x.shape() == shape && dims == all_dims(x)) return x;
  require_rank(x, {dims.size()});
  for (const int64_t i : all_dims(x)) {
    if (dims[i] < 0 || dims[i] >= std::ssize(shape) ||
        (x.size(i) != 1 && x.size(i) != shape[dims[i]])) {
      fail("cannot broadcast {} to {}", to_string(x.shape()), to_string(shape));
    }
  }
  Ints factors = dims;
  for (const int64_t i : all_dims(x)) {
    if (x.size(i) == 1) factors[i] = Rule::kWhole;
  }
  return emit({"stablehlo.broadcast_in_dim",
               "broadcast_dimensions = " + array_attribute(dims),
               Form::kBroadcast,
               {{factors}, {range(std::ssize(shape))}}},
              {x}, {x.dtype(), shape});
}

Value broadcast(const Value& x, const Ints& shape) {
  Ints dims = all_dims(x);
  for (int64_t& dim : dims) dim += std::ssize(shape) - x.rank();
  return broadcast_in_dim(x, shape, dims);
}

Value slice(const Value& x, const Ints& starts, const Ints& limits, Ints steps) {
  if (steps.empty()) steps.assign(x.rank(), 1);
  require_rank(x, {starts.size(), limits.size(), steps.size()});
  Ints shape;
  for (const int64_t i : all_dims(x)) {
    require(0 <= starts[i] && starts[i] <= limits[i] && limits[i] <= x.size(i) && steps[i] > 0,
            "cannot slice {}:{}:{} from a size of {}", starts[i], limits[i], steps[i], x.size(i));
    shape.push_back((limits[i] - starts[i] + steps[i] - 1) / steps[i]);
  }
  if (shape == x.shape()) return x;
  Operation operation{
      "stablehlo.slice",
      format("start_indices = {}, limit_indices = {}, strides = {}", array_attribute(starts),
             array_attribute(limits), array_attribute(steps))};
  if (product(steps) == 1) operation.detail = SliceStarts{starts};
  return emit(std::move(operation), {x}, {x.dtype(), shape});
}

Value slice_in_dim(const Value& x, int64_t dim, int64_t start, int64_t limit, int64_t step) {
  require_dim(x, dim);
  return slice(x, spliced(Ints(x.rank(), 0), dim, {start}), spliced(x.shape(), dim, {limit}),
               spliced(Ints(x.rank(), 1), dim, {step}));
}

Value dynamic_slice(const Value& x, const Values& starts, const Ints& sizes) {
  require_window_fits(x, starts, sizes);
  Values operands = {x};
  operands.insert(operands.end(), starts.begin(), starts.end());
  return emit({.name = "stablehlo.dynamic_slice",
               .attributes = "slice_sizes = " + array_attribute(sizes),
               .detail = SliceStarts()},
              operands, {x.dtype(), sizes});
}

Value update_slice(const Value& x, const Value& update, const Values& starts) {
  require_window_fits(x, starts, update.shape());
  Values operands = {x, Operand(update).as(x.dtype())};
  if (update.shape() == x.shape()) return update;
  operands.insert(operands.end(), starts.begin(), starts.end());
  return emit({"stablehlo.dynamic_update_slice", "", Form::kUpdateSlice}, operands, x.type);
}

Value update_slice(const Value& x, const Value& update, const Ints& starts) {
  const DType dtype = x.numel() > INT32_MAX ? kI64 : kI32;
  Values values;
  for (const int64_t start : starts) values.push_back(scalar(start, dtype));
  return update_slice(x, update, values);
}

Value dynamic_slice_in_dim(const Value& x, int64_t dim, const Value& start, int64_t size) {
  return dynamic_slice(x, starts_at(x, dim, start), spliced(x.shape(), dim, {size}));
}

Value update_slice_in_dim(const Value& x, int64_t dim, const Value& start, const Value& update) {
  return update_slice(x, update, starts_at(x, dim, start));
}

Value pad(const Value& x, const Operand& fill, const Ints& low, const Ints& high, Ints interior) {
  const Ints none(x.rank(), 0);
  if (interior.empty()) interior = none;
  require_rank(x, {low.size(), high.size(), interior.size()});
  if (low == none && high == none && interior == none) return x;
  Ints shape;
  Ints spread_and_shifted;  // its detail, for passes/spmd/safeguards.h
  for (const int64_t i : all_dims(x)) {
    if (interior[i] != 0 && low[i] != 0) spread_and_shifted.push_back(i);
    const int64_t gaps = std::max<int64_t>(x.size(i) - 1, 0);
    shape.push_back(low[i] + x.size(i) + gaps * interior[i] + high[i]);
    require(shape.back() >= 0, "the padding crops more than the tensor holds");
  }
  const std::string attributes =
      format("edge_padding_low = {}, edge_padding_high = {}, interior_padding = {}",
             array_attribute(low), array_attribute(high), array_attribute(interior));
  return emit({"stablehlo.pad",
               attributes,
               fill.is_zero() ? Form::kOther : Form::kPadded,
               {},
               spread_and_shifted},
              {x, fill.as(x.dtype())}, {x.dtype(), shape});
}

Value repeat_each(const Value& x, const Ints& times) {
  Ints split, kept, merged;
  for (const int64_t i : all_dims(x)) {
    kept.push_back(std::ssize(split));
    split.push_back(x.size(i));
    if (times[i] > 1) split.push_back(times[i]);
    merged.push_back(x.size(i) * times[i]);
  }
  return reshape(broadcast_in_dim(x, split, kept), merged);
}

Value concatenate(const Values& parts, int64_t dim) {
  require(!parts.empty(), "there is nothing to concatenate");
  require_dim(parts[0], dim);
  if (parts.size() == 1) return parts[0];
  Type type = parts[0].type;
  int64_t total = 0;
  for (const Value& part : parts) {
    require_dim(part, dim);
    type.shape[dim] = part.size(dim);
    require(part.type == type, "cannot concatenate {} and {}", to_string(parts[0].type),
            to_string(part.type));
    total += part.size(dim);
  }
  type.shape[dim] = total;
  return emit({"stablehlo.concatenate", format("dimension = {} : i64", dim)}, parts, type);
}

Value reverse(const Value& x, const Ints& dims) {
  for (const int64_t dim : dims) require_dim(x, dim);
  if (dims.empty()) return x;
  return emit({"stablehlo.reverse", "dimensions = " + array_attribute(dims)}, {x}, x.type);
}

}  // namespace podling::hlo
