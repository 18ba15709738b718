// Ops that make tensors, or change which elements of a storage they mean. They record only marks.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "aten/tensor/bucket.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "aten/tensor/marks.h"

namespace podling::aten {
namespace {

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout> /*layout*/, std::optional<c10::Device> device,
                         std::optional<bool> pin_memory) {
  at::detail::check_size_nonnegative(sizes);
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::ScalarType type = c10::dtype_or_default(dtype);
  to_dtype(type);
  refresh_narrowing();
  return make_tensor(sizes, strides, type, resolve(device));
}

c10::DimVector strides_of(c10::IntArrayRef sizes, std::optional<c10::MemoryFormat> format) {
  return c10::DimVector(
      at::detail::empty_meta(sizes, c10::kByte, format.value_or(c10::MemoryFormat::Contiguous))
          .strides());
}

at::Tensor empty(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                 std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  return empty_strided(sizes, strides_of(sizes, format), dtype, layout, device, pin_memory);
}

// Forward-mode derivatives ask for these. A storage that has not been written reads as zeros.
at::Tensor efficient_zeros(c10::IntArrayRef sizes, std::optional<c10::ScalarType> dtype,
                           std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                           std::optional<bool> pin_memory) {
  return empty(sizes, dtype, layout, device, pin_memory, std::nullopt);
}

// PyTorch's own assumes that xla tensors have no strides, and loses the order of a view with gaps.
at::Tensor empty_like(const at::Tensor& self, std::optional<c10::ScalarType> dtype,
                      std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                      std::optional<bool> pin_memory, std::optional<c10::MemoryFormat> format) {
  const bool preserves =
      format.value_or(c10::MemoryFormat::Preserve) == c10::MemoryFormat::Preserve;
  const at::Tensor like = !preserves || self.is_non_overlapping_and_dense()
                              ? self
                              : at::Tensor(make_ordered_like(self, self.sizes()));
  at::Tensor result = at::native::empty_like(like, dtype, layout, device, pin_memory, format);
  inherit_sharding(result, self);
  return result;
}

// NOLINTBEGIN(bugprone-return-const-ref-from-parameter): the signature is ATen's.
const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef sizes,
                          std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(format != c10::MemoryFormat::Preserve, "Unsupported memory format", *format);
  if (self.sizes() == sizes && !format) return self;
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides_of(sizes, format));
  grow_storage(self);
  return self;
}
// NOLINTEND(bugprone-return-const-ref-from-parameter)

at::Tensor& set_storage(at::Tensor& self, c10::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const c10::DimVector dense = strides_of(sizes, std::nullopt);
  const hlo::ShardingPtr mark = take_mark(self);
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides.empty() ? dense : strides,
                                                    offset);
  grow_storage(self);
  give_mark(self, self, mark);
  return self;
}

at::Tensor& set_tensor(at::Tensor& self, const at::Tensor& source) {
  if (self.is_same(source)) return self;
  TORCH_CHECK(self.dtype() == source.dtype(), "Could not set tensor of type ", source.dtype(),
              " to a tensor of type ", self.dtype());
  return set_storage(self, source.storage(), source.storage_offset(), source.sizes(),
                     source.strides());
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_tensor(self, make_tensor({0}, {1}, self.scalar_type(), self.device()));
}

// With this, Module.to() keeps each Parameter object, so tied weights and optimizers survive.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return (tensor.is_xla() || tensor.is_cpu() || tensor.is_cuda()) &&
           tensor.layout() == c10::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           !tensor.key_set().has(c10::DispatchKey::Python);
  };
  if (!is_plain(self) || !is_plain(from)) {
    return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
  }
  // This is all that a backend sees of `self.data = from`.
  give_mark(self, from, take_mark(self));
  return true;
}

// There is one stream, so no memory is reused too early.
void record_stream(at::Tensor& /*self*/, c10::Stream /*stream*/) {}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("record_stream", TORCH_FN(record_stream));
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("empty_like", TORCH_FN(empty_like));
  library.impl("_efficientzerotensor", TORCH_FN(efficient_zeros));
  library.impl("resize_", TORCH_FN(resize_));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Tensor", TORCH_FN(set_tensor));
  library.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace
}  // namespace podling::aten
