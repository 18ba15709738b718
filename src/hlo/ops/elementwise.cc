#include "hlo/ops/ops.h"

namespace podling::hlo {
namespace {

using Accepts = bool (*)(DType);
bool is_any(DType /*dtype*/) { return true; }
bool is_number(DType dtype) { return dtype != kBool; }
bool is_ordered(DType dtype) { return !is_complex(dtype); }
bool is_real_number(DType dtype) { return is_integer(dtype) || is_float(dtype); }
bool is_bits(DType dtype) { return !is_inexact(dtype); }

Values aligned(const Operand& a, const Operand& b) {
  const std::optional<Value>& typed = a.value() ? a.value() : b.value();
  if (!typed) fail("two plain numbers have no dtype");
  const Value x = a.as(typed->dtype());
  const Value y = b.as(typed->dtype());
  const Ints shape = broadcast_shapes(x.shape(), y.shape());
  return {broadcast(x, shape), broadcast(y, shape)};
}

Value elementwise(std::string_view op, const Values& operands, DType dtype, std::any primitive = {},
                  std::string attributes = {}) {
  return emit(
      {std::string(op), std::move(attributes), Form::kElementwise, {}, std::move(primitive)},
      operands, {dtype, operands[0].shape()});
}

Value apply(std::string_view op, const Values& operands, Accepts accepts, std::any primitive = {}) {
  decline_unless(accepts(operands[0].dtype()), "{} does not take {}", op,
                 name(operands[0].dtype()));
  return elementwise(op, operands, operands[0].dtype(), std::move(primitive));
}

// It is optional, but without it constants are folded as if unsigned: 0 <= -1 becomes true.
std::string_view comparison_type(DType dtype) {
  if (is_inexact(dtype)) return "FLOAT";
  return dtype == kBool || is_unsigned(dtype) ? "UNSIGNED" : "SIGNED";
}

Value compare(std::string_view direction, const Operand& a, const Operand& b, Accepts accepts,
              std::any primitive = {}) {
  const Values operands = aligned(a, b);
  decline_unless(accepts(operands[0].dtype()), "complex numbers have no order");
  return elementwise("stablehlo.compare", operands, kBool, std::move(primitive),
                     format("comparison_direction = #stablehlo<comparison_direction {}>, "
                            "compare_type = #stablehlo<comparison_type {}>",
                            direction, comparison_type(operands[0].dtype())));
}

Value to_real(std::string_view op, const Value& x) {
  return elementwise(op, {x}, real_dtype(x.dtype()));
}

}  // namespace

Value convert(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (is_complex(x.dtype()) && !is_complex(dtype)) {
    return dtype == kBool ? x != 0 : convert(real(x), dtype);
  }
  if (is_complex(dtype) && !is_complex(x.dtype())) return complex(convert(x, real_dtype(dtype)), 0);
  // XLA saturates where PyTorch wraps: -1.0 must become 255 in uint8.
  if (is_float(x.dtype()) && is_integer(dtype) && byte_size(dtype) < 4) {
    return convert(convert(x, kI32), dtype);
  }
  // This dtype has no infinity. PyTorch gives its largest number, where XLA gives NaN.
  if (dtype == kF8E4M3) {
    const Value wide = is_float(x.dtype()) && byte_size(x.dtype()) > 1 ? x : convert(x, kF32);
    return elementwise("stablehlo.convert", {clamp(wide, -448, 448)}, dtype, Primitive::kConvert);
  }
  Value result = elementwise("stablehlo.convert", {x}, dtype, Primitive::kConvert);
  if (dtype == kF32 && (x.dtype() == kBF16 || x.dtype() == kF16)) {
    Builder::current().note_widening(result, x);
  }
  return result;
}

Value bitcast(const Value& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (x.dtype() == kBool) return bitcast(convert(x, kU8), dtype);
  if (dtype == kBool) return convert(bitcast(x, kU8), kBool);
  decline_unless(!is_complex(x.dtype()) && !is_complex(dtype),
                 "bitcast does not take complex numbers");
  const int64_t from = byte_size(x.dtype());
  const int64_t to = byte_size(dtype);
  if (from == to) return elementwise("stablehlo.bitcast_convert", {x}, dtype);
  Ints shape = x.shape();
  if (from > to) shape.push_back(from / to);
  if (from < to) {
    require(x.rank() > 0 && x.size(-1) == to / from, "bitcast: the last size must be {}",
            to / from);
    shape.pop_back();
  }
  return emit({"stablehlo.bitcast_convert"}, {x}, {dtype, shape});
}

#define PODLING_BINARY(function, op, ...)              \
  Value function(const Operand& a, const Operand& b) { \
    return apply(op, aligned(a, b), __VA_ARGS__);      \
  }
PODLING_BINARY(operator-, "stablehlo.subtract", is_number, Primitive::kSubtract)
PODLING_BINARY(operator/, "stablehlo.divide", is_number)
PODLING_BINARY(operator%, "stablehlo.remainder", is_real_number)
PODLING_BINARY(operator&, "stablehlo.and", is_bits, Primitive::kAnd)
PODLING_BINARY(operator|, "stablehlo.or", is_bits)
PODLING_BINARY(operator^, "stablehlo.xor", is_bits)
PODLING_BINARY(operator<<, "stablehlo.shift_left", is_integer)
PODLING_BINARY(maximum, "stablehlo.maximum", is_ordered)
PODLING_BINARY(minimum, "stablehlo.minimum", is_ordered)
PODLING_BINARY(pow, "stablehlo.power", is_number)
PODLING_BINARY(atan2, "stablehlo.atan2", is_float)
PODLING_BINARY(next_after, "chlo.next_after", is_float)

Value operator+(const Operand& a, const Operand& b) {
  const Values operands = aligned(a, b);
  if (operands[0].dtype() == kBool) return operands[0] | operands[1];
  return apply("stablehlo.add", operands, is_any, Primitive::kAdd);
}

Value operator*(const Operand& a, const Operand& b) {
  const Values operands = aligned(a, b);
  if (operands[0].dtype() == kBool) return operands[0] & operands[1];
  return apply("stablehlo.multiply", operands, is_any, Primitive::kMultiply);
}

Value operator>>(const Operand& a, const Operand& b) {
  const Values operands = aligned(a, b);
  return apply(is_unsigned(operands[0].dtype()) ? "stablehlo.shift_right_logical"
                                                : "stablehlo.shift_right_arithmetic",
               operands, is_integer);
}

#define PODLING_COMPARISON(function, direction, ...)   \
  Value function(const Operand& a, const Operand& b) { \
    return compare(direction, a, b, __VA_ARGS__);      \
  }
PODLING_COMPARISON(operator==, "EQ", is_any, Primitive::kEqual)
PODLING_COMPARISON(operator!=, "NE", is_any)
PODLING_COMPARISON(operator<, "LT", is_ordered, Primitive::kLess)
PODLING_COMPARISON(operator<=, "LE", is_ordered, Primitive::kLessEqual)
PODLING_COMPARISON(operator>, "GT", is_ordered, Primitive::kGreater)
PODLING_COMPARISON(operator>=, "GE", is_ordered, Primitive::kGreaterEqual)

Value operator-(const Value& x) { return apply("stablehlo.negate", {x}, is_number); }
Value operator~(const Value& x) { return apply("stablehlo.not", {x}, is_bits); }

Value complex(const Operand& real, const Operand& imag) {
  const Values parts = aligned(real, imag);
  const DType dtype = parts[0].dtype();
  decline_unless(dtype == kF32 || dtype == kF64, "there is no complex {}", name(dtype));
  return elementwise("stablehlo.complex", parts, dtype == kF32 ? kC64 : kC128);
}

Value select(const Value& condition, const Operand& if_true, const Operand& if_false) {
  decline_unless(condition.dtype() == kBool, "select takes a boolean condition");
  const Values sides = aligned(if_true, if_false);
  const Ints shape = broadcast_shapes(condition.shape(), sides[0].shape());
  return elementwise(
      "stablehlo.select",
      {broadcast(condition, shape), broadcast(sides[0], shape), broadcast(sides[1], shape)},
      sides[0].dtype(), Primitive::kSelect);
}

Value clamp(const Value& x, const Operand& low, const Operand& high) {
  return minimum(maximum(x, low), high);
}

Value abs(const Value& x) {
  return x.dtype() == kBool || is_unsigned(x.dtype()) ? x : to_real("stablehlo.abs", x);
}

Value real(const Value& x) { return is_complex(x.dtype()) ? to_real("stablehlo.real", x) : x; }

Value imag(const Value& x) {
  return is_complex(x.dtype()) ? to_real("stablehlo.imag", x) : full_like(x, 0);
}

Value conj(const Value& x) { return is_complex(x.dtype()) ? complex(real(x), -imag(x)) : x; }

Value is_nan(const Value& x) { return compare("NE", x, x, is_any); }

Value is_finite(const Value& x) {
  if (is_complex(x.dtype())) return is_finite(real(x)) & is_finite(imag(x));
  if (!is_float(x.dtype())) return full(x.shape(), true, kBool);
  return elementwise("stablehlo.is_finite", {x}, kBool);
}

#define PODLING_DEFINE(function, op) \
  Value function(const Value& x) { return apply(op, {x}, is_inexact); }
PODLING_FLOAT_FUNCTIONS(PODLING_DEFINE)

}  // namespace podling::hlo
