// Padding by reflection and replication, and its gradient.
#include <algorithm>

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

enum Mode : uint8_t { kReflect, kReplicate };

// PyTorch lists the margins in pairs, from the last dimension back. A negative one crops, after
// the other side has been padded.
struct Margins {
  Margins(const Value& x, const Ints& padding, size_t pair, Mode mode)
      : dim(x.rank() - 1 - static_cast<int64_t>(pair)),
        size(x.size(dim)),
        low(std::max<int64_t>(padding[2 * pair], 0)),
        high(std::max<int64_t>(padding[2 * pair + 1], 0)),
        crop_low(low - padding[2 * pair]),
        crop_high(high - padding[2 * pair + 1]) {
    require(x.dtype() != kBool && size > 0, "there is nothing to pad with");
    require(mode == kReplicate || std::max(low, high) < size, "the padding exceeds the input");
  }

  int64_t dim, size, low, high, crop_low, crop_high;
};

template <Mode kMode>
Value forward(Value x, Ints padding) {
  for (size_t pair = 0; pair < padding.size() / 2; ++pair) {
    const Margins m(x, padding, pair, kMode);
    const auto margin = [&](int64_t width, int64_t edge, int64_t mirrored) {
      if (kMode == kReflect) {
        return reverse(slice_in_dim(x, m.dim, mirrored, mirrored + width), {m.dim});
      }
      return broadcast(slice_in_dim(x, m.dim, edge, edge + 1), spliced(x.shape(), m.dim, {width}));
    };
    x = concatenate({margin(m.low, 0, 1), x, margin(m.high, m.size - 1, m.size - 1 - m.high)},
                    m.dim);
    x = slice_in_dim(x, m.dim, m.crop_low, x.size(m.dim) - m.crop_high);
  }
  return x;
}

template <Mode kMode>
Value backward(Wide grad, Value x, Ints padding) {
  Value dx = grad;
  for (size_t pair = 0; pair < padding.size() / 2; ++pair) {
    const Margins m(x, padding, pair, kMode);
    const auto at_dim = [&](int64_t width) { return spliced(Ints(x.rank()), m.dim, {width}); };
    const Value whole = pad(dx, 0, at_dim(m.crop_low), at_dim(m.crop_high));
    const auto margin = [&](int64_t start, int64_t width, int64_t edge, int64_t mirrored) {
      Value part = slice_in_dim(whole, m.dim, start, start + width);
      part = kMode == kReflect ? reverse(part, {m.dim}) : sum(part, {m.dim}, kKeepDim);
      const int64_t before = kMode == kReflect ? mirrored : edge;
      return pad(part, 0, at_dim(before), at_dim(m.size - before - part.size(m.dim)));
    };
    dx = slice_in_dim(whole, m.dim, m.low, m.low + m.size) + margin(0, m.low, 0, 1) +
         margin(m.low + m.size, m.high, m.size - 1, m.size - 1 - m.high);
  }
  return dx;
}

LOWER_AS(forward<kReflect>, "reflection_pad1d reflection_pad2d reflection_pad3d", kLikeInput);
LOWER_AS(forward<kReplicate>, "replication_pad1d replication_pad2d replication_pad3d", kLikeInput);
LOWER_AS(backward<kReflect>,
         "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward",
         kLikeAnyInput);
LOWER_AS(backward<kReplicate>,
         "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
         kLikeAnyInput);

}  // namespace
}  // namespace podling::ops
