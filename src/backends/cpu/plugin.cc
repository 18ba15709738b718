// What is done to the CPU's plugin alone.
#include <malloc.h>

#include "backends/cpu/host_calls.h"
#include "runtime/compile_options.h"
#include "runtime/pjrt/plugin.h"
#include "runtime/pjrt/tuning.h"
#include "runtime/process.h"

namespace podling::cpu {
namespace {

// The plugin allocates a program's scratch memory and results anew for each run. By default malloc
// maps and unmaps blocks of that size, so every page of them would be faulted in at every step.
void keep_freed_memory() {
  // Whoever has tuned malloc keeps those settings.
  if (runtime::variable("MALLOC_MMAP_THRESHOLD_") || runtime::variable("MALLOC_TRIM_THRESHOLD_")) {
    return;
  }
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TOP_PAD, 64 << 20);  // a whole heap of a thread's arena, which then stays mapped
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
}

runtime::Tuning tune(const runtime::Plugin& plugin) {
  const bool is_connected = connect_host_calls(plugin);
  if (runtime::flag("PODLING_ONLY_XLA")) return {};
  keep_freed_memory();
  // Without it XLA copies each weight, lest the update overtake the backward pass that reads it.
  return {runtime::flag_override("xla_cpu_copy_insertion_use_region_analysis", true), is_connected,
          // The compiler needs the memory, and the new program has other sizes.
          [] { malloc_trim(0); }};
}

[[maybe_unused]] const bool is_registered = (runtime::register_tuner("cpu", tune), true);

}  // namespace
}  // namespace podling::cpu
