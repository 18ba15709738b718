#include "aten/dispatch/record.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>

#include <algorithm>
#include <ranges>

#include "aten/buckets/buckets.h"
#include "aten/control/tracer.h"
#include "aten/dispatch/fallback.h"
#include "aten/dispatch/plan.h"
#include "aten/tensor/access.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/device.h"
#include "aten/tensor/number.h"
#include "aten/tensor/storage.h"

namespace podling::aten {
namespace {

using graph::Ref;
using Tensors = c10::SmallVector<at::Tensor, 4>;

graph::Scalar scalar_for(const ops::Source& source, const Signature& signature) {
  if (!source.formula)
    return to_scalar(signature.numbers[source.index], source.dtype, source.checked);
  const double number = source.formula([&](size_t i) { return signature.numbers[i].toDouble(); });
  return to_scalar(number, source.dtype, source.checked);
}

Ref scalar_input(graph::Tape& tape, const graph::Scalar& scalar) {
  SharedScalars* shared = SharedScalars::innermost();
  if (shared == nullptr) return tape.input(scalar);
  auto& inputs = shared->inputs;
  if (std::exchange(shared->epoch, tape.epoch()) != tape.epoch()) inputs.clear();
  for (const auto& [known, ref] : inputs | std::views::reverse) {
    if (known == scalar) return ref;
  }
  return inputs.emplace_back(scalar, tape.input(scalar)).second;
}

// Offsets are not in the signature, so overlap between arguments is looked for on every call.
// A pointwise op may read just what it writes. Whether any other overlap is allowed, and what it
// means, differs from op to op, and is left to the CPU.
bool has_unclear_overlap(const Route& route, const Signature& signature) {
  if (!route.writes || route.form == Route::kFunctional) return false;
  const bool pointwise = route.lowering != nullptr && route.lowering->traits.pointwise;
  const auto& tensors = signature.tensors;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!route.arguments[signature.tensor_arguments[i]].result) continue;
    for (size_t j = 0; j < tensors.size(); ++j) {
      if (i == j || !tensors[i]->is_alias_of(*tensors[j])) continue;
      const at::MemOverlapStatus status = at::get_overlap_status(*tensors[i], *tensors[j]);
      if (status == at::MemOverlapStatus::Partial) return true;
      if (status == at::MemOverlapStatus::Full && !pointwise) return true;
    }
  }
  return false;
}

Tensors result_tensors(const Route& route, const Signature& signature, const Plan& plan) {
  Tensors results;
  if (route.form == Route::kFunctional) {
    for (const Plan::Result& result : plan.results) {
      results.push_back(result.defined() ? make_tensor(result.sizes, result.strides, result.dtype,
                                                       signature.device)
                                         : at::TensorBase());
    }
    return results;
  }
  for (size_t i = 0; i < signature.tensors.size(); ++i) {
    if (route.arguments[signature.tensor_arguments[i]].result) {
      results.emplace_back(*signature.tensors[i]);
    }
  }
  if (route.form == Route::kOut) {
    for (size_t i = 0; i < results.size(); ++i) {
      const Plan::Result& result = plan.results.at(i);
      if (at::native::resize_output(results[i], result.sizes)) {
        results[i].unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes, result.strides);
      }
    }
  }
  return results;
}

void append_to_tape(const Route& route, const Signature& signature, const Plan& plan,
                    const Tensors& results) {
  // Numbers come first: a refused one must leave the generator and the tape as they were.
  c10::SmallVector<graph::Scalar, 4> scalars;
  for (const ops::Source& source : plan.sources) {
    if (source.kind == ops::Source::kNumber) scalars.push_back(scalar_for(source, signature));
  }
  std::optional<Draws> draws;
  if (plan.draws > 0) draws.emplace(signature.generator, signature.device, plan.draws);

  graph::Device& device = graph::device(signature.device.index());
  graph::Role role = role_of(signature.tensors, device);
  role.communicates = plan.op->fragment.communicates;
  if (const auto& tensors = signature.tensors;
      route.weight && std::max<size_t>(*route.weight, 1) < tensors.size()) {
    const size_t input = *route.weight == 0 ? 1 : *route.weight - 1;
    add_weight(role, *tensors[*route.weight], *tensors[input], &route);
  }
  const auto recording = begin_op(device, role);
  graph::Tape& tape = recording.tape;
  const auto random_state = draws ? draws->state(tape) : std::array<Ref, 3>();
  c10::SmallVector<Ref, 8> operands;
  const graph::Scalar* scalar = scalars.begin();
  for (const ops::Source& source : plan.sources) {
    switch (source.kind) {
      case ops::Source::kTensor:
        operands.push_back(read(tape, *signature.tensors[source.index]));
        break;
      case ops::Source::kNumber:
        operands.push_back(scalar_input(tape, *scalar++));
        break;
      case ops::Source::kRandomState:
        operands.push_back(random_state[source.index]);
    }
  }

  const Ref first = tape.append(plan.op, operands);
  for (size_t i = 0; i < results.size(); ++i) {
    const int slot = plan.results[i].slot;
    if (slot >= 0) write(tape, results[i], tape.hold(first + slot));
  }
  for (const auto& [tensor, slot] : plan.updates) {
    write(tape, *signature.tensors[tensor], tape.hold(first + slot));
  }
}

void return_results(const Route& route, Tensors results, torch::jit::Stack& stack) {
  const auto& returns = route.op.schema().returns();
  torch::jit::drop(stack, route.arguments.size());
  if (returns.empty()) return;
  if (returns[0].type()->kind() == c10::TypeKind::ListType) {
    stack.emplace_back(c10::List<at::Tensor>(results));
    return;
  }
  for (at::Tensor& result : results) stack.emplace_back(std::move(result));
}

}  // namespace

void record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  if (!is_aten(op) && !is_own(op)) {
    const Route route(op);
    run_on_cpu(route, Signature(route, torch::jit::last(*stack, arguments.size())),
               "it is a custom op with no xla kernel", *stack);
    return;
  }

  const Route& route = route_of(op);
  upload_indices(route, arguments);
  if (!has_live_counts() || !record_in_bucket(route, *stack)) record_exactly(route, *stack);
}

void flush_if_eager(c10::Device device) {
  if (graph::eager.load(std::memory_order_relaxed) && ScratchTape::innermost() == nullptr) {
    raising_as_pytorch([&] { graph::device(device.index()).flush("eager"); });
  }
}

void record_exactly(const Route& route, torch::jit::Stack& stack) {
  const c10::ArrayRef<c10::IValue> values = torch::jit::last(stack, route.arguments.size());
  const Signature signature(route, values);
  if (has_unclear_overlap(route, signature)) {
    run_on_cpu(route, signature, "it writes to memory that it also reads", stack);
    return;
  }

  const PlanPtr plan = plan_for(route, signature, values);
  if (plan->fallback) {
    run_on_cpu(route, signature, *plan->fallback, stack, plan->has_failed);
    keep_plan(signature, plan);
    return;
  }
  Tensors results = result_tensors(route, signature, *plan);
  if (route.form == Route::kOut && has_unclear_overlap(route, signature)) {
    run_on_cpu(route, signature, "its resized out= tensor reaches an input", stack);
    return;
  }
  if (plan->op) append_to_tape(route, signature, *plan, results);
  flush_if_eager(signature.device);
  return_results(route, std::move(results), stack);
}

}  // namespace podling::aten
