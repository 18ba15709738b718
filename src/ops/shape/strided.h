// The one way to read a strided view of a storage, and the one way to write it.
#pragma once

#include "hlo/ops/ops.h"

namespace podling::ops {

struct Geometry {
  hlo::Ints sizes;
  hlo::Ints strides;
  int64_t offset = 0;

  static Geometry contiguous(const hlo::Ints& sizes);
  // One past the last element that it reaches.
  int64_t end() const;
};

// A storage's elements, as the tensor that covers all of them once with these strides.
struct Stored {
  hlo::Value value;
  hlo::Ints strides;
};

// The same bytes as another dtype.
Stored reinterpret(const Stored& stored, hlo::DType dtype);
// With zeros appended, if it has fewer than `count` elements.
Stored extend(const Stored& stored, int64_t count);

// An offset that is known only at run time. It takes the place of the view's, which must be 0.
struct Shift {
  hlo::Value offset;
  // A promise, which spares flattening the storage or gathering from it.
  bool aligned;
};

// Tells the offsets at which `view` lies across the storage's dimensions as it does at 0.
std::function<bool(int64_t)> alignment_test(const Stored& stored, const Geometry& view);

hlo::Value read_view(const Stored& stored, const Geometry& view,
                     const std::optional<Shift>& shift = {});
// The new stored.value. Along a stride of 0 the first element is the one written.
hlo::Value write_view(const Stored& stored, const Geometry& view, const hlo::Value& elements,
                      const std::optional<Shift>& shift = {});

}  // namespace podling::ops
