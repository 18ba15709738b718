// Fused optimizers and gradient scaling. Each call is one op on the tape, however many tensors.
#include <cmath>

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

using InOuts = std::vector<InOut>;
using Optional = std::optional<Value>;

// The numbers of one call. Each becomes one run-time input for each dtype that it is used in.
class Shared {
 public:
  explicit Shared(Scalar number) : number_(std::move(number)) {}

  Value operator()(const Value& like) {
    if (value_.id < 0 || value_.dtype() != like.dtype()) value_ = number_.as(like.dtype());
    return value_;
  }

 private:
  Scalar number_;
  Value value_;
};

Scalar complement(const Scalar& x) {
  return derive([](double value) { return 1 - value; }, x);
}

// What all fused optimizers do around their formula: unscale and negate the gradient, and leave
// everything as it was if an overflow was found.
class Update {
 public:
  Update(const InOuts& params, const InOuts& grads, bool maximize, Optional scale,
         const Optional& found_inf)
      : params_(params), grads_(grads), maximize_(maximize), scale_(std::move(scale)) {
    if (found_inf) skip_ = reshape(*found_inf, {}) == 1;
    require_like_params(grads);
  }

  void require_like_params(const InOuts& tensors) const {
    require(tensors.size() == params_.size(), "the lists differ in length");
    for (size_t i = 0; i < tensors.size(); ++i) {
      require_float(params_[i]);
      require(tensors[i].narrow == params_[i].narrow && tensors[i].shape() == params_[i].shape(),
              "a tensor differs from its parameter in dtype or shape");
    }
  }

  Value gradient(size_t i) const {
    Value grad = grads_[i];
    if (scale_) store(grads_[i], grad = grad / convert(reshape(*scale_, {}), grad.dtype()));
    return maximize_ ? -grad : grad;
  }

  void store(const InOut& tensor, const Value& value) const {
    tensor.assign(skip_ ? select(*skip_, tensor, value) : value);
  }

 private:
  const InOuts& params_;
  const InOuts& grads_;
  bool maximize_;
  Optional scale_;
  Optional skip_;
};

Value step_of(const Values& steps, size_t i, const Value& param) {
  return convert(reshape(steps.at(i), {}), param.dtype());
}

template <bool kDecoupled>
void adam(InOuts params, InOuts grads, InOuts means, InOuts squares, InOuts largest, Values steps,
          Scalar learning_rate, Scalar beta1, Scalar beta2, Scalar weight_decay, Scalar epsilon,
          bool amsgrad, bool maximize, Optional grad_scale, Optional found_inf) {
  const Update update(params, grads, maximize, std::move(grad_scale), found_inf);
  update.require_like_params(means);
  update.require_like_params(squares);
  if (amsgrad) update.require_like_params(largest);
  // 1 - beta^step, in a form that float32 holds without cancellation.
  const auto logarithm = [](double beta) { return std::log(beta); };
  Shared log_beta1(derive(logarithm, beta1)), log_beta2(derive(logarithm, beta2));
  Shared rest1(complement(beta1)), rest2(complement(beta2)), keep2(beta2);
  Shared lr(learning_rate), decay(weight_decay), eps(epsilon);

  for (size_t i = 0; i < params.size(); ++i) {
    Value x = params[i];
    Value grad = update.gradient(i);
    if (kDecoupled) {
      x = x * (1 - lr(x) * decay(x));
    } else {
      grad = select(decay(x) == 0, grad, grad + decay(x) * x);
    }
    const Value mean = means[i] + rest1(x) * (grad - means[i]);
    Value square = keep2(x) * squares[i] + rest2(x) * grad * grad;
    update.store(means[i], mean);
    update.store(squares[i], square);
    if (amsgrad) update.store(largest[i], square = maximum(largest[i], square));

    const Value step = step_of(steps, i, x);
    const Value size = lr(x) / -expm1(step * log_beta1(x));
    const Value divisor = sqrt(square) / sqrt(-expm1(step * log_beta2(x))) + eps(x);
    update.store(params[i], x - size * mean / divisor);
  }
}

LOWER_AS(adam<false>, "_fused_adam_ _fused_adam_.tensor_lr", kWithoutMeta);
LOWER_AS(adam<true>, "_fused_adamw_ _fused_adamw_.tensor_lr", kWithoutMeta);

LOWER("_fused_sgd_ _fused_sgd_.tensor_lr",
      kWithoutMeta)(InOuts params, InOuts grads, InOuts velocities, Scalar weight_decay,
                    Scalar momentum, Scalar learning_rate, Scalar dampening, bool nesterov,
                    bool maximize, bool first_step, Optional grad_scale, Optional found_inf) {
  const Update update(params, grads, maximize, std::move(grad_scale), found_inf);
  if (!velocities.empty()) update.require_like_params(velocities);
  Shared lr(learning_rate), decay(weight_decay), keep(momentum), take(complement(dampening));
  for (size_t i = 0; i < params.size(); ++i) {
    const Value& x = params[i];
    Value grad = update.gradient(i);
    grad = select(decay(x) == 0, grad, grad + decay(x) * x);
    if (!velocities.empty()) {
      const Value velocity = first_step ? grad : keep(x) * velocities[i] + take(x) * grad;
      update.store(velocities[i], velocity);
      grad = nesterov ? grad + keep(x) * velocity : velocity;
    }
    update.store(params[i], x - lr(x) * grad);
  }
};

LOWER("_fused_adagrad_ _fused_adagrad_.tensor_lr",
      kWithoutMeta)(InOuts params, InOuts grads, InOuts sums, Values steps, Scalar learning_rate,
                    Scalar lr_decay, Scalar weight_decay, Scalar epsilon, bool maximize,
                    Optional grad_scale, Optional found_inf) {
  const Update update(params, grads, maximize, std::move(grad_scale), found_inf);
  update.require_like_params(sums);
  Shared lr(learning_rate), slowing(lr_decay), decay(weight_decay), eps(epsilon);
  for (size_t i = 0; i < params.size(); ++i) {
    const Value& x = params[i];
    Value grad = update.gradient(i);
    grad = select(decay(x) == 0, grad, grad + decay(x) * x);
    const Value total = sums[i] + grad * grad;
    const Value size = lr(x) / (1 + (step_of(steps, i, x) - 1) * slowing(x));
    update.store(sums[i], total);
    update.store(params[i], x - size * grad / (sqrt(total) + eps(x)));
  }
};

LOWER("_amp_foreach_non_finite_check_and_unscale_", kWithoutMeta)(InOuts grads, InOut found_inf,
                                                                  Value inverse_scale) {
  require(found_inf.narrow == kF32 && inverse_scale.dtype() == kF32, "expected float32");
  Value finite = scalar(1, kBool);
  for (const InOut& grad : grads) {
    require_float(grad);
    finite = finite & min(is_finite(grad), all_dims(grad));
    grad.assign(grad * convert(reshape(inverse_scale, {}), grad.dtype()));
  }
  found_inf.assign(select(finite, reshape(found_inf, {}), 1));
};

LOWER("_amp_update_scale_", kWithoutMeta)(Value scale, InOut successes, Value found_inf,
                                          Scalar growth, Scalar backoff, Scalar period) {
  require(scale.dtype() == kF32 && found_inf.dtype() == kF32 && successes.dtype() == kI32,
          "expected float32 and an int32 tracker");
  const Value interval = period.as(kI32);
  const Value overflowed = reshape(found_inf, {}) != 0;
  const Value count = reshape(successes, {}) + 1;
  const Value grown = scale * growth.as(kF32);
  successes.assign(select(overflowed | (count == interval), 0, count));
  return select(overflowed, scale * backoff.as(kF32),
                select((count == interval) & is_finite(grown), grown, scale));
};

}  // namespace
}  // namespace podling::ops
