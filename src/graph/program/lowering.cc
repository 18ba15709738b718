#include "graph/program/lowering.h"

#include "graph/program/undo.h"
#include "passes/subgroup.h"

namespace podling::graph {
namespace {

// An output has the sharding that it was promised or marked with, else that of the input that it
// replaces. The compiler chooses for the rest.
std::vector<std::optional<hlo::ShardingPtr>> output_shardings(const Step& step,
                                                              hlo::Module& module) {
  std::vector<hlo::ShardingPtr> marks;
  for (const OpPtr& op : step.ops) {
    marks.resize(marks.size() + op->fragment.results.size(), module.use(op->sharding));
  }
  std::vector<std::optional<hlo::ShardingPtr>> shardings;
  for (const auto& [slot, alias, data, undo, value] : step.outputs) {
    auto& sharding = shardings.emplace_back(data->sharding());
    if (!sharding && marks[slot] != nullptr) sharding = at_boundary(marks[slot], data->type.shape);
    if (!sharding && alias >= 0) sharding = step.inputs[alias].sharding();
    module.use(sharding.value_or(nullptr));
  }
  return shardings;
}

hlo::Module write(const Step& step, Program& program) {
  hlo::Builder builder;
  hlo::Values inputs;
  for (const Step::Input& input : step.inputs) inputs.push_back(builder.parameter(input.type()));
  inputs.push_back(builder.parameter({hlo::kI32, {}}));
  Undoing undoing(step, inputs.back());
  const hlo::Values slots =
      step.replay(inputs, std::bind_front(&Undoing::after_op, &undoing)).slots;

  hlo::Module module{.partitioned = step.group->partitioned()};
  const auto shardings = output_shardings(step, module);
  const auto sharding_of = [&](size_t i) {
    return i < step.inputs.size() ? step.inputs[i].sharding().value_or(nullptr) : nullptr;
  };
  const auto is_offloaded = [&](size_t i) {
    return i < step.inputs.size() && step.inputs[i].is_offloaded();
  };
  hlo::Values results;
  std::vector<int32_t> alias_of_input(inputs.size(), -1);
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const auto& [slot, alias, data, undo, value] = step.outputs[i];
    const bool offloaded = data->offloaded;
    if (alias >= 0 && shardings[i].value_or(nullptr) == sharding_of(alias) &&
        offloaded == is_offloaded(alias)) {
      alias_of_input[alias] = static_cast<int32_t>(results.size());
    }
    program.results.push_back({slot, alias, undo, data->type.bytes(), offloaded});
    if (offloaded) module.results_on_host.insert(results.size());
    results.push_back(slots[slot]);
    module.result_shardings.push_back(shardings[i]);
  }
  program.assertions = undoing.assertions();
  if (const std::optional<hlo::Value> status = undoing.status()) {
    program.has_status = module.has_status = true;
    results.push_back(*status);
  }
  module.result_shardings.resize(results.size(), nullptr);

  module.main = builder.finish(results, &program.inputs);
  for (const hlo::Instruction& it : module.main.instructions) {
    if (const auto* sharding = it.detail<hlo::ShardingPtr>()) module.use(*sharding);
  }
  for (const size_t input : program.inputs) {
    module.parameters.push_back(
        {alias_of_input[input], module.use(sharding_of(input)), is_offloaded(input)});
    program.aliased.push_back(alias_of_input[input] >= 0);
  }
  return module;
}

}  // namespace

Lowered lower(const Step& step, const hlo::Target& target, const passes::Options& options) {
  Lowered lowered;
  lowered.module = write(step, lowered.program);
  if (const hlo::Ints& replicas = step.group->subgroup(); step.communicates && !replicas.empty()) {
    lowered.module.main = passes::among(lowered.module.main, replicas);
  }
  lowered.report = passes::run(lowered.module, target, options);
  return lowered;
}

}  // namespace podling::graph
