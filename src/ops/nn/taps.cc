#include "ops/nn/taps.h"

#include <algorithm>

namespace podling::ops {
namespace {

int64_t width(const Taps& taps) {
  int64_t most = 1;
  for (const auto& output : taps.outputs) most = std::max<int64_t>(most, std::ssize(output));
  return most;
}

// Whether the positions are 0, 1, ..., count - 1, each equally often.
bool counts_up(const Ints& positions, int64_t count) {
  if (count == 0 || positions.empty() || std::ssize(positions) % count != 0) return false;
  const int64_t repeats = std::ssize(positions) / count;
  return std::ranges::all_of(range(std::ssize(positions)),
                             [&](int64_t i) { return positions[i] == i / repeats; });
}

}  // namespace

Taps Taps::transposed() const {
  Taps result{std::ssize(outputs), std::vector<std::vector<Tap>>(inputs)};
  for (int64_t output = 0; output < result.inputs; ++output) {
    for (const Tap& tap : outputs[output]) {
      result.outputs.at(tap.input).push_back({output, tap.weight});
    }
  }
  return result;
}

Value read_taps(const Value& x, int64_t dim, const Taps& taps) {
  require(x.size(dim) == taps.inputs, "expected a size of {}, got {}", taps.inputs, x.size(dim));
  const int64_t count = width(taps);
  Ints positions;
  for (const auto& output : taps.outputs) {
    for (int64_t k = 0; k < count; ++k) {
      positions.push_back(k < std::ssize(output) ? output[k].input
                                                 : (output.empty() ? 0 : output.back().input));
    }
  }
  Value picked;
  if (counts_up(positions, taps.inputs)) {
    // Whole-number ratios are the common case, and need no gather.
    const int64_t repeats = std::ssize(positions) / taps.inputs;
    picked = broadcast(unsqueeze(x, dim + 1), spliced(x.shape(), dim, {taps.inputs, repeats}));
  } else {
    picked = move_dim(gather(x, {dim}, {literal(positions, kI32)}), 0, dim);
  }
  return reshape(picked, spliced(x.shape(), dim, {std::ssize(taps.outputs), count}));
}

Value apply_taps(const Value& x, int64_t dim, const Taps& taps) {
  Value terms = read_taps(x, dim, taps);
  const int64_t count = terms.size(dim + 1);
  std::vector<double> weights;
  Ints lengths;
  for (const auto& output : taps.outputs) {
    lengths.push_back(std::ssize(output));
    for (const Tap& tap : output) weights.push_back(tap.weight);
    weights.resize(lengths.size() * count, 1);
  }
  if (std::ranges::count(weights, 1) < std::ssize(weights)) {
    const Value table = reshape(literal(weights, x.dtype()), {terms.size(dim), count});
    terms = terms * broadcast_in_dim(table, terms.shape(), {dim, dim + 1});
  }
  // A weight of 0 would not do for the repeated taps: it turns an infinity into NaN.
  if (std::ranges::count(lengths, count) < std::ssize(lengths)) {
    const Value length = broadcast_in_dim(literal(lengths, kI32), terms.shape(), {dim});
    terms = select(iota(terms.shape(), dim + 1, kI32) < length, terms, 0);
  }
  return count == 1 ? squeeze(terms, dim + 1) : sum(terms, {dim + 1});
}

}  // namespace podling::ops
