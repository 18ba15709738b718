// Reading images and volumes at coordinates that a tensor gives, and the gradients of both.
#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

enum Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum Padding : uint8_t { kZeros, kBorder, kReflection };

// A function of one coordinate of the grid, and its derivative.
struct Dual {
  Value value;
  Value slope;
};

// Brings a position that is outside the image back in, as the padding says.
Dual confine(Dual position, int64_t size, int64_t padding, bool align_corners) {
  if (padding == kZeros) return position;
  auto [at, slope] = position;
  const int64_t span = align_corners ? size - 1 : size;
  if (padding == kReflection && span > 0) {
    const double mirror = align_corners ? 0 : -0.5;
    const Value phase = abs(at - mirror) % (2 * span);
    slope = select((at < mirror) != (phase > span), -slope, slope);
    at = minimum(phase, 2 * span - phase) + mirror;
  }
  return {select(at > 0, minimum(at, size - 1), 0), select((at > 0) & (at < size - 1), slope, 0)};
}

// The weight of a pixel at `offset` from the one at or before the position, which is `fraction`
// further on. The slope is with respect to the position.
Dual weight_of(const Value& offset, const Value& fraction, int64_t interpolation) {
  const Value distance = abs(offset - fraction);
  const Value direction = select(offset > 0, -1, full_like(distance, 1));
  if (interpolation == kNearest) return {full_like(distance, 1), full_like(distance, 0)};
  if (interpolation == kLinear) return {1 - distance, -direction};
  constexpr double kA = -0.75;
  const Value inner = (offset == 0) | (offset == 1);
  return {select(inner, ((kA + 2) * distance - (kA + 3)) * distance * distance + 1,
                 (((distance - 5) * distance + 8) * distance - 4) * kA),
          direction * select(inner, (3 * (kA + 2) * distance - 2 * (kA + 3)) * distance,
                             ((3 * distance - 10) * distance + 8) * kA)};
}

// The pixels that each point of the grid reads. Members have the shape [batch, points, pixels].
struct Stencil {
  Stencil(const Wide& x, const Wide& grid, int64_t interpolation, int64_t padding,
          bool align_corners) {
    require_float(x);
    const int64_t axes = x.rank() - 2;
    require(x.narrow == grid.narrow && grid.rank() == x.rank() && grid.size(-1) == axes &&
                grid.size(0) == x.size(0) && x.numel() > 0 && x.numel() / x.size(0) < INT32_MAX,
            "the grid does not suit the input");
    require(interpolation >= 0 && interpolation <= kCubic && padding >= 0 && padding <= kReflection,
            "unknown mode");
    const int64_t width = interpolation == kCubic ? 4 : interpolation == kLinear ? 2 : 1;
    const Ints shape = {x.size(0), grid.numel() / x.size(0) / axes, product(Ints(axes, width))};
    const Value points = reshape(grid, {shape[0], shape[1], axes});

    Value digits = iota(shape, 2, kI32);
    Value pixel = full(shape, 0, kI32);
    inside = full(shape, true, kBool);
    int64_t stride = 1;
    for (const int64_t axis : range(axes)) {
      const int64_t size = x.size(-1 - axis);
      const double scale = static_cast<double>(align_corners ? size - 1 : size) / 2;
      const Value given = slice_in_dim(points, 2, axis, axis + 1);
      Dual position{(given + 1) * scale - (align_corners ? 0 : 0.5), full_like(given, scale)};
      // The cubic mode pads the image; the others move the point.
      if (interpolation != kCubic) position = confine(position, size, padding, align_corners);
      const Value base =
          interpolation == kNearest ? round_even(position.value) : floor(position.value);
      const Value offset = convert(digits % width - (width - 1) / 2, x.dtype());
      Value at = base + offset;
      if (interpolation == kCubic) at = confine({at, at}, size, padding, align_corners).value;

      const Dual weight = weight_of(offset, position.value - base, interpolation);
      factors.push_back({weight.value, weight.slope * position.slope});
      inside = inside & (at >= 0) & (at < size);
      pixel = pixel + convert(at, kI32) * stride;
      stride *= size;
      digits = digits / width;
    }
    indices = {iota(shape, 0, kI32), select(inside, pixel, 0)};
    image = reshape(x, {x.size(0), x.size(1), stride});
  }

  // The weights, or their derivative along one axis, with a last dimension for the channels.
  Value weights(std::optional<size_t> derived = std::nullopt) const {
    Value total = scalar(1, image.dtype());
    for (size_t axis = 0; axis < factors.size(); ++axis) {
      total = total * (axis == derived ? factors[axis].slope : factors[axis].value);
    }
    return unsqueeze(total, 3);
  }

  Value masked(const Value& per_channel) const {
    return select(unsqueeze(inside, 3), per_channel, 0);
  }
  Value pixels() const { return masked(gather(image, {0, 2}, indices)); }

  Value image;  // [batch, channels, pixels]
  Values indices;
  Value inside;
  std::vector<Dual> factors;  // of the weights, one for each axis
};

LOWER("grid_sampler_2d grid_sampler_3d", kContiguous)
(Wide x, Wide grid, int64_t interpolation, int64_t padding, bool align_corners) {
  const Stencil stencil(x, grid, interpolation, padding, align_corners);
  return move_dim(sum(stencil.pixels() * stencil.weights(), {2}), 2, 1);
};

LOWER("grid_sampler_2d_backward grid_sampler_3d_backward", kContiguous)
(Wide grad, Wide x, Wide grid, int64_t interpolation, int64_t padding, bool align_corners,
 Ints wanted) {
  const Stencil stencil(x, grid, interpolation, padding, align_corners);
  const Value dy =
      unsqueeze(move_dim(reshape(grad, {x.size(0), x.size(1), stencil.inside.size(1)}), 1, 2), 2);
  const Value dx = scatter(full_like(stencil.image, 0), {0, 2}, stencil.indices,
                           stencil.masked(dy * stencil.weights()), std::plus<>());
  const Value per_pixel = sum(dy * stencil.pixels(), {3}, kKeepDim);
  Values dgrid;
  for (size_t axis = 0; axis < stencil.factors.size(); ++axis) {
    dgrid.push_back(sum(per_pixel * stencil.weights(axis), {2}));
  }
  return Values{wanted[0] != 0 ? dx : Value{}, concatenate(dgrid, 2)};
};

}  // namespace
}  // namespace podling::ops
