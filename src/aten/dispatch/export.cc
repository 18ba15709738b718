#include "aten/dispatch/export.h"

#include <map>

#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "graph/engine.h"
#include "graph/portable.h"
#include "graph/program/lowering.h"
#include "hlo/ops/ops.h"
#include "passes/passes.h"

namespace podling::aten {
namespace {

hlo::Type type_of(const at::Tensor& tensor) {
  return {to_dtype(tensor.scalar_type()), tensor.sizes().vec()};
}

hlo::Value as_literal(const graph::Step::Input& input) {
  const runtime::HostArray array = input.data ? input.data->host() : input.scalar.to_array();
  hlo::require(array.bytes != nullptr, "it uses an xla tensor that is no input and no weight");
  return hlo::literal(array.type, {array.bytes.get(), static_cast<size_t>(array.type.bytes())});
}

}  // namespace

Exported export_function(const std::vector<at::Tensor>& arguments,
                         const std::function<std::vector<at::Tensor>(const Locate&)>& body) {
  graph::PortableTarget portable;
  ScratchTape scratch;
  hlo::Builder builder;
  std::map<graph::DataPtr, hlo::Value> parameters;
  for (const at::Tensor& argument : arguments) {
    const graph::ValuePtr value = ScratchTape::placeholder(type_of(argument));
    parameters[value->data] = builder.parameter(value->data->type);
    if (argument.numel() > 0) cell_of(argument).value = value;
  }
  const hlo::Value key = builder.parameter({hlo::kU32, {2}});

  std::map<size_t, hlo::LocationPtr> locations;  // by the first op that has it
  const std::vector<at::Tensor> results = body([&](std::string name) {
    locations[scratch.tape.size()] =
        std::make_shared<const hlo::Location>(hlo::Location{std::move(name)});
  });
  std::vector<graph::Ref> refs;
  for (const at::Tensor& result : results) {
    hlo::require(result.is_xla(), "a result is not on the device");
    refs.push_back(result.numel() > 0 ? read(scratch.tape, result) : graph::kNoRef);
  }
  const graph::Step step = scratch.tape.take();
  hlo::require(!step.communicates, "it has a collective, which needs the other replicas");

  hlo::Values inputs(step.inputs.size());
  for (const auto& [ref, word, draw] : scratch.random_inputs) {
    const auto i = static_cast<int64_t>(word);
    inputs[~ref] =
        i < 2 ? reshape(slice_in_dim(key, 0, i, i + 1), {}) : hlo::scalar(draw, hlo::kU32);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].id >= 0) continue;
    const auto parameter = parameters.find(step.inputs[i].data);
    inputs[i] = parameter != parameters.end() ? parameter->second : as_literal(step.inputs[i]);
  }
  const auto locate = [&](size_t op) {
    const auto next = locations.upper_bound(op);
    if (next != locations.begin()) builder.set_location(std::prev(next)->second);
  };
  locate(0);
  const auto replayed = step.replay(inputs, [&](size_t op, auto&) { locate(op + 1); });
  builder.take_checks();

  hlo::Values outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    const auto [dtype, shape] = type_of(results[i]);
    const graph::Ref ref = refs[i];
    outputs.push_back(ref == graph::kNoRef ? hlo::full(shape, 0, dtype)
                                           : convert(replayed[ref], dtype));
  }
  std::vector<size_t> used;
  hlo::Module module{.main = builder.finish(outputs, &used)};
  module.parameters.resize(used.size());
  module.result_shardings.resize(outputs.size(), nullptr);
  passes::run(module, graph::target(), {});
  return {module.print(), used};
}

std::string pending_program(const std::vector<at::Tensor>& tensors) {
  graph::Device& device =
      graph::device(tensors.empty() ? current_device() : tensors[0].get_device());
  graph::Step step;
  {
    const auto recording = device.lock();
    std::vector<graph::Ref> refs;
    std::vector<hlo::Type> types;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == tensors[0].device(), "expected tensors of one device");
      if (tensor.numel() == 0) continue;
      refs.push_back(read(recording.tape, tensor));
      types.push_back({read_dtype(tensor), tensor.sizes().vec()});
    }
    if (!refs.empty()) {
      const graph::OpPtr all = graph::intern(write_fragment(types, std::identity()), "view");
      step = recording.tape.ancestors(recording.tape.append(all, refs));
    }
    for (size_t i = 1; i < types.size(); ++i) {
      step.outputs.push_back(
          {step.outputs.back().slot + 1, -1, std::make_shared<graph::Data>(types[i])});
    }
  }
  step.group = device.group();
  return graph::lower(step, graph::target()).module.print();
}

}  // namespace podling::aten
