#include "aten/tensor/dtype.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "runtime/process.h"

namespace podling::aten {
namespace {

// In the order of hlo::DType.
constexpr std::array kScalarTypes = {
    c10::kBool,     c10::kByte,  c10::kUInt16, c10::kUInt32,        c10::kUInt64,       c10::kChar,
    c10::kShort,    c10::kInt,   c10::kLong,   c10::kFloat8_e4m3fn, c10::kFloat8_e5m2,  c10::kHalf,
    c10::kBFloat16, c10::kFloat, c10::kDouble, c10::kComplexFloat,  c10::kComplexDouble};

std::atomic<bool> is_set = false;
std::atomic<bool> has_been_set = false;

}  // namespace

hlo::DType to_dtype(c10::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  TORCH_CHECK_NOT_IMPLEMENTED(found != kScalarTypes.end(), "xla tensors cannot have the dtype ",
                              type, ". Convert the tensor, or keep it on the CPU.");
  return static_cast<hlo::DType>(found - kScalarTypes.begin());
}

c10::ScalarType to_scalar_type(hlo::DType dtype) {
  return kScalarTypes[static_cast<size_t>(dtype)];
}

bool uses_bfloat16() { return is_set.load(std::memory_order_relaxed); }
bool has_used_bfloat16() { return has_been_set.load(std::memory_order_relaxed); }

void refresh_narrowing() {
  const bool is_set_now = runtime::flag("XLA_USE_BF16") || runtime::flag("XLA_DOWNCAST_BF16");
  if (is_set_now) has_been_set = true;
  is_set.store(is_set_now, std::memory_order_relaxed);
}

hlo::DType held_dtype(c10::ScalarType type, size_t rank) {
  return uses_bfloat16() && type == c10::kDouble && rank > 0 ? hlo::kF32 : to_dtype(type);
}

}  // namespace podling::aten
