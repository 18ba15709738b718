#include "aten/kernels/layouts.h"

#include <torch/library.h>

#include "aten/dispatch/dispatcher.h"

namespace podling::aten {
namespace {

using c10::DispatchKey;

void refuse(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* /*stack*/) {
  require_dense(op.schema().name(), keys);
}

// PyTorch picks this op's kernel by its tensors alone, whichever device it is asked for.
void select_for_nesting(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) {
  const c10::IValue device = named(op, arguments_of(op, *stack), "device");
  if (device.isDevice() ? device.toDevice().is_xla() : keys.has(DispatchKey::XLA)) {
    require_dense(op.schema().name(), c10::DispatchKeySet(DispatchKey::NestedTensor));
  }
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect),
      stack);
}

void refuse_all(torch::Library& library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<refuse>());
}

// These have composite kernels, which come before a fallback and fail in obscure ways.
void refuse_composites(torch::Library& library) {
  for (const char* name : {"_to_copy", "sparse_compressed_tensor.comp_plain_value",
                           "sparse_compressed_tensor.comp_plain_value_size"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<refuse>());
  }
}

TORCH_LIBRARY_IMPL(_, SparseXLA, library) { refuse_all(library); }
TORCH_LIBRARY_IMPL(_, SparseCsrXLA, library) { refuse_all(library); }
TORCH_LIBRARY_IMPL(_, QuantizedXLA, library) { refuse_all(library); }
TORCH_LIBRARY_IMPL(_, NestedTensorXLA, library) { refuse_all(library); }
TORCH_LIBRARY_IMPL(aten, SparseCsrXLA, library) { refuse_composites(library); }
TORCH_LIBRARY_IMPL(aten, QuantizedXLA, library) { refuse_composites(library); }

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {
  library.impl("_nested_tensor_from_tensor_list",
               torch::CppFunction::makeFromBoxedFunction<select_for_nesting>());
}

}  // namespace

void require_dense(std::string_view op, c10::DispatchKeySet keys) {
  for (const auto& [key, layout] : {std::pair{DispatchKey::Sparse, "sparse"},
                                    {DispatchKey::SparseCsr, "sparse"},
                                    {DispatchKey::Quantized, "quantized"},
                                    {DispatchKey::NestedTensor, "nested"},
                                    {DispatchKey::MkldnnCPU, "mkldnn"}}) {
    TORCH_CHECK_NOT_IMPLEMENTED(!keys.has(key), op, ": the xla device has no ", layout,
                                " tensors. Use a dense tensor, or keep this one on the CPU.");
  }
}

}  // namespace podling::aten
