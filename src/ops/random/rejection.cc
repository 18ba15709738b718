// Distributions that draw again and again, until every element has its number.
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"
#include "ops/random/threefry.h"

namespace podling::ops {
namespace {

// Ends the loop for parameters such as NaN. Valid ones get this far less than once in 10^40.
constexpr int kMostRounds = 100;
// Counts with a smaller mean are simulated one event at a time.
constexpr double kLargeMean = 10;

// Gives a round's n-th independent words.
using Lanes = std::function<Words(int)>;

// Replaces `state` by what `round` makes of it, for each element until its first entry is true.
Values repeat(Values state, const std::function<Values(const Lanes&, const Values&)>& round) {
  const Words key = random_words(state[0].shape());
  const auto unfinished = [](const Values& now) {
    return (now.back() < kMostRounds) & ~min(now[0], all_dims(now[0]));
  };
  const auto advance = [&](const Values& now) {
    const Lanes lanes = [&](int lane) {
      return threefry(key.first, key.second, now.back(), scalar(lane, kU32));
    };
    Values next = round(lanes, now);
    for (size_t i = 0; i < next.size(); ++i) next[i] = select(now[0], now[i], next[i]);
    next.push_back(now.back() + 1);
    return next;
  };
  state.push_back(scalar(0, kU32));
  return while_loop(state, unfinished, advance);
}

// `propose` returns whether each element is accepted, and its value.
Value first_accepted(const Value& like, const std::function<Values(const Lanes&)>& propose) {
  return repeat({full(like.shape(), false, kBool), full_like(like, 0)},
                [&](const Lanes& lanes, const Values& /*state*/) { return propose(lanes); })[1];
}

double smallest_normal(DType dtype) {
  return dtype == kF64 ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min();
}

// ---- Gamma (Marsaglia and Tsang, "A simple method for generating gamma variables")

// The logarithm, because small shapes give numbers far below the range of float32.
Value log_of_gamma_draw(const Value& alpha) {
  const DType dtype = alpha.dtype();
  require(dtype == kF32 || dtype == kF64, "expected float32 or float64");
  const Value d = select(alpha < 1, alpha + 1, alpha) - 1.0 / 3;
  const Value log_v = first_accepted(alpha, [&](const Lanes& lanes) {
    const Value x = to_normal(lanes(0), dtype);
    const Value t = x * rsqrt(9 * d);
    // 1 - v + log(v) for v = (1 + t)^3, in a form that does not cancel when t is small.
    const Value excess = 3 * (log1p(t) - t) - t * t * (3 + t);
    const Value rejected = (t <= -1) | (-to_exponential(lanes(1), dtype) >= x * x / 2 + d * excess);
    return Values{~rejected, 3 * log1p(t)};
  });
  const Value boost = to_exponential(random_words(alpha.shape()), dtype) / alpha;
  return log(d) + log_v - select(alpha < 1, boost, 0);
}

LOWER("_standard_gamma", kFresh)(Value alpha) {
  return maximum(exp(log_of_gamma_draw(alpha)), smallest_normal(alpha.dtype()));
};

LOWER("_sample_dirichlet", kFresh)(Value alpha) {
  require(alpha.rank() > 0, "expected a dimension of categories");
  const Ints last = {alpha.rank() - 1};
  const Value logs = log_of_gamma_draw(alpha);
  const Value draws = exp(logs - max(logs, last, kKeepDim));
  return clamp(draws / sum(draws, last, kKeepDim), smallest_normal(alpha.dtype()),
               1 - epsilon(alpha.dtype()) / 2);
};

// ---- Counts

// How many events happen by `deadline`, given the gap that an exponential number stands for.
Value count_events(const Value& deadline, const std::function<Value(const Value&)>& gap) {
  const Value zeros = full_like(deadline, 0);
  const auto wait = [&](const Lanes& lanes, const Values& state) {
    const Value time = state[2] + gap(to_exponential(lanes(0), deadline.dtype()));
    const Value in_time = time <= deadline;
    return Values{~in_time, state[1] + convert(in_time, zeros.dtype()), time};
  };
  return repeat({full(deadline.shape(), false, kBool), zeros, zeros}, wait)[1];
}

// The Poisson log-probability. With lgamma, float32 would lose all of it at large means.
Value log_poisson(const Value& k, const Value& mean) {
  const Value deviance = k * log1p((k - mean) / mean) - (k - mean);
  const Value stirling = polynomial(1 / (k * k), {1.0 / 12, -1.0 / 360, 1.0 / 1260}) / k;
  return select(k == 0, -mean,
                -deviance - (log(k) + std::log(2 * std::numbers::pi)) / 2 - stirling);
}

// Hoermann's transformed rejection ("The transformed rejection method for generating Poisson random
// variables" and "The generation of binomial random variates"), whose constants these are.
struct Hat {
  Value a, b, center, scale;
};

Value transformed_rejection(const Hat& hat, const std::function<Value(const Value&)>& log_weight) {
  const DType dtype = hat.a.dtype();
  return first_accepted(hat.a, [&](const Lanes& lanes) {
    const Value u = to_uniform(lanes(0), dtype) - 0.5;
    const Value margin = 0.5 - abs(u);
    const Value k = floor((2 * hat.a / margin + hat.b) * u + hat.center);
    const Value height = log(hat.scale / (hat.a / (margin * margin) + hat.b));
    return Values{(k >= 0) & (height - to_exponential(lanes(1), dtype) <= log_weight(k)), k};
  });
}

LOWER("poisson", kFresh)(Wide rate) {
  require_float(rate);
  assert_all(rate >= 0, {.message = "invalid Poisson rate, expected rate to be non-negative"});
  const Value is_large = rate >= kLargeMean;
  const Value few = count_events(select(is_large, 0, rate), [](const Value& gap) { return gap; });

  const Value mean = select(is_large, rate, kLargeMean);
  const Value b = 0.931 + 2.53 * sqrt(mean);
  const Hat hat{-0.059 + 0.02483 * b, b, mean + 0.43, 1.1239 + 1.1328 / (b - 3.4)};
  const Value many =
      transformed_rejection(hat, [&](const Value& k) { return log_poisson(k, mean); });
  return convert(select(is_large, many, few), rate.narrow);
};

// For p up to 1/2 and a mean of at least kLargeMean.
Value large_binomial(const Value& n, const Value& p) {
  const Value deviation = sqrt(n * p * (1 - p));
  const Value b = 1.15 + 2.53 * deviation;
  const Hat hat{-0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, (2.83 + 5.1 / b) * deviation};
  // Successes and failures are Poisson counts that happen to add up to n.
  const auto log_weight = [&](const Value& k) {
    return log_poisson(k, n * p) + log_poisson(n - k, n * (1 - p));
  };
  const Value at_mode = log_weight(floor((n + 1) * p));
  return transformed_rejection(
      hat, [&](const Value& k) { return select(k <= n, log_weight(k) - at_mode, -kInf); });
}

LOWER("binomial", kFresh)(Value count, Value probability) {
  require_same_dtype({count, probability});
  require(count.dtype() == kF32 || count.dtype() == kF64, "expected float32 or float64");
  require(broadcast_shapes(count.shape(), probability.shape()) == count.shape(),
          "the probabilities are larger than the counts");
  const Value n = maximum(count, 0);
  const Value p = broadcast(maximum(minimum(probability, 1 - probability), 0), n.shape());
  const Value is_large = n * p >= kLargeMean;
  const auto trials_to_success = [&](const Value& gap) { return ceil(gap / abs(log1p(-p))); };
  const Value few = count_events(select(is_large, 0, n), trials_to_success);
  const Value many = large_binomial(select(is_large, n, 2 * kLargeMean), select(is_large, p, 0.5));
  const Value rarer = select(is_nan(n * p), kNaN, select(is_large, many, few));
  return select(probability > 0.5, n - rarer, rarer);
};

}  // namespace
}  // namespace podling::ops
