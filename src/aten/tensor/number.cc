#include "aten/tensor/number.h"

#include <ATen/ops/_local_scalar_dense_cpu_dispatch.h>
#include <c10/core/DynamicCast.h>

#include "aten/tensor/dtype.h"

namespace podling::aten {

c10::Scalar host_number(const at::Tensor& tensor) {
  c10::Scalar number = at::cpu::_local_scalar_dense(tensor);
  if (tensor.is_conj()) number = number.conj();
  return tensor.is_neg() ? -number : number;
}

int64_t integer_bits(const c10::Scalar& number) {
  return number.type() == c10::kUInt64 ? static_cast<int64_t>(number.toUInt64()) : number.toLong();
}

graph::Scalar to_scalar(const c10::Scalar& number, hlo::DType dtype, bool checked) {
  const c10::ScalarType type = to_scalar_type(dtype);
  if (checked) {
    switch (type) {
#define PODLING_CHECK(cpp_type, name) \
  case c10::ScalarType::name:         \
    number.to<cpp_type>();            \
    break;
      AT_FORALL_SCALAR_TYPES_WITH_COMPLEX(PODLING_CHECK)
#undef PODLING_CHECK
      default:
        break;
    }
  }
  alignas(c10::complex<double>) decltype(graph::Scalar::bits) bits{};
  if (number.isComplex()) {
    c10::cast_and_store(type, bits.data(), number.toComplexDouble());
  } else if (number.isFloatingPoint()) {
    c10::cast_and_store(type, bits.data(), number.toDouble());
  } else if (number.type() == c10::kUInt64) {
    c10::cast_and_store(type, bits.data(), number.toUInt64());
  } else {
    c10::cast_and_store(type, bits.data(), number.toLong());
  }
  return {dtype, bits};
}

}  // namespace podling::aten
