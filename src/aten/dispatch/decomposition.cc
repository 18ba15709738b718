#include "aten/dispatch/decomposition.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "aten/dispatch/hooks.h"
#include "aten/tensor/access.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/dtype.h"

namespace podling::aten {
namespace {

// A larger tensor made on the host is data, not a constant, and would bloat every program.
constexpr int64_t kMostLiteralBytes = 1 << 20;

c10::OperatorHandle find_decomposition(const c10::OperatorHandle& op) {
  const std::optional<std::string> name = python_hooks.find_decomposition(short_name(op));
  if (!name) hlo::fail("it has no lowering and no decomposition");
  return c10::Dispatcher::singleton().findSchemaOrThrow(name->c_str(), "");
}

// A tensor like `like` whose value is only a name for `value`.
at::Tensor stand_in(const at::Tensor& like, const hlo::Value& value) {
  at::Tensor tensor = make_ordered_like(like, like.sizes());
  if (tensor.numel() > 0) cell_of(tensor).value = ScratchTape::placeholder(value.type);
  return tensor;
}

hlo::Value as_literal(const graph::Step::Input& input) {
  const runtime::HostArray array = input.data ? input.data->host() : input.scalar.to_array();
  hlo::require(array.bytes && array.type.bytes() <= kMostLiteralBytes,
               "its decomposition uses a tensor that is not an argument");
  return hlo::literal(array.type, {array.bytes.get(), static_cast<size_t>(array.type.bytes())});
}

}  // namespace

Decomposed decompose(const Route& route, c10::ArrayRef<c10::IValue> arguments,
                     const hlo::Values& tensors, ops::Call& call) {
  // Many decompositions end in primitives that are defined by the op itself.
  thread_local std::vector<c10::OperatorHandle> active;
  hlo::require(std::ranges::count(active, route.base) == 0, "it has no lowering");
  active.push_back(route.base);
  const auto leave = c10::make_scope_exit([] { active.pop_back(); });
  const c10::OperatorHandle decomposition = find_decomposition(route.base);

  ScratchTape scratch;
  std::vector<at::Tensor> stand_ins;
  std::vector<graph::ValuePtr> given;
  torch::jit::Stack stack;
  for (const c10::IValue& argument : arguments.slice(0, route.base.schema().arguments().size())) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
      if (!tensor.is_xla()) return tensor;
      stand_ins.push_back(stand_in(tensor, tensors.at(stand_ins.size())));
      given.push_back(cell_of(stand_ins.back()).value);
      return stand_ins.back();
    }));
  }
  decomposition.callBoxed(stack);

  const std::vector<at::Tensor> results = flatten_results(stack);
  std::vector<std::optional<graph::Ref>> result_refs;
  for (const at::Tensor& result : results) {
    hlo::require(!result.defined() || result.is_xla(), "its decomposition leaves the device");
    const bool has_elements = result.defined() && result.numel() > 0;
    result_refs.push_back(has_elements ? std::optional(read(scratch.tape, result)) : std::nullopt);
  }
  std::vector<std::pair<size_t, graph::Ref>> update_refs;
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i] && cell_of(stand_ins[i]).value != given[i]) {
      update_refs.emplace_back(i, read(scratch.tape, stand_ins[i]));
    }
  }

  // The signature holds every number, so the decomposition's scalars are constants.
  const graph::Step step = scratch.tape.take();
  hlo::Values inputs(step.inputs.size());
  std::vector<hlo::Values> states(scratch.draws);
  for (hlo::Values& state : states) state = call.next_random_state();
  for (const auto& [ref, word, draw] : scratch.random_inputs) inputs[~ref] = states[draw][word];
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].id >= 0) continue;
    const auto argument = std::ranges::find_if(
        given, [&](const auto& value) { return value && value->data == step.inputs[i].data; });
    inputs[i] =
        argument != given.end() ? tensors[argument - given.begin()] : as_literal(step.inputs[i]);
  }
  const graph::Step::Replayed replayed = step.replay(inputs);

  for (const auto& [tensor, ref] : update_refs) call.updates.emplace_back(tensor, replayed[ref]);
  Decomposed decomposed;
  for (size_t i = 0; i < results.size(); ++i) {
    decomposed.layouts.push_back(Layout::of(results[i]));
    hlo::Value& value = decomposed.values.emplace_back();
    if (const auto& ref = result_refs[i]) {
      value = replayed[*ref];
    } else if (results[i].defined()) {
      value = hlo::full(results[i].sizes().vec(), 0, to_dtype(results[i].scalar_type()));
    }
  }
  return decomposed;
}

}  // namespace podling::aten
