// Ops whose result's shape depends on values. The host reads the one number that sets the shape,
// as it does for a GPU, and the elements stay on the device.
#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/IndexingUtils.h>
#include <ATen/ops/count_nonzero.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/dispatch/record.h"

namespace podling::aten {
namespace {

using torch::jit::Stack;
using Subscripts = c10::List<std::optional<at::Tensor>>;

c10::IValue& argument(const c10::OperatorHandle& op, Stack* stack, size_t index) {
  return torch::jit::peek(*stack, index, op.schema().arguments().size());
}

at::Tensor nonzero(const at::Tensor& self) {
  const at::Tensor rows = self.nonzero_static(at::count_nonzero(self).item<int64_t>());
  // The CPU stores each column contiguously.
  return rows.t().clone(c10::MemoryFormat::Contiguous).t();
}

at::Tensor masked_select(const at::Tensor& self, const at::Tensor& mask) {
  TORCH_CHECK(mask.scalar_type() == c10::kBool, "masked_select: expected BoolTensor for mask");
  const auto [elements, selected] = at::expand_outplace(self, mask);
  return elements->unsqueeze(0).index(Subscripts({selected->unsqueeze(0)}));
}

bool is_mask(const std::optional<at::Tensor>& index) {
  return index && (index->scalar_type() == c10::kBool || index->scalar_type() == c10::kByte);
}

std::vector<at::Tensor> given_indices(const c10::IValue& subscripts) {
  std::vector<at::Tensor> indices;
  for (const c10::IValue& index : subscripts.toListRef()) {
    if (index.isTensor() && index.toTensor().defined()) indices.push_back(index.toTensor());
  }
  return indices;
}

// Replaces each mask among the subscripts with the coordinates that it selects.
void record_index(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& subscripts = argument(op, stack, 1);
  if (std::ranges::any_of(given_indices(subscripts), is_mask)) {
    const at::Tensor& self = argument(op, stack, 0).toTensor();
    const Subscripts given = subscripts.toOptionalTensorList();
    TORCH_CHECK_INDEX(std::ssize(given) <= self.dim(), "too many indices for tensor of dimension ",
                      self.dim(), " (got ", given.size(), ")");
    std::vector<at::Tensor> indices = at::native::expandTensors(self, given);
    while (!indices.empty() && !indices.back().defined()) indices.pop_back();
    subscripts = at::native::toListOfOptionalTensors(indices);
  }
  record(op, stack);
}

// Writing through one mask alone has a lowering that needs no count.
void record_index_put(const c10::OperatorHandle& op, Stack* stack) {
  const std::vector<at::Tensor> indices = given_indices(argument(op, stack, 1));
  const bool lone_mask = indices.size() == 1 && indices[0].scalar_type() == c10::kBool;
  (lone_mask ? record : record_index)(op, stack);
}

void record_repeat_interleave(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& size = argument(op, stack, 1);
  if (size.isNone()) size = argument(op, stack, 0).toTensor().sum().item().toLong();
  record(op, stack);
}

int64_t classes_in(const at::Tensor& labels) {
  const bool readable = labels.numel() > 0 && c10::isIntegralType(labels.scalar_type(), false);
  return readable ? labels.max().item().toLong() + 1 : -1;
}

void record_one_hot(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& classes = argument(op, stack, 1);
  if (classes.toInt() == -1) classes = classes_in(argument(op, stack, 0).toTensor());
  record(op, stack);
}

void record_bincount(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& bins = argument(op, stack, 2);
  if (bins.toInt() >= 0) {
    bins = std::max(bins.toInt(), classes_in(argument(op, stack, 0).toTensor()));
  }
  record(op, stack);
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  using torch::CppFunction;
  library.impl("nonzero", TORCH_FN(nonzero));
  library.impl("masked_select", TORCH_FN(masked_select));
  library.impl("index.Tensor", CppFunction::makeFromBoxedFunction<record_index>());
  library.impl("_index_put_impl_", CppFunction::makeFromBoxedFunction<record_index_put>());
  library.impl("repeat_interleave.Tensor",
               CppFunction::makeFromBoxedFunction<record_repeat_interleave>());
  library.impl("one_hot", CppFunction::makeFromBoxedFunction<record_one_hot>());
  library.impl("bincount", CppFunction::makeFromBoxedFunction<record_bincount>());
}

}  // namespace
}  // namespace podling::aten
