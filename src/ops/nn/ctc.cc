// Connectionist temporal classification, with the lengths known only at run time.
#include <limits>

#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

constexpr Traits kBlank{.without_meta = true,
                        .constant_if = [](double blank) { return blank == 0; }};
constexpr double kNever = -std::numeric_limits<double>::infinity();

Value base_for(const Value& largest) { return select(largest == kNever, 0, largest); }

Value log_sum(const Value& a, const Value& b, const Value& c) {
  const Value base = base_for(maximum(maximum(a, b), c));
  return log(exp(a - base) + exp(b - base) + exp(c - base)) + base;
}

// Each state's value in the state `by` further on.
Value shifted(const Value& x, int64_t by, const Operand& fill) {
  const int64_t moved = std::clamp(by, -x.size(1), x.size(1));
  return pad(x, fill, {0, moved}, {0, -moved});
}

// A sample's states are its labels, with a blank before, between and after them.
struct Lattice {
  Lattice(const Wide& log_probs, const Value& targets, const Value& input_lengths,
          const Value& target_lengths, const Scalar& blank_label) {
    require(log_probs.narrow == kF32 || log_probs.narrow == kF64, "expected float32 or float64");
    require(log_probs.rank() == 3 && log_probs.numel() > 0 && targets.numel() > 0,
            "expected [frames, batch, classes], and labels");
    const int64_t batch = log_probs.size(1);
    require(input_lengths.numel() == batch && target_lengths.numel() == batch,
            "expected two lengths for each sample");
    require(targets.rank() == 1 || (targets.rank() == 2 && targets.size(0) == batch),
            "expected a row of labels for each sample, or all in one");
    require_index_dtype(targets);
    const auto in_range = [classes = static_cast<double>(log_probs.size(2))](double label) {
      require(label >= 0 && label < classes, "blank must be in label range");
      return label;
    };
    const Value blank = derive(in_range, blank_label).cast(targets.dtype());
    frames = convert(reshape(input_lengths, {batch, 1}), kI32);
    const Value count = convert(reshape(target_lengths, {batch, 1}), kI32);
    assert_all((frames >= 0) & (frames <= log_probs.size(0)),
               {DeviceAssert::kRuntimeError,
                format("Expected input_lengths to have value at most {}", log_probs.size(0))});

    // A sample with more labels than frames has no path, whichever they are.
    const int64_t most = std::min(targets.size(-1), log_probs.size(0));
    const Value state = iota({batch, 2 * most + 1}, 1, kI32);
    last = 2 * count;
    const Value exists = state <= last;
    Value position = state / 2;
    Value fits = count <= targets.size(-1);
    if (targets.rank() == 1) {
      position = position + running_sum(count) - count;
      fits = sum(count, {0, 1}) == targets.size(0);
    }
    assert_all(fits & (count >= 0),
               {DeviceAssert::kRuntimeError, "the target_lengths do not fit the targets"});
    const Value given =
        targets.rank() == 1 ? gather(targets, {0}, {position}) : gather_along(targets, 1, position);
    labels = checked(select(exists & (state % 2 == 1), given, blank), log_probs.size(2),
                     DeviceAssert::kRuntimeError);
    may_skip = labels != shifted(labels, 2, blank);
    const Ints each = {log_probs.size(0), batch, state.size(1)};
    scores = select(exists, gather_along(log_probs, 2, broadcast(labels, each)), kNever);
  }

  Value state() const { return iota(labels.shape(), 1, kI32); }

  // [frames, batch, states]: the log probability of the paths up to each frame, or of those from it
  // on. Beyond a sample's frames it means nothing. To keep their digits, each frame's largest is
  // subtracted, and the second result is the sum of those.
  Values paths(bool is_forward) const {
    const int64_t count = scores.size(0);
    const int64_t way = is_forward ? 1 : -1;
    const Value start = is_forward ? state() == 0 : state() == last;
    const Value none = full(labels.shape(), kNever, scores.dtype());
    const Value skips = is_forward ? may_skip : shifted(may_skip, -2, 0);
    const auto advance = [&](const Value& step, const Values& kept) {
      const Value frame = is_forward ? step : count - 1 - step;
      const Value begins = is_forward ? frame == 0 : frame == frames - 1;
      const Value& before = kept[0];
      const Value reached = log_sum(before, shifted(before, way, kNever),
                                    select(skips, shifted(before, 2 * way, kNever), kNever));
      const Value first = select(start | shifted(start, way, 0), full_like(none, 0), kNever);
      const Value whole =
          select(begins, first, reached) + squeeze(dynamic_slice_in_dim(scores, 0, frame, 1), 0);
      const Value base = base_for(max(whole, {1}, kKeepDim));
      return Values{whole - base,
                    update_slice_in_dim(kept[1], 0, frame, unsqueeze(whole - base, 0)),
                    kept[2] + select(frame < frames, base, 0)};
    };
    const Values initial = {none, full_like(scores, kNever), full(frames.shape(), 0, none.dtype())};
    const Values ended = counted_loop(count, initial, advance);
    return {ended[1], ended[2]};
  }

  Value frames, last;      // [batch, 1]
  Value labels, may_skip;  // [batch, states]
  Value scores;            // [frames, batch, states]
};

LOWER("_ctc_loss.Tensor", kBlank)
(Wide log_probs, Value targets, Value input_lengths, Value target_lengths, Scalar blank) {
  const Lattice it(log_probs, targets, input_lengths, target_lengths, blank);
  const Values paths = it.paths(/*is_forward=*/true);
  const Value& alpha = paths[0];
  const Value at_end =
      max(select(iota(alpha.shape(), 0, kI32) == it.frames - 1, alpha, kNever), {0});
  const auto in_state = [&](const Value& wanted) {
    return max(select(it.state() == wanted, at_end, kNever), {1}, kKeepDim);
  };
  const Value total =
      log_sum(in_state(it.last), in_state(it.last - 1), scalar(kNever, alpha.dtype())) + paths[1];
  return Values{squeeze(select((it.frames == 0) & (it.last == 0), 0, -total), 1),
                transpose(alpha, {1, 0, 2})};
};

// As PyTorch's, it is the gradient of the scores from which log_softmax has made `log_probs`.
LOWER("_ctc_loss_backward.Tensor", kBlank)
(Wide grad, Wide log_probs, Value targets, Value input_lengths, Value target_lengths, Wide losses,
 Wide alpha, Scalar blank, bool zero_infinity) {
  const Lattice it(log_probs, targets, input_lengths, target_lengths, blank);
  const Value both = transpose(alpha, {1, 0, 2}) + it.paths(/*is_forward=*/false)[0];
  // Every path passes one state in each frame.
  const Value through = select(it.scores == kNever, kNever, both - it.scores);
  const Value weights = exp(through - base_for(max(through, {2}, kKeepDim)));
  const Value share = weights / sum(weights, {2}, kKeepDim);
  const Value expected = scatter_along(full_like(log_probs, 0), 2,
                                       broadcast(it.labels, share.shape()), share, std::plus<>());
  const Value is_impossible = unsqueeze(losses, 1) == -kNever;
  const Value slopes = select(is_impossible, NAN, exp(log_probs) - expected) * unsqueeze(grad, 1);
  const Value counts = iota(log_probs.shape(), 0, kI32) < it.frames;
  return select(zero_infinity ? counts & ~is_impossible : counts, slopes, 0);
};

}  // namespace
}  // namespace podling::ops
