#include "aten/tensor/storage.h"

#include <ATen/EmptyTensor.h>

#include "aten/control/tracer.h"
#include "aten/replay/replay.h"
#include "aten/tensor/device.h"

namespace podling::aten {
namespace {

// PyTorch and safetensors tell storages apart by address, so each gets a range of its own. The
// ranges lie outside the address space, so that nothing can read them by mistake.
void* unique_address(size_t bytes) {
  constexpr uint64_t kFirst = uint64_t{1} << 62;
  constexpr uint64_t kAlignment = 64;
  static std::atomic<uint64_t> next = 0;
  const uint64_t offset = next.fetch_add((bytes / kAlignment + 1) * kAlignment) % kFirst;
  return reinterpret_cast<void*>(kFirst + offset);  // NOLINT(performance-no-int-to-ptr)
}

void delete_cell(void* cell) { delete static_cast<Cell*>(cell); }

c10::DataPtr own(Cell* cell, size_t bytes, c10::Device device) {
  return {bytes == 0 ? nullptr : unique_address(bytes), cell, delete_cell, device};
}

size_t bytes_needed(const at::TensorBase& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device = resolve(std::nullopt);
    return own(new Cell, bytes, device);
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*count*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "xla storages cannot be copied on write; use clone()");
  }
};

Allocator& allocator = graph::immortal<Allocator>();
REGISTER_ALLOCATOR(c10::kXLA, &allocator)

}  // namespace

bool Cell::has_layout_of(const at::TensorBase& tensor) const {
  if (tensor.storage_offset() != 0 || tensor.scalar_type() != dtype ||
      tensor.sizes() != c10::IntArrayRef(sizes) || tensor.is_conj() || tensor.is_neg()) {
    return false;
  }
  const c10::IntArrayRef other = tensor.strides();
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i] != 1 && other[i] != strides[i]) return false;
  }
  return true;
}

bool Cell::matches(const at::TensorBase& tensor) const {
  return value && !bucket && has_layout_of(tensor);
}

void Cell::take_layout(const at::TensorBase& tensor) {
  dtype = tensor.scalar_type();
  sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  strides.assign(tensor.strides().begin(), tensor.strides().end());
}

Cell& cell_of(const at::TensorBase& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->storage();
  Cell& cell = cell_of(*storage.unsafeGetStorageImpl());
  if (Recorder* recorder = Recorder::active()) recorder->note_use(storage, cell);
  if (Tracer* tracer = Tracer::innermost()) tracer->note_use(storage, cell);
  return cell;
}

Cell& cell_of(const c10::StorageImpl& storage) {
  Cell* cell = storage.data_ptr().cast_context<Cell>(delete_cell);
  TORCH_CHECK(cell != nullptr,
              "an xla tensor cannot be made from an address or a slice of a storage. Take a view "
              "of the tensor that owns the memory.");
  return *cell;
}

hlo::ShardingPtr sharding_of(const at::TensorBase& tensor) {
  if (!tensor.is_xla()) return nullptr;
  const Cell& cell = cell_of(tensor);
  return cell.sharding != nullptr && cell.has_layout_of(tensor) ? cell.sharding : nullptr;
}

void inherit_sharding(const at::TensorBase& tensor, const at::TensorBase& source) {
  const hlo::ShardingPtr sharding = sharding_of(source);
  if (sharding == nullptr || !tensor.is_xla() || tensor.sizes() != source.sizes()) return;
  Cell& cell = cell_of(tensor);
  if (!cell.value && cell.sharding == nullptr && cell.has_layout_of(tensor)) {
    cell.sharding = sharding;
  }
}

bool covers_storage(const at::TensorBase& tensor) {
  return tensor.storage_offset() == 0 && tensor.is_non_overlapping_and_dense() &&
         tensor.nbytes() == tensor.storage().nbytes();
}

void require_fits_storage(const at::TensorBase& tensor) {
  TORCH_CHECK(bytes_needed(tensor) <= tensor.storage().nbytes(), "a tensor of shape ",
              tensor.sizes(), " does not fit its storage of ", tensor.storage().nbytes(), " bytes");
}

c10::Storage make_storage(size_t bytes, c10::Device device) {
  c10::Storage storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), bytes, own(new Cell, bytes, device), &allocator, true);
  if (Recorder* recorder = Recorder::active()) recorder->note_new(storage);
  if (Tracer* tracer = Tracer::innermost()) tracer->note_new(storage);
  return storage;
}

at::TensorBase make_view(c10::Storage storage, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         int64_t offset, c10::ScalarType dtype) {
  auto tensor = at::detail::make_tensor_base<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::XLA),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::TensorBase make_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                           c10::Device device) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  at::TensorBase tensor = make_view(make_storage(bytes, device), sizes, strides, 0, dtype);
  if (bytes > 0 && tensor.is_non_overlapping_and_dense()) cell_of(tensor).take_layout(tensor);
  return tensor;
}

void grow_storage(const at::TensorBase& tensor) {
  if (tensor.numel() == 0) return;
  const size_t bytes = bytes_needed(tensor);
  const c10::Storage& storage = tensor.storage();
  if (bytes <= storage.nbytes()) return;
  storage.set_data_ptr_noswap(own(new Cell(std::move(cell_of(tensor))), bytes, tensor.device()));
  storage.set_nbytes(bytes);
}

void swap_storages(const at::TensorBase& a, const at::TensorBase& b) {
  cell_of(a);  // so that a Recorder notices
  cell_of(b);
  const c10::Storage& first = a.storage();
  const c10::Storage& second = b.storage();
  const size_t bytes = first.nbytes();
  first.set_nbytes(second.nbytes());
  second.set_nbytes(bytes);
  std::swap(first.mutable_data_ptr(), second.mutable_data_ptr());
}

}  // namespace podling::aten
