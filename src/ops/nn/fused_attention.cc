// Attention as a composite: the platform's kernel on each device's own batch and heads, or else the
// portable form. It stands behind _scaled_dot_product_efficient_attention, for the sake of that
// op's derivative and meta kernel.
#include <cmath>

#include "hlo/ir/composite.h"
#include "ops/core/backend.h"
#include "ops/nn/attention_in_blocks.h"

namespace podling::ops {
namespace {

// Fewer queries are a decoding step, whose scores are no larger than its keys.
constexpr int64_t kFewestQueries = 16;
// As the log-sum-exp of a query that sees nothing, it makes all of its weights 0.
constexpr double kHugeLogSum = 1e30;

// The static part of a call. Its operands are the query, the key and the value; in the backward
// pass the output, the log-sum-exp and the output's gradient; any mask; and the four of any
// dropout.
struct Settings {
  bool is_backward, has_mask, has_dropout, is_causal;
  double scale;
  Precision precision;
  bool wants_bias = false;

  size_t tensor_count() const { return is_backward ? 6 : 3; }
};

Ints by_batch_and_head(const Value& x) { return concat({0, 1}, Ints(x.rank() - 2, Rule::kWhole)); }

// The gradient of repeating each of `heads` key heads for its queries.
Value sum_heads(const Value& x, int64_t heads) {
  return sum(reshape(x, {x.size(0), heads, x.size(1) / heads, x.size(2), x.size(3)}), {2});
}

class Lowerer {
 public:
  Lowerer(const Settings& settings, const Values& operands, Site& site)
      : settings_(settings), site_(site), tensors_(operands) {
    tensors_.resize(settings.tensor_count());
    const Value& query = operands[0];
    mask_ = AttentionMask::of(
        settings.has_mask ? std::optional(operands[tensors_.size()]) : std::nullopt,
        settings.is_causal, {query.size(0), query.size(1), query.size(2), operands[1].size(2)});
    if (settings.has_dropout) {
      const auto words = operands.end() - 4;
      dropout_ = {{words[0], words[1]}, words[2], words[3]};
    }
  }

  Values lower() {
    if (tensors_[0].size(2) >= kFewestQueries) {
      const char* kernel = Backend::of(site_.target()).attention_kernel();
      const char* op = settings_.is_backward ? nullptr : "attention";
      if (auto results = site_.try_kernel(kernel, op, [&] { return by_kernel(); })) return *results;
    }
    const auto portable = std::bind_front(&Lowerer::portable, this);
    // XLA would gather a split sequence in each round of the loop. Coins and a bias's gradient
    // depend on the place in the whole, so with those it has to.
    const bool moves = is_long_attention(tensors_[0].size(2), tensors_[1].size(2)) && !dropout_ &&
                       !settings_.wants_bias && !split(tensors_).is_in_place;
    return moves ? on_each_device(tensors_, mask_, portable) : portable(call_of(tensors_, mask_));
  }

 private:
  using Body = std::function<Values(const AttentionCall&)>;

  AttentionCall call_of(const Values& x, const AttentionMask& mask) const {
    AttentionCall call{x[0], x[1], x[2], mask, settings_.scale};
    if (settings_.is_backward) call.backward = {x[3], x[4], x[5]};
    return call;
  }

  Values portable(const AttentionCall& call) const {
    const BlockedAttention blocked{call, settings_.precision, dropout_};
    return call.backward ? blocked.gradients(settings_.wants_bias) : blocked.forward();
  }

  Values by_kernel() {
    require(!dropout_, "it has dropout");
    require(!mask_.bias, "its mask is a dense bias that is added to the scores, not a boolean one");
    require(!settings_.is_backward || tensors_[4].numel() > 0, "its log-sum-exp was not kept");
    std::optional<Value> sees_any;
    if (mask_.may_hide_all()) {
      sees_any =
          max(*mask_.allowed(scalar(0, kI32), tensors_[0].size(2), tensors_[1].size(2)), {3});
    }
    Values tensors = tensors_;
    if (settings_.is_backward && sees_any) tensors[4] = select(*sees_any, tensors[4], kHugeLogSum);
    AttentionMask mask = mask_;
    mask.rows.reset();

    Values results = on_each_device(tensors, mask, [&](const AttentionCall& call) {
      return Backend::of(site_.target()).attention(call, site_.target());
    });
    if (!settings_.is_backward && sees_any)
      results[0] = select(unsqueeze(*sees_any, 3), results[0], 0);
    return results;
  }

  static Rule rule_for(const Values& tensors) {
    Rule rule;
    for (const Value& x : tensors) rule.operands.push_back(by_batch_and_head(x));
    return rule;
  }

  Site::Split split(const Values& tensors) const { return site_.split(rule_for(tensors), tensors); }

  Values on_each_device(Values tensors, const AttentionMask& mask, const Body& body) {
    // There may be too few key heads to go round.
    Values repeated = tensors;
    const Ints times = {1, tensors[0].size(1) / tensors[1].size(1), 1, 1};
    for (const size_t i : {1, 2}) repeated[i] = repeat_each(tensors[i], times);
    const bool repeats = !split(tensors).is_complete && split(repeated).is_complete;
    if (repeats) tensors = repeated;

    Rule rule = rule_for(tensors);
    const Ints whole = rule.operands[0];
    rule.results = settings_.is_backward ? std::vector(3, whole)
                                         : std::vector<Ints>{whole, {0, 1, Rule::kWhole}};
    mask.list(tensors, rule.operands);
    Values results = site_.on_each_device(rule, tensors, [&](const Values& parts) {
      return body(call_of(parts, mask.with(parts.begin() + std::ssize(tensors_))));
    });
    if (repeats && settings_.is_backward) {
      for (const size_t i : {1, 2}) results[i] = sum_heads(results[i], tensors_[1].size(1));
    }
    return results;
  }

  const Settings& settings_;
  Site& site_;
  Values tensors_;
  AttentionMask mask_;
  std::optional<BlockedAttention::Dropout> dropout_;
};

// The factors are the batch, the heads, the rows and the keys.
Rule propagation_rule(bool is_backward) {
  const Ints queries = {0, 1, 2, Rule::kWhole};
  const Ints keys = {0, 1, 3, Rule::kWhole};
  const Ints log_sum = {0, 1, 2};
  if (!is_backward) return {{queries, keys, keys}, {queries, log_sum}};
  return {{queries, keys, keys, queries, log_sum, queries}, {queries, keys, keys}};
}

Values attention(Values operands, const std::optional<Value>& mask, const Scalar& dropout,
                 const Words& seed, bool is_causal, std::optional<double> scale,
                 bool wants_bias = false) {
  const Value query = operands[0];
  const Value key = operands[1];
  const Value value = operands[2];
  require_float(query);
  require_same_dtype({query, key, value});
  require(query.rank() == 4 && key.rank() == 4 && value.rank() == 4, "expected 4 dimensions");
  require(query.numel() > 0 && key.numel() > 0 && query.size(0) == key.size(0) &&
              query.size(1) % key.size(1) == 0 && query.size(3) == key.size(3) &&
              pick(key.shape(), {0, 1, 2}) == pick(value.shape(), {0, 1, 2}),
          "the keys and values do not suit the queries");
  const Settings settings{operands.size() > 3,
                          mask.has_value(),
                          !dropout.is(0),
                          is_causal,
                          scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))),
                          product_precision(),
                          wants_bias};
  const Ints rows = pick(query.shape(), {0, 1, 2});
  std::vector<Type> results = {{query.dtype(), concat(rows, {value.size(3)})}, {kF32, rows}};
  if (settings.is_backward) results = {query.type, key.type, value.type};
  if (mask) {
    require(!is_causal && mask->rank() <= 4, "the mask does not suit the call");
    require(mask->dtype() == kBool || mask->dtype() == kF32 || mask->dtype() == query.dtype(),
            "the mask has another dtype");
    const Ints scores = concat(rows, {key.size(2)});
    require(broadcast_shapes(scores, mask->shape()) == scores, "the mask has another shape");
    operands.push_back(reshape(*mask, concat(Ints(4 - mask->rank(), 1), mask->shape())));
    if (wants_bias) results.push_back(operands.back().type);
  }
  if (settings.has_dropout) {
    const Scalar factor = derive([](double p) { return p == 1 ? 0 : 1 / (1 - p); }, dropout);
    operands.insert(operands.end(), {seed.first, seed.second,
                                     derive([](double p) { return 1 - p; }, dropout).as(kF32),
                                     factor.as(math_dtype(query.dtype()))});
  }
  return composite(settings.is_backward ? "attention_backward" : "attention",
                   format("causal = {}, scale = {}, precision = {}", is_causal, settings.scale,
                          static_cast<int>(settings.precision)),
                   operands, results, propagation_rule(settings.is_backward),
                   {[settings](const Values& given, Site& site) {
                     return Lowerer(settings, given, site).lower();
                   }});
}

constexpr Traits kDropout{.constant_if = [](double p) { return p == 0; }};

LOWER("_scaled_dot_product_efficient_attention", kDropout)
(Value query, Value key, Value value, std::optional<Value> mask, Unused /*wants_log_sum*/,
 Scalar dropout, bool is_causal, std::optional<double> scale) {
  const Words seed = dropout.is(0) ? Words{scalar(0, kU32), scalar(0, kU32)} : random_words({});
  const Values results = attention({query, key, value}, mask, dropout, seed, is_causal, scale);
  // PyTorch's has more rows, or none.
  const Value log_sum =
      pad(results[1], 0, {0, 0, 0}, {0, 0, result_type(1).shape[2] - query.size(2)});
  return Values{results[0], log_sum, seed.first, seed.second};
};

LOWER("_scaled_dot_product_efficient_attention_backward", kDropout)
(Value grad, Value query, Value key, Value value, std::optional<Value> mask, Value output,
 Value log_sum, Value seed, Value more_seed, Scalar dropout, std::vector<bool> wanted,
 bool is_causal, std::optional<double> scale) {
  log_sum = slice_in_dim(log_sum, 2, 0, std::min(log_sum.size(2), query.size(2)));
  Values gradients = attention({query, key, value, output, log_sum, grad}, mask, dropout,
                               {convert(seed, kU32), convert(more_seed, kU32)}, is_causal, scale,
                               mask && wanted.at(3));
  gradients.resize(4);
  return gradients;
};

// `mask`, without the keys that lie `size` or more before the query. Unlike triu's, the number is
// static.
LOWER("sliding_window", kWithoutMeta)(Value mask, int64_t size) {
  require(mask.dtype() == kBool && mask.rank() >= 2 && size > 0,
          "expected a boolean mask and a size above 0");
  const Value distance =
      iota(mask.shape(), mask.rank() - 2, kI32) - iota(mask.shape(), mask.rank() - 1, kI32);
  return mask & (distance < std::min(size, mask.size(-2)));
};

}  // namespace
}  // namespace podling::ops
