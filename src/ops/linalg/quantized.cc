// Products of int8 and float8 matrices.
#include "ops/core/backend.h"

namespace podling::ops {
namespace {

void require_matrices(const Value& a, const Value& b) {
  require(a.rank() == 2 && b.rank() == 2 && a.size(1) == b.size(0),
          "expected matrices that can be multiplied");
}

LOWER("_int_mm", kWithoutMeta)(Value a, Value b) {
  require_matrices(a, b);
  require((a.dtype() == kI8 || a.dtype() == kU8) && b.dtype() == kI8, "expected int8 operands");
  if (a.dtype() == kU8)
    return dot(convert(a, kI32), convert(b, kI32), {{1}, {0}}, Precision::kDefault);
  return dot(a, b, {{1}, {0}}, Precision::kDefault, kI32);
};

// The scales are one for each matrix, or one for each row of `a` and each column of `b`.
Value scaled_product(const Value& a, const Value& b, const Value& scale_a, const Value& scale_b,
                     const std::optional<Value>& bias) {
  require_matrices(a, b);
  for (const Value& x : {a, b}) {
    require(is_float(x.dtype()) && byte_size(x.dtype()) == 1, "expected float8 operands");
  }
  const bool is_whole = scale_a.numel() == 1 && scale_b.numel() == 1;
  require(scale_a.dtype() == kF32 && scale_b.dtype() == kF32 &&
              (is_whole ||
               (scale_a.shape() == Ints{a.size(0), 1} && scale_b.shape() == Ints{1, b.size(1)})),
          "expected float32 scales for whole matrices, or for rows and columns");
  require(!bias || bias->numel() == b.size(1), "expected one bias for each column");
  // bfloat16 holds every float8 exactly.
  const auto exact = [](const Value& x) { return convert(convert(x, kBF16), kF32); };
  const Value product =
      own_or_portable([&] { return backend().float8_product(a, b); },
                      [&] { return dot(exact(a), exact(b), {{1}, {0}}, Precision::kDefault); });
  const Value scaled = is_whole ? product * (reshape(scale_a, {}) * reshape(scale_b, {}))
                                : product * scale_a * scale_b;
  return bias ? scaled + convert(reshape(*bias, {b.size(1)}), kF32) : scaled;
}

LOWER("_scaled_mm", kWithoutMeta)
(Value a, Value b, Value scale_a, Value scale_b, std::optional<Value> bias,
 std::optional<Value> scale_result, std::optional<DType> dtype) {
  Value result = scaled_product(a, b, scale_a, scale_b, bias);
  const DType wanted = dtype.value_or(a.dtype());
  // As on the CPU, which applies it only to a float8 dtype that the caller has named.
  if (scale_result && dtype && byte_size(wanted) == 1) {
    require(scale_result->type.bytes() == 4 && scale_result->dtype() == kF32,
            "expected one float32 scale");
    result = result / reshape(*scale_result, {});
  }
  return convert(result, wanted);
};

LOWER("_scaled_mm_v2", kWithoutMeta)
(Value a, Value b, Values scale_a, Ints recipe_a, Unused /*swizzle*/, Values scale_b, Ints recipe_b,
 Unused /*swizzle*/, std::optional<Value> bias, std::optional<DType> dtype, Ints contracted) {
  require(scale_a.size() == 1 && scale_b.size() == 1 && recipe_a == recipe_b &&
              recipe_a == Ints{scale_a[0].numel() * scale_b[0].numel() == 1 ? 0 : 1} &&
              contracted.empty(),
          "only scales for whole matrices, or for rows and columns, have a lowering");
  return convert(scaled_product(a, b, scale_a[0], scale_b[0], bias), dtype.value_or(a.dtype()));
};

}  // namespace
}  // namespace podling::ops
