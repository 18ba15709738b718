// Batch, layer, group and weight normalization, and their gradients.
#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

using Optional = std::optional<Wide>;

struct Moments {
  Value mean;
  Value variance;
};

// Two passes: E[x^2] - E[x]^2 cancels when the mean is large.
Moments moments(const Value& x, const Ints& dims) {
  require_float(x);
  const Value center = mean(x, dims, kKeepDim);
  const Value deviation = x - center;
  return {center, mean(deviation * deviation, dims, kKeepDim)};
}

// Over the batch and the pixels. Half types take one pass, which halves the traffic: about the mean
// of the first column, little cancels, and far less than those types can tell.
Moments batch_moments(const Wide& x) {
  const Ints dims = other_dims(x.rank(), {1});
  if (x.narrow == x.dtype() || x.rank() < 4) return moments(x, dims);
  const Value guess = mean(slice_in_dim(x, x.rank() - 1, 0, 1), dims, kKeepDim);
  const Value deviation = x - guess;
  const Value error = mean(deviation, dims, kKeepDim);
  return {guess + error, maximum(mean(deviation * deviation, dims, kKeepDim) - error * error, 0)};
}

// x * scale. XLA copies cheap ops into each of their users, but not a division. With a product,
// every layer of a residual network recomputes all before it, and compiling takes quadratic time.
Value rescale(const Value& x, const Value& scale) { return x / (1 / scale); }

// The gradient of x, given that of normalized = (x - mean(x)) * scale.
Value through_moments(const Value& grad, const Value& normalized, const Value& scale,
                      const Ints& dims) {
  const Value along = normalized * mean(grad * normalized, dims, kKeepDim);
  return rescale(grad - mean(grad, dims, kKeepDim) - along, scale);
}

// The dtype of the statistics: that of the parameters, which may be float32 beside half inputs.
DType parameter_dtype(const Wide& x, std::initializer_list<Optional> parameters) {
  std::optional<DType> dtype;
  for (const Optional& parameter : parameters) {
    if (!parameter) continue;
    require(parameter->narrow == dtype.value_or(parameter->narrow) &&
                (parameter->narrow == x.narrow || parameter->narrow == x.dtype()),
            "the parameters' dtypes do not suit the input");
    dtype = parameter->narrow;
  }
  return dtype.value_or(x.narrow);
}

Value per_channel(const Value& values, const Value& x) {
  require(x.rank() >= 2 && values.numel() == x.size(1), "expected one value per channel");
  return reshape(values, spliced(Ints(x.rank(), 1), 1, {x.size(1)}));
}

Value channel_affine(Value y, const Optional& weight, const Optional& bias) {
  if (weight) y = y * per_channel(*weight, y);
  return bias ? y + per_channel(*bias, y) : y;
}

Values only_wanted(Values gradients, const Ints& wanted) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (wanted[i] == 0) gradients[i] = {};
  }
  return gradients;
}

Values batch_norm(const Wide& x, const Optional& weight, const Optional& bias,
                  const std::optional<InOut>& running_mean, const std::optional<InOut>& running_var,
                  bool training, const Scalar& momentum, const Scalar& eps) {
  require(x.numel() > 0 && running_mean.has_value() == running_var.has_value(), "bad statistics");
  const DType stats = parameter_dtype(x, {weight, bias, running_mean, running_var});
  result_type(1).dtype = result_type(2).dtype = stats;
  if (!training) {
    require_float(x);
    require(running_mean.has_value(), "evaluation needs running statistics");
    const Value scale = rsqrt(per_channel(*running_var, x) + eps.cast(x.dtype()));
    const Value none = full({0}, 0, stats);
    return {channel_affine((x - per_channel(*running_mean, x)) * scale, weight, bias), none, none};
  }

  const auto [center, variance] = batch_moments(x);
  if (running_mean) {
    const Value rate = momentum.as(x.dtype());
    const auto count = static_cast<double>(x.numel()) / static_cast<double>(x.size(1));
    running_mean->assign(rate * center + (1 - rate) * per_channel(*running_mean, x));
    running_var->assign(rate * (variance * (count / (count - 1))) +
                        (1 - rate) * per_channel(*running_var, x));
  }
  const Value scale = rsqrt(variance + eps.cast(x.dtype()));
  return {channel_affine((x - center) * scale, weight, bias), reshape(center, {x.size(1)}),
          reshape(scale, {x.size(1)})};
}

// Nearly every model has one of these, which are not worth an argument for each layer.
bool is_usual_eps(double eps) { return eps == 1e-5 || eps == 1e-6 || eps == 1e-12; }

constexpr Traits kLikeInputWithEps{.layout = Traits::kChannelsLastIfFirst,
                                   .constant_if = is_usual_eps};
constexpr Traits kContiguousWithEps{.layout = Traits::kContiguous, .constant_if = is_usual_eps};

LOWER_AS(batch_norm, "native_batch_norm _native_batch_norm_legit", kLikeInputWithEps);

LOWER("_native_batch_norm_legit.no_stats", kLikeInputWithEps)
(Wide x, Optional weight, Optional bias, bool training, Scalar momentum, Scalar eps) {
  return batch_norm(x, weight, bias, {}, {}, training, momentum, eps);
};

// The last result is cuDNN's workspace.
LOWER("_batch_norm_with_update", kLikeInputWithEps)
(Wide x, Optional weight, Optional bias, InOut running_mean, InOut running_var, Scalar momentum,
 Scalar eps) {
  Values results = batch_norm(x, weight, bias, running_mean, running_var, true, momentum, eps);
  results.push_back(full({0}, 0, kU8));
  return results;
};

LOWER("native_batch_norm_backward batch_norm_backward",
      {.layout = Traits::kChannelsLastIfAny, .constant_if = is_usual_eps})
(Wide grad, Wide x, Optional weight, Optional running_mean, Optional running_var,
 Optional saved_mean, Optional saved_scale, bool training, Scalar eps, Ints wanted) {
  const Ints dims = other_dims(x.rank(), {1});
  const Value center = per_channel((training ? saved_mean : running_mean).value(), x);
  const Value scale = training ? per_channel(saved_scale.value(), x)
                               : rsqrt(per_channel(running_var.value(), x) + eps.cast(x.dtype()));
  const Value normalized = (x - center) * scale;
  const Value gain = weight ? scale * per_channel(*weight, x) : scale;
  const Value dx = training ? through_moments(grad, normalized, gain, dims) : grad * gain;
  return only_wanted({dx, sum(grad * normalized, dims), sum(grad, dims)}, wanted);
};

Ints last_dims(const Value& x, const Ints& shape) {
  const Ints dims = other_dims(x.rank(), range(x.rank() - std::ssize(shape)));
  require(!shape.empty() && pick(x.shape(), dims) == shape, "the normalized shape does not fit");
  return dims;
}

LOWER("native_layer_norm", kContiguousWithEps)
(Wide x, Ints shape, Optional weight, Optional bias, Scalar eps) {
  require(product(shape) > 0, "there is nothing to normalize");
  result_type(1).dtype = result_type(2).dtype = parameter_dtype(x, {weight, bias});
  const auto [center, variance] = moments(x, last_dims(x, shape));
  const Value scale = rsqrt(variance + eps.cast(x.dtype()));
  Value y = rescale(x - center, scale);
  if (weight) y = y * *weight;
  return Values{bias ? y + *bias : y, center, scale};
};

LOWER("native_layer_norm_backward", kContiguous)
(Wide grad, Wide x, Ints shape, Wide center, Wide scale, Optional weight, Unused /*bias*/,
 Ints wanted) {
  const Ints dims = last_dims(x, shape);
  const Ints rows = other_dims(x.rank(), dims);
  const Value normalized = rescale(x - center, scale);
  const Value dx = through_moments(weight ? grad * *weight : grad, normalized, scale, dims);
  return only_wanted({dx, sum(grad * normalized, rows), sum(grad, rows)}, wanted);
};

// [batch, groups, channels of a group, ...].
Value in_groups(const Value& x, int64_t groups) {
  require(x.rank() >= 2 && groups > 0 && x.size(1) % groups == 0, "the groups do not divide");
  return reshape(x, spliced(x.shape(), 1, {groups, x.size(1) / groups}));
}

LOWER("native_group_norm", kLikeInputWithEps)
(Wide x, Optional weight, Optional bias, Unused, Unused, Unused, int64_t groups, Scalar eps) {
  result_type(1).dtype = result_type(2).dtype = parameter_dtype(x, {weight, bias});
  const Value grouped = in_groups(x, groups);
  const auto [center, variance] = moments(grouped, other_dims(grouped.rank(), {0, 1}));
  const Value scale = rsqrt(variance + eps.cast(x.dtype()));
  return Values{channel_affine(reshape((grouped - center) * scale, x.shape()), weight, bias),
                center, scale};
};

LOWER("native_group_norm_backward", kLikeInputWithEps)
(Wide grad, Wide x, Wide center, Wide scale, Optional weight, Unused, Unused, Unused,
 int64_t groups, Ints wanted) {
  const Value grouped = in_groups(x, groups);
  const auto per_group = [&](const Value& v) {
    return broadcast_in_dim(v, grouped.shape(), {0, 1});
  };
  const Value normalized = (grouped - per_group(center)) * per_group(scale);
  const Value dx = through_moments(in_groups(channel_affine(grad, weight, {}), groups), normalized,
                                   per_group(scale), other_dims(grouped.rank(), {0, 1}));
  const Ints dims = other_dims(x.rank(), {1});
  return only_wanted({dx, sum(grad * reshape(normalized, x.shape()), dims), sum(grad, dims)},
                     wanted);
};

// The dimensions that weight normalization sums over, for a gain along the first or last one.
Ints weight_dims(const Wide& v, const Wide& gain, int64_t dim) {
  require_float(v);
  require(
      (dim == 0 || dim == v.rank() - 1) && gain.narrow == v.narrow && gain.numel() == v.size(dim),
      "expected one gain for each index of the first or last dimension");
  return other_dims(v.rank(), {dim});
}

LOWER("_weight_norm_interface", kContiguous)(Wide v, Wide gain, int64_t dim) {
  const Value norm = sqrt(sum(v * v, weight_dims(v, gain, dim), kKeepDim));
  result_type(1).dtype = v.dtype();
  return Values{v * (reshape(gain, norm.shape()) / norm), reshape(norm, gain.shape())};
};

LOWER("_weight_norm_interface_backward", kContiguous)
(Wide grad, Wide v, Wide gain, Wide saved_norm, int64_t dim) {
  const Value along = sum(grad * v, weight_dims(v, gain, dim), kKeepDim);
  const Value norm = reshape(saved_norm, along.shape());
  return Values{reshape(gain, along.shape()) / norm * (grad - v * (along / (norm * norm))),
                along / norm};
};

}  // namespace
}  // namespace podling::ops
