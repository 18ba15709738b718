#include "aten/tensor/number.h"

#include <c10/core/DynamicCast.h>

#include "aten/tensor/dtype.h"

namespace podling::aten {

c10::Scalar host_number(const at::TensorBase& tensor) {
  const c10::ScalarType dtype = tensor.scalar_type();
  const void* data = tensor.const_data_ptr();
  c10::Scalar number;
  if (dtype == c10::kBool) {
    number = c10::fetch_and_cast<bool>(dtype, data);
  } else if (dtype == c10::kUInt64) {
    number = c10::fetch_and_cast<uint64_t>(dtype, data);
  } else if (c10::isComplexType(dtype)) {
    number = c10::fetch_and_cast<c10::complex<double>>(dtype, data);
  } else if (c10::isFloatingType(dtype)) {
    number = c10::fetch_and_cast<double>(dtype, data);
  } else {
    number = c10::fetch_and_cast<int64_t>(dtype, data);
  }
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
