// Moving elements between an image's channels and its positions.
#include "ops/core/lowering.h"
#include "ops/nn/taps.h"

namespace podling::ops {
namespace {

// Views the last dimensions of x, from `first` on, as `sizes`, and permutes those.
Value shuffle(const Value& x, int64_t first, const Ints& sizes, Ints permutation) {
  for (int64_t& dim : permutation) dim += first;
  return transpose(reshape(x, concat(pick(x.shape(), range(first)), sizes)),
                   concat(range(first), permutation));
}

LOWER("pixel_shuffle", kLikeInput)(Value x, int64_t factor) {
  require(factor > 0 && x.rank() >= 3, "expected images and a positive factor");
  return shuffle(x, x.rank() - 3,
                 {x.size(-3) / factor / factor, factor, factor, x.size(-2), x.size(-1)},
                 {0, 3, 1, 4, 2});
};

LOWER("pixel_unshuffle", kLikeInput)(Value x, int64_t factor) {
  require(factor > 0 && x.rank() >= 3, "expected images and a positive factor");
  return shuffle(x, x.rank() - 3,
                 {x.size(-3), x.size(-2) / factor, factor, x.size(-1) / factor, factor},
                 {0, 2, 4, 1, 3});
};

LOWER("channel_shuffle", kLikeInput)(Value x, int64_t groups) {
  require(groups > 0 && x.rank() > 2 && x.size(1) % groups == 0, "the groups do not divide");
  return move_dim(reshape(x, spliced(x.shape(), 1, {groups, x.size(1) / groups})), 1, 2);
};

// Copies each of the kernel's positions in turn from every patch. Padding has no tap.
Taps patch_taps(int64_t size, int64_t kernel, int64_t dilation, int64_t padding, int64_t stride) {
  const Window window{{kernel}, {stride}, {padding}, {padding}, {dilation}};
  const int64_t patches = window.positions({size})[0];
  require(padding >= 0 && patches > 0, "the kernel does not fit");
  Taps taps{size, std::vector<std::vector<Tap>>(kernel * patches)};
  for (const int64_t i : range(kernel * patches)) {
    const int64_t input = i / patches * dilation + i % patches * stride - padding;
    if (input >= 0 && input < size) taps.outputs[i] = {{input}};
  }
  return taps;
}

LOWER("im2col", kContiguous)(Value x, Ints kernel, Ints dilation, Ints padding, Ints stride) {
  require(!is_integer(x.dtype()), "integers are not supported");
  const int64_t first = x.rank() - 2;
  Ints sizes;
  for (const int64_t i : {0, 1}) {
    x = apply_taps(x, first + i,
                   patch_taps(x.size(first + i), kernel[i], dilation[i], padding[i], stride[i]));
    sizes = concat(sizes, {kernel[i], x.size(first + i) / kernel[i]});
  }
  return shuffle(x, first, sizes, {0, 2, 1, 3});
};

LOWER("col2im", kContiguous)
(Wide columns, Ints size, Ints kernel, Ints dilation, Ints padding, Ints stride) {
  require(!is_integer(columns.dtype()), "integers are not supported");
  const Taps down = patch_taps(size[0], kernel[0], dilation[0], padding[0], stride[0]).transposed();
  const Taps across =
      patch_taps(size[1], kernel[1], dilation[1], padding[1], stride[1]).transposed();
  const int64_t first = columns.rank() - 1;
  const Ints planes = pick(result_type().shape, range(first));
  const Value patches = shuffle(
      reshape(columns, concat(planes, {down.inputs * across.inputs})), first,
      {kernel[0], kernel[1], down.inputs / kernel[0], across.inputs / kernel[1]}, {0, 2, 1, 3});
  const Value spread = reshape(patches, concat(planes, {down.inputs, across.inputs}));
  return apply_taps(apply_taps(spread, first, down), first + 1, across);
};

}  // namespace
}  // namespace podling::ops
