// Between tensors and a tape.
#pragma once

#include <ATen/core/TensorBase.h>
#include <c10/util/ArrayRef.h>

#include "aten/dispatch/role.h"
#include "aten/tensor/storage.h"

namespace podling::aten {

// While one lives, this thread records here instead of on a device, and cannot read values.
struct ScratchTape : hlo::Scoped<ScratchTape> {
  // An input that has a type and no elements.
  static graph::ValuePtr placeholder(const hlo::Type& type) {
    return std::make_shared<graph::Value>(type.dtype, std::make_shared<graph::Data>(type));
  }
  // Stands for a generator's next draws, which are only counted.
  std::array<graph::Ref, 3> draw(int count);

  graph::Tape tape;
  int draws = 0;
  // Every input that holds random state, with the word it holds and its draw.
  struct RandomInput {
    graph::Ref ref;
    size_t word;
    int draw;
  };
  std::vector<RandomInput> random_inputs;
};

// The tape for an op on `operands`, after any cut that is due.
graph::Device::Recording begin_op(c10::Device device);
graph::Device::Recording begin_op(graph::Device& device, const graph::Role& role);

// A tensor's cell changes under its device's lock, which these two take.
Cell look_up_cell(const at::TensorBase& tensor);
hlo::DType look_up_dtype(const at::TensorBase& tensor);

// The rest need that lock.

// The dtype of the value that read() gives for this tensor.
hlo::DType read_dtype(const at::TensorBase& tensor);
// The tensor's elements, in its shape. It must not be empty.
graph::Ref read(graph::Tape& tape, const at::TensorBase& tensor);
// The same as a value. This records nothing if the storage already holds just that.
graph::ValuePtr read_value(graph::Tape& tape, const at::TensorBase& tensor);
// Replaces the tensor's elements with a value of its shape.
void write(graph::Tape& tape, const at::TensorBase& tensor, graph::ValuePtr value);
// Whether write() needs no tape.
bool is_plain_write(const at::TensorBase& tensor);

// The value, of this shape, with this sharding. For a host copy that records nothing.
graph::ValuePtr constrain(graph::Tape& tape, graph::ValuePtr value, c10::IntArrayRef shape,
                          hlo::ShardingPtr sharding);

// `ref`, of type `from`, rounded to `through`, then broadcast and converted to `to`.
graph::Ref cast(graph::Tape& tape, graph::Ref ref, const hlo::Type& from, hlo::DType through,
                const hlo::Type& to);

}  // namespace podling::aten
