// The ops that read and write a tensor which is not simply its cell's value.
#pragma once

#include <ATen/core/TensorBase.h>

#include "graph/recording/op.h"
#include "ops/shape/strided.h"

namespace podling::aten {

// An op that moves data. It takes the cell's value if there is one, then the elements to write,
// then the offset if it has a slide.
struct Move {
  graph::OpPtr op;
  // The last at which the view fits its storage.
  int64_t last_offset = 0;
  // For a write, the layout that it leaves in the cell.
  c10::ScalarType dtype = c10::kByte;
  hlo::Ints strides;
};

// `read` is the tensor's read_dtype(), and `given` that of the elements, if it is a write. With
// `any_offset` the move also serves every view that differs from this one only in its offset.
Move plan_move(const at::TensorBase& tensor, hlo::DType read, std::optional<hlo::DType> given,
               bool any_offset);

}  // namespace podling::aten
