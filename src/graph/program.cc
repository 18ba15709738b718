#include "graph/program.h"

#include <algorithm>

#include "graph/metrics.h"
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

std::string print(const Step& step, const std::vector<bool>& only, Program& program) {
  hlo::Builder builder;
  hlo::Values inputs;
  for (const Step::Input& input : step.inputs) inputs.push_back(builder.parameter(input.type()));
  const hlo::Values slots = step.replay(inputs, only);

  hlo::Values results;
  std::vector<int32_t> alias_of_input(inputs.size(), -1);
  for (const Step::Output& output : step.outputs) {
    if (slots[output.slot].id < 0) continue;
    if (output.alias >= 0) alias_of_input[output.alias] = static_cast<int32_t>(results.size());
    program.results.push_back({output.slot, output.alias, output.data->type.bytes()});
    results.push_back(slots[output.slot]);
  }
  const std::vector<hlo::Check> checks = builder.take_checks();
  for (const hlo::Check& check : checks) program.complaints.push_back(check.complaint);
  if (!checks.empty()) results.push_back(status_of(checks));
  if (results.empty()) return {};

  const hlo::Fragment main = builder.finish(results, &program.inputs);
  std::vector<int32_t> aliases;
  for (const size_t input : program.inputs) {
    aliases.push_back(alias_of_input[input]);
    program.aliased.push_back(aliases.back() >= 0);
  }
  return print_module(main, aliases);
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

ProgramPtr compile(const Step& step, runtime::Client& client, int device,
                   const std::vector<bool>& only) {
  const Stopwatch stopwatch;
  auto program = std::make_shared<Program>();
  const std::string module = print(step, only, *program);
  if (module.empty()) return program;
  {
    const std::scoped_lock lock(module_observer.mutex);
    if (module_observer.notify) module_observer.notify(module);
  }
  program->executable = client.compile(module, program->inputs.size(), device);
  count("UncachedCompile");
  stopwatch.sample("CompileTime");
  return program;
}

ProgramCache::ProgramCache() : variants_(kMostBodies) {}

ProgramPtr ProgramCache::find(const Step& step) {
  ProgramPtr best;
  for (const ProgramPtr& program : variants_.find(step.code)) {
    if (program->serves(step) && (!best || program->results.size() < best->results.size())) {
      best = program;
    }
  }
  return best;
}

void ProgramCache::insert(const Step& step, ProgramPtr program) {
  std::vector<ProgramPtr> variants = variants_.find(step.code);
  if (variants.size() == kMostVariants) variants.erase(variants.begin());
  variants.push_back(std::move(program));
  variants_.insert(step.code, std::move(variants));
}

void observe_modules(std::function<void(const std::string&)> observer) {
  const std::scoped_lock lock(module_observer.mutex);
  module_observer.notify = std::move(observer);
}

}  // namespace podling::graph
