#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "aten/dispatch/inference.h"

namespace podling::aten {

// Calls an op such as "podling::nms".
inline std::vector<at::Tensor> call_own(const char* name, torch::jit::Stack arguments) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(arguments);
  return flatten_results(arguments);
}

}  // namespace podling::aten
