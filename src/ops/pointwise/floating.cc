// Ops on the representation of floating-point numbers: signs, infinities, exponents and digits.
#include "ops/pointwise/floating.h"

#include <cmath>

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

Value bits_of(const Value& x) { return bitcast(x, x.dtype() == kF64 ? kI64 : kI32); }

}  // namespace

Value sign_bit(const Value& x) { return (is_float(x.dtype()) ? bits_of(x) : x) < 0; }

Value signum(const Value& x) {
  if (is_complex(x.dtype())) return select(x == 0, 0, x / convert(abs(x), x.dtype()));
  return x.dtype() == kBool ? x : convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
}

Value copy_sign(const Value& magnitude, const Value& sign) {
  return select(sign_bit(sign), -abs(magnitude), abs(magnitude));
}

Value is_inf(const Value& x) {
  if (is_complex(x.dtype())) return is_inf(real(x)) | is_inf(imag(x));
  return ~is_finite(x) & ~is_nan(x);
}

Value polynomial(const Value& x, const std::vector<double>& coefficients) {
  Value total = full_like(x, coefficients.back());
  for (size_t k = coefficients.size() - 1; k-- > 0;) total = total * x + coefficients[k];
  return total;
}

namespace {

POINTWISE("sign sgn")(Value x) { return signum(x); };
POINTWISE("signbit")(Value x) { return sign_bit(x); };
POINTWISE("copysign.Tensor copysign.Scalar")(Value a, Value b) { return copy_sign(a, b); };
POINTWISE("isinf")(Value x) { return is_inf(x); };
POINTWISE("isposinf")(Value x) { return is_inf(x) & (x > 0); };
POINTWISE("isneginf")(Value x) { return is_inf(x) & (x < 0); };

POINTWISE("nextafter")(Value from, Value to) {
  return next_after(convert(from, result_dtype()), convert(to, result_dtype()));
};

using Replacement = std::optional<Scalar>;

POINTWISE("nan_to_num")(Value x, Replacement nan, Replacement above, Replacement below) {
  if (!is_inexact(x.dtype())) return x;
  const DType dtype = real_dtype(x.dtype());
  const Value largest = convert(next_after(highest(real_dtype(result_dtype())), 0), dtype);
  const auto replace = [&](const Value& part) {
    const Value bound = select(part > 0, above ? above->cast(dtype) : largest,
                               below ? below->cast(dtype) : -largest);
    return select(is_nan(part), nan ? nan->cast(dtype) : scalar(0, dtype),
                  select(is_finite(part), part, bound));
  };
  return is_complex(x.dtype()) ? complex(replace(real(x)), replace(imag(x))) : replace(x);
};

POINTWISE("frexp.Tensor")(Value x) {
  const int fraction_bits = x.dtype() == kF64 ? 52 : 23;
  const int64_t field = x.dtype() == kF64 ? 0x7FF : 0xFF;
  const int64_t field_of_half = field / 2 - 1;
  // XLA reads a subnormal number as 0, so its fraction is taken as an integer and normalized.
  const Value given = bits_of(x);
  const Value fraction = given & ((int64_t{1} << fraction_bits) - 1);
  const Value subnormal = ((given & (field << fraction_bits)) == 0) & (fraction != 0);
  const Value normal = select(subnormal, copy_sign(convert(fraction, x.dtype()), x), x);
  const Value bits = bits_of(normal);
  const Value mantissa = (bits & ~(field << fraction_bits)) | (field_of_half << fraction_bits);
  const Value exponent = ((bits >> fraction_bits) & field) - field_of_half;
  const Value ordinary = is_finite(normal) & (normal != 0);
  return Values{
      select(ordinary, bitcast(mantissa, x.dtype()), x),
      select(subnormal, exponent - (field_of_half + fraction_bits), select(ordinary, exponent, 0))};
};

// The scales are run-time numbers because XLA divides by a constant inexactly, which moves ties.
POINTWISE("round.decimals")(Value x, Scalar decimals) {
  require_float(x);
  const auto scale = [&](double sign) {
    const auto power = [sign](double n) { return std::pow(10, std::max(sign * n, 0.0)); };
    return derive(power, decimals).cast(x.dtype());
  };
  const Value up = scale(1);
  const Value down = scale(-1);
  return round_even(x * up / down) * down / up;
};

}  // namespace
}  // namespace podling::ops
