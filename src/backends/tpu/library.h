// A TPU's kernels are JAX's, which podling/compile/jax/ lowers into functions that a program calls.
#pragma once

#include <functional>
#include <map>
#include <variant>

#include "hlo/ir/type.h"

namespace podling::tpu {

using KernelOptions = std::map<std::string, std::variant<int64_t, double>>;
// The number of a function that has been defined, or the reason for declining. It is called on a
// device's own thread, with no engine lock held.
using KernelLibrary = std::function<std::variant<int64_t, std::string>(
    const std::string& name, const std::vector<hlo::Type>& operands, const KernelOptions& options)>;

void set_kernel_library(KernelLibrary given);

}  // namespace podling::tpu
