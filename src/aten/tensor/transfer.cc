#include "aten/tensor/transfer.h"

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <torch/library.h>

#include <utility>

#include "aten/buckets/buckets.h"
#include "aten/control/tracer.h"
#include "aten/kernels/boxes.h"
#include "aten/kernels/layouts.h"
#include "aten/replay/replay.h"
#include "aten/tensor/access.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "aten/tensor/storage.h"

namespace podling::aten {
namespace {

// Downloading a storage up to this size beats compiling a program that slices it.
constexpr int64_t kCheapDownloadBytes = int64_t{4} << 20;

at::Tensor fetch(const graph::ValuePtr& value, c10::ScalarType dtype, c10::Device device) {
  const graph::Span span("read", c10::GradMode::is_enabled() ? "grad" : "no_grad");
  const auto read = [&] { return graph::device(device.index()).read(value); };
  return as_tensor(raising_as_pytorch(read)).to(dtype);
}

bool is_sliced_on_host(const at::Tensor& tensor, const Cell& cell) {
  const int64_t bytes =
      c10::multiply_integers(cell.sizes) * static_cast<int64_t>(c10::elementSize(cell.dtype));
  return cell.value && std::cmp_equal(bytes, tensor.storage().nbytes()) &&
         bytes <= std::max(kCheapDownloadBytes, 4 * tensor.numel() * tensor.element_size());
}

// PyTorch copies one storage to another through two such tensors.
bool is_storage_as_bytes(const at::Tensor& tensor) {
  return tensor.scalar_type() == c10::kByte && tensor.dim() == 1 && covers_storage(tensor);
}

graph::ValuePtr host_copy(const at::Tensor& source, const at::Tensor& like) {
  refresh_narrowing();
  const c10::ScalarType dtype = like.scalar_type();
  auto array = runtime::HostArray::allocate({held_dtype(dtype, like.dim()), like.sizes().vec()});
  as_tensor(array).copy_(source.is_xla() ? download(source) : source);
  graph::ValuePtr value = graph::host_value(std::move(array));
  if (Recorder* recorder = Recorder::active()) recorder->note_upload(value);
  return value;
}

c10::DimVector preserved_strides(const at::Tensor& source) {
  if (source.is_non_overlapping_and_dense()) return c10::DimVector(source.strides());
  return c10::DimVector(at::infer_dense_strides(source.sizes(), source.strides()));
}

at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  if (!self.is_xla()) return self.copy_(download(source));
  if (self.is_same(source)) return self;
  TORCH_CHECK(!self._is_zerotensor(), "ZeroTensors are immutable");
  if (source._is_zerotensor()) return self.zero_();
  const std::vector<int64_t> shape = at::infer_size(self.sizes(), source.sizes());
  TORCH_CHECK(self.sizes() == shape, "output with shape ", self.sizes(),
              " doesn't match the broadcast shape ", c10::IntArrayRef(shape));
  const bool same_view = self.is_alias_of(source) && self.dtype() == source.dtype() &&
                         self.is_set_to(source) && self.is_conj() == source.is_conj() &&
                         self.is_neg() == source.is_neg();
  if (same_view) return self;
  at::assert_no_internal_overlap(self);
  at::assert_no_partial_overlap(self, source);
  if (has_live_counts() && copy_in_bucket(self, source)) return self;
  if (!write_changed_box(self, source)) assign(self, source);
  return self;
}

// PyTorch's own assumes that xla tensors have no strides to preserve.
at::Tensor to_copy(const at::Tensor& self, std::optional<c10::ScalarType> dtype,
                   std::optional<c10::Layout> layout, std::optional<c10::Device> device,
                   std::optional<bool> /*pin_memory*/, bool /*non_blocking*/,
                   std::optional<c10::MemoryFormat> format) {
  require_dense("aten::_to_copy", self.key_set());
  TORCH_CHECK_NOT_IMPLEMENTED(layout.value_or(c10::kStrided) == c10::kStrided,
                              "to() cannot change the layout of an xla tensor");
  const auto options =
      at::TensorOptions(dtype.value_or(self.scalar_type())).device(device.value_or(self.device()));
  at::Tensor result = format.value_or(c10::MemoryFormat::Preserve) == c10::MemoryFormat::Preserve
                          ? at::empty_strided(self.sizes(), preserved_strides(self), options)
                          : at::empty(self.sizes(), options, format);
  return result.copy_(self);
}

at::Scalar local_scalar_dense(const at::Tensor& self) { return download(self).item(); }

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("copy_", TORCH_FN(copy_));
  library.impl("_to_copy", TORCH_FN(to_copy));
  library.impl("_local_scalar_dense", TORCH_FN(local_scalar_dense));
}

}  // namespace

at::Tensor as_tensor(const runtime::HostArray& array) {
  return at::from_blob(
      array.bytes.get(), array.type.shape, [keep_alive = array.bytes](void* /*data*/) {},
      at::TensorOptions(to_scalar_type(array.type.dtype)));
}

at::Tensor host_view(const at::Tensor& tensor, const c10::Storage& storage) {
  at::Tensor view = at::empty({0}, tensor.scalar_type());
  view.set_(storage, tensor.storage_offset(), tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::Tensor download(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), tensor.scalar_type());
  if (Tracer::active() != nullptr) {
    Tracer::refuse("it reads a tensor's value. Use torch.where or torch.cond, and fixed sizes");
  }
  hlo::require(ScratchTape::innermost() == nullptr, "its decomposition reads a value");
  if (Recorder* recorder = Recorder::active()) recorder->note_read();
  const Cell cell = look_up_cell(tensor);
  if (cell.matches(tensor)) return fetch(cell.value, cell.dtype, tensor.device());
  require_fits_storage(tensor);
  if (!cell.value) return at::empty({}, tensor.scalar_type()).zero_().expand(tensor.sizes());
  if (!is_sliced_on_host(tensor, cell)) {
    const graph::ValuePtr value = read_value(begin_op(tensor.device()).tape, tensor);
    return fetch(value, tensor.scalar_type(), tensor.device());
  }

  at::Tensor storage = fetch(cell.value, cell.dtype, tensor.device());
  if (cell.bucket) storage = storage.narrow(cell.bucket->dim, 0, cell.bucket->count);
  if (storage.strides() != c10::IntArrayRef(cell.strides)) {
    storage = at::empty_strided(cell.sizes, cell.strides, cell.dtype).copy_(storage);
  }
  return host_view(tensor, storage.storage());
}

void require_value(const at::Tensor& tensor) {
  if (const graph::ValuePtr value = look_up_cell(tensor).value) {
    raising_as_pytorch([&] { graph_device(tensor).compute(value); });
  }
}

bool has_failed(const at::Tensor& tensor) {
  const graph::ValuePtr value = look_up_cell(tensor).value;
  const graph::DataPtr data = value ? graph_device(tensor).data(*value) : nullptr;
  return data && data->failure();
}

void assign(const at::Tensor& tensor, const at::Tensor& source) {
  if (tensor.numel() == 0) return;
  if (source.device() != tensor.device()) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    graph::ValuePtr value = host_copy(source, tensor);
    if (Cell& cell = cell_of(tensor);
        !cell.value && cell.sharding == nullptr && is_plain_write(tensor)) {
      // A fresh tensor: loader threads take this path, which touches no tape.
      cell.take_layout(tensor);
      cell.value = std::move(value);
    } else {
      write(begin_op(tensor.device()).tape, tensor, std::move(value));
    }
    return;
  }

  graph::Device& device = graph_device(tensor);
  graph::Role role = role_of({&tensor, &source}, device);
  role.is_copy = true;
  const auto recording = begin_op(device, role);
  graph::Tape& tape = recording.tape;
  if (is_storage_as_bytes(source) && is_storage_as_bytes(tensor) &&
      source.numel() == tensor.numel() && cell_of(source).dtype != c10::kByte) {
    cell_of(tensor) = cell_of(source);
    return;
  }
  inherit_sharding(tensor, source);
  const hlo::DType from = read_dtype(source);
  const hlo::DType to = held_dtype(tensor.scalar_type(), tensor.dim());
  if (from == to && source.sizes() == tensor.sizes()) {
    // Values are immutable, so a copy is another reference.
    write(tape, tensor, read_value(tape, source));
    return;
  }
  if (source.is_complex() && !tensor.is_complex() && tensor.scalar_type() != c10::kBool) {
    TORCH_WARN_ONCE("Casting complex values to real discards the imaginary part");
  }
  graph::ValuePtr value =
      tape.hold(cast(tape, read(tape, source), {from, source.sizes().vec()},
                     to_dtype(tensor.scalar_type()), {to, tensor.sizes().vec()}));
  // Autocast casts a weight anew for each batch, and it is the same weight still.
  if (const graph::ValuePtr& whole = cell_of(source).value) {
    value->identity = graph::HashWords()(
        std::array{whole->identify(), static_cast<uint64_t>(source.storage_offset())});
  }
  write(tape, tensor, std::move(value));
}

at::Tensor upload(const at::Tensor& source, c10::Device device) {
  to_dtype(source.scalar_type());
  at::Tensor result =
      make_tensor(source.sizes(), preserved_strides(source), source.scalar_type(), device);
  assign(result, source);
  return result;
}

}  // namespace podling::aten
