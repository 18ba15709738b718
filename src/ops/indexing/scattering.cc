// Reading and writing along one dimension: element by element (gather, scatter) or slice by slice
// (index_select, index_add and the like).
#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

// Combines updates into a tensor, at places that are already chosen.
using Scatter = std::function<Value(const Value& x, const Value& updates, const Combine& combine)>;

Value floored_mean(const Value& total, const Value& count) {
  if (!is_integer(total.dtype())) return total / convert(count, total.dtype());
  const Value wide = convert(total, kI64);
  const Value divisor = convert(count, kI64);
  return wide / divisor - convert(wide % divisor < 0, kI64);
}

Value reduce_into(const Scatter& put, const Value& self, const Value& updates,
                  const std::string& reduction, bool include_self = true) {
  require_same_dtype({self, updates});
  const Value x = widened(self);
  const auto fold = [&](const Value& identity, const Combine& combine) {
    return put(include_self ? x : put(x, identity, overwrite), widened(updates), combine);
  };
  if (reduction == "amax") return fold(lowest(x.dtype()), maximum);
  if (reduction == "amin") return fold(highest(x.dtype()), minimum);
  if (reduction == "prod") return fold(scalar(1, x.dtype()), std::multiplies<>());
  Value total = fold(scalar(0, x.dtype()), std::plus<>());
  if (reduction == "sum") return total;
  require(reduction == "mean" && x.dtype() != kBool, "there is no such reduction");
  const Value count =
      put(full(x.shape(), include_self ? 1 : 0, kI32), scalar(1, kI32), std::plus<>());
  return floored_mean(total, maximum(count, 1));
}

// ---- Element by element. The index may be smaller than the other tensors.

Value corner(const Value& x, const Ints& shape) { return slice(x, Ints(x.rank(), 0), shape); }

// The part of x that the index can reach.
Value reachable(const Value& x, int64_t dim, const Value& index) {
  return corner(x, spliced(index.shape(), dim, {x.size(dim)}));
}

LOWER("gather")(Value x, Dim dim, Value index) {
  if (index.numel() == 0) return full(index.shape(), 0, x.dtype());
  return gather_along(reachable(x, dim, index), dim,
                      checked(index, x.size(dim), DeviceAssert::kRuntimeError));
};

Scatter elements_at(const Value& self, int64_t dim, const Value& index) {
  if (index.numel() == 0) return [](const Value& x, const Value&, const Combine&) { return x; };
  checked(index, self.size(dim), DeviceAssert::kRuntimeError);
  return [=](const Value& x, const Value& updates, const Combine& combine) {
    const Value used = updates.rank() == 0 ? updates : corner(updates, index.shape());
    return update_slice(x, scatter_along(reachable(x, dim, index), dim, index, used, combine),
                        Ints(x.rank(), 0));
  };
}

const char* reduction_for(const std::string& operation) {
  require(operation == "add" || operation == "multiply", "there is no such reduction");
  return operation == "add" ? "sum" : "prod";
}

LOWER("scatter.src")(Value x, Dim dim, Value index, Value source) {
  require_same_dtype({x, source});
  return elements_at(x, dim, index)(x, source, overwrite);
};

LOWER("scatter.value")(Value x, Dim dim, Value index, Scalar value) {
  return elements_at(x, dim, index)(x, value.as(x.dtype()), overwrite);
};

LOWER("scatter.reduce")(Value x, Dim dim, Value index, Value source, std::string operation) {
  return reduce_into(elements_at(x, dim, index), x, source, reduction_for(operation));
};

LOWER("scatter.value_reduce")(Value x, Dim dim, Value index, Scalar value, std::string operation) {
  return reduce_into(elements_at(x, dim, index), x, value.as(x.dtype()), reduction_for(operation));
};

LOWER("scatter_add")(Value x, Dim dim, Value index, Value source) {
  return reduce_into(elements_at(x, dim, index), x, source, "sum");
};

LOWER("scatter_reduce.two")
(Value x, Dim dim, Value index, Value source, std::string reduction, bool include_self) {
  return reduce_into(elements_at(x, dim, index), x, source, reduction, include_self);
};

// ---- Slice by slice. The index is a vector.

// An argument's rank before Dim made vectors of 0-d tensors.
int64_t given_rank(size_t argument) {
  const auto* tensor = std::get_if<Tensor>(&Call::current().arguments.at(argument));
  return tensor != nullptr ? tensor->value.rank() : 0;
}

LOWER("index_select", kContiguous)(Value x, Dim dim, Value index) {
  require(index.rank() == 1, "the index must be a vector");
  require(given_rank(0) > 0 || index.numel() == 1, "a 0-d tensor takes one index");
  require(x.size(dim) > 0 || index.numel() == 0, "the dimension is empty");
  // The CPU's kernels for these two cases raise another type.
  const auto kind =
      dim == 1 || x.numel() == 0 ? DeviceAssert::kRuntimeError : DeviceAssert::kIndexError;
  return move_dim(gather(x, {dim}, {checked(index, x.size(dim), kind)}), 0, dim);
};

Scatter slices_at(int64_t dim, const Value& index) {
  require(index.rank() == 1, "the index must be a vector");
  return [=](const Value& x, const Value& updates, const Combine& combine) {
    if (updates.rank() == 0) return scatter(x, {dim}, {index}, updates, combine);
    require(updates.shape() == spliced(x.shape(), dim, {index.numel()}),
            "expected one slice of the source per index");
    return scatter(x, {dim}, {index}, move_dim(updates, dim, 0), combine);
  };
}

bool is_one(double number) { return number == 1; }

LOWER("index_add", {.layout = Traits::kContiguous, .constant_if = is_one})
(Value x, Dim dim, Value index, Value source, Scalar alpha) {
  require_same_dtype({x, source});
  require(given_rank(0) == given_rank(3), "the source has another rank");
  // The CPU hands these cases to scatter_add, which raises another type.
  const bool as_scatter =
      x.rank() > 1 && (dim == 0 || dim == x.rank() - 1) && alpha.is(1) && index.dtype() == kI64;
  if (as_scatter && source.numel() == 0) return slices_at(dim, index)(x, source, overwrite);
  checked(index, x.size(dim), as_scatter ? DeviceAssert::kRuntimeError : DeviceAssert::kIndexError);
  const Value wide = widened(source);
  const Value terms = alpha.is(1) ? wide : wide * alpha.as(wide.dtype());
  return slices_at(dim, index)(widened(x), terms, std::plus<>());
};

LOWER("index_reduce", kContiguous)
(Value x, Dim dim, Value index, Value source, std::string reduction, bool include_self) {
  require(reduction != "sum" && given_rank(0) == given_rank(3),
          "expected another reduction or rank");
  return reduce_into(slices_at(dim, checked(index, x.size(dim))), x, source, reduction,
                     include_self);
};

LOWER("index_copy", kContiguous)(Value x, Dim dim, Value index, Value source) {
  require_same_dtype({x, source});
  require(index.dtype() == kI64, "the index must be int64");
  return slices_at(dim, checked(index, x.size(dim)))(x, source, overwrite);
};

LOWER("index_fill.int_Scalar index_fill.int_Tensor")(Value x, Dim dim, Value index, Scalar value) {
  require(index.dtype() == kI64 && given_rank(3) == 0, "expected an int64 index and a 0-d value");
  require(is_complex(x.dtype()) || !is_complex(value.dtype()), "the value is complex");
  return slices_at(dim, wrapped(index, x.size(dim)))(x, value.as(x.dtype()), overwrite);
};

}  // namespace
}  // namespace podling::ops
