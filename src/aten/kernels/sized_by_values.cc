// Ops whose result's shape depends on values. The host reads the one number that sets the shape,
// as it does for a GPU, and the elements stay on the device.
#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>
#include <ATen/native/IndexingUtils.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/buckets/buckets.h"
#include "aten/dispatch/dispatcher.h"
#include "aten/dispatch/record.h"
#include "aten/tensor/bucket.h"

namespace podling::aten {
namespace {

using torch::jit::Stack;
using Subscripts = c10::List<std::optional<at::Tensor>>;

c10::IValue& argument(const c10::OperatorHandle& op, Stack* stack, size_t index) {
  return torch::jit::peek(*stack, index, op.schema().arguments().size());
}

at::Tensor nonzero(const at::Tensor& self) {
  const int64_t count = count_selected(self);
  const at::Tensor mask = may_use_buckets() ? with_padding(self, 0) : self;
  const bool pads = may_use_buckets() && count >= kFewestPaddedRows;
  const int64_t size = pads ? std::min(capacity_for(count, 1), mask.numel()) : count;
  // The CPU stores each column contiguously.
  const at::Tensor rows = mask.nonzero_static(size).t().clone(c10::MemoryFormat::Contiguous).t();
  return pads ? first_rows(rows, 0, count) : rows;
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

void bucket_lists(const at::Tensor& self, c10::IValue& subscripts) {
  Subscripts indices = subscripts.toOptionalTensorList().copy();
  for (int64_t dim = 0; dim < std::min(std::ssize(indices), self.dim()); ++dim) {
    const std::optional<at::Tensor> index = indices.get(dim);
    if (index && index->defined()) indices.set(dim, bucket_if_varying(*index, self, dim));
  }
  subscripts = std::move(indices);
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
  bucket_lists(argument(op, stack, 0).toTensor(), subscripts);
  record(op, stack);
}

void record_index_select(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor& self = argument(op, stack, 0).toTensor();
  if (c10::IValue& index = argument(op, stack, 2); self.dim() > 0 && index.toTensor().is_xla()) {
    const int64_t dim = c10::maybe_wrap_dim(argument(op, stack, 1).toInt(), self.dim());
    index = bucket_if_varying(index.toTensor(), self, dim);
  }
  record(op, stack);
}

// Writing through one mask alone has a lowering that needs no count.
void record_index_put(const c10::OperatorHandle& op, Stack* stack) {
  const std::vector<at::Tensor> indices = given_indices(argument(op, stack, 1));
  const bool lone_mask = indices.size() == 1 && indices[0].scalar_type() == c10::kBool;
  // A backward pass expands a gradient to the count of a bucket.
  const at::Tensor& values = argument(op, stack, 2).toTensor();
  const bool has_padding = lone_mask && has_live_counts() && values.numel() > 1 &&
                           (padded_dim(values) || padded_dim(indices[0]) ||
                            (!values.is_non_overlapping_and_dense() &&
                             (indices[0].is_cpu() || has_been_counted(indices[0]))));
  (lone_mask && !has_padding ? record : record_index)(op, stack);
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

// A mask may select no row, and the meta kernel of the mean's gradient would divide by that.
void record_mse_loss_backward(const c10::OperatorHandle& op, Stack* stack) {
  c10::IValue& reduction = argument(op, stack, 3);
  if (argument(op, stack, 1).toTensor().numel() == 0 && reduction.toInt() == at::Reduction::Mean) {
    reduction = at::Reduction::Sum;
  }
  record(op, stack);
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("nonzero", TORCH_FN(nonzero));
  library.impl("masked_select", TORCH_FN(masked_select));
  impl_boxed<record_index>(library, {"index.Tensor"});
  impl_boxed<record_index_select>(library, {"index_select"});
  impl_boxed<record_index_put>(library, {"_index_put_impl_"});
  impl_boxed<record_repeat_interleave>(library, {"repeat_interleave.Tensor"});
  impl_boxed<record_mse_loss_backward>(library, {"mse_loss_backward"});
  impl_boxed<record_one_hot>(library, {"one_hot"});
  impl_boxed<record_bincount>(library, {"bincount"});
}

}  // namespace
}  // namespace podling::aten
