#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include "aten/dispatch/precision.h"

namespace podling::aten {

// One call's arguments, split into what selects its plan and what the plan is run on.
struct Signature {
  // Raises if the tensors are on different devices.
  Signature(const Route& route, c10::ArrayRef<c10::IValue> arguments);

  using Key = c10::SmallVector<int64_t, 64>;
  Key key;
  // False if an argument is of a type that a key cannot describe.
  bool complete = true;

  c10::Device device = c10::kCPU;
  Narrowing narrowing = current_narrowing();
  Precisions precisions;
  // Both in the order of the arguments. The tensors are the xla ones; the arguments own them.
  c10::SmallVector<const at::TensorBase*, 8> tensors;
  c10::SmallVector<c10::Scalar, 4> numbers;
  // The argument that each of `tensors` comes from.
  c10::SmallVector<uint32_t, 8> tensor_arguments;
  std::optional<at::Generator> generator;

 private:
  void add(const Route& route, size_t index, const c10::IValue& value);
  void add_tensor(const Route& route, size_t index, const at::Tensor& tensor);
  void add_number(const Route& route, size_t index, const c10::Scalar& number);
};

// Whether a number in this argument is passed at run time, rather than being part of the key.
bool is_run_time(const Route& route, size_t index, const c10::Scalar& number);

// Replaces CPU index tensors among the arguments by xla ones.
void upload_indices(const Route& route, std::span<c10::IValue> arguments);

}  // namespace podling::aten
