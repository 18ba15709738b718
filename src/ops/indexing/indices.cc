#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

void assert_within(const Value& index, int64_t low, int64_t size, DeviceAssert::Kind kind) {
  require_index_dtype(index);
  const Value wide = size > INT32_MAX ? convert(index, kI64) : index;
  assert_all((wide >= low) & (wide < size),
             {kind, format("an index is out of bounds for a dimension of size {}: it must be at "
                           "least {} and less than {}",
                           size, low, size)});
}

}  // namespace

Value positions_along(const Value& x, int64_t dim) {
  return iota(x.shape(), dim, position_dtype(x.size(dim)));
}

void require_index_dtype(const Value& index) {
  require(index.dtype() == kI64 || index.dtype() == kI32, "an index must be int64 or int32, not {}",
          name(index.dtype()));
}

Value checked(const Value& index, int64_t size, DeviceAssert::Kind kind) {
  assert_within(index, 0, size, kind);
  return index;
}

Value wrapped(const Value& index, int64_t size) {
  assert_within(index, -size, size, DeviceAssert::kIndexError);
  const Value position = convert(index, position_dtype(size));
  return select(position < 0, position + size, position);
}

Value flatten(const Value& x) { return reshape(x, {x.numel()}); }

Value running_sum(const Value& x, int64_t dim) {
  return scan(x, scalar(0, x.dtype()), dim, std::plus<>());
}

Value running_count(const Value& mask) {
  return reshape(running_sum(convert(flatten(mask), position_dtype(mask.numel()))), mask.shape());
}

Value occurrences(const Value& index, int64_t size) {
  const DType dtype = position_dtype(index.numel());
  return scatter(full({size}, 0, dtype), {0}, {index}, scalar(1, dtype), std::plus<>());
}

Value segment_of_each(const Value& boundaries, int64_t count) {
  return running_sum(occurrences(boundaries, count));
}

Value coordinates_of(const Value& mask, int64_t count, int64_t fill) {
  if (mask.numel() == 0 || mask.rank() == 0) return full({count, mask.rank()}, fill, kI64);
  // The n-th true element comes after those whose running count is at most n.
  const Value flat = unsqueeze(segment_of_each(flatten(running_count(mask)), count), 1);
  Values columns;
  int64_t stride = mask.numel();
  for (const int64_t size : mask.shape()) {
    stride /= size;
    columns.push_back(flat / stride % size);
  }
  return select(flat < mask.numel(), convert(concatenate(columns, 1), kI64), fill);
}

}  // namespace podling::ops
