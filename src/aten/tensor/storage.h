// An xla tensor is a plain TensorImpl whose storage points to a Cell.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/DimVector.h>

#include "graph/recording/value.h"

namespace podling::aten {

struct Bucket;

// A storage's contents. Writing swaps the value, so every alias sees it.
struct Cell {
  // Null until the first write. It may be shorter than the storage; the rest reads as zeros.
  graph::ValuePtr value;
  // The dense tensor, starting at offset 0, whose elements `value` holds or will hold.
  c10::ScalarType dtype = c10::kByte;
  c10::DimVector sizes;
  c10::DimVector strides;
  // Set by mark_sharding, for that tensor. Every write keeps the layout and the sharding.
  hlo::ShardingPtr sharding = nullptr;
  // If set, `value` has padding along one of those dimensions.
  std::shared_ptr<const Bucket> bucket;
  // The last time that a replay has bound it, which tells that two inputs share it.
  uint64_t binding = 0;

  bool has_layout_of(const at::TensorBase& tensor) const;
  // Whether `value` is exactly the elements of `tensor`.
  bool matches(const at::TensorBase& tensor) const;
  void take_layout(const at::TensorBase& tensor);
};

Cell& cell_of(const at::TensorBase& tensor);
// Unlike that, this is hidden from a Recorder.
Cell& cell_of(const c10::StorageImpl& storage);
// Null unless the tensor itself is marked, rather than one that it is a view of.
hlo::ShardingPtr sharding_of(const at::TensorBase& tensor);
// Marks a tensor that has not been written yet as `source` is marked, if they have one shape.
void inherit_sharding(const at::TensorBase& tensor, const at::TensorBase& source);
inline int64_t storage_numel(const at::TensorBase& tensor) {
  return static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
}
// Whether writing `tensor` replaces all of its storage.
bool covers_storage(const at::TensorBase& tensor);
// Raises if the storage has been resized to less than the tensor needs.
void require_fits_storage(const at::TensorBase& tensor);

c10::Storage make_storage(size_t bytes, c10::Device device);
at::TensorBase make_view(c10::Storage storage, c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         int64_t offset, c10::ScalarType dtype);
// An uninitialised tensor. `device` must be resolved.
at::TensorBase make_tensor(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype,
                           c10::Device device);
// Makes the storage long enough for the tensor's geometry, keeping its contents.
void grow_storage(const at::TensorBase& tensor);
// Exchanges the contents and sizes of their storages, for every tensor that shares either.
void swap_storages(const at::TensorBase& a, const at::TensorBase& b);

}  // namespace podling::aten
