// What PyTorch says a call's results look like.
#pragma once

#include "aten/dispatch/signature.h"

namespace podling::aten {

struct Layout {
  // Undefined for an undefined tensor.
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  c10::DimVector sizes;
  c10::DimVector strides;

  static Layout of(const at::Tensor& tensor);
  bool defined() const { return dtype != c10::ScalarType::Undefined; }
  void restride(c10::MemoryFormat format);
};

struct Inference {
  // Absent if the op has no meta kernel, or its lowering wants none.
  std::optional<std::vector<Layout>> results;
  // For a pointwise op.
  std::optional<c10::ScalarType> promoted;
};

// Raises if PyTorch refuses the call.
Inference infer(const Route& route, c10::ArrayRef<c10::IValue> arguments);

// While one lives, ops go straight to their backend: no autograd, autocast or Python mode.
class PlainDispatch {
 public:
  PlainDispatch();
  ~PlainDispatch();
  PlainDispatch(const PlainDispatch&) = delete;
  PlainDispatch& operator=(const PlainDispatch&) = delete;

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_;
  c10::AutoGradMode no_grad_{false};
  int torch_function_state_;
};

}  // namespace podling::aten
