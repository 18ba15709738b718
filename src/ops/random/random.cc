// Distributions that are a formula of one draw.
#include <cmath>
#include <numbers>

#include "ops/core/lowering.h"
#include "ops/pointwise/floating.h"
#include "ops/random/threefry.h"

namespace podling::ops {
namespace {

bool is_positive(double x) { return x > 0; }

// The float dtype that decides a draw for a tensor of any real dtype.
DType deciding_dtype(const Value& x) {
  require(!is_complex(x.dtype()), "expected a real tensor");
  return x.dtype() == kF64 ? kF64 : kF32;
}

// `draw` for a real dtype; for a complex one, once for each part.
template <typename Draw>
Value for_each_part(DType dtype, Draw draw) {
  const Value first = draw(real_dtype(dtype));
  return is_complex(dtype) ? complex(first, draw(real_dtype(dtype))) : first;
}

// ---- Coins

Value coin_flips(const Value& x, const Scalar& p) {
  const DType dtype = deciding_dtype(x);
  const auto is_probability = [](double value) { return value >= 0 && value <= 1; };
  return random_uniform(x.shape(), dtype) <
         checked(p, is_probability, "bernoulli_ expects p to be in [0, 1], but got p=").as(dtype);
}

Value coin_flips(const Value& x, const Wide& p) {
  require_float(p);
  require(!is_complex(x.dtype()), "expected a real tensor");
  assert_all((p >= 0) & (p <= 1), {.message = "expected every probability to be in [0, 1]"});
  return convert(random_uniform(x.shape(), p.dtype()) < broadcast(p, x.shape()), x.dtype());
}

LOWER("bernoulli_.float", kWithoutMeta)(Value x, Scalar p) { return coin_flips(x, p); };
LOWER("bernoulli_.Tensor", kWithoutMeta)(Value x, Wide p) { return coin_flips(x, p); };
LOWER("bernoulli", kFresh)(Wide p) { return convert(coin_flips(p, p), p.narrow); };

LOWER("native_dropout")(Wide x, Scalar p, std::optional<bool> train) {
  require_float(x);
  require(x.numel() > 0, "the mask of an empty tensor has that tensor's dtype");
  if (!train.value_or(true)) return Values{x, full(x.shape(), true, kBool)};
  const Value kept = coin_flips(x, derive([](double drop) { return 1 - drop; }, p));
  const Scalar scale = derive([](double drop) { return drop == 1 ? 0 : 1 / (1 - drop); }, p);
  return Values{x * convert(kept, x.dtype()) * scale.as(x.dtype()), kept};
};

POINTWISE("native_dropout_backward")(Value grad, Value mask, Scalar scale) {
  return grad * mask * scale.as(grad.dtype());
};

// ---- Uniform

Value uniform(const Ints& shape, DType dtype, const Scalar& from, const Scalar& to) {
  const auto width = [](double low, double high) {
    require(low <= high, "uniform_ expects to return a [from, to) range, but found from={} > to={}",
            low, high);
    return high - low;
  };
  const Value unit = random_uniform(shape, dtype);
  const Value low = from.as(unit.dtype());
  const Value result = convert(low + unit * derive(width, from, to).as(unit.dtype()), dtype);
  // Rounding can reach the excluded end.
  return select(result == to.as(dtype), convert(low, dtype), result);
}

LOWER("uniform_", kWithoutMeta)(Value x, Scalar from, Scalar to) {
  return for_each_part(x.dtype(), [&](DType part) { return uniform(x.shape(), part, from, to); });
};

LOWER("rrelu_with_noise", kContiguous)
(Wide x, InOut noise, Scalar lower, Scalar upper, bool training) {
  require_float(x);
  require(noise.shape() == x.shape() && noise.narrow == x.narrow, "expected noise like the input");
  if (!training) {
    const Scalar slope = derive([](double a, double b) { return (a + b) / 2; }, lower, upper);
    return select(x > 0, x, x * slope.as(x.dtype()));
  }
  const Value slope = convert(uniform(x.shape(), x.dtype(), lower, upper), x.narrow);
  const Value factor = select(x <= 0, convert(slope, x.dtype()), 1);
  noise.assign(factor);
  return x * factor;
};

// ---- Integers

// The largest that random_() gives. For a float, all integers up to it are exact.
int64_t largest_integer(DType dtype) {
  if (dtype == kBool) return 1;
  if (is_inexact(dtype)) return int64_t{1} << significand_bits(dtype);
  require(dtype != kU64, "it does not draw uint64");
  const int64_t bits = 8 * byte_size(dtype) - (is_unsigned(dtype) ? 0 : 1);
  return static_cast<int64_t>(UINT64_MAX >> (64 - bits));
}

// From `first` to `last`, which are int64.
Value random_integers(const Ints& shape, const Value& first, const Value& last) {
  const auto [high, low] = random_words(shape);
  const Value bits = (convert(high, kU64) << 32) | convert(low, kU64);
  const Value count = bitcast(last - first + 1, kU64);  // 0 stands for all 2^64
  return first + bitcast(select(count == 0, bits, bits % maximum(count, 1)), kI64);
}

// The least value of the float `dtype` that is not below the integer x.
double round_up(double x, DType dtype) {
  const int dropped = x == 0 ? 0 : std::max(0, std::ilogb(x) + 1 - significand_bits(dtype));
  return std::ldexp(std::ceil(std::ldexp(x, -dropped)), dropped);
}

// The least and the largest integer that a bound may be.
std::pair<double, double> range_of(DType dtype) {
  if (dtype == kF16) return {-65504, 65504};
  if (dtype >= kBF16 && dtype <= kF64) return {-kInf, kInf};
  const auto most = static_cast<double>(largest_integer(dtype));
  return {dtype == kBool || is_unsigned(dtype) ? 0 : -most - 1, most};
}

Value random_below(const Value& x, const Scalar& from, const Scalar& to) {
  const DType dtype = x.dtype();
  const auto fits = [dtype, range = range_of(dtype)](double low, double high) {
    // From 2^53 on, different integers can arrive here as one double.
    require(low < high || (low == high && std::abs(high) >= 0x1p53),
            "random_ expects 'from' to be less than 'to', but got from={} >= to={}", low, high);
    require(low >= range.first && low <= range.second, "from is out of bounds for {}", name(dtype));
    require(high - 1 <= range.second, "to - 1 is out of bounds for {}", name(dtype));
    return true;
  };
  const Value drawn = random_integers(x.shape(), from.cast(kI64), to.cast(kI64) - 1);
  // Only numbers that the program uses are worked out, and so checked.
  Value result = convert(select(derive(fits, from, to).cast(kBool), drawn, 0), dtype);
  if (!is_float(dtype)) return result;
  const Scalar least = derive([dtype](double low) { return round_up(low, dtype); }, from);
  const Scalar most = derive([dtype](double high) { return -round_up(1 - high, dtype); }, to);
  return clamp(result, least.cast(dtype), most.cast(dtype));
}

Value random_from(const Value& x, const Value& first) {
  return random_integers(x.shape(), first, scalar(largest_integer(x.dtype()), kI64));
}

LOWER("random_", kWithoutMeta)(Value x) { return random_from(x, scalar(0, kI64)); };

LOWER("random_.to", kWithoutMeta)(Value x, Scalar to) {
  return random_below(x, Scalar(kI64, Scalar::Constant{}), to);
};

LOWER("random_.from", kWithoutMeta)(Value x, Scalar from, std::optional<Scalar> to) {
  if (to) return random_below(x, from, *to);
  require(is_integer(x.dtype()), "it needs an upper bound for this dtype");
  return random_from(x, convert(from.as(x.dtype()), kI64));
};

// ---- Normal

Value normal(const Ints& shape, DType dtype, const Scalar& mean, const Scalar& deviation) {
  const Scalar spread = checked(
      deviation, [](double x) { return x >= 0; }, "normal expects std >= 0.0, but found std ");
  return for_each_part(dtype, [&](DType part) {
    const Value unit = random_normal(shape, part);
    const Value noise = unit * spread.as(unit.dtype());
    // The two parts of a complex number share its variance.
    return mean.as(unit.dtype()) + (is_complex(dtype) ? noise / std::numbers::sqrt2 : noise);
  });
}

Value normal_noise(const Ints& shape, DType dtype, const Value& deviation) {
  require_float(deviation);
  assert_all(deviation >= 0, {.message = "expects all elements of std >= 0.0"});
  return random_normal(shape, dtype) * convert(deviation, math_dtype(dtype));
}

LOWER("normal_", kWithoutMeta)(Value x, Scalar mean, Scalar deviation) {
  return normal(x.shape(), x.dtype(), mean, deviation);
};

LOWER("normal.Tensor_float", kFresh)(Wide mean, Scalar deviation) {
  const Scalar zero(kF64, Scalar::Constant{});
  return convert(mean + normal(mean.shape(), mean.dtype(), zero, deviation), mean.narrow);
};

LOWER("normal.float_Tensor", kFresh)(Scalar mean, Wide deviation) {
  const Value noise = normal_noise(deviation.shape(), deviation.dtype(), deviation);
  return convert(mean.as(noise.dtype()) + noise, deviation.narrow);
};

LOWER("normal.Tensor_Tensor", kFresh)(Wide mean, Wide deviation) {
  const Ints shape = broadcast_shapes(mean.shape(), deviation.shape());
  return convert(mean + normal_noise(shape, mean.dtype(), deviation), mean.narrow);
};

LOWER("log_normal_", kWithoutMeta)(Value x, Scalar mean, Scalar deviation) {
  require_float(x);
  const char* assertion = "log_normal_ expects std > 0.0, but found std=";
  return exp(normal(x.shape(), x.dtype(), mean, checked(deviation, is_positive, assertion)));
};

// ---- By inverting the distribution function

LOWER("exponential_", kWithoutMeta)(Value x, Scalar rate) {
  const Value unit = to_exponential(random_words(x.shape()), x.dtype());
  const char* assertion = "exponential_ expects lambda > 0.0, but found lambda=";
  return unit / checked(rate, is_positive, assertion).cast(unit.dtype());
};

LOWER("geometric_", kWithoutMeta)(Value x, Scalar p) {
  require(x.dtype() != kBool, "expected numbers");
  const auto rate = [](double value) {
    require(value > 0 && value < 1, "geometric_ expects p to be in (0, 1), but got p={}", value);
    return -std::log1p(-value);
  };
  const Value unit = to_exponential(random_words(x.shape()), deciding_dtype(x));
  return ceil(unit / derive(rate, p).as(unit.dtype()));
};

LOWER("cauchy_", kWithoutMeta)(Value x, Scalar median, Scalar sigma) {
  const DType math = math_dtype(x.dtype());
  const Value angle = (random_uniform(x.shape(), math) - 0.5) * std::numbers::pi;
  const char* assertion = "cauchy_ expects sigma > 0.0, but found sigma=";
  return median.cast(math) + checked(sigma, is_positive, assertion).cast(math) * tan(angle);
};

}  // namespace
}  // namespace podling::ops
