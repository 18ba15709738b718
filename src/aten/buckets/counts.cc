// Where a number of rows comes from: a mask that is counted, or a list whose length varies.
#include <ATen/ops/count_nonzero.h>

#include <algorithm>
#include <deque>

#include "aten/buckets/buckets.h"
#include "aten/dispatch/inference.h"
#include "aten/tensor/access.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/transfer.h"
#include "graph/cache.h"

namespace podling::aten {
namespace {

// Up to this size, fetching a mask beats a program that counts it.
constexpr int64_t kMostCountedOnHost = 1 << 16;
constexpr size_t kMostMasks = 256;
constexpr size_t kMostListKinds = 1 << 12;
// A step may index one tensor with two lists, each of which always has its length.
constexpr size_t kMostFixedLengths = 2;

// The backward pass and x[mask] += 1 select by one mask again.
struct Counted {
  std::weak_ptr<graph::Value> value;
  hlo::Ints view;
  int64_t count;
  std::shared_ptr<const Bucket> keeps_live;
};

struct Memory {
  std::mutex mutex;
  std::deque<Counted> masks;
  std::map<hlo::Ints, hlo::Ints> list_lengths;
};

Memory& memory = graph::immortal<Memory>();

hlo::Ints view_of(const at::Tensor& mask) {
  hlo::Ints view = {static_cast<int64_t>(mask.scalar_type()), mask.storage_offset()};
  for (int64_t dim = 0; dim < mask.dim(); ++dim) {
    if (mask.size(dim) != 1) view.insert(view.end(), {mask.size(dim), mask.stride(dim)});
  }
  // Tensors of other layouts can hold one value.
  const Cell cell = look_up_cell(mask);
  view.insert(view.end(), cell.strides.begin(), cell.strides.end());
  view.insert(view.end(), cell.sizes.begin(), cell.sizes.end());
  return view;
}

std::optional<int64_t> known_count(const at::Tensor& mask) {
  const graph::ValuePtr value = look_up_cell(mask).value;
  if (!value || !may_use_buckets()) return std::nullopt;
  const hlo::Ints view = view_of(mask);
  const std::scoped_lock lock(memory.mutex);
  for (const Counted& known : memory.masks) {
    if (known.view == view && known.value.lock() == value) return known.count;
  }
  return std::nullopt;
}

}  // namespace

bool has_been_counted(const at::Tensor& mask) { return known_count(mask).has_value(); }

int64_t count_selected(const at::Tensor& mask) {
  if (const std::optional<int64_t> count = known_count(mask)) return *count;
  const PlainDispatch plain;
  const at::Tensor counted = mask.numel() <= kMostCountedOnHost ? download(mask) : mask;
  const auto count = at::count_nonzero(counted).item<int64_t>();
  Counted known{look_up_cell(mask).value, view_of(mask), count};
  if (count >= kFewestPaddedRows) {
    const int64_t capacity = std::min(capacity_for(count, 1), with_padding(mask, 0).numel());
    known.keeps_live = std::make_shared<Bucket>(mask.device(), 0, count, capacity);
  }
  forget_old_masks();
  const std::scoped_lock lock(memory.mutex);
  if (memory.masks.size() == kMostMasks) memory.masks.pop_front();
  memory.masks.push_back(std::move(known));
  return count;
}

void forget_old_masks() {
  const std::scoped_lock lock(memory.mutex);
  std::erase_if(memory.masks, [](const Counted& it) { return it.value.expired(); });
}

at::Tensor bucket_if_varying(const at::Tensor& list, const at::Tensor& source, int64_t dim) {
  const bool is_list = list.dim() == 1 && list.scalar_type() == c10::kLong &&
                       list.numel() >= kFewestPaddedRows && source.is_xla() && may_use_buckets() &&
                       (list.is_cpu() || (list.device() == source.device() && is_from_host(list)));
  if (!is_list || padded_dim(list)) return list;
  hlo::Ints kind = source.sizes().vec();
  kind.insert(kind.end(), {dim, source.device().index()});
  {
    const std::scoped_lock lock(memory.mutex);
    if (memory.list_lengths.size() == kMostListKinds) memory.list_lengths.clear();
    hlo::Ints& lengths = memory.list_lengths[kind];
    if (lengths.size() <= kMostFixedLengths && std::ranges::count(lengths, list.numel()) == 0) {
      lengths.push_back(list.numel());
    }
    if (lengths.size() <= kMostFixedLengths) return list;
  }
  const int64_t capacity =
      capacity_for(list.numel(), source.numel() / std::max<int64_t>(source.size(dim), 1));
  const bool picks_each_once = list.numel() <= source.size(dim);
  return upload_in_bucket(list.is_cpu() ? list : download(list), 0,
                          picks_each_once ? std::min(capacity, source.size(dim)) : capacity,
                          source.device());
}

}  // namespace podling::aten
