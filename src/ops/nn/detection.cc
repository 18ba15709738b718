// Non-maximum suppression and RoIAlign. Only the first `count` boxes are real.
#include <cmath>

#include "ops/indexing/indices.h"
#include "ops/indexing/sorting.h"

namespace podling::ops {
namespace {

Value column(const Value& rows, int64_t index) { return slice_in_dim(rows, 1, index, index + 1); }

// [a, b]: the intersection over the union.
Value overlaps(const Value& a, const Value& b) {
  const auto across = [&](int64_t index) { return reshape(column(b, index), {1, b.size(0)}); };
  const auto shared = [&](int64_t low) {
    return maximum(
        minimum(column(a, low + 2), across(low + 2)) - maximum(column(a, low), across(low)), 0);
  };
  const Value both = shared(0) * shared(1);
  return both / ((column(a, 2) - column(a, 0)) * (column(a, 3) - column(a, 1)) +
                 (across(2) - across(0)) * (across(3) - across(1)) - both);
}

// A box stays unless one that stays `suppresses` it. Each round settles at least one more.
Value survivors(const Value& candidates, const Value& suppresses) {
  return while_loop(
      {candidates, scalar(true, kBool)}, [](const Values& state) { return state[1]; },
      [&](const Values& state) {
        const Value next = candidates & ~max(suppresses & unsqueeze(state[0], 1), {0});
        return Values{next, max(next != state[0], {0})};
      })[0];
}

// The CPU compares in float64, which in float32 is to compare with the threshold rounded down.
double rounded_down(double threshold) {
  const auto nearest = static_cast<float>(threshold);
  return nearest > threshold ? std::nextafter(nearest, -INFINITY) : nearest;
}

// The boxes by falling score, and which of those stay. A block at a time meets all the others.
LOWER("nms", kWithoutMeta)(Wide boxes, Wide scores, Scalar count, Scalar threshold) {
  const int64_t size = boxes.size(0);
  const int64_t block = std::min<int64_t>(size, 256);
  const Value real = count.cast(kI32);
  const Value limit =
      (boxes.dtype() == kF64 ? threshold : derive(rounded_down, threshold)).cast(boxes.dtype());
  const Value rank = iota({size}, 0, kI32);
  const Value order = sorted_with_positions(select(rank < real, scores, lowest(scores.dtype())), 0,
                                            /*descending=*/true)[1];
  const Value ranked = gather(boxes, {0}, {order});
  const auto settle = [&](const Value& step, const Values& state) {
    // The last block may overlap the one before, whose boxes settle as they did.
    const Value start = minimum(step * block, size - block);
    const Value own = dynamic_slice_in_dim(ranked, 0, start, block);
    const Value own_rank = iota({block, 1}, 0, kI32) + start;
    const Value kept =
        survivors(dynamic_slice_in_dim(state[0], 0, start, block),
                  (overlaps(own, own) > limit) & (own_rank < reshape(own_rank, {block})));
    const Value suppresses = (overlaps(own, ranked) > limit) & (own_rank < rank);
    return Values{state[0] & ~max(suppresses & unsqueeze(kept, 1), {0})};
  };
  return Values{convert(order, kI64),
                counted_loop((real + (block - 1)) / block, {rank < real}, settle)[0]};
};

// Regions along the rows or the columns of an image. Each is cut into bins, and each bin is the
// mean of `grid` samples.
struct Axis {
  // They lie between the columns `first` and `first + 2` of `rois`.
  Axis(const Value& rois, int64_t first, const Scalar& scale, int64_t bins, int64_t pixels,
       const Scalar& sampling_ratio, bool aligned)
      : bins(bins), pixels(pixels) {
    const Value factor = scale.cast(rois.dtype());
    const Value from = column(rois, first) * factor;
    const Value to = column(rois, first + 2) * factor;
    const Value ratio = sampling_ratio.cast(rois.dtype());
    start = aligned ? from - 0.5 : from;
    const Value length = aligned ? to - 0.5 - start : maximum(to - start, 1);
    bin = length / bins;
    // XLA divides by multiplying with a rounded reciprocal, which can pass an integer.
    const Value nearest = round_even(bin);
    const Value adaptive = nearest + convert(nearest * bins < length, bin.dtype());
    grid = select(ratio > 0, ratio, maximum(adaptive, 0));
  }

  struct Taps {
    Value pixel, weight;  // [regions, bins, 2]
  };

  // For the regions that `pick` selects, of one sample in each bin.
  Taps taps(const std::function<Value(const Value&)>& pick, const Value& sample) const {
    const DType dtype = start.dtype();
    const Value at =
        unsqueeze(pick(start) + iota({1, bins}, 1, dtype) * pick(bin) +
                      (convert(sample, dtype) + 0.5) * pick(bin) / maximum(pick(grid), 1),
                  2);
    const Value inside = clamp(at, 0, pixels - 1);
    const Value share = inside - floor(inside);
    const Value side = iota({1, 1, 2}, 2, kI32);
    return {clamp(convert(floor(inside), kI32) + side, 0, pixels - 1),
            select((at < -1) | (at > pixels), 0, select(side == 0, 1 - share, share))};
  }

  int64_t bins, pixels;
  Value start, bin, grid;  // [regions, 1]
};

class Regions {
 public:
  // `input` is [images, channels, height, width].
  Regions(const Value& rois, const Scalar& scale, const Ints& bins, const Ints& input,
          const Scalar& ratio, bool aligned, const Scalar& count)
      : rows_(rois, 2, scale, bins[0], input[2], ratio, aligned),
        columns_(rois, 1, scale, bins[1], input[3], ratio, aligned),
        count_(count.cast(kI32)) {
    constexpr int64_t kMostElements = 1 << 20;
    constexpr double kMostSamples = 1 << 30;
    chunk_ = std::clamp<int64_t>(kMostElements / (product(bins) * input[1]), 1, rois.size(0));
    const Value real = iota({rois.size(0), 1}, 0, kI32) < count_;
    image_ = checked(convert(select(real, column(rois, 0), 0), kI32), input[0],
                     DeviceAssert::kRuntimeError);
    const Value samples = select(real, rows_.grid * columns_.grid, 0);
    const Value fits = samples * product(bins) < kMostSamples;
    assert_all(fits, {DeviceAssert::kRuntimeError,
                      "the sampling grid is too large; reduce sampling_ratio or the RoI's size"});
    samples_ = convert(select(fits, samples, 0), kI32);
  }

  // One sample of each bin of some regions.
  struct Sample {
    Values pixels;  // the image, row and column
    Value weights;  // [regions, bin row, bin column, 2, 2, 1]
  };

  // The last chunk may start before `unseen`, and then leaves those regions out.
  struct Chunk {
    Value start, unseen;
  };

  // Memory is bounded by taking the regions in chunks, and their samples one by one.
  Value for_each_chunk(const Value& initial,
                       const std::function<Value(const Chunk&, const Value& state)>& body) const {
    const auto each = [&](const Value& step, const Values& state) {
      const Value unseen = step * chunk_;
      return Values{body({minimum(unseen, samples_.size(0) - chunk_), unseen}, state[0])};
    };
    return counted_loop((count_ + (chunk_ - 1)) / chunk_, {initial}, each)[0];
  }

  Value part_of(const Value& x, const Chunk& chunk) const {
    return dynamic_slice_in_dim(x, 0, chunk.start, chunk_);
  }

  Value for_each_sample(
      const Chunk& chunk, const Value& initial,
      const std::function<Value(const Sample&, const Value& state)>& visit) const {
    const auto pick = [&](const Value& x) { return part_of(x, chunk); };
    const Value samples =
        select(iota({chunk_, 1}, 0, kI32) + chunk.start < chunk.unseen, 0, pick(samples_));
    const Value width = maximum(convert(pick(columns_.grid), kI32), 1);
    const Ints shape = {chunk_, rows_.bins, columns_.bins, 2, 2};
    const auto spread = [&](const Value& x, const Ints& dims) {
      return broadcast_in_dim(x, shape, dims);
    };
    const auto each = [&](const Value& sample, const Values& state) {
      const Axis::Taps y = rows_.taps(pick, sample / width);
      const Axis::Taps x = columns_.taps(pick, sample % width);
      const Value weights = spread(y.weight, {0, 1, 3}) * spread(x.weight, {0, 2, 4}) /
                            spread(convert(samples, y.weight.dtype()), {0, 1});
      const Sample taken{
          {spread(pick(image_), {0, 1}), spread(y.pixel, {0, 1, 3}), spread(x.pixel, {0, 2, 4})},
          unsqueeze(select(spread(sample < samples, {0, 1}), weights, 0), 5)};
      return Values{visit(taken, state[0])};
    };
    return counted_loop(max(samples, {0, 1}), {initial}, each)[0];
  }

 private:
  Axis rows_, columns_;
  Value count_;
  Value image_, samples_;  // [regions, 1]
  int64_t chunk_;
};

// A spare sample adds nothing, even where it meets a NaN.
Value weighted(const Value& x, const Value& weights) {
  return select(weights == 0, 0, x * weights);
}

LOWER("roi_align", kWithoutMeta)
(Wide input, Wide rois, Scalar scale, int64_t height, int64_t width, Scalar ratio, bool aligned,
 Scalar count) {
  require(height > 0 && width > 0, "the output size must be positive");
  Value pooled = full({rois.size(0), height, width, input.size(1)}, 0, input.dtype());
  if (input.numel() > 0) {
    const Regions regions(rois, scale, {height, width}, input.shape(), ratio, aligned, count);
    const Value pixels = move_dim(narrowed(input), 1, 3);
    const auto add = [&](const Regions::Sample& it, const Value& total) {
      const Value taps = convert(gather(pixels, {0, 1, 2}, it.pixels), input.dtype());
      return total + sum(weighted(taps, it.weights), {3, 4});
    };
    pooled = regions.for_each_chunk(pooled, [&](const Regions::Chunk& chunk, const Value& all) {
      const Value part = regions.for_each_sample(chunk, regions.part_of(all, chunk), add);
      return update_slice_in_dim(all, 0, chunk.start, part);
    });
  }
  return convert(move_dim(pooled, 3, 1), input.narrow);
};

LOWER("roi_align_backward", kWithoutMeta)
(Wide grad, Wide rois, Scalar scale, int64_t height, int64_t width, int64_t images,
 int64_t channels, int64_t rows, int64_t columns, Scalar ratio, bool aligned, Scalar count) {
  const Ints input = {images, channels, rows, columns};
  require(grad.shape() == Ints{rois.size(0), channels, height, width},
          "the gradient does not have the output's shape");
  if (product(input) == 0) return full(input, 0, grad.narrow);
  const Regions regions(rois, scale, {height, width}, input, ratio, aligned, count);
  const Value zeros = full({images, rows, columns, channels}, 0, grad.dtype());
  const Value pixels = regions.for_each_chunk(zeros, [&](const auto& chunk, const Value& all) {
    const Value bins = unsqueeze(unsqueeze(move_dim(regions.part_of(grad, chunk), 1, 3), 3), 3);
    return regions.for_each_sample(chunk, all, [&](const Regions::Sample& it, const Value& total) {
      return scatter(total, {0, 1, 2}, it.pixels, weighted(bins, it.weights), std::plus<>());
    });
  });
  return convert(move_dim(pixels, 3, 1), grad.narrow);
};

}  // namespace
}  // namespace podling::ops
