// Interpolation to another size, and its gradient. Every mode is separable.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "ops/core/lowering.h"
#include "ops/nn/taps.h"

namespace podling::ops {
namespace {

// One dimension of a resizing.
struct Axis {
  Axis(int64_t inputs, int64_t outputs, std::optional<double> scale, bool align_corners,
       DType dtype)
      : inputs(inputs), outputs(outputs), align_corners(align_corners), dtype(dtype) {
    require(inputs > 0 && outputs > 0, "the sizes must be positive");
    const auto ratio = [](int64_t a, int64_t b) {
      return b > 0 ? static_cast<double>(a) / static_cast<double>(b) : 0;
    };
    step = rounded(align_corners ? ratio(inputs - 1, outputs - 1)
                   : scale > 0   ? 1 / *scale
                                 : ratio(inputs, outputs));
  }

  // The CPU locates pixels in the precision of the data, which shows in large images.
  double rounded(double x) const { return dtype == kF64 ? x : static_cast<float>(x); }
  double source(double output) const {
    return rounded(align_corners ? step * output : step * (output + 0.5) - 0.5);
  }
  int64_t clamped(double input) const {
    return std::clamp<int64_t>(static_cast<int64_t>(std::floor(input)), 0, inputs - 1);
  }
  // Some of the CPU's kernels, chosen by layout and size, ignore the scale at these ratios.
  void require_exact_if(int64_t ratio) const {
    require(outputs != ratio * inputs || inputs == 1 || step * static_cast<double>(ratio) == 1,
            "the scale factor is not that of the sizes");
  }

  int64_t inputs, outputs;
  bool align_corners;
  DType dtype;
  double step;  // inputs per output
};

// The taps of one output.
using Mode = std::vector<Tap> (*)(const Axis&, double output);

std::vector<Tap> nearest(const Axis& axis, double output) {
  axis.require_exact_if(1);
  axis.require_exact_if(2);
  return {{axis.clamped(static_cast<float>(static_cast<float>(axis.step) * output))}};
}

std::vector<Tap> nearest_exact(const Axis& axis, double output) {
  return {{axis.clamped(static_cast<float>(static_cast<float>(axis.step) * (output + 0.5)))}};
}

std::vector<Tap> linear(const Axis& axis, double output) {
  if (axis.inputs == axis.outputs) return {{axis.clamped(output)}};
  const double source = std::max(axis.source(output), 0.0);
  const double fraction = source - std::floor(source);
  return {{axis.clamped(source), 1 - fraction}, {axis.clamped(source + 1), fraction}};
}

// Keys, "Cubic convolution interpolation for digital image processing".
double keys(double distance, double a) {
  if (distance < 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * a : 0;
}

std::vector<Tap> cubic(const Axis& axis, double output) {
  axis.require_exact_if(1);
  const double source = axis.source(output);
  std::vector<Tap> taps;
  for (const double offset : {-1, 0, 1, 2}) {
    const double input = std::floor(source) + offset;
    taps.push_back({axis.clamped(input), keys(std::abs(input - source), -0.75)});
  }
  return taps;
}

double triangle(double distance) { return std::max(1 - distance, 0.0); }
double catmull_rom(double distance) { return keys(distance, -0.5); }

double lanczos(double distance) {
  const double angle = std::numbers::pi * distance;
  if (distance == 0) return 1;
  return distance < 3 ? 3 * std::sin(angle) * std::sin(angle / 3) / (angle * angle) : 0;
}

// When shrinking, the filter is stretched so that every input counts.
template <double (*kFilter)(double), int kRadius>
std::vector<Tap> antialiased(const Axis& axis, double output) {
  axis.require_exact_if(1);
  const double stretch = std::max(axis.step, 1.0);
  const double center = axis.rounded(axis.step * (output + 0.5)) - 0.5;
  std::vector<Tap> taps;
  double total = 0;
  const int64_t last = axis.clamped(center + kRadius * stretch);
  for (int64_t input = axis.clamped(center - kRadius * stretch + 1); input <= last; ++input) {
    taps.push_back({input, kFilter(std::abs(static_cast<double>(input) - center) / stretch)});
    total += taps.back().weight;
  }
  for (Tap& tap : taps) tap.weight = total != 0 ? tap.weight / total : 0;
  return taps;
}

constexpr bool has_corners(Mode mode) { return mode != nearest && mode != nearest_exact; }

// Takes x from `inputs` to `outputs`, or back for the gradient. Every schema ends in
// align_corners, if the mode has it, and one optional scale for each dimension.
Value resize(Value x, Mode mode, const Ints& inputs, const Ints& outputs, bool backward) {
  require(is_float(x.dtype()) || (x.dtype() == kU8 && !has_corners(mode)), "expected floats");
  require(x.rank() == std::ssize(outputs) + 2 && x.size(1) > 0, "expected a batch of channels");
  const auto scales = Call::current().arguments.begin() + (backward ? 3 : 2) + has_corners(mode);
  const bool align_corners = has_corners(mode) && detail::Parameter<bool>::get(scales[-1], false);
  for (int64_t i = std::ssize(outputs) - 1; i >= 0; --i) {
    const Axis axis(inputs.at(i + 2), outputs[i],
                    detail::Parameter<std::optional<double>>::get(scales[i], false), align_corners,
                    x.dtype());
    Taps taps{axis.inputs};
    for (const int64_t output : range(axis.outputs)) {
      taps.outputs.push_back(mode(axis, static_cast<double>(output)));
    }
    x = apply_taps(x, i + 2, backward ? taps.transposed() : taps);
  }
  return x;
}

// Lowers each of these ops, and its gradient.
template <Mode kMode>
bool add_mode(std::initializer_list<std::string> names) {
  for (const std::string& name : names) {
    const std::string gradient = name + "_backward";
    LOWER(name.c_str(), kLikeInput)(Wide x, Ints outputs) {
      return resize(x, kMode, x.shape(), outputs, /*backward=*/false);
    };
    LOWER(gradient.c_str())(Wide grad, Ints outputs, Ints inputs) {
      return resize(grad, kMode, inputs, outputs, /*backward=*/true);
    };
  }
  return true;
}

[[maybe_unused]] const bool are_registered =
    add_mode<nearest>({"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"}) &&
    add_mode<nearest_exact>(
        {"_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"}) &&
    add_mode<linear>({"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}) &&
    add_mode<cubic>({"upsample_bicubic2d"}) &&
    add_mode<antialiased<triangle, 1>>({"_upsample_bilinear2d_aa"}) &&
    add_mode<antialiased<catmull_rom, 2>>({"_upsample_bicubic2d_aa"}) &&
    add_mode<antialiased<lanczos, 3>>({"_upsample_lanczos2d_aa"});

}  // namespace
}  // namespace podling::ops
