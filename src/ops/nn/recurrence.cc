// One direction of one recurrent layer, as a loop. Only the products that need the step before are
// in it: those of the input and of the weights' gradients take all steps at once.
#include "ops/nn/recurrence.h"

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

using enum RnnCell;
using Optional = std::optional<Wide>;

Value rounded(const Value& x, DType dtype) { return convert(convert(x, dtype), x.dtype()); }

Value multiply(const Value& x, const Wide& weight, int64_t weight_dim) {
  return dot(rounded(x, weight.narrow), weight, {{1}, {weight_dim}}, product_precision());
}

// From all steps of the result's gradient, and of what `weight` has multiplied.
Value weight_gradient(const Value& grad, const Value& x, const Wide& weight) {
  const DType dtype = factor(weight).narrow;
  return convert(
      dot(rounded(grad, dtype), rounded(x, dtype), {{0, 1}, {0, 1}}, product_precision()),
      weight.narrow);
}

Values split(const Value& x, int64_t count) {
  const int64_t size = x.size(-1) / count;
  Values parts;
  for (const int64_t i : range(count)) {
    parts.push_back(slice_in_dim(x, x.rank() - 1, i * size, (i + 1) * size));
  }
  return parts;
}

Value at(const Value& all, const Value& time) {
  return convert(squeeze(dynamic_slice_in_dim(all, 0, time, 1), 0), math_dtype(all.dtype()));
}

Value stored(const Value& all, const Value& time, const Value& x) {
  return update_slice_in_dim(all, 0, time, unsqueeze(convert(x, all.dtype()), 0));
}

// Which steps each sample has, and in which order they are taken.
struct Steps {
  using Body = std::function<Values(const Value& time, const Values& state)>;

  Values loop(bool backwards, const Values& initial, const Body& body) const {
    const Value taken = lengths ? max(*lengths, {0}) : scalar(count, kI32);
    return counted_loop(taken, initial, [&](const Value& step, const Values& state) {
      return body(backwards != reverse ? taken - 1 - step : step, state);
    });
  }

  Value if_real(const Value& time, const Value& x, const Operand& otherwise) const {
    return lengths ? select(time < unsqueeze(*lengths, 1), x, otherwise) : x;
  }

  // The state that each step began with, from those that they ended with.
  Value before(const Value& after, const Value& initial) const {
    const int64_t by = reverse ? -1 : 1;
    const Value time = iota({count, 1, 1}, 0, kI32);
    const Value end = lengths ? unsqueeze(*lengths, 1) : scalar(count, kI32);
    return select(reverse ? time == end - 1 : time == 0, initial,
                  pad(after, 0, {by, 0, 0}, {-by, 0, 0}));
  }

  int64_t count;
  std::optional<Value> lengths;
  bool reverse;
};

struct State {
  Value h, c;
  Value gates;  // what the gradient needs
};

// `given` and `recurrent` are the products of the input and of `h`. An LSTM's is not yet projected.
State advance(RnnCell cell, const Value& given, const Value& recurrent, const State& old) {
  if (cell == kLstm) {
    const Values sums = split(given + recurrent, 4);
    const Values g = {logistic(sums[0]), logistic(sums[1]), tanh(sums[2]), logistic(sums[3])};
    const Value c = g[1] * old.c + g[0] * g[2];
    return {g[3] * tanh(c), c, concatenate(g, 1)};
  }
  if (cell == kGru) {
    const Values x = split(given, 3);
    const Values y = split(recurrent, 3);
    const Value reset = logistic(x[0] + y[0]);
    const Value update = logistic(x[1] + y[1]);
    const Value fresh = tanh(x[2] + reset * y[2]);
    return {(old.h - fresh) * update + fresh, old.c, concatenate({reset, update, fresh, y[2]}, 1)};
  }
  const Value h = cell == kTanh ? tanh(given + recurrent) : maximum(given + recurrent, 0);
  return {h, old.c, h};
}

// From the gradients of the new state to those of the old one, but for the way through `recurrent`,
// and to that of `given`.
State retreat(RnnCell cell, const State& grad, const State& old, const Value& c) {
  const Value none = full_like(old.h, 0);
  if (cell == kLstm) {
    const Values g = split(old.gates, 4);
    const Value squashed = tanh(c);
    const Value dc = grad.c + grad.h * g[3] * (1 - squashed * squashed);
    return {none, dc * g[1],
            concatenate({dc * g[2] * g[0] * (1 - g[0]), dc * old.c * g[1] * (1 - g[1]),
                         dc * g[0] * (1 - g[2] * g[2]), grad.h * squashed * g[3] * (1 - g[3])},
                        1)};
  }
  if (cell == kGru) {
    const Values g = split(old.gates, 4);
    const Value fresh = grad.h * (1 - g[1]) * (1 - g[2] * g[2]);
    return {grad.h * g[1], grad.c,
            concatenate({fresh * g[3] * g[0] * (1 - g[0]),
                         grad.h * (old.h - g[2]) * g[1] * (1 - g[1]), fresh},
                        1)};
  }
  const Value& h = old.gates;
  return {none, grad.c, cell == kTanh ? grad.h * (1 - h * h) : select(h <= 0, 0, grad.h)};
}

// From the gradient of `given`, for one step or all.
Value recurrent_gradient(RnnCell cell, const Value& grad, const Value& gates) {
  if (cell != kGru) return grad;
  const Values parts = split(grad, 3);
  return concatenate({parts[0], parts[1], parts[2] * split(gates, 4)[0]}, grad.rank() - 1);
}

// `given` is [steps, batch, gates]. Only an LSTM's `c` has columns. The results are h of every
// step, which is 0 past a sample's length, the last h and c, and every step's c and gates.
LOWER("rnn", kWithoutMeta)
(Value given, Wide h, Wide c, Wide weight, Optional bias, Optional projection,
 std::optional<Value> lengths, int64_t kind, bool reverse) {
  const auto cell = static_cast<RnnCell>(kind);
  const Steps steps{given.size(0), lengths, reverse};
  const Wide hidden = factor(weight);
  if (projection) projection = factor(*projection);
  const auto step = [&](const Value& time, const Values& s) {
    const Value product = multiply(s[1], hidden, 1);
    State next = advance(cell, at(given, time), bias ? product + *bias : product, {s[1], s[2]});
    next.h = rounded(projection ? multiply(next.h, *projection, 1) : next.h, h.narrow);
    return Values{stored(s[0], time, steps.if_real(time, next.h, 0)),
                  steps.if_real(time, next.h, s[1]), steps.if_real(time, next.c, s[2]),
                  stored(s[3], time, next.c), stored(s[4], time, next.gates)};
  };
  const auto each_step = [&](int64_t width, DType dtype) {
    return full({steps.count, given.size(1), width}, 0, dtype);
  };
  const Values s =
      steps.loop(/*backwards=*/false,
                 {each_step(h.size(1), h.narrow), h, c, each_step(c.size(1), c.dtype()),
                  each_step(cell == kGru ? 4 * h.size(1) : given.size(2), given.dtype())},
                 step);
  return Values{s[0], convert(s[1], h.narrow), convert(s[2], c.narrow), s[3], s[4]};
};

// The gradients of the first six arguments of that.
LOWER("rnn_backward", kWithoutMeta)
(Value grad, Wide grad_h, Wide grad_c, Wide output, Value cells, Value gates, Wide h, Wide c,
 Wide weight, Optional projection, std::optional<Value> lengths, int64_t kind, bool reverse) {
  const auto cell = static_cast<RnnCell>(kind);
  const Steps steps{output.size(0), lengths, reverse};
  const Wide hidden = factor(weight);
  const Optional projecting = projection ? Optional(factor(*projection)) : std::nullopt;
  const Value old_h = steps.before(output, h);
  const Value old_c = steps.before(cells, c);
  const auto step = [&](const Value& time, const Values& s) {
    const Value dh = steps.if_real(time, s[1] + at(grad, time), 0);
    const State old{at(old_h, time), at(old_c, time), at(gates, time)};
    const State d =
        retreat(cell, {projecting ? multiply(dh, *projecting, 0) : dh, s[2]}, old, at(cells, time));
    const Value through = multiply(recurrent_gradient(cell, d.gates, old.gates), hidden, 0);
    return Values{stored(s[0], time, steps.if_real(time, d.gates, 0)),
                  steps.if_real(time, cell == kGru ? through + d.h : through, s[1]),
                  steps.if_real(time, d.c, s[2]), projection ? stored(s[3], time, dh) : s[3]};
  };
  const Values s = steps.loop(/*backwards=*/true,
                              {full({steps.count, h.size(0), weight.size(0)}, 0, gates.dtype()),
                               grad_h, grad_c, full_like(narrowed(output), 0)},
                              step);
  const Value all_gates = convert(gates, h.dtype());
  const Value recurrent = recurrent_gradient(cell, convert(s[0], h.dtype()), all_gates);
  return Values{s[0],
                convert(s[1], h.narrow),
                convert(s[2], c.narrow),
                weight_gradient(recurrent, old_h, weight),
                convert(sum(recurrent, {0, 1}), weight.narrow),
                projection ? weight_gradient(convert(s[3], h.dtype()),
                                             split(all_gates, 4)[3] * tanh(cells), *projection)
                           : Value()};
};

// rows[index], with `fill` where an index is negative.
LOWER("take_rows", kWithoutMeta)(Value rows, Value index, Scalar fill) {
  const Value taken = gather(rows, {0}, {index});
  return select(broadcast_in_dim(index >= 0, taken.shape(), {0}), taken, fill.as(rows.dtype()));
};

}  // namespace
}  // namespace podling::ops
