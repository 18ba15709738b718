#include "aten/dtype.h"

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

std::atomic<Narrowing> current_narrowing = Narrowing::kNone;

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

Narrowing narrowing() { return current_narrowing.load(std::memory_order_relaxed); }

void refresh_narrowing() {
  if (runtime::flag("XLA_USE_BF16")) {
    current_narrowing = Narrowing::kUseBf16;
  } else {
    current_narrowing =
        runtime::flag("XLA_DOWNCAST_BF16") ? Narrowing::kDowncast : Narrowing::kNone;
  }
}

hlo::DType held_dtype(c10::ScalarType type, size_t rank) {
  if (narrowing() == Narrowing::kNone || rank == 0) return to_dtype(type);
  if (type == c10::kDouble) return narrowing() == Narrowing::kUseBf16 ? hlo::kBF16 : hlo::kF32;
  return type == c10::kFloat ? hlo::kBF16 : to_dtype(type);
}

}  // namespace podling::aten
