// Losses and their gradients.
#include "ops/core/lowering.h"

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
         const Value& ignore_index)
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

// The usual ignore_index is no class, and is worth no argument.
constexpr Traits kLabelled{.layout = Traits::kContiguous,
                           .constant_if = [](double ignored) { return ignored == -100; }};

LOWER("nll_loss_forward nll_loss2d_forward", kLabelled)
(Wide scores, Value target, std::optional<Wide> class_weights, int64_t reduction,
 Scalar ignore_index) {
  const Labels labels(scores, target, class_weights, ignore_index.cast(kI64));
  assert_all(labels.in_range | ~labels.counted,
             {DeviceAssert::kIndexError,
              format("a target is out of bounds for {} classes", scores.size(labels.dim))});
  const Value losses = -sum(select(labels.chosen, scores, 0), {labels.dim}) * labels.weights;
  if (reduction == kNone && scores.rank() > 1) return Values{losses, scalar(0, scores.dtype())};
  const Value total = reduced(losses, kSum);
  const Value total_weight = reduced(labels.weights, kSum);
  return Values{reduction == kMean ? total / total_weight : total, total_weight};
};

LOWER("nll_loss_backward nll_loss2d_backward", kLabelled)
(Wide grad, Wide scores, Value target, std::optional<Wide> class_weights, int64_t reduction,
 Scalar ignore_index, Wide total_weight) {
  const Labels labels(scores, target, class_weights, ignore_index.cast(kI64));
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

// The gradient of the input, from `slopes`, that of each loss before it is reduced.
Value unreduced(const Value& grad, const Value& slopes, int64_t reduction) {
  const Value each = slopes * convert(grad, slopes.dtype());
  return reduction == kMean ? each / slopes.numel() : each;
}

LOWER("mse_loss_backward")(Wide grad, Value x, Value target, int64_t reduction) {
  return unreduced(grad, 2 * difference(x, target), reduction);
};

// Quadratic up to `width`, then linear with a slope of 1.
Value smooth_l1(const Value& error, const Value& width) {
  return select(abs(error) < width, 0.5 * error * error / width, abs(error) - 0.5 * width);
}

LOWER("smooth_l1_loss")(Value x, Value target, int64_t reduction, Scalar beta) {
  const Value error = difference(x, target);
  const Scalar width = checked(
      beta, [](double it) { return it >= 0; },
      "smooth_l1_loss does not support negative values for beta: ");
  return reduced(smooth_l1(error, width.as(error.dtype())), reduction);
};

LOWER("smooth_l1_loss_backward")(Wide grad, Value x, Value target, int64_t reduction, Scalar beta) {
  const Value error = difference(x, target);
  return unreduced(grad, clamp(error / beta.as(error.dtype()), -1, 1), reduction);
};

LOWER("huber_loss")(Value x, Value target, int64_t reduction, Scalar delta) {
  const Value error = difference(x, target);
  const Scalar positive = checked(
      delta, [](double it) { return it > 0; },
      "huber_loss does not support non-positive values for delta: ");
  const Value width = positive.as(error.dtype());
  return reduced(width * smooth_l1(error, width), reduction);
};

LOWER("huber_loss_backward")(Wide grad, Value x, Value target, int64_t reduction, Scalar delta) {
  const Value error = difference(x, target);
  const Value width = delta.as(error.dtype());
  return unreduced(grad, clamp(error, -width, width), reduction);
};

Value weighted(const Value& x, const std::optional<Wide>& weight) {
  return weight ? x * broadcast(convert(*weight, x.dtype()), x.shape()) : x;
}

LOWER("binary_cross_entropy")(Wide p, Wide target, std::optional<Wide> weight, int64_t reduction) {
  require_float(p);
  require(p.narrow == target.narrow && p.shape() == target.shape(), "the target does not match");
  for (const auto& [role, x] : {std::pair("input", p), std::pair("target", target)}) {
    assert_all((x >= 0) & (x <= 1), {DeviceAssert::kRuntimeError,
                                     format("all elements of {} should be between 0 and 1", role)});
  }
  constexpr double kLowestLog = -100;
  const Value losses =
      (target - 1) * maximum(log1p(-p), kLowestLog) - target * maximum(log(p), kLowestLog);
  return reduced(weighted(losses, weight), reduction);
};

LOWER("binary_cross_entropy_backward")
(Wide grad, Wide p, Wide target, std::optional<Wide> weight, int64_t reduction) {
  return unreduced(grad, weighted((p - target) / maximum((1 - p) * p, 1e-12), weight), reduction);
};

// ---- Margin losses: each class that is not a label pays for coming within a margin of one.

Value as_rows(const Value& x) {
  require(x.rank() <= 2 && (x.rank() == 0 || x.size(-1) > 0), "expected a row of classes a sample");
  return x.rank() == 2 ? x : reshape(x, {1, x.numel()});
}

// The gradient of the scores, from that of each row's loss.
Value unreduced_rows(const Value& grad, const Value& slopes, int64_t reduction, const Wide& x) {
  const Value each = slopes * reshape(grad, {grad.numel(), 1});
  return convert(reshape(reduction == kMean ? each / slopes.size(0) : each, x.shape()), x.narrow);
}

struct Margins {
  Margins(const Wide& x, const Value& target, int64_t power, const Scalar& margin,
          const std::optional<Wide>& class_weights)
      : scores{as_rows(x), x.narrow},
        labels(scores, reshape(target, {scores.size(0)}), class_weights, scalar(-1, kI64)) {
    require(target.dtype() == kI64 && target.rank() <= 1, "expected a vector of int64 labels");
    require(power == 1 || power == 2, "p must be 1 or 2");
    assert_all(labels.in_range, {DeviceAssert::kRuntimeError, "target out of range"});
    const Value excess =
        margin.as(x.dtype()) - sum(select(labels.chosen, scores, 0), {1}, kKeepDim) + scores;
    violation = select((excess > 0) & ~labels.chosen, excess, 0);
    weights = unsqueeze(labels.weights, 1) / scores.size(1);
  }

  Wide scores;
  Labels labels;
  Value violation, weights;
};

LOWER("multi_margin_loss")
(Wide x, Value target, double power, Scalar margin, std::optional<Wide> class_weights,
 int64_t reduction) {
  const Margins m(x, target, static_cast<int64_t>(power), margin, class_weights);
  const Value losses = power < 2 ? m.violation : m.violation * m.violation;
  return reduced(sum(losses * m.weights, {1}), reduction);
};

LOWER("multi_margin_loss_backward")
(Wide grad, Wide x, Value target, double power, Scalar margin, std::optional<Wide> class_weights,
 int64_t reduction) {
  const Margins m(x, target, static_cast<int64_t>(power), margin, class_weights);
  const Value slopes =
      m.weights * (power < 2 ? convert(m.violation > 0, x.dtype()) : 2 * m.violation);
  const Value both = select(m.labels.chosen, -sum(slopes, {1}, kKeepDim), slopes);
  return unreduced_rows(grad, both, reduction, x);
};

// A sample's labels are those before its first -1.
struct LabelSets {
  LabelSets(const Wide& x, const Value& target) {
    require_float(x);
    require(target.type == Type{kI64, x.shape()}, "expected int64 labels in the input's shape");
    const Value scores = as_rows(x);
    const Value label = as_rows(target);
    assert_all((label >= -1) & (label < scores.size(1)),
               {DeviceAssert::kRuntimeError, "target is out of range"});
    const Value position = iota(label.shape(), 1, kI32);
    const Value listed = position < min(select(label < 0, position, label.size(1)), {1}, kKeepDim);
    counts = scatter_along(full_like(scores, 0), 1, maximum(label, 0), convert(listed, x.dtype()),
                           std::plus<>());
    const Value excess = 1 - unsqueeze(scores, 2) + unsqueeze(scores, 1);
    violation =
        select((excess > 0) & unsqueeze(counts > 0, 2) & unsqueeze(counts == 0, 1), excess, 0);
    weights = unsqueeze(counts, 2) / scores.size(1);
  }

  Value counts;              // how often each class is listed
  Value violation, weights;  // [samples, label, other class]
};

LOWER("multilabel_margin_loss_forward")(Wide x, Value target, int64_t reduction) {
  const LabelSets sets(x, target);
  return Values{reduced(sum(sets.violation * sets.weights, {1, 2}), reduction), sets.counts > 0};
};

LOWER("multilabel_margin_loss_backward")(Wide grad, Wide x, Value target, int64_t reduction) {
  const LabelSets sets(x, target);
  const Value slopes = select(sets.violation > 0, sets.weights, 0);
  return unreduced_rows(grad, sum(slopes, {1}) - sum(slopes, {2}), reduction, x);
};

}  // namespace
}  // namespace podling::ops
