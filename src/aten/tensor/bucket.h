// Rows whose number varies from step to step are held in a bucket: a value with room for more, so
// that one program serves many counts. The tensor keeps its true sizes, and the padding may hold
// anything. Ops that know of buckets (src/aten/buckets/) take all of it, and all others the rows.
#pragma once

#include <optional>

#include "aten/tensor/storage.h"

namespace podling::aten {

// While one lives, its count is a live one of its device.
struct Bucket {
  Bucket(c10::Device device, int64_t dim, int64_t count, int64_t capacity);
  ~Bucket();
  Bucket(const Bucket&) = delete;
  Bucket& operator=(const Bucket&) = delete;

  c10::Device device;
  int64_t dim;  // of the cell's sizes
  int64_t count;
  int64_t capacity;
};

// With fewer rows, a dimension would broadcast.
constexpr int64_t kFewestPaddedRows = 2;

// False for nearly all programs, and quick.
bool has_live_counts();
// That of the latest bucket that holds so many rows.
std::optional<int64_t> live_capacity(c10::Device device, int64_t count);
// At most a quarter more than `count`, unless the rows are so short that more cost nothing.
int64_t capacity_for(int64_t count, int64_t row_length);

// A view of a padded cell, as one of a new storage that holds the padded value as it is.
struct PaddedView {
  at::TensorBase storage;  // covers it
  at::TensorBase view;     // with the sizes of the original
  // The dimension of `view` that runs over all rows, if any, and how far it may be lengthened.
  std::optional<int64_t> dim;
  int64_t capacity = 0;
};

// Nothing if the cell has no bucket, or no strides lead around its padding.
std::optional<PaddedView> padded_view(const at::TensorBase& tensor, const Cell& cell);
// The same sizes, strides and bits, on another storage.
at::TensorBase view_like(const at::TensorBase& tensor, c10::Storage storage, c10::IntArrayRef sizes,
                         c10::IntArrayRef strides, int64_t offset);
// An uninitialised tensor of these sizes, whose dimensions are in the order of `like`'s.
at::TensorBase make_ordered_like(const at::TensorBase& like, c10::IntArrayRef sizes);

}  // namespace podling::aten
