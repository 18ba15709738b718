// Reductions over consecutive runs of a dimension, whose lengths are a tensor.
#include "ops/indexing/indices.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

class Segments {
 public:
  Segments(const Value& data, const std::optional<Value>& lengths,
           const std::optional<Value>& offsets, int64_t axis)
      : axis_(axis < 0 ? axis + data.rank() : axis), shape_(data.shape()) {
    require_float(data);
    require(lengths.has_value() != offsets.has_value(), "expected either lengths or offsets");
    const Value& given = lengths ? *lengths : *offsets;
    require_index_dtype(given);
    require(axis_ >= 0 && axis_ == given.rank() - 1 && axis_ < data.rank(),
            "the axis must be the segments' last dimension");
    const Value edges =
        offsets
            ? given
            : concatenate({sum(given, {axis_}, kKeepDim) * 0, running_sum(given, axis_)}, axis_);
    const int64_t count = edges.size(axis_) - 1;
    const int64_t size = data.size(axis_);
    const Value sizes =
        slice_in_dim(edges, axis_, 1, count + 1) - slice_in_dim(edges, axis_, 0, count);
    const DeviceAssert assertion{DeviceAssert::kRuntimeError,
                                 format("the segments must lie in order among {} elements", size)};
    assert_all(sizes >= 0, assertion);
    assert_all((edges >= 0) & (edges <= size), assertion);

    // Elements outside every segment get a number that scatters drop.
    const Value none = full(pick(data.shape(), all_dims(given)), 0, given.dtype());
    const Value marks = scatter_along(none, axis_, edges, scalar(1, given.dtype()), std::plus<>());
    id_ = broadcast_in_dim(running_sum(marks, axis_) - 1, shape_, all_dims(given));
    inside = (id_ >= 0) & (id_ < count);
    shape_[axis_] = count;
    length = convert(broadcast_in_dim(sizes, shape_, all_dims(given)), data.dtype());
  }

  Value reduce(const Value& x, const Value& initial, const Combine& combine) const {
    return scatter_along(broadcast(initial, shape_), axis_, id_, x, combine);
  }
  Value count(const Value& holds) const {
    return reduce(convert(holds, kI32), scalar(0, kI32), std::plus<>());
  }
  // Each element's copy of its segment's value.
  Value spread(const Value& x) const { return gather_along(x, axis_, id_); }

  Value inside;  // for each element
  Value length;  // for each segment

 private:
  int64_t axis_;
  Ints shape_;
  Value id_;
};

Value first_term(const std::optional<Scalar>& initial, const Value& identity) {
  return initial ? initial->as(identity.dtype()) : identity;
}

LOWER("segment_reduce", kWithoutMeta)
(Wide x, std::string reduction, std::optional<Value> lengths, std::optional<Value> indices,
 std::optional<Value> offsets, int64_t axis, bool unsafe, std::optional<Scalar> initial) {
  require(!indices, "segments cannot be given as indices");
  const Segments segments(x, lengths, offsets, axis);
  if (lengths && !unsafe) {
    assert_all(sum(*lengths, {lengths->rank() - 1}) == x.size(axis),
               {DeviceAssert::kRuntimeError, "the lengths must add up to the size of the axis"});
  }
  const auto fold = [&](const Value& identity, const Combine& combine) {
    return segments.reduce(x, first_term(initial, identity), combine);
  };
  if (reduction == "max") return convert(fold(lowest(x.dtype()), maximum), x.narrow);
  if (reduction == "min") return convert(fold(highest(x.dtype()), minimum), x.narrow);
  if (reduction == "prod")
    return convert(fold(scalar(1, x.dtype()), std::multiplies<>()), x.narrow);
  require(reduction == "sum" || reduction == "mean", "there is no such reduction");
  const Value total = fold(scalar(0, x.dtype()), std::plus<>());
  if (reduction == "sum") return convert(total, x.narrow);
  return convert(total / (initial ? maximum(segments.length, 1) : segments.length), x.narrow);
};

// For each element, the product of the others in its segment.
Value product_of_others(const Segments& segments, const Value& x, const Value& initial) {
  const Value odd = (x == 0) | is_nan(x);
  const Value plain =
      segments.spread(segments.reduce(select(odd, 1, x), initial, std::multiplies<>()));
  const auto among_others = [&](const Value& holds) {
    return segments.spread(segments.count(holds)) > convert(holds, kI32);
  };
  return select(among_others(is_nan(x)), kNaN,
                select(among_others(x == 0), plain * 0, plain / select(odd, 1, x)));
}

LOWER("_segment_reduce_backward", kWithoutMeta)
(Wide grad, Wide result, Wide x, std::string reduction, std::optional<Value> lengths,
 std::optional<Value> offsets, int64_t axis, std::optional<Scalar> initial) {
  const Segments segments(x, lengths, offsets, axis);
  Value each = segments.spread(reduction == "mean" ? grad / segments.length : grad);
  if (reduction == "prod") {
    each = each * product_of_others(segments, x, first_term(initial, scalar(1, x.dtype())));
  } else if (reduction != "sum" && reduction != "mean") {
    const Value chosen = is_nan(x) | (x == segments.spread(result));
    const Value ties = convert(segments.spread(segments.count(chosen)), x.dtype());
    // PyTorch shares a gradient among ties only where it is positive.
    each = select(chosen, select(each > 0, each / ties, each), 0);
  }
  return convert(select(segments.inside, each, 0), x.narrow);
};

}  // namespace
}  // namespace podling::ops
