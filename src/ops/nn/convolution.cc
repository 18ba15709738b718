// Convolutions of any rank, plain and transposed, and their gradients.
#include <algorithm>

#include "ops/core/backend.h"

namespace podling::ops {
namespace {

Ints spatial(const Ints& shape) { return {shape.begin() + 2, shape.end()}; }

Ints with_channels_first(int64_t rank) {
  Ints dims = range(rank);
  std::swap(dims[0], dims[1]);
  return dims;
}

// A plain convolution y = conv(x, weight). A transposed one is its gradient with respect to x.
struct Convolution {
  Convolution(const Value& weight, Ints stride, Ints padding, Ints dilation, int64_t groups,
              bool is_transposed)
      : kernel(spatial(weight.shape())),
        stride(per_dim(std::move(stride))),
        padding(per_dim(std::move(padding))),
        dilation(per_dim(std::move(dilation))),
        groups(groups),
        is_transposed(is_transposed) {
    require(groups > 0 && weight.size(0) >= groups && weight.size(0) % groups == 0,
            "the groups do not divide the weight");
    require(std::ranges::min(this->padding) >= 0, "the padding is negative");
  }

  Ints per_dim(Ints values) const {
    if (values.size() == 1) values.resize(kernel.size(), values[0]);
    require(!values.empty() && values.size() == kernel.size(), "expected one entry a dimension");
    return values;
  }

  int64_t reach(size_t i) const { return (kernel[i] - 1) * dilation[i] + 1; }

  Value forward(const Value& x, const Value& weight) const {
    const Ints dims = all_dims(x);
    const Value y = convolution(
        x, weight, {.strides = stride, .low = padding, .high = padding, .dilation = dilation},
        {dims, dims, dims, groups}, product_precision());
    return fastest(ConvolutionCall::kForward, x, weight, y);
  }

  // XLA's own form has checked the shapes, and is dropped if it is not used.
  Value fastest(ConvolutionCall::Part part, const Value& a, const Value& b,
                const Value& by_xla) const {
    if (is_transposed) return by_xla;
    const ConvolutionCall call{part, stride, padding, dilation, groups, by_xla.shape()};
    return own_or_portable([&] { return backend().convolution(call, a, b); },
                           [&] { return by_xla; });
  }

  Value input_gradient(const Value& dy, const Value& weight, const Ints& x_shape) const {
    // [groups * out, in, ...] becomes [out, groups * in, ...].
    const int64_t out = weight.size(0) / groups;
    Value flipped = reshape(weight, concat({groups, out, weight.size(1)}, kernel));
    flipped = reshape(move_dim(flipped, 0, 1), concat({out, groups * weight.size(1)}, kernel));
    flipped = reverse(flipped, spatial(all_dims(weight)));

    Window window{.dilation = dilation, .base_dilation = stride};
    for (size_t i = 0; i < kernel.size(); ++i) {
      window.low.push_back(reach(i) - 1 - padding[i]);
      window.high.push_back(x_shape[i + 2] + padding[i] -
                            ((dy.shape()[i + 2] - 1) * stride[i] + 1));
    }
    const Ints dims = all_dims(dy);
    const Value dx =
        convolution(dy, flipped, window, {dims, with_channels_first(dy.rank()), dims, groups},
                    product_precision());
    return fastest(ConvolutionCall::kInputGradient, dy, weight, dx);
  }

  // The batch is what is summed over, so it plays the part of the features.
  Value weight_gradient(const Value& x, const Value& dy) const {
    Window window{.strides = dilation, .low = padding, .dilation = stride};
    for (size_t i = 0; i < kernel.size(); ++i) {
      window.high.push_back((dy.shape()[i + 2] - 1) * stride[i] + reach(i) - x.shape()[i + 2] -
                            padding[i]);
    }
    const Ints dims = with_channels_first(x.rank());
    const Value dw = convolution(x, dy, window, {dims, dims, dims, 1, groups}, product_precision());
    return fastest(ConvolutionCall::kWeightGradient, x, dy, dw);
  }

  Ints kernel, stride, padding, dilation;
  int64_t groups;
  bool is_transposed;
};

Value operand(const Wide& x) { return backend().product_operand(factor(x)); }

LOWER("convolution _convolution", kLikeAnyInput)
(Wide x, Wide weight, std::optional<Wide> bias, Ints stride, Ints padding, Ints dilation,
 bool transposed, Ints output_padding, int64_t groups) {
  require(x.narrow == weight.narrow && (!bias || bias->narrow == x.narrow), "the dtypes differ");
  require(x.rank() == weight.rank() && x.rank() > 2, "the ranks differ");
  const Convolution conv(weight, stride, padding, dilation, groups, transposed);
  Value y;
  if (transposed) {
    output_padding = conv.per_dim(output_padding);
    Ints shape = {x.size(0), weight.size(1) * groups};
    for (size_t i = 0; i < conv.kernel.size(); ++i) {
      require(
          output_padding[i] >= 0 && output_padding[i] < std::max(conv.stride[i], conv.dilation[i]),
          "the output padding is out of range");
      shape.push_back((x.shape()[i + 2] - 1) * conv.stride[i] - 2 * conv.padding[i] +
                      conv.reach(i) + output_padding[i]);
    }
    y = conv.input_gradient(operand(x), operand(weight), shape);
  } else {
    y = conv.forward(operand(x), operand(weight));
  }
  require(product(spatial(y.shape())) > 0 && y.shape() == result_type().shape,
          "the kernel does not fit the input");
  if (!bias) return y;
  require(bias->shape() == Ints{y.size(1)}, "expected one bias per output channel");
  return y + broadcast_in_dim(operand(*bias), y.shape(), {1});
};

LOWER("convolution_backward", kLikeAnyInput)
(Wide dy, Wide x, Wide weight, Unused /*bias_sizes*/, Ints stride, Ints padding, Ints dilation,
 bool transposed, Unused /*output_padding*/, int64_t groups, Ints wanted) {
  const Convolution conv(weight, stride, padding, dilation, groups, transposed);
  Values gradients(3);
  if (wanted[0] != 0) {
    gradients[0] = transposed ? conv.forward(operand(dy), operand(weight))
                              : conv.input_gradient(operand(dy), operand(weight), x.shape());
    // With output padding smaller than the dilation only, the window fits more often than x is
    // long.
    gradients[0] = slice(gradients[0], Ints(x.rank(), 0), x.shape());
  }
  if (wanted[1] != 0) {
    gradients[1] = transposed ? conv.weight_gradient(operand(dy), operand(x))
                              : conv.weight_gradient(operand(x), operand(dy));
  }
  if (wanted[2] != 0) gradients[2] = sum(dy, other_dims(dy.rank(), {1}));
  return gradients;
};

}  // namespace
}  // namespace podling::ops
