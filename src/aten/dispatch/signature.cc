#include "aten/dispatch/signature.h"

#include <bit>

#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "aten/tensor/number.h"
#include "aten/tensor/transfer.h"

namespace podling::aten {
namespace {

enum Tag : uint8_t { kNone, kTensor, kHostScalar, kRunTime, kConstant, kList, kString, kOther };

int64_t word(Tag tag, int64_t a = 0, int64_t b = 0, int64_t c = 0) {
  return tag | a << 8 | b << 16 | c << 24;
}

[[noreturn]] void refuse_devices(const Route& route, c10::Device first, c10::Device second) {
  TORCH_CHECK(false, short_name(route.op),
              ": Expected all tensors to be on the same device, but found at least two devices, ",
              first, " and ", second, ". Move them to one with .to(device).");
}

}  // namespace

Signature::Signature(const Route& route, c10::ArrayRef<c10::IValue> arguments) {
  if (route.lowering == nullptr || !route.lowering->traits.pointwise)
    precisions = Precisions::current();
  key.push_back(reinterpret_cast<intptr_t>(&route));
  key.push_back(word(kOther, static_cast<int64_t>(c10::get_default_dtype_as_scalartype()),
                     2 * static_cast<int64_t>(narrowing) + (uses_bfloat16() ? 1 : 0),
                     precisions.code()));
  key.push_back(reinterpret_cast<intptr_t>(&graph::target()));
  for (size_t i = 0; i < arguments.size(); ++i) add(route, i, arguments[i]);
  if (!device.has_index()) device = resolve(std::nullopt);
}

void Signature::add(const Route& route, size_t index, const c10::IValue& value) {
  if (value.isTensor()) {
    add_tensor(route, index, value.toTensor());
  } else if (value.isScalar() && !value.isSymInt() && !value.isSymFloat()) {
    add_number(route, index, value.toScalar());
  } else if (value.isNone()) {
    key.push_back(kNone);
  } else if (value.isList()) {
    const c10::ArrayRef<c10::IValue> items = value.toListRef();
    key.push_back(word(kList, 0, 0, static_cast<int64_t>(items.size())));
    for (const c10::IValue& item : items) add(route, index, item);
  } else if (value.isString()) {
    const std::string& text = value.toStringRef();
    key.push_back(word(kString, 0, 0, std::ssize(text)));
    key.append(text.begin(), text.end());
  } else if (value.isGenerator()) {
    generator = value.toGenerator();
    key.push_back(kNone);
  } else if (value.isDevice() && value.toDevice().is_xla()) {
    if (tensors.empty()) device = resolve(value.toDevice());
    key.push_back(kOther);
  } else {
    complete = false;
  }
}

void Signature::add_tensor(const Route& route, size_t index, const at::Tensor& tensor) {
  if (!tensor.defined()) {
    key.push_back(kNone);
    return;
  }
  const auto dtype = static_cast<int64_t>(tensor.scalar_type());
  if (!tensor.is_xla()) {
    if (!tensor.is_cpu() || tensor.dim() != 0 || route.arguments[index].written) {
      refuse_devices(route, device.has_index() ? device : resolve(std::nullopt), tensor.device());
    }
    key.push_back(word(kHostScalar, dtype, tensor.unsafeGetTensorImpl()->is_wrapped_number()));
    add_number(route, index, host_number(tensor));
    return;
  }
  if (tensors.empty()) device = tensor.device();
  if (tensor.device() != device) refuse_devices(route, device, tensor.device());
  tensors.push_back(&tensor);
  tensor_arguments.push_back(index);
  key.push_back(word(kTensor, dtype, static_cast<int64_t>(look_up_dtype(tensor)), tensor.dim()));
  key.append(tensor.sizes().begin(), tensor.sizes().end());
  key.append(tensor.strides().begin(), tensor.strides().end());
}

void Signature::add_number(const Route& route, size_t index, const c10::Scalar& number) {
  const auto kind = static_cast<int64_t>(number.type());
  if (is_run_time(route, index, number)) {
    key.push_back(word(kRunTime, kind));
    numbers.push_back(number);
    return;
  }
  key.push_back(word(kConstant, kind));
  if (number.isIntegral(/*includeBool=*/true)) {
    key.push_back(integer_bits(number));
  } else {
    const c10::complex<double> value = number.toComplexDouble();
    key.append({std::bit_cast<int64_t>(value.real()), std::bit_cast<int64_t>(value.imag())});
  }
}

bool is_run_time(const Route& route, size_t index, const c10::Scalar& number) {
  const Route::Argument& argument = route.arguments[index];
  if (!argument.run_time) return false;
  if (number.isComplex()) return true;
  // An integer default, such as alpha=1, is no schedule, and is worth no argument.
  const auto& usual = argument.default_number;
  if (usual && usual->type() == c10::kLong && number.type() == c10::kLong &&
      usual->toLong() == number.toLong()) {
    return false;
  }
  const auto constant_if = route.lowering->traits.constant_if;
  return constant_if == nullptr || !constant_if(number.toDouble());
}

void upload_indices(const Route& route, std::span<c10::IValue> arguments) {
  for (size_t i = 1; i < arguments.size(); ++i) {
    if (!route.arguments[i].may_be_on_cpu || !arguments[0].isTensor()) continue;
    const c10::Device device = arguments[0].toTensor().device();
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& index) {
      return device.is_xla() && index.is_cpu() ? upload(index, device) : index;
    });
  }
}

}  // namespace podling::aten
