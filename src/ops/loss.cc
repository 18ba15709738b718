// Losses and their gradients.
#include "ops/lowering.h"

namespace podling::ops {
namespace {

enum Reduction : uint8_t { kNone, kMean, kSum };

Value reduced(const Value& losses, int64_t reduction) {
  if (reduction == kNone) return losses;
  return reduction == kMean ? mean(losses, all_dims(losses)) : sum(losses, all_dims(losses));
}

// Class labels, against scores that have the classes in dimension 1, or 0 if that is the only one.
struct Labels {
  Labels(const Wide& scores, Value target, const std::optional<Wide>& class_weights,
         int64_t ignore_index)
      : dim(scores.rank() > 1 ? 1 : 0) {
    require_float(scores);
    require(target.dtype() == kI64 || (target.dtype() == kU8 && scores.rank() <= 2),
            "labels must be int64");
    const Ints rest = other_dims(scores.rank(), {dim});
    if (scores.rank() == 1) target = reshape(target, {});
    require(target.shape() == pick(scores.shape(), rest), "expected one label per sample");
    const Value label = convert(target, kI64);
    const int64_t classes = scores.size(dim);
    counted = label != ignore_index;
    in_range = (label >= 0) & (label < classes);
    // Comparing with an iota needs no gather or scatter, so it fuses and shards.
    chosen = broadcast_in_dim(select(counted, convert(label, kI32), -1), scores.shape(), rest) ==
             iota(scores.shape(), dim, kI32);
    weights = convert(counted, scores.dtype());
    if (class_weights) {
      require(class_weights->shape() == Ints{classes} && class_weights->narrow == scores.narrow,
              "expected one weight per class");
      weights = select(counted, gather(*class_weights, {0}, {label}), 0);
    }
  }

  int64_t dim;
  Value counted, in_range, weights;  // for each sample
  Value chosen;                      // for each score
};

LOWER("nll_loss_forward nll_loss2d_forward", {.layout = Traits::kContiguous})
(Wide scores, Value target, std::optional<Wide> class_weights, int64_t reduction,
 int64_t ignore_index) {
  const Labels labels(scores, target, class_weights, ignore_index);
  assert_all(labels.in_range | ~labels.counted,
             {Complaint::kIndexError,
              format("a target is out of bounds for {} classes", scores.size(labels.dim))});
  const Value losses = -sum(select(labels.chosen, scores, 0), {labels.dim}) * labels.weights;
  if (reduction == kNone && scores.rank() > 1) return Values{losses, scalar(0, scores.dtype())};
  const Value total = reduced(losses, kSum);
  const Value total_weight = reduced(labels.weights, kSum);
  return Values{reduction == kMean ? total / total_weight : total, total_weight};
};

LOWER("nll_loss_backward nll_loss2d_backward", {.layout = Traits::kContiguous})
(Wide grad, Wide scores, Value target, std::optional<Wide> class_weights, int64_t reduction,
 int64_t ignore_index, Wide total_weight) {
  const Labels labels(scores, target, class_weights, ignore_index);
  const Value each = -(reduction == kMean ? grad / total_weight : grad) * labels.weights;
  return select(labels.chosen, unsqueeze(reshape(each, labels.weights.shape()), labels.dim), 0);
};

Value difference(const Value& x, const Value& target) {
  require(is_float(result_dtype()), "expected floating-point tensors");
  const DType dtype = math_dtype(result_dtype());
  return convert(x, dtype) - convert(target, dtype);
}

LOWER("mse_loss")(Value x, Value target, int64_t reduction) {
  const Value error = difference(x, target);
  return reduced(error * error, reduction);
};

LOWER("mse_loss_backward")(Wide grad, Value x, Value target, int64_t reduction) {
  const double factor = reduction == kMean ? 2 / static_cast<double>(x.numel()) : 2;
  const Value error = difference(x, target);
  return factor * error * convert(grad, error.dtype());
};

}  // namespace
}  // namespace podling::ops
