// A roll's shift is like a view's offset: a constant of the program until it has moved.
#include <ATen/WrapDimUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "graph/program/offsets.h"
#include "hlo/ops/ops.h"

namespace podling::aten {
namespace {

// Its second operand says which element comes first.
graph::OpPtr plan_roll(const hlo::Type& type, int64_t dim) {
  const int64_t size = type.shape[dim];
  const auto fixed = [=](int64_t first) {
    return graph::make_op({type}, [&](const hlo::Values& x) {
      return hlo::concatenate(
          {slice_in_dim(x[0], dim, first, size), slice_in_dim(x[0], dim, 0, first)}, dim);
    });
  };
  return graph::make_op(
      {type, {2 * size > INT32_MAX ? hlo::kI64 : hlo::kI32, {}}},
      [&](const hlo::Values& x) {
        return dynamic_slice_in_dim(hlo::concatenate({x[0], x[0]}, dim), dim, x[1], size);
      },
      std::make_shared<const graph::Slide>(
          graph::Slide{.fixed = fixed, .is_aligned = [](int64_t /*first*/) { return false; }}));
}

graph::OpPtr roll_op(const hlo::Type& type, int64_t dim) {
  constexpr size_t kMostOps = 1024;
  static auto& ops = graph::immortal<graph::Cache<hlo::Ints, graph::OpPtr>>(kMostOps);
  const hlo::Ints key = hlo::concat({static_cast<int64_t>(type.dtype), dim}, type.shape);
  return ops.find_or_make(key, [&] { return plan_roll(type, dim); });
}

at::Tensor roll(const at::Tensor& self, c10::IntArrayRef shifts, c10::IntArrayRef dims) {
  TORCH_CHECK(!shifts.empty(), "`shifts` required");
  if (dims.empty() && shifts.size() == 1) return roll(self.flatten(), shifts, 0).view(self.sizes());
  TORCH_CHECK(shifts.size() == dims.size(),
              "shifts and dimensions must align. shifts: ", shifts.size(), ", dims:", dims.size());
  at::Tensor result = at::empty(self.sizes(), self.options(), self.suggest_memory_format());
  if (self.numel() == 0) return result;
  std::vector<int64_t> wrapped = dims.vec();
  at::maybe_wrap_dims(wrapped, self.dim(), /*wrap_scalars=*/false);

  graph::Device& device = graph_device(self);
  const auto recording = begin_op(device, role_of({&self}, device));
  graph::Tape& tape = recording.tape;
  const hlo::Type type{read_dtype(self), self.sizes().vec()};
  graph::Ref rolled = read(tape, self);
  for (size_t i = 0; i < shifts.size(); ++i) {
    const graph::OpPtr op = roll_op(type, wrapped[i]);
    const int64_t size = type.shape[wrapped[i]];
    const auto first = static_cast<uint64_t>((size - shifts[i] % size) % size);
    rolled = tape.append(
        op, std::array{rolled, tape.input({op->fragment.parameters[1].dtype, {first}})});
  }
  write(tape, result, tape.hold(rolled));
  return result;
}

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("roll", TORCH_FN(roll)); }

}  // namespace
}  // namespace podling::aten
