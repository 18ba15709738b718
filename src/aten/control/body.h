// The body of a loop or a branch, and the ops that are made of it.
#pragma once

#include <ATen/core/Tensor.h>

#include <variant>

#include "graph/recording/step.h"
#include "hlo/ops/control_flow.h"

namespace podling::aten {

using Refs = std::vector<graph::Ref>;
using Operand = std::variant<at::Tensor, graph::Scalar>;

// What a Tracer has recorded. It holds no values.
class Body {
 public:
  // The first op of its forward or its backward pass, and one past the last.
  using Pass = std::pair<size_t, size_t>;

  explicit Body(graph::Step step);

  // What a pass must be given for these results: inputs, and slots from before it. Those that are
  // cheap it computes again, and with `recompute` all that it can.
  Refs operands(const Refs& results, Pass pass, bool recompute) const;
  // With the pass's checks and collectives. If it has the latter, a token comes before its operands
  // and results, which the functions below take care of.
  graph::OpPtr extract(const Refs& operands, const Refs& results, Pass pass) const;

 private:
  // For each op, whether the results or the pass's effects need it, short of the given slots.
  std::vector<bool> needed(const Refs& results, Pass pass,
                           const std::function<bool(graph::Ref, size_t op)>& is_given) const;

  graph::Step step_;  // its inputs have only their types
  hlo::Ints key_;
};

// See hlo/ops/control_flow.h.
graph::OpPtr scan_op(const graph::OpPtr& body, hlo::Scan scan);
graph::OpPtr while_op(const graph::OpPtr& body);
graph::OpPtr cond_op(const graph::OpPtr& if_true, const graph::OpPtr& if_false, int64_t shared);

// Records one of those. Results past the last of `dtypes` have the dtype that they are held in.
std::vector<at::Tensor> run_op(const graph::OpPtr& op, const std::vector<Operand>& operands,
                               const std::vector<c10::ScalarType>& dtypes, c10::Device device);

// Reserves draws from the default generator, and gives the three uint32 of the first.
at::Tensor random_state(int draws, c10::Device device);

// A contiguous tensor that holds a value of this type.
at::Tensor tensor_of(graph::ValuePtr value, const hlo::Ints& shape, c10::ScalarType dtype,
                     c10::Device device);

}  // namespace podling::aten
