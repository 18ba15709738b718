#include "aten/tensor/constants.h"

#include "aten/tensor/access.h"
#include "hlo/ir/affine.h"
#include "hlo/ops/ops.h"

namespace podling::aten {

std::optional<std::vector<int64_t>> slopes(const at::Tensor& tensor) {
  if (tensor.numel() == 0) return std::nullopt;
  const auto recording = begin_op(tensor.device());
  const graph::Ref slot = read(recording.tape, tensor);
  if (slot < 0) return std::nullopt;
  const graph::Step step = recording.tape.ancestors(slot);

  hlo::Builder builder;
  hlo::Values inputs;
  for (const graph::Step::Input& input : step.inputs) {
    const auto& [dtype, bits] = input.scalar;
    const bool is_number = !input.data && hlo::is_integer(dtype);
    inputs.push_back(is_number ? hlo::scalar(bits[0], dtype) : builder.parameter(input.type()));
  }
  const hlo::Value value = step.replay(inputs).slots.at(step.outputs[0].slot);
  const auto form = affine_form(hlo::Embedded::whole(value), value.rank());
  return form ? std::optional(form->slopes) : std::nullopt;
}

}  // namespace podling::aten
