#include "aten/dispatch/inference.h"

#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TensorIterator.h>
#include <ATen/native/TypeProperties.h>
#include <ATen/ops/ones.h>

namespace podling::aten {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

at::Tensor to_meta(const at::Tensor& tensor) {
  if (is_wrapped_number(tensor)) return tensor;
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

at::Tensor to_one_element(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::ones(c10::DimVector(tensor.dim(), 1), tensor.scalar_type());
}

std::vector<at::Tensor> call_with(const c10::OperatorHandle& op, Arguments arguments,
                                  at::Tensor (*replace)(const at::Tensor&), c10::Device device) {
  torch::jit::Stack stack;
  for (size_t i = 0; i < op.schema().arguments().size(); ++i) {
    if (arguments[i].isGenerator()) {
      stack.emplace_back();
    } else if (device.is_cpu() && op.schema().arguments()[i].is_out()) {
      // Only an empty out= tensor is resized without a warning.
      stack.push_back(map_tensors(
          arguments[i], [](const at::Tensor& out) { return at::ones({0}, out.scalar_type()); }));
    } else {
      stack.push_back(arguments[i].isDevice() ? device : map_tensors(arguments[i], replace));
    }
  }
  op.callBoxed(stack);
  return flatten_results(stack);
}

// The shape and strides that TensorIterator gives the result of these operands.
Layout broadcast_layout(const Route& route, Arguments arguments) {
  at::TensorIteratorConfig config;
  config.check_all_same_dtype(false).declare_static_dtype_and_device(c10::kByte, c10::kMeta);
  config.add_owned_output(at::Tensor());
  for (size_t i = 0; i < route.base.schema().arguments().size(); ++i) {
    if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
    const at::Tensor& tensor = arguments[i].toTensor();
    config.add_owned_input(
        at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), c10::kByte));
  }
  return Layout::of(config.build().output());
}

c10::ScalarType common_dtype(const Route& route, Arguments arguments) {
  at::native::ResultTypeState state;
  for (size_t i = 0; i < route.arguments.size(); ++i) {
    if (!route.arguments[i].run_time) continue;
    if (arguments[i].isTensor()) {
      state = at::native::update_result_type_state(arguments[i].toTensor(), state);
    } else if (arguments[i].isScalar()) {
      state = at::native::update_result_type_state(arguments[i].toScalar(), state);
    }
  }
  return at::native::result_type(state);
}

// Meta kernels accept dtypes that the CPU refuses, so the CPU itself is asked, with one element.
Inference infer_pointwise(const Route& route, Arguments arguments) {
  const Layout layout = broadcast_layout(route, arguments);
  if (route.op != route.base) call_with(route.op, arguments, to_one_element, c10::kCPU);
  std::vector<Layout> results;
  for (const at::Tensor& result : call_with(route.base, arguments, to_one_element, c10::kCPU)) {
    results.push_back({result.scalar_type(), layout.sizes, layout.strides});
  }
  // Comparisons compute in their operands' dtype, and so does abs of a complex number.
  const c10::ScalarType common = common_dtype(route, arguments);
  const bool narrows = results[0].dtype == c10::kBool || c10::isComplexType(common);
  return {results, narrows ? common : results[0].dtype};
}

}  // namespace

Layout Layout::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  Layout layout{tensor.scalar_type(), c10::DimVector(tensor.sizes()),
                c10::DimVector(tensor.strides())};
  if (!tensor.is_non_overlapping_and_dense()) layout.restride(c10::MemoryFormat::Contiguous);
  return layout;
}

void Layout::restride(c10::MemoryFormat format) {
  strides = c10::DimVector(at::detail::empty_meta(sizes, dtype, format).strides());
}

Inference infer(const Route& route, Arguments arguments) {
  if (route.lowering != nullptr && route.lowering->traits.pointwise) {
    return infer_pointwise(route, arguments);
  }
  if (route.lowering != nullptr && route.lowering->traits.without_meta) {
    if (route.form != Route::kInPlace) return {};
    return {std::vector{Layout::of(arguments[0].toTensor())}};
  }
  try {
    std::vector<Layout> results;
    for (const at::Tensor& result : call_with(route.base, arguments, to_meta, c10::kMeta)) {
      results.push_back(Layout::of(result));
    }
    return {results};
  } catch (const c10::NotImplementedError&) {
    return {};
  }
}

PlainDispatch::PlainDispatch()
    : excluded_(c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset),
      torch_function_state_(at::impl::PythonTorchFunctionTLS::get_disabled_state()) {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::ALL_DISABLED);
}

PlainDispatch::~PlainDispatch() {
  at::impl::PythonTorchFunctionTLS::set_disabled_state(
      static_cast<at::impl::TorchFunctionDisabledState>(torch_function_state_));
}

}  // namespace podling::aten
