// Tables of rows that are looked up by id, singly or in bags.
#include "ops/indexing/indices.h"
#include "ops/linalg/norm.h"

namespace podling::ops {
namespace {

// A padding_idx of -1 is none.
constexpr Traits kPaddingIndex{.without_meta = true,
                               .constant_if = [](double id) { return id < 0; }};

// A value for each row, broadcast along it.
Value per_row(const Value& x) { return unsqueeze(x, x.rank()); }

Value add_rows(int64_t count, const Value& index, const Value& rows) {
  return scatter(full({count, rows.size(-1)}, 0, rows.dtype()), {0}, {index}, rows, std::plus<>());
}

LOWER("embedding", kPaddingIndex)(Value weight, Value ids) {
  require(weight.rank() == 2, "the weight must be a matrix");
  require(weight.size(0) > 0 || ids.numel() == 0, "the weight has no rows");
  return gather(weight, {0}, {checked(ids, weight.size(0))});
};

LOWER("embedding_dense_backward", kPaddingIndex)
(Wide grad, Value ids, int64_t rows, Scalar padding, bool scale_by_frequency) {
  require_index_dtype(ids);
  Value each = reshape(grad, concat(ids.shape(), {grad.size(-1)}));
  if (!padding.constant()) each = select(per_row(ids == padding.cast(ids.dtype())), 0, each);
  Value total = add_rows(rows, ids, each);
  if (scale_by_frequency) {
    total = total / per_row(convert(maximum(occurrences(ids, rows), 1), total.dtype()));
  }
  return convert(total, grad.narrow);
};

LOWER("embedding_renorm_", {.without_meta = true, .constant_if = is_special_order})
(Value weight, Value ids, Scalar max_norm, Scalar p) {
  require_float(weight);
  require(weight.rank() == 2, "the weight must be a matrix");
  const Value index = wrapped(ids, weight.size(0));
  const Value rows = widened(gather(weight, {0}, {index}));
  const Value norm =
      convert(convert(vector_norm(rows, p, {rows.rank() - 1}), weight.dtype()), rows.dtype());
  const Value limit = max_norm.as(rows.dtype());
  const Value scaled = select(norm > limit, rows * (limit / (norm + 1e-7)), rows);
  return scatter(weight, {0}, {index}, convert(scaled, weight.dtype()), overwrite);
};

LOWER("one_hot", kWithoutMeta)(Value labels, int64_t classes) {
  require(labels.dtype() == kI64 && classes > 0, "expected int64 labels and at least one class");
  const Value label = convert(checked(labels, classes, DeviceAssert::kRuntimeError), kI32);
  const Value column = iota(concat(labels.shape(), {classes}), labels.rank(), kI32);
  return convert(per_row(label) == column, kI64);
};

// ---- Bags: `offsets` says where each one begins in a vector of ids.

enum Mode : uint8_t { kSum, kMean, kMax };

void assert_offsets(const Value& offsets, int64_t ids, bool includes_end) {
  const int64_t count = offsets.numel();
  if (count == 0) return;
  const Value ends = pad(slice_in_dim(offsets, 0, 1, count), ids, {0}, {1});
  Value valid = (offsets <= ends) & (slice_in_dim(offsets, 0, 0, 1) == 0);
  if (includes_end) valid = valid & (slice_in_dim(offsets, 0, count - 1, count) == ids);
  assert_all(valid, {DeviceAssert::kRuntimeError,
                     format("the offsets must rise from 0 to {} the number of indices, {}",
                            includes_end ? "exactly" : "at most", ids)});
}

// For each bag and column, the largest element and the first id that has it.
Values largest_in_bags(const Value& rows, const Value& ids, const Value& bag, const Value& sizes) {
  const Ints shape = {sizes.numel(), rows.size(1)};
  const Value best = scatter(broadcast(lowest(rows.dtype()), shape), {0}, {bag}, rows, maximum);
  const Value position = positions_along(rows, 0);
  const Value hits = (rows == gather(best, {0}, {bag})) | is_nan(rows);
  const Value first = scatter(full(shape, ids.numel(), position.dtype()), {0}, {bag},
                              select(hits, position, ids.numel()), minimum);
  const Value filled = per_row(sizes > 0);
  return {select(filled, best, 0), select(filled, gather(ids, {0}, {first}), 0)};
}

LOWER("_embedding_bag _embedding_bag_forward_only", kPaddingIndex)
(Value weight, Value ids, Value offsets, Unused /*scale_by_frequency*/, int64_t mode,
 Unused /*sparse*/, std::optional<Wide> id_weights, bool includes_end, Scalar padding) {
  require_float(weight);
  require_index_dtype(offsets);
  const int64_t bags = offsets.numel() - (includes_end ? 1 : 0);
  require(weight.rank() == 2 && ids.rank() == 1 && offsets.rank() == 1 && bags >= 0,
          "expected a matrix and two vectors");
  assert_offsets(offsets, ids.numel(), includes_end);
  checked(ids, weight.size(0), DeviceAssert::kRuntimeError);
  Value rows = widened(gather(weight, {0}, {ids}));
  if (id_weights) {
    require(
        mode == kSum && id_weights->narrow == weight.dtype() && id_weights->shape() == ids.shape(),
        "expected one weight per index, and mode 'sum'");
    rows = rows * per_row(*id_weights);
  }
  const Value bag_of_id = segment_of_each(offsets, ids.numel()) - 1;
  // Scatters drop what is sent past the last bag.
  const Value bag = select(ids == padding.cast(ids.dtype()), bags, bag_of_id);
  const Value sizes = occurrences(bag, bags);
  Values pooled = mode == kMax ? largest_in_bags(rows, ids, bag, sizes)
                               : Values{add_rows(bags, bag, rows), sizes};
  if (mode == kMean) pooled[0] = pooled[0] / per_row(convert(maximum(sizes, 1), rows.dtype()));
  const DType index = ids.dtype() == kI64 ? kI64 : offsets.dtype();
  return Values{convert(pooled[0], weight.dtype()), convert(bag_of_id, index),
                convert(sizes, index), convert(pooled[1], index)};
};

LOWER("_embedding_bag_backward", kPaddingIndex)
(Wide grad, Value ids, Unused /*offsets*/, Value bag, Value sizes, Value largest, int64_t rows,
 bool scale_by_frequency, int64_t mode, Unused /*sparse*/, std::optional<Wide> id_weights,
 Scalar padding) {
  require(bag.shape() == ids.shape(), "expected each id's bag");
  require(!scale_by_frequency, "scale_grad_by_freq has no lowering for bags");
  if (mode == kMax) {
    return convert(scatter_along(full({rows, grad.size(1)}, 0, grad.dtype()), 0, largest,
                                 select(per_row(sizes > 0), grad, 0), std::plus<>()),
                   grad.narrow);
  }
  const Value share =
      mode == kMean ? grad / per_row(convert(maximum(sizes, 1), grad.dtype())) : grad;
  Value each = gather(share, {0}, {bag});
  if (id_weights) each = each * per_row(*id_weights);
  return convert(add_rows(rows, ids, select(per_row(ids == padding.cast(ids.dtype())), 0, each)),
                 grad.narrow);
};

LOWER("_embedding_bag_per_sample_weights_backward", kPaddingIndex)
(Wide grad, Wide weight, Value ids, Unused /*offsets*/, Value bag, int64_t mode, Scalar padding) {
  require(mode == kSum && bag.shape() == ids.shape(), "expected mode 'sum' and each id's bag");
  const Value products = sum(gather(grad, {0}, {bag}) * gather(weight, {0}, {ids}), {1});
  return convert(select(ids == padding.cast(ids.dtype()), 0, products), grad.narrow);
};

}  // namespace
}  // namespace podling::ops
