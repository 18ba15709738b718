// What is done to the CUDA plugin alone.
#include "runtime/compile_options.h"
#include "runtime/pjrt/tuning.h"

namespace podling::cuda {
namespace {

// XLA would share out the autotuning of a program among the processes, and wait for ever for one
// that has found it in its disk cache, or has another program.
runtime::Tuning tune(const runtime::Plugin& /*plugin*/) {
  return {runtime::flag_override("xla_gpu_shard_autotuning", false)};
}

[[maybe_unused]] const bool is_registered = (runtime::register_tuner("cuda", tune), true);

}  // namespace
}  // namespace podling::cuda
