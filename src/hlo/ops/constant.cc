#include <cmath>
#include <limits>

#include "hlo/ops/ops.h"

namespace podling::hlo {
namespace {

std::string hexadecimal(std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits = "0123456789ABCDEF";
  std::string hex;
  for (const std::byte byte : bytes) {
    hex += kDigits[std::to_integer<size_t>(byte) / 16];
    hex += kDigits[std::to_integer<size_t>(byte) % 16];
  }
  return hex.empty() ? "" : "\"0x" + hex + "\"";
}

Value constant(const Type& type, std::string_view elements, std::any detail = {}) {
  std::string text = format("value = dense<{}> : {}", elements, to_string(type));
  return emit({"stablehlo.constant", std::move(text), Form::kConstant, {}, std::move(detail)}, {},
              type);
}

template <typename T>
Value literal_of(const std::vector<T>& elements, DType dtype, const Ints& shape) {
  return literal({dtype, shape}, std::as_bytes(std::span(elements)));
}

// Goes through float32 unless the target is wider, because TPUs have no f64.
Value reals(const std::vector<double>& values, DType dtype, const Ints& shape) {
  if (real_dtype(dtype) == kF64) return convert(literal_of(values, kF64, shape), dtype);
  return convert(literal_of(std::vector<float>(values.begin(), values.end()), kF32, shape), dtype);
}

Value integers(const Ints& values, DType dtype, const Ints& shape) {
  if (is_inexact(dtype)) return reals({values.begin(), values.end()}, dtype, shape);
  std::vector<std::byte> bytes;
  for (int64_t value : values) {
    if (dtype == kBool) value = value != 0 ? 1 : 0;
    const auto low = std::as_bytes(std::span(&value, 1)).first(byte_size(dtype));
    bytes.insert(bytes.end(), low.begin(), low.end());
  }
  if (!shape.empty()) return literal({dtype, shape}, bytes);
  if (dtype != kBool) return constant({dtype, {}}, hexadecimal(bytes), values[0]);
  return constant({kBool, {}}, values[0] != 0 ? "true" : "false", int64_t{values[0] != 0 ? 1 : 0});
}

Value extreme(DType dtype, bool high) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  decline_unless(!is_complex(dtype), "complex numbers have no order");
  if (is_float(dtype)) return scalar(high ? kInfinity : -kInfinity, dtype);
  if (dtype == kBool || is_unsigned(dtype)) return scalar(high ? -1 : 0, dtype);
  const int64_t top = std::numeric_limits<int64_t>::max() >> (64 - 8 * byte_size(dtype));
  return scalar(high ? top : -top - 1, dtype);
}

}  // namespace

Value Operand::as(DType dtype) const {
  if (value_) {
    require(value_->dtype() == dtype, "expected an operand of {}, got {}", name(dtype),
            name(value_->dtype()));
    return *value_;
  }
  if (integer_) return integers({*integer_}, dtype, {});
  if (is_inexact(dtype)) return reals({real_}, dtype, {});
  decline_unless(real_ == std::trunc(real_) && std::abs(real_) < 0x1p63, "{} is not of type {}",
                 real_, name(dtype));
  return integers({static_cast<int64_t>(real_)}, dtype, {});
}

Value literal(const Type& type, std::span<const std::byte> bytes) {
  require(std::ssize(bytes) == type.bytes(), "a literal has {} bytes, not {}", bytes.size(),
          type.bytes());
  // MLIR versions disagree on how hexadecimal booleans are packed.
  if (type.dtype == kBool) return convert(literal({kU8, type.shape}, bytes), kBool);
  return constant(type, hexadecimal(bytes));
}

Value literal(const Ints& values, DType dtype) {
  return integers(values, dtype, {std::ssize(values)});
}

Value literal(const std::vector<double>& values, DType dtype) {
  return reals(values, dtype, {std::ssize(values)});
}

Value scalar(const Operand& number, DType dtype) { return number.as(dtype); }

Value full(const Ints& shape, const Operand& number, DType dtype) {
  return broadcast(number.as(dtype), shape);
}

Value full_like(const Value& x, const Operand& number) {
  return full(x.shape(), number, x.dtype());
}

Value iota(const Ints& shape, int64_t dim, DType dtype) {
  if (dtype == kBool) return convert(iota(shape, dim, kI32), dtype);
  const Ints factors = spliced(range(std::ssize(shape)), dim, {Rule::kWhole});
  return emit(
      {"stablehlo.iota", format("iota_dimension = {} : i64", dim), Form::kIota, {{}, {factors}}},
      {}, {dtype, shape});
}

Value lowest(DType dtype) { return extreme(dtype, false); }
Value highest(DType dtype) { return extreme(dtype, true); }

}  // namespace podling::hlo
