// Writes to a box whose size keeps changing, as in CutMix, as a select with run-time bounds.
#pragma once

#include <ATen/core/Tensor.h>

namespace podling::aten {

// A view that is a range of each dimension of its window, a dense part of its storage.
struct Box {
  static std::optional<Box> of(const at::Tensor& view);

  // Whether boxes of other sizes have been written in its place, in earlier programs.
  bool has_changed() const;
  // What a write would take if the box filled the window. Nothing if the storage of `source`, which
  // broadcasts to the view, does not reach so far.
  std::optional<at::Tensor> widen(const at::Tensor& source) const;
  void write(const at::Tensor& widened) const;

  at::Tensor view;
  at::Tensor window;
  c10::DimVector starts;
  c10::DimVector extents;
  c10::DimVector dims;  // for each dimension of the window, that of the view, or -1
};

// Does nothing, and returns false, unless `view` is a box that has changed.
bool write_changed_box(const at::Tensor& view, const at::Tensor& source);

}  // namespace podling::aten
