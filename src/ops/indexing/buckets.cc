// For rows that are held in a bucket, whose count is known only at run time.
#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

// Zeros, ones and infinities are constants. No count is one of them.
constexpr Traits kPadding{.without_meta = true, .constant_if = [](double it) { return !(it > 1); }};

// The first `count` rows, followed up to `capacity` by `fill` or else by copies of the last.
LOWER("pad_rows", kPadding)
(Value x, Dim dim, Scalar count, int64_t capacity, std::optional<Scalar> fill) {
  const Ints none(x.rank());
  x = pad(x, 0, none, spliced(none, dim, {capacity - x.size(dim)}));
  const Value position = positions_along(x, dim);
  const Value rows = count.cast(position.dtype());
  return select(position < rows, x,
                fill ? fill->as(x.dtype()) : dynamic_slice_in_dim(x, dim, rows - 1, 1));
};

// Indices into `count` rows, as ones that mean the same in their bucket.
LOWER("checked_rows", kWithoutMeta)(Value index, Scalar count, bool wraps,
                                    bool raises_index_error) {
  require_index_dtype(index);
  const Value rows = count.cast(index.dtype());
  if (wraps) index = select(index < 0, index + rows, index);
  assert_all((index >= 0) & (index < rows),
             {raises_index_error ? DeviceAssert::kIndexError : DeviceAssert::kRuntimeError,
              "an index is out of bounds for the rows that a mask or a list has selected"});
  return index;
};

}  // namespace
}  // namespace podling::ops
