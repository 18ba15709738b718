#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "graph/recording/value.h"

namespace podling::aten {

struct Route;

// The one kernel that records every op.
void record(const c10::OperatorHandle& op, torch::jit::Stack* stack);
// The same for the sizes that the tensors have, whatever buckets hold their rows.
void record_exactly(const Route& route, torch::jit::Stack& stack);
// After each op.
void flush_if_eager(c10::Device device);

// While one lives, the calls on this thread pass equal numbers through one run-time input.
struct SharedScalars : hlo::Scoped<SharedScalars> {
  uint64_t epoch = 0;
  std::vector<std::pair<graph::Scalar, graph::Ref>> inputs;
};

}  // namespace podling::aten
