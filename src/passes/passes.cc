#include "passes/passes.h"

#include <algorithm>

#include "passes/chunking.h"
#include "passes/nesting.h"
#include "passes/offloading.h"
#include "passes/rewriter.h"
#include "passes/shifted_writes.h"
#include "passes/spmd/padding.h"
#include "passes/spmd/partition.h"
#include "passes/unflatten.h"

namespace podling::passes {

Report run(Module& module, const Target& target, const Options& options) {
  const bool offloads = offload(module.main, target, options);
  if (target.platform == Platform::kCpu || target.interpreted)
    copy_before_shifted_writes(module.main);
  const bool may_chunk = std::ranges::any_of(module.main.instructions, [&](const Instruction& it) {
    return is_large_product(it, target);
  });
  if (module.partitioned || may_chunk) module.main = unflatten(module.main);
  while (may_chunk && chunk_one_loss(module, target)) {
  }
  const bool needs_partition =
      module.partitioned || module.main.has(Form::kComposite) || options.omits_users_functions;
  Report report = needs_partition ? partition(module, target, options) : Report();
  if (has_markers(module.main)) module.main = nest(module.main);
  if (module.partitioned) pad_boundary(module);
  offload_boundary(module);
  // As with a kernel, a program that fails to compile is tried without.
  if (offloads) report.kernels.emplace_back("offloading");
  return report;
}

}  // namespace podling::passes
