#include "aten/dispatch/registration.h"

#include <torch/library.h>

#include "aten/dispatch/record.h"
#include "aten/dispatch/route.h"
#include "graph/cache.h"

namespace podling::aten {
namespace {

using c10::DispatchKey;
using torch::CppFunction;

// PyTorch lists a composite kernel under every backend it serves, so the CPU's entry is that
// kernel.
void run_composite(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

// PyTorch's own loop over the tensors defines the results. Sharing its numbers keeps an optimizer's
// program at a few scalar arguments rather than thousands.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  SharedScalars shared;
  run_composite(op, stack);
}

// The kernel to register by name, if neither the op's composite nor the backend fallback is right.
std::optional<CppFunction> kernel_for(const c10::OperatorHandle& op) {
  const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const auto is_lowered = [&] { return Route(op).lowering != nullptr; };
  const auto recorded = [] { return CppFunction::makeFromBoxedFunction<record>(); };
  if (has(DispatchKey::XLA)) return std::nullopt;
  // Its factorisation runs on the CPU anyway, and the result is less to upload than the factors.
  if (op.schema().name() == "aten::linalg_pinv") return std::nullopt;

  if (has(DispatchKey::CompositeImplicitAutograd)) {
    // Only an op that the CPU also overrides has a derivative of its own; others would lose theirs.
    if (has(DispatchKey::CPU) && is_lowered()) return recorded();
  } else if (has(DispatchKey::CompositeExplicitAutograd)) {
    const bool is_foreach = op.schema().name().starts_with("aten::_foreach_");
    if (is_foreach) return CppFunction::makeFromBoxedFunction<run_foreach>();
    if (is_lowered()) return recorded();
  } else if (has(DispatchKey::CompositeExplicitAutogradNonFunctional) && !has(DispatchKey::CPU) &&
             !is_lowered()) {
    // PyTorch withholds these from XLA because they use views, which here are true ones.
    return CppFunction::makeFromBoxedFunction<run_composite>();
  }
  return std::nullopt;
}

TORCH_LIBRARY_FRAGMENT(podling, library) {
  library.def(
      "all_reduce(Tensor[] xs, str op, Scalar? scale, int[][] groups, bool independent=False) -> "
      "Tensor[]");
  library.def(
      "broadcast(Tensor[] xs, int[] roots, int[][] groups, bool independent=False) -> Tensor[]");
  library.def("all_gather(Tensor x, int dim, int[][] groups, bool independent=False) -> Tensor");
  library.def(
      "reduce_scatter(Tensor x, str op, Scalar? scale, int dim, int[][] groups, bool "
      "independent=False) -> Tensor");
  library.def(
      "all_to_all(Tensor x, int split_dim, int concat_dim, int[][] groups, bool independent=False) "
      "-> Tensor");
  library.def("collective_permute(Tensor x, int[][] pairs) -> Tensor");
  library.def("optimization_barrier(Tensor[] xs) -> Tensor[]");
  library.def("call(Tensor[] operands, int function) -> Tensor[]");
  library.def("custom_call(Tensor[] operands, str target, str config, Tensor[] like) -> Tensor[]");
  library.def("to_local(Tensor x, int[] shape, int[] partitions, int[][] axes) -> Tensor");
  library.def("to_global(Tensor x, int[] shape, int[] partitions, int[][] axes) -> Tensor");
  library.def("place(Tensor x, bool on_host) -> Tensor");
  library.def("pad_rows(Tensor x, int dim, Scalar count, int capacity, Scalar? fill) -> Tensor");
  library.def("checked_rows(Tensor index, Scalar count, bool wraps, bool index_error) -> Tensor");
  library.def("stack_each(Tensor[] rows, int count) -> Tensor[]");
  library.def("unstack(Tensor[] stacks, Scalar[] rows) -> Tensor[]");
  library.def("sliding_window(Tensor mask, int size) -> Tensor");
}

torch::Library& library_for(const char* name_space, DispatchKey key) {
  return graph::immortal<torch::Library>(torch::Library::IMPL, name_space, key, __FILE__, __LINE__);
}

}  // namespace

void register_kernels() {
  library_for("_", DispatchKey::XLA).fallback(CppFunction::makeFromBoxedFunction<record>());

  torch::Library& library = library_for("aten", DispatchKey::XLA);
  for (const auto& [name, op] : aten_ops()) {
    if (auto kernel = kernel_for(op)) library.impl(short_name(op).c_str(), std::move(*kernel));
  }
}

}  // namespace podling::aten
