#include "aten/tensor/bucket.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <bit>
#include <map>

#include "graph/cache.h"

namespace podling::aten {
namespace {

constexpr int64_t kFreeElements = 1 << 15;
constexpr uint64_t kBucketsPerDoubling = 4;

struct LiveCounts {
  struct Entry {
    int64_t buckets = 0;
    int64_t capacity = 0;
  };

  std::mutex mutex;
  std::map<std::pair<c10::DeviceIndex, int64_t>, Entry> entries;
};

LiveCounts& live = graph::immortal<LiveCounts>();
std::atomic<int64_t> bucket_count = 0;

}  // namespace

Bucket::Bucket(c10::Device device, int64_t dim, int64_t count, int64_t capacity)
    : device(device), dim(dim), count(count), capacity(capacity) {
  const std::scoped_lock lock(live.mutex);
  LiveCounts::Entry& entry = live.entries[{device.index(), count}];
  entry = {entry.buckets + 1, capacity};
  ++bucket_count;
}

Bucket::~Bucket() {
  const std::scoped_lock lock(live.mutex);
  const auto entry = live.entries.find({device.index(), count});
  if (--entry->second.buckets == 0) live.entries.erase(entry);
  --bucket_count;
}

bool has_live_counts() { return bucket_count.load(std::memory_order_relaxed) > 0; }

std::optional<int64_t> live_capacity(c10::Device device, int64_t count) {
  const std::scoped_lock lock(live.mutex);
  const auto entry = live.entries.find({device.index(), count});
  return entry == live.entries.end() ? std::nullopt : std::optional(entry->second.capacity);
}

int64_t capacity_for(int64_t count, int64_t row_length) {
  const auto floor = [](int64_t x) { return std::bit_floor(static_cast<uint64_t>(x)); };
  const auto step = static_cast<int64_t>(std::max<uint64_t>(floor(count) / kBucketsPerDoubling, 1));
  const auto least = static_cast<int64_t>(floor(kFreeElements / std::max<int64_t>(row_length, 1)));
  return std::max((count + step - 1) / step * step, least);
}

at::TensorBase view_like(const at::TensorBase& tensor, c10::Storage storage, c10::IntArrayRef sizes,
                         c10::IntArrayRef strides, int64_t offset) {
  at::TensorBase view = make_view(std::move(storage), sizes, strides, offset, tensor.scalar_type());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

at::TensorBase make_ordered_like(const at::TensorBase& like, c10::IntArrayRef sizes) {
  return make_tensor(sizes, at::infer_dense_strides(sizes, like.strides()), like.scalar_type(),
                     like.device());
}

// The storage is a series of blocks, each of which holds all rows and is followed by their padding.
std::optional<PaddedView> padded_view(const at::TensorBase& tensor, const Cell& cell) {
  if (!cell.bucket || !cell.value || cell.dtype != tensor.scalar_type() || tensor.numel() == 0) {
    return std::nullopt;
  }
  const Bucket& bucket = *cell.bucket;
  const int64_t block = bucket.count * cell.strides[bucket.dim];
  const int64_t padded_block = bucket.capacity * cell.strides[bucket.dim];
  const auto padded = [&](int64_t at) { return at / block * padded_block + at % block; };

  PaddedView result;
  c10::DimVector strides(tensor.strides());
  int64_t last = tensor.storage_offset();
  int64_t last_in_block = last % block;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t size = tensor.size(dim);
    const int64_t stride = std::exchange(strides[dim], padded(strides[dim]));
    last += (size - 1) * stride;
    last_in_block += (size - 1) * (stride % block);
    if (size >= kFewestPaddedRows && size * stride == block && padded_block % stride == 0) {
      result.dim = dim;
      result.capacity = padded_block / stride;
    }
  }
  if (last_in_block >= block ||
      last >= std::min(storage_numel(tensor), c10::multiply_integers(cell.sizes))) {
    return std::nullopt;
  }

  c10::DimVector sizes = cell.sizes;
  sizes[bucket.dim] = bucket.capacity;
  c10::DimVector storage_strides = cell.strides;
  std::ranges::transform(storage_strides, storage_strides.begin(), padded);
  result.storage = make_tensor(sizes, storage_strides, cell.dtype, tensor.device());
  cell_of(result.storage).value = cell.value;
  result.view = view_like(tensor, result.storage.storage(), tensor.sizes(), strides,
                          padded(tensor.storage_offset()));
  return result;
}

}  // namespace podling::aten
