#include "graph/program.h"

#include <algorithm>

#include "graph/metrics.h"
#include "graph/offsets.h"
#include "hlo/location.h"
#include "hlo/module.h"
#include "hlo/ops.h"

namespace podling::graph {
namespace {

constexpr size_t kMostBodies = 1024;
constexpr size_t kMostVariants = 16;

struct Observer {
  std::mutex mutex;
  std::function<void(const std::string&)> notify;
};
Observer& module_observer = immortal<Observer>();

hlo::Value status_of(const std::vector<hlo::Check>& checks) {
  hlo::Value status = hlo::scalar(0, hlo::kI32);
  for (size_t i = checks.size(); i > 0; --i) {
    status = select(hlo::Value{checks[i - 1].holds, {hlo::kBool, {}}}, status, i);
  }
  return status;
}

// An output has the sharding that it was promised or marked with, else that of the input that it
// replaces. The compiler chooses for the rest.
std::vector<std::optional<hlo::ShardingPtr>> output_shardings(const Step& step,
                                                              hlo::Module& module) {
  std::vector<hlo::ShardingPtr> marks;
  for (const OpPtr& op : step.ops) {
    marks.resize(marks.size() + op->fragment.results.size(), module.use(op->sharding));
  }
  std::vector<std::optional<hlo::ShardingPtr>> shardings;
  for (const auto& [slot, alias, data] : step.outputs) {
    auto& sharding = shardings.emplace_back(data->sharding());
    if (!sharding && marks[slot] != nullptr) sharding = at_boundary(marks[slot], data->type.shape);
    if (!sharding && alias >= 0) sharding = step.inputs[alias].sharding();
    module.use(sharding.value_or(nullptr));
  }
  return shardings;
}

hlo::Module write(const Step& step, const std::vector<bool>& only, Program& program) {
  hlo::Builder builder;
  hlo::Values inputs;
  for (const Step::Input& input : step.inputs) inputs.push_back(builder.parameter(input.type()));
  const auto [slots, token] = step.replay(inputs, only);

  hlo::Module module{.partitioned = step.team->partitioned()};
  const auto shardings = output_shardings(step, module);
  const auto sharding_of = [&](size_t i) { return step.inputs[i].sharding().value_or(nullptr); };
  hlo::Values results;
  std::vector<int32_t> alias_of_input(inputs.size(), -1);
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const auto& [slot, alias, data] = step.outputs[i];
    if (slots[slot].id < 0) continue;
    if (alias >= 0 && shardings[i].value_or(nullptr) == sharding_of(alias)) {
      alias_of_input[alias] = static_cast<int32_t>(results.size());
    }
    program.results.push_back({slot, alias, data->type.bytes()});
    results.push_back(slots[slot]);
    module.result_shardings.push_back(shardings[i]);
  }
  if (token) results.push_back(*token);
  const std::vector<hlo::Check> checks = builder.take_checks();
  for (const hlo::Check& check : checks) program.complaints.push_back(check.complaint);
  if (!checks.empty()) results.push_back(status_of(checks));
  module.result_shardings.resize(results.size(), nullptr);

  module.main = builder.finish(results, &program.inputs);
  for (const size_t input : program.inputs) {
    module.parameters.push_back({alias_of_input[input], module.use(sharding_of(input))});
    program.aliased.push_back(alias_of_input[input] >= 0);
  }
  return module;
}

void read_shardings(const hlo::Module& module, Program& program) {
  const auto& given = module.result_shardings;
  std::vector<hlo::Tiling> chosen;
  for (size_t i = 0; i < program.results.size(); ++i) {
    if (!given[i] && chosen.empty()) chosen = program.executable->result_tilings();
    program.results[i].sharding =
        given[i] ? given[i].value_or(nullptr) : express(chosen.at(i), module.meshes);
    const hlo::ShardingPtr sharding = program.results[i].sharding;
    hlo::require(at_boundary(sharding, module.main.results[i].shape) == sharding,
                 "XLA split a result unevenly");
  }
}

// Everything that a program depends on, except its outputs and offsets. Empty while that is
// unknown.
std::vector<int32_t> key_of(const Step& step) {
  std::vector<int32_t> key = step.code;
  if (!step.team->partitioned()) return key;
  key.push_back(INT32_MIN);
  for (const Step::Input& input : step.inputs) {
    const std::optional<hlo::ShardingPtr> sharding = input.sharding();
    if (!sharding) return {};
    const auto address = reinterpret_cast<uint64_t>(*sharding);
    key.insert(key.end(), {static_cast<int32_t>(address), static_cast<int32_t>(address >> 32)});
  }
  return key;
}

}  // namespace

bool Program::serves(const Step& step) const {
  auto wanted = step.outputs.begin();
  int64_t spare = kSpareBytes;
  for (const Result& result : results) {
    if (wanted != step.outputs.end() && wanted->slot == result.slot) {
      if (wanted++->alias != result.alias) return false;
    } else {
      spare -= result.bytes;
    }
  }
  return wanted == step.outputs.end() && spare >= 0;
}

ProgramPtr compile(const Step& step, Recipe& recipe, const std::vector<bool>& only) {
  const Stopwatch stopwatch;
  auto program = std::make_shared<Program>();
  const hlo::Module module = write(step, only, *program);
  if (module.main.results.empty()) return program;
  std::string text = module.print();
  sample("EmitTime", stopwatch.nanoseconds());
  {
    const std::scoped_lock lock(module_observer.mutex);
    if (module_observer.notify) module_observer.notify(text);
  }
  program->executable = step.team->compile(text, program->inputs.size(), step.communicates);
  if (module.partitioned) read_shardings(module, *program);
  program->number = recipe.number;
  program->hash = hlo::hash_without_locations(text);
  if (step.team->depends_on_others(step.communicates)) {
    program->fingerprint =
        step.communicates ? step.fingerprint() : Fingerprint{program->hash, program->hash};
  }
  if (!recipe.compiled) {
    recipe.module = std::move(text);
    recipe.compiled = true;
  }
  count("UncachedCompile");
  stopwatch.sample("CompileTime", static_cast<int64_t>(recipe.number));
  return program;
}

ProgramCache::ProgramCache() : variants_(kMostBodies) {}

ProgramPtr ProgramCache::find(const Step& step) {
  ProgramPtr best;
  for (const auto& [offsets, program] : variants_.find(key_of(step))) {
    if (program->serves(step) && (!best || program->results.size() < best->results.size()) &&
        offsets->admit(step)) {
      best = program;
    }
  }
  return best;
}

void ProgramCache::insert(const Step& step, OffsetsPtr offsets, ProgramPtr program) {
  std::vector<int32_t> key = key_of(step);
  if (key.empty()) return;
  std::vector<Variant> variants = variants_.find(key);
  if (variants.size() == kMostVariants) variants.erase(variants.begin());
  variants.push_back({std::move(offsets), std::move(program)});
  variants_.insert(std::move(key), std::move(variants));
}

void observe_modules(std::function<void(const std::string&)> observer) {
  const std::scoped_lock lock(module_observer.mutex);
  module_observer.notify = std::move(observer);
}

}  // namespace podling::graph
