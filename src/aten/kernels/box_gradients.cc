// PyTorch's derivative of a write to a view makes tensors of the view's size. For a box that has
// changed, these make only whole tensors, and hand on views of them.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/copy.h>
#include <ATen/ops/fill.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/slice_backward_native.h>
#include <ATen/ops/zero.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "aten/dispatch/dispatcher.h"
#include "aten/kernels/boxes.h"
#include "aten/tensor/access.h"
#include "aten/tensor/transfer.h"

namespace podling::aten {
namespace {

using c10::DispatchKeySet;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// That of the last such view. The slices that gave the box's source are differentiated next.
thread_local const c10::StorageImpl* box_gradient = nullptr;

at::Tensor view_of(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                   int64_t offset) {
  return make_view(tensor.storage(), sizes, strides, offset, tensor.scalar_type());
}

void write_box(const at::Tensor& view, const at::Tensor& source) {
  const std::optional<Box> box = Box::of(view);
  const std::optional<at::Tensor> widened = box ? box->widen(source) : std::nullopt;
  widened ? box->write(*widened) : assign(view, source);
}

struct WriteBox : torch::autograd::Function<WriteBox> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& base,
                            const at::Tensor& source, const std::function<at::Tensor()>& write) {
    const at::Tensor view = write();
    context->mark_dirty({base});
    context->saved_data = {{"base_strides", base.strides()},
                           {"sizes", view.sizes()},
                           {"strides", view.strides()},
                           {"offset", view.storage_offset()},
                           {"has_source", source.requires_grad()}};
    return base;
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    const auto ints = [&](const char* name) { return context->saved_data[name].toIntVector(); };
    const int64_t offset = context->saved_data["offset"].toInt();
    const at::Tensor& given = gradients[0];
    const at::Tensor is_inside =
        make_tensor(given.sizes(), ints("base_strides"), c10::kBool, given.device());
    write_box(view_of(is_inside, ints("sizes"), ints("strides"), offset),
              at::scalar_tensor(true, is_inside.options()));
    variable_list results = {given.masked_fill(is_inside, 0), {}, {}};
    if (context->saved_data["has_source"].toBool()) {
      const at::Tensor whole =
          given.new_empty_strided(given.sizes(), ints("base_strides")).copy_(given);
      results[1] = whole.as_strided(ints("sizes"), ints("strides"), offset);
      box_gradient = whole.storage().unsafeGetStorageImpl();
    }
    return results;
  }
};

bool has_tangent(const at::TensorBase& tensor) {
  return tensor.unsafeGetTensorImpl()->_fw_grad(0, tensor).defined();
}

// Subclasses, functorch's wrappers and forward-mode tangents stay with PyTorch's derivative.
bool is_ordinary(const at::TensorBase& tensor) {
  return has_ordinary_keys(tensor) && !has_tangent(tensor);
}

bool may_be_box(const at::Tensor& self, bool source_requires_grad) {
  return self.is_view() && c10::GradMode::is_enabled() &&
         (self.requires_grad() || source_requires_grad) && is_ordinary(self) &&
         self._base().scalar_type() == self.scalar_type() && covers_storage(self._base()) &&
         is_ordinary(self._base());
}

// `Op` writes `source`, or a number if that is undefined, to `self`.
template <typename Op, typename... Arguments>
at::Tensor& differentiate(DispatchKeySet keys, at::Tensor& self, const at::Tensor& source,
                          const Arguments&... arguments) {
  const auto has_changed = [&] {
    const std::optional<Box> box = Box::of(self);
    const auto takes_source = [&] {
      return is_ordinary(source) && source.scalar_type() == self.scalar_type() &&
             !source.is_same(self) && box->widen(source);
    };
    return box && (!source.defined() || takes_source()) && box->has_changed();
  };
  if (!may_be_box(self, source.defined() && source.requires_grad()) || !has_changed()) {
    return Op::redispatch(to_usual_derivative(keys), self, arguments...);
  }
  torch::autograd::check_inplace(self, /*requires_grad=*/true);
  const std::function<at::Tensor()> write = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return Op::redispatch(keys & c10::after_ADInplaceOrView_keyset, self, arguments...);
  };
  WriteBox::apply(at::Tensor(self._base()), source.defined() ? source : self.new_empty({}), write);
  return self;
}

at::Tensor& copy_(DispatchKeySet keys, at::Tensor& self, const at::Tensor& source, bool is_async) {
  return differentiate<at::_ops::copy_>(keys, self, source, source, is_async);
}

at::Tensor& fill_with_tensor(DispatchKeySet keys, at::Tensor& self, const at::Tensor& value) {
  const bool is_number = value.is_cpu() && !value.requires_grad() && !has_tangent(value);
  return differentiate<at::_ops::fill__Tensor>(keys, self, is_number ? at::Tensor() : value, value);
}

at::Tensor& fill_(DispatchKeySet keys, at::Tensor& self, const c10::Scalar& value) {
  return differentiate<at::_ops::fill__Scalar>(keys, self, {}, value);
}

at::Tensor& zero_(DispatchKeySet keys, at::Tensor& self) {
  return differentiate<at::_ops::zero_>(keys, self, {});
}

// The gradient of a box's source stays a box, in a storage of zeros.
at::Tensor slice_backward(const at::Tensor& gradient, c10::IntArrayRef sizes, int64_t dim,
                          int64_t start, int64_t end, int64_t step) {
  const auto as_usual = [&] {
    return at::native::slice_backward(gradient, sizes, dim, start, end, step);
  };
  if (gradient.storage().unsafeGetStorageImpl() != box_gradient || step != 1 ||
      gradient.dim() != std::ssize(sizes)) {
    return as_usual();
  }
  const int64_t size = sizes[c10::maybe_wrap_dim(dim, gradient.dim())];
  const int64_t first = std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
  const int64_t offset = gradient.storage_offset() - first * gradient.stride(dim);
  if (offset < 0) return as_usual();
  const Cell cell = look_up_cell(gradient);
  const at::Tensor zeros =
      make_tensor(cell.sizes, cell.strides, gradient.scalar_type(), gradient.device());
  at::Tensor result = view_of(zeros, sizes, gradient.strides(), offset);
  const bool is_window = result.numel() > 0 && result.is_non_overlapping_and_dense() &&
                         offset + result.numel() <= zeros.numel();
  if (!is_window && !Box::of(result)) return as_usual();
  write_box(result.slice(dim, start, end), gradient);
  box_gradient = is_window ? nullptr : result.storage().unsafeGetStorageImpl();
  return result;
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("copy_", TORCH_FN(copy_));
  library.impl("fill_.Tensor", TORCH_FN(fill_with_tensor));
  library.impl("fill_.Scalar", TORCH_FN(fill_));
  library.impl("zero_", TORCH_FN(zero_));
}

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("slice_backward", TORCH_FN(slice_backward)); }

}  // namespace
}  // namespace podling::aten
