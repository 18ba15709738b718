#include "graph/program/program.h"

#include <algorithm>

#include "graph/cache.h"
#include "graph/metrics.h"
#include "graph/program/lowering.h"
#include "hlo/ir/print.h"
#include "hlo/ops/ops.h"
#include "hlo/ops/uneven.h"

namespace podling::graph {
namespace {

// Fewer multiplications take microseconds at any precision.
constexpr double kLargeProduct = 1 << 24;

struct Observer {
  std::mutex mutex;
  std::function<void(const std::string&)> notify;
};
Observer& module_observer = immortal<Observer>();

struct Compiled : Lowered {
  std::string text;
};

Compiled lower_and_print(const Step& step, const passes::Options& options) {
  const Stopwatch stopwatch;
  Compiled compiled{lower(step, step.group->target(), options), {}};
  if (compiled.module.main.results.empty()) return compiled;
  compiled.text = compiled.module.print();
  sample("EmitTime", stopwatch.nanoseconds());
  const std::scoped_lock lock(module_observer.mutex);
  if (module_observer.notify) module_observer.notify(compiled.text);
  return compiled;
}

// The lines at which the user has called the kernels of a program.
std::string users_kernels(const hlo::Fragment& main) {
  std::string lines;
  for (const hlo::FunctionPtr& callee : main.callees) {
    if (!callee->origin.empty())
      lines += "\nThe program holds the JAX function of " + callee->origin;
  }
  return lines;
}

std::shared_ptr<const runtime::Executable> compile_text(const Step& step,
                                                        const Compiled& compiled) {
  const DeviceGroup& group = *step.group;
  if (group.client().compiles_kernels()) {
    return group.compile(compiled.text, compiled.module.signature(), step.communicates);
  }
  const passes::Options estimating{.allows_kernels = false, .omits_users_functions = true};
  const hlo::Module portable = lower(step, group.target(), estimating).module;
  return group.compile(portable.print(), portable.signature(), step.communicates);
}

// It gives up kept weights, and then the platform's kernels, before it gives up the step. In the
// second case `kernel_failure` receives the error.
Compiled compile_somehow(const Step& step, std::string& kernel_failure) {
  passes::Options options;
  while (true) {
    Compiled compiled;
    try {
      compiled = lower_and_print(step, options);
      if (!compiled.text.empty()) compiled.program.executable = compile_text(step, compiled);
      return compiled;
    } catch (const hlo::Error& error) {
      const std::string message = error.what();
      // With no text, it may be a kernel's lowering that has failed.
      const bool had_kernels = compiled.text.empty() || !compiled.report.kernels.empty();
      if (compiled.report.keeps_weights && message.find("memory") != std::string::npos) {
        options.may_keep_weights = false;
      } else if (had_kernels && !is_out_of_memory(message) &&
                 std::exchange(options.allows_kernels, false)) {
        kernel_failure = message;
      } else {
        throw hlo::Error(message + users_kernels(compiled.module.main));
      }
    }
  }
}

bool is_slow_product(const hlo::Instruction& it) {
  const auto* precision = it.detail<hlo::Precision>();
  return precision != nullptr && *precision != hlo::Precision::kDefault &&
         it.operation->flops >= 2 * kLargeProduct;
}

void read_shardings(const hlo::Module& module, Program& program) {
  const auto& given = module.result_shardings;
  std::vector<hlo::Tiling> chosen;
  for (size_t i = 0; i < program.results.size(); ++i) {
    if (!given[i] && chosen.empty()) chosen = program.executable->result_tilings();
    program.results[i].sharding =
        given[i] ? given[i].value_or(nullptr) : express(chosen.at(i), module.meshes);
    hlo::require(is_even(program.results[i].sharding, module.main.results[i].shape),
                 "XLA split a result unevenly");
  }
}

}  // namespace

bool Program::serves(const Step& step) const {
  auto wanted = step.outputs.begin();
  int64_t spare = kSpareBytes;
  for (const Result& result : results) {
    if (wanted != step.outputs.end() && wanted->slot == result.slot) {
      if (wanted->alias != result.alias || wanted->undo != result.undo ||
          wanted->data->offloaded != result.offloaded) {
        return false;
      }
      ++wanted;
    } else {
      spare -= result.bytes;
    }
  }
  return wanted == step.outputs.end() && spare >= 0;
}

ProgramPtr compile(const Step& step, Recipe& recipe) {
  const Stopwatch stopwatch;
  std::string failure;
  Compiled compiled = compile_somehow(step, failure);
  auto program = std::make_shared<Program>(std::move(compiled.program));
  if (!program->executable) return program;
  if (compiled.module.partitioned) read_shardings(compiled.module, *program);
  program->number = recipe.number;
  program->text_bytes = std::ssize(compiled.text);
  program->hash = hlo::hash_without_locations(compiled.text);
  if (step.group->depends_on_others(step.communicates) && step.group->subgroup().empty()) {
    program->fingerprint =
        step.communicates ? step.fingerprint() : Fingerprint{program->hash, program->hash};
  }
  for (const std::string& kernel : compiled.report.kernels) count("Kernel:" + kernel);
  if (!recipe.compiled) {
    recipe.module = std::move(compiled.text);
    recipe.signature = compiled.module.signature();
    recipe.declines = std::move(compiled.report.declines);
    recipe.kernel_failure = std::move(failure);
    recipe.has_slow_products =
        std::ranges::any_of(compiled.module.main.instructions, is_slow_product);
    recipe.compiled = true;
  }
  count("UncachedCompile");
  stopwatch.sample("CompileTime", static_cast<int64_t>(recipe.number));
  return program;
}

bool is_out_of_memory(std::string message) {
  for (char& letter : message) letter = static_cast<char>(std::tolower(letter));
  // A TPU's vmem holds a kernel's blocks, whatever the batch.
  return message.find("vmem") == std::string::npos &&
         (message.find("out of memory") != std::string::npos ||
          message.find("resource_exhausted") != std::string::npos);
}

void observe_modules(std::function<void(const std::string&)> observer) {
  const std::scoped_lock lock(module_observer.mutex);
  module_observer.notify = std::move(observer);
}

}  // namespace podling::graph
