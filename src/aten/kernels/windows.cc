// PyTorch differentiates an overlapping as_strided, such as stft's frames, through the flat
// storage, which joins a split batch. Under SPMD the same view is made of unfolds, which keep rows
// apart.
#include <ATen/core/Tensor.h>
#include <ATen/ops/as_strided_ops.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <algorithm>
#include <ranges>

#include "aten/dispatch/dispatcher.h"
#include "graph/engine.h"

namespace podling::aten {
namespace {

// Undefined unless the view keeps the first dimensions of `self`, and overlaps within the others.
at::Tensor as_windows(const at::Tensor& self, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                      int64_t start) {
  const int64_t rank = std::ssize(sizes);
  int64_t batch = 0;
  while (batch < std::min(rank, self.dim() - 1) && sizes[batch] == self.size(batch) &&
         strides[batch] == self.stride(batch)) {
    ++batch;
  }
  hlo::Ints order = hlo::range(rank);
  const auto windows = std::span(order).subspan(batch);
  std::ranges::stable_sort(windows, std::greater(), [&](int64_t dim) { return strides[dim]; });
  int64_t extent = 1;
  bool may_overlap = false;
  for (const int64_t dim : windows | std::views::reverse) {
    if (sizes[dim] < 1 || strides[dim] < 1) return {};
    may_overlap |= sizes[dim] > 1 && strides[dim] < extent;
    extent += (sizes[dim] - 1) * strides[dim];
  }
  if (batch == 0 || !may_overlap || start < 0 ||
      start + extent > c10::multiply_integers(self.sizes().slice(batch))) {
    return {};
  }
  at::Tensor view = self.flatten(batch).narrow(-1, start, extent);
  for (const int64_t dim : windows) {
    if (dim == windows.back() && strides[dim] == 1) {
      return view.permute(hlo::inverse_permutation(order));
    }
    extent -= (sizes[dim] - 1) * strides[dim];
    view = view.unfold(-1, extent, strides[dim]);
  }
  return view.squeeze(-1).permute(hlo::inverse_permutation(order));
}

at::Tensor as_strided(c10::DispatchKeySet keys, const at::Tensor& self, c10::SymIntArrayRef sizes,
                      c10::SymIntArrayRef strides, std::optional<c10::SymInt> offset) {
  if (graph::mode() == graph::Mode::kSpmd && has_ordinary_keys(self) && self.requires_grad() &&
      c10::GradMode::is_enabled() && self.is_contiguous() && sizes.size() == strides.size()) {
    at::Tensor view =
        as_windows(self, C10_AS_INTARRAYREF_SLOW(sizes), C10_AS_INTARRAYREF_SLOW(strides),
                   offset ? offset->expect_int() - self.storage_offset() : 0);
    if (view.defined()) return view;
  }
  return at::_ops::as_strided::redispatch(to_usual_derivative(keys), self, sizes, strides,
                                          std::move(offset));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { library.impl("as_strided", TORCH_FN(as_strided)); }

}  // namespace
}  // namespace podling::aten
