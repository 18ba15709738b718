#pragma once

#include "aten/dispatch/signature.h"

namespace podling::aten {

// Runs the call on top of `stack` on the CPU and counts it under the op's name. A wrong call thus
// raises PyTorch's own error, and is not counted.
void run_on_cpu(const Route& route, const Signature& signature, const std::string& reason,
                torch::jit::Stack& stack, bool is_bug = false);

}  // namespace podling::aten
