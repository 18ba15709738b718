// Max and average pooling over the last two or three dimensions, and their gradients.
#include <algorithm>

#include "ops/indexing/indices.h"
#include "ops/nn/taps.h"

namespace podling::ops {
namespace {

Ints last_dims(const Value& x, int64_t count) {
  require(x.rank() == count + 1 || x.rank() == count + 2, "expected channels and at most a batch");
  require(product(pick(x.shape(), other_dims(x.rank(), range(x.rank() - count)))) > 0,
          "there is nothing to pool");
  return other_dims(x.rank(), range(x.rank() - count));
}

// The window that makes `pooled` from x. Its far padding is whatever that takes, which covers
// ceil_mode.
Window window_over(const Value& x, const Ints& pooled, int64_t count, const Ints& kernel,
                   const Ints& stride, const Ints& padding, const Ints& dilation = {1}) {
  const auto per_dim = [&](Ints values, int64_t neutral) {
    if (values.size() == 1) values.resize(count, values[0]);
    require(std::ssize(values) == count, "expected one entry a dimension");
    return concat(Ints(x.rank() - count, neutral), values);
  };
  Window w{.sizes = per_dim(kernel, 1),
           .strides = per_dim(stride.empty() ? kernel : stride, 1),
           .low = per_dim(padding, 0),
           .high = Ints(x.rank(), 0),
           .dilation = per_dim(dilation, 1)};
  for (const int64_t i : last_dims(x, count)) {
    require(w.low[i] >= 0 && w.low[i] <= w.sizes[i] / 2 && pooled.at(i) > 0, "bad padding");
    const int64_t end = (pooled[i] - 1) * w.strides[i] + (w.sizes[i] - 1) * w.dilation[i] + 1;
    w.high[i] = std::max<int64_t>(end - w.low[i] - x.size(i), 0);
  }
  require(w.positions(x.shape()) == pooled, "the window does not give the expected shape");
  return w;
}

// Output i covers the inputs that overlap its equal share of the dimension.
Taps adaptive_taps(int64_t inputs, int64_t outputs) {
  Taps taps{inputs, std::vector<std::vector<Tap>>(outputs)};
  for (int64_t i = 0; i < outputs; ++i) {
    const int64_t start = i * inputs / outputs;
    const int64_t end = ((i + 1) * inputs + outputs - 1) / outputs;
    for (int64_t j = start; j < end; ++j) {
      taps.outputs[i].push_back({j, 1 / static_cast<double>(end - start)});
    }
  }
  return taps;
}

// ---- Maxima. An index counts the elements of one channel in row-major order.

Value flatten_last(const Value& x, int64_t count) {
  const Ints kept = range(x.rank() - count);
  return reshape(
      x, concat(pick(x.shape(), kept), {product(pick(x.shape(), other_dims(x.rank(), kept)))}));
}

Values with_indices(const Value& x, int64_t count) {
  const Ints flat = flatten_last(x, count).shape();
  require(flat.back() < INT32_MAX, "a channel is too large for 32-bit indices");
  return {x, reshape(iota(flat, std::ssize(flat) - 1, kI32), x.shape())};
}

Values no_maximum(const Value& x) { return {lowest(x.dtype()), highest(kI32)}; }

// The CPU picks the first of equal maxima, but the last NaN.
Values larger(const Values& a, const Values& b) {
  const Value later = b[1] > a[1];
  const Value wins =
      (b[0] > a[0]) | ((b[0] == a[0]) & ~later) | (is_nan(b[0]) & (later | ~is_nan(a[0])));
  return {select(wins, b[0], a[0]), select(wins, b[1], a[1])};
}

template <int64_t kCount>
Values max_pool(Value x, Ints kernel, Ints stride, Ints padding, Ints dilation) {
  require(x.dtype() != kBool, "booleans cannot be pooled");
  const Window w = window_over(x, result_type().shape, kCount, kernel, stride, padding, dilation);
  // Two reductions, so that the slower one is dropped when nothing reads the indices.
  return {reduce_window(x, lowest(x.dtype()), w, maximum),
          reduce_window(with_indices(x, kCount), no_maximum(x), w, larger)[1]};
}

Value place(const Value& values, const Value& indices, const Ints& shape, int64_t count,
            const Combine& combine) {
  require(indices.type == Type{kI64, values.shape()}, "expected one int64 index per element");
  const Value zeros = flatten_last(full(shape, 0, values.dtype()), count);
  return reshape(scatter_along(zeros, zeros.rank() - 1, flatten_last(indices, count),
                               flatten_last(values, count), combine),
                 shape);
}

template <int64_t kCount>
Value gradient_at(Wide grad, Value x, Value indices) {
  return place(grad, indices, x.shape(), kCount, std::plus<>());
}

// Each element asks the few windows that cover it whether they chose it. A scatter would run one
// element at a time on a TPU, and select_and_scatter breaks ties in an order of its own.
template <int64_t kCount>
Value max_pool_backward(Wide grad, Wide x, Ints kernel, Ints stride, Ints padding, Ints dilation,
                        Unused /*ceil_mode*/, Value indices) {
  constexpr int64_t kMostOverlaps = 32;
  require_float(x);
  require(indices.type == Type{kI64, grad.shape()}, "expected one int64 index per element");
  const Window w = window_over(x, grad.shape(), kCount, kernel, stride, padding, dilation);
  Ints overlaps, low, high;
  for (const int64_t i : all_dims(x)) {
    overlaps.push_back((w.sizes[i] - 1) * w.dilation[i] / w.strides[i] + 1);
    low.push_back((overlaps[i] - 1) * w.strides[i] - w.low[i]);
    high.push_back(x.size(i) + w.low[i] - grad.size(i) * w.strides[i]);
  }
  if (product(overlaps) > kMostOverlaps) return gradient_at<kCount>(grad, x, indices);

  const Value offered = pad(repeat_each(grad, w.strides), 0, low, high);
  const Value chosen = pad(repeat_each(convert(indices, kI32), w.strides), -1, low, high);
  const Value own = with_indices(x, kCount)[1];
  Value dx = full_like(x, 0);
  for (int64_t overlap : range(product(overlaps))) {
    Ints starts, limits;
    for (const int64_t i : all_dims(x)) {
      starts.push_back(overlap % overlaps[i] * w.strides[i]);
      limits.push_back(starts[i] + x.size(i));
      overlap /= overlaps[i];
    }
    dx = dx + select(slice(chosen, starts, limits) == own, slice(offered, starts, limits), 0);
  }
  return dx;
}

template <int64_t kCount>
Values adaptive_max_pool(Value x) {
  require_float(x);
  Values best = with_indices(x, kCount);
  for (const int64_t dim : last_dims(x, kCount)) {
    const Taps taps = adaptive_taps(x.size(dim), result_type().shape[dim]);
    for (Value& part : best) part = read_taps(part, dim, taps);
    best = reduce(best, no_maximum(x), {dim + 1}, larger);
  }
  return best;
}

// Each channel spaces its windows evenly, shifted by its own sample and rounded down.
LOWER("fractional_max_pool2d fractional_max_pool3d")
(Value x, Ints kernel, Ints sizes, Value samples) {
  require(x.dtype() == kF32 || x.dtype() == kF64, "windows are placed in half precision");
  require_same_dtype({x, samples});
  const int64_t count = std::ssize(kernel);
  const Ints dims = last_dims(x, count);
  const Ints planes = pick(x.shape(), range(dims[0]));
  require(samples.rank() == 3 && samples.size(1) == planes.back(), "expected a sample per channel");
  samples =
      reshape(slice_in_dim(samples, 0, 0, dims[0] == 2 ? x.size(0) : 1), concat(planes, {count}));

  Values best = with_indices(x, count);
  for (const int64_t i : range(count)) {
    const int64_t dim = dims[i];
    const int64_t room = x.size(dim) - kernel.at(i);
    require(kernel[i] > 0 && sizes.at(i) > 0 && sizes[i] - 1 <= room, "the windows do not fit");
    Ints shape = spliced(best[0].shape(), dim, {sizes[i] * kernel[i]});
    const int64_t column = count == 2 ? 1 - i : i;
    const Value sample =
        broadcast_in_dim(squeeze(slice_in_dim(samples, dims[0], column, column + 1), dims[0]),
                         shape, range(dims[0]));
    const Value window = iota(shape, dim, kI32) / kernel[i];
    const double step =
        static_cast<double>(room) / static_cast<double>(std::max<int64_t>(sizes[i] - 1, 1));
    const Value start =
        convert((convert(window, x.dtype()) + sample) * step, kI32) - convert(sample * step, kI32);
    const Value position =
        select(window == sizes[i] - 1, room, start) + iota(shape, dim, kI32) % kernel[i];
    shape = spliced(shape, dim, {sizes[i], kernel[i]});
    for (Value& part : best) part = reshape(gather_along(part, dim, position), shape);
    best = reduce(best, no_maximum(x), {dim + 1}, larger);
  }
  return best;
};

LOWER("fractional_max_pool2d_backward fractional_max_pool3d_backward")
(Wide grad, Value x, Ints kernel, Unused /*sizes*/, Value indices) {
  return place(grad, indices, x.shape(), std::ssize(kernel), std::plus<>());
};

Value max_unpool(const Value& x, const Value& indices, const Ints& sizes) {
  require_float(x);
  const Ints planes = pick(x.shape(), range(last_dims(x, std::ssize(sizes))[0]));
  assert_all((indices >= 0) & (indices < product(sizes)),
             {DeviceAssert::kRuntimeError,
              format("found an invalid max index for an output of size {}", to_string(sizes))});
  return place(x, indices, concat(planes, sizes), std::ssize(sizes), overwrite);
}

// ---- Averages

// What each window's sum is divided by. Padding that only ceil_mode adds never counts.
Value divisor(const Value& x, const Ints& pooled, const Window& w, int64_t count,
              bool count_padding, const std::optional<Scalar>& chosen) {
  if (chosen) {
    const auto is_divisor = [](double it) { return it != 0; };
    return checked(*chosen, is_divisor, "divisor must be not zero, but is ").cast(x.dtype());
  }
  Value total = scalar(1, x.dtype());
  for (const int64_t dim : last_dims(x, count)) {
    const int64_t margin = count_padding ? w.low[dim] : 0;
    const Value start = iota(pooled, dim, kI32) * w.strides[dim] - w.low[dim];
    const Value covered =
        minimum(start + w.sizes[dim], x.size(dim) + margin) - maximum(start, -margin);
    total = total * convert(covered, x.dtype());
  }
  return total;
}

Value window_sums(const Value& x, const Window& window) {
  return reduce_window(x, scalar(0, x.dtype()), window, std::plus<>());
}

template <int64_t kCount>
Value avg_pool(Wide x, Ints kernel, Ints stride, Ints padding, Unused /*ceil_mode*/,
               bool count_padding, std::optional<Scalar> chosen) {
  require(is_float(x.dtype()) || x.dtype() == kI64, "expected floats or int64");
  require(kCount == 2 || math_dtype(x.narrow) == x.narrow, "the CPU has no such half kernel");
  const Ints& pooled = result_type().shape;
  const Window w = window_over(x, pooled, kCount, kernel, stride, padding);
  return window_sums(x, w) / divisor(x, pooled, w, kCount, count_padding, chosen);
}

template <int64_t kCount>
Value avg_pool_backward(Wide grad, Wide x, Ints kernel, Ints stride, Ints padding,
                        Unused /*ceil_mode*/, bool count_padding, std::optional<Scalar> chosen) {
  const Window w = window_over(x, grad.shape(), kCount, kernel, stride, padding);
  const Value share = grad / divisor(x, grad.shape(), w, kCount, count_padding, chosen);
  Ints low, high, gaps;
  for (const int64_t i : all_dims(x)) {
    low.push_back(w.sizes[i] - 1 - w.low[i]);
    high.push_back(x.size(i) + w.low[i] - ((grad.size(i) - 1) * w.strides[i] + 1));
    gaps.push_back(w.strides[i] - 1);
  }
  return window_sums(pad(share, 0, low, high, gaps), {.sizes = w.sizes});
}

template <int64_t kCount>
Value adaptive_avg_pool(Wide x) {
  require_float(x);
  Value y = x;
  for (const int64_t dim : last_dims(x, kCount)) {
    y = apply_taps(y, dim, adaptive_taps(x.size(dim), result_type().shape[dim]));
  }
  return y;
}

template <int64_t kCount>
Value adaptive_avg_pool_backward(Wide grad, Value x) {
  Value dx = grad;
  for (const int64_t dim : last_dims(x, kCount)) {
    dx = apply_taps(dx, dim, adaptive_taps(x.size(dim), grad.size(dim)).transposed());
  }
  return dx;
}

LOWER_AS(max_pool<2>, "max_pool2d_with_indices");
LOWER_AS(max_pool<3>, "max_pool3d_with_indices");
LOWER_AS(max_pool_backward<2>, "max_pool2d_with_indices_backward");
LOWER_AS(max_pool_backward<3>, "max_pool3d_with_indices_backward");
LOWER_AS(adaptive_max_pool<2>, "adaptive_max_pool2d", kLikeInput);
LOWER_AS(adaptive_max_pool<3>, "adaptive_max_pool3d");
LOWER_AS(gradient_at<2>, "adaptive_max_pool2d_backward");
LOWER_AS(gradient_at<3>, "adaptive_max_pool3d_backward");
LOWER_AS(avg_pool<2>, "avg_pool2d");
LOWER_AS(avg_pool<3>, "avg_pool3d");
LOWER_AS(avg_pool_backward<2>, "avg_pool2d_backward");
LOWER_AS(avg_pool_backward<3>, "avg_pool3d_backward");
LOWER_AS(adaptive_avg_pool<2>, "_adaptive_avg_pool2d", kLikeInput);
LOWER_AS(adaptive_avg_pool<3>, "_adaptive_avg_pool3d");
LOWER_AS(adaptive_avg_pool_backward<2>, "_adaptive_avg_pool2d_backward");
LOWER_AS(adaptive_avg_pool_backward<3>, "_adaptive_avg_pool3d_backward");
LOWER_AS(max_unpool, "max_unpool2d", kLikeInput);
LOWER_AS(max_unpool, "max_unpool3d");

}  // namespace
}  // namespace podling::ops
