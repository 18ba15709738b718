#include "aten/control/body.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <map>
#include <set>

#include "aten/control/tracer.h"
#include "aten/dispatch/record.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "graph/cache.h"
#include "graph/stacks/stack_ops.h"
#include "hlo/ops/collective.h"

namespace podling::aten {
namespace {

using graph::OpPtr;
using graph::Ref;

constexpr size_t kMostOps = 1024;
// Random numbers take more.
constexpr size_t kMostCheapInstructions = 64;

enum Kind : uint8_t { kExtract, kScan, kWhile, kCond };

template <typename Make>
OpPtr memoised(const hlo::Ints& key, const char* name, Make make) {
  static auto& ops = graph::immortal<graph::Cache<hlo::Ints, OpPtr>>(kMostOps);
  return ops.find_or_make(key, [&] { return graph::intern(make(), name); });
}

// XLA fuses it into what uses it, which beats writing it to memory in every round.
bool is_cheap(const hlo::Fragment& op) {
  const auto is_heavy = [](const hlo::Instruction& it) {
    return !it.regions.empty() || it.operation->flops > 0 || it.form() == hlo::Form::kComposite ||
           it.form() == hlo::Form::kFourier || it.operation->name == "stablehlo.custom_call" ||
           it.detail<hlo::Marker>() != nullptr;
  };
  return op.instructions.size() <= kMostCheapInstructions && op.callees.empty() &&
         std::ranges::none_of(op.instructions, is_heavy);
}

void require_local(const OpPtr& body) {
  if (body->fragment.communicates) {
    Tracer::refuse("it has a collective, which the other replicas might not reach. Use scan");
  }
}

Ref operand_for(graph::Tape& tape, const Operand& operand, const hlo::Type& type) {
  const auto* tensor = std::get_if<at::Tensor>(&operand);
  if (tensor == nullptr) return tape.input(std::get<graph::Scalar>(operand));
  if (tensor->numel() == 0) return empty_array(tape, type);
  const hlo::Type held{read_dtype(*tensor), tensor->sizes().vec()};
  const Ref ref = read(tape, *tensor);
  return held == type ? ref : cast(tape, ref, held, type.dtype, type);
}

}  // namespace

Body::Body(graph::Step step) : key_{kExtract, std::ssize(step.code), std::ssize(step.inputs)} {
  key_.insert(key_.end(), step.code.begin(), step.code.end());
  for (const graph::Step::Input& input : step.inputs) {
    const auto [dtype, shape] = input.type();
    step_.inputs.push_back({std::make_shared<graph::Data>(input.type())});
    key_.insert(key_.end(), {static_cast<int64_t>(dtype), std::ssize(shape)});
    key_.insert(key_.end(), shape.begin(), shape.end());
  }
  step_.ops = std::move(step.ops);
  step_.code = std::move(step.code);
}

std::vector<bool> Body::needed(const Refs& results, Pass pass,
                               const std::function<bool(Ref, size_t)>& is_given) const {
  const graph::Wiring wiring(step_);
  std::vector<bool> needed(step_.ops.size());
  const auto need = [&](Ref ref) {
    const size_t op = ref < 0 ? 0 : wiring.producer.at(ref);
    if (!is_given(ref, op)) needed[op] = true;
  };
  std::ranges::for_each(results, need);
  for (size_t i = needed.size(); i-- > 0;) {
    const hlo::Fragment& op = step_.ops[i]->fragment;
    if (i >= pass.first && i < pass.second && (op.communicates || !op.checks.empty())) {
      needed[i] = true;
    }
    if (needed[i]) std::ranges::for_each(wiring.operands[i], need);
  }
  return needed;
}

Refs Body::operands(const Refs& results, Pass pass, bool recompute) const {
  std::set<Ref> given;
  needed(results, pass, [&](Ref ref, size_t i) {
    if (ref >= 0) {
      const hlo::Fragment& op = step_.ops[i]->fragment;
      if (i >= pass.first || (!op.communicates && (recompute || is_cheap(op)))) return false;
    }
    given.insert(ref);
    return true;
  });
  return {given.begin(), given.end()};
}

OpPtr Body::extract(const Refs& operands, const Refs& results, Pass pass) const {
  hlo::Ints key = key_;
  key.insert(key.end(), {static_cast<int64_t>(pass.first), static_cast<int64_t>(pass.second),
                         std::ssize(operands)});
  for (const Refs* refs : {&operands, &results}) key.insert(key.end(), refs->begin(), refs->end());
  return memoised(key, "call", [&] {
    const std::set given(operands.begin(), operands.end());
    const std::vector<bool> is_needed =
        needed(results, pass, [&](Ref ref, size_t) { return ref < 0 || given.contains(ref); });
    bool communicates = false;
    for (size_t i = 0; i < step_.ops.size(); ++i) {
      communicates |= is_needed[i] && step_.ops[i]->fragment.communicates;
    }

    hlo::Builder builder;
    hlo::Values outputs;
    if (communicates) outputs.push_back(builder.parameter({hlo::kBool, {}}));
    std::map<Ref, hlo::Value> values;
    const graph::Wiring wiring(step_);
    for (const Ref ref : operands) values[ref] = builder.parameter(wiring.type(ref));
    std::vector<hlo::Check> checks;
    step_.for_each_op([&](size_t i, const hlo::Fragment& op, std::span<const Ref> refs, Ref slot) {
      if (!is_needed[i]) return;
      hlo::Values own;
      for (const Ref ref : refs) own.push_back(values.at(ref));
      // As in Step::replay, each collective waits for the one before.
      if (op.communicates) wait_for_token(outputs[0], own);
      own = builder.paste(op, own);
      if (op.communicates) outputs[0] = token_of(own);
      for (const hlo::Value& result : own) values.try_emplace(slot++, result);
      for (hlo::Check& check : builder.take_checks()) {
        if (i >= pass.first) checks.push_back(std::move(check));
      }
    });
    for (const auto& [holds, assertion] : checks)
      builder.check({holds, {hlo::kBool, {}}}, assertion);
    for (const Ref ref : results) outputs.push_back(values.at(ref));
    return builder.finish(outputs);
  });
}

OpPtr scan_op(const OpPtr& body, hlo::Scan scan) {
  if (body->fragment.communicates) ++scan.state;
  scan.stacks_bits = graph::target().platform == hlo::Platform::kCpu;
  return memoised({kScan, body->id, scan.count, scan.reverse ? 1 : 0, scan.state, scan.sliced,
                   scan.summed, scan.stacks_bits ? 1 : 0},
                  "scan", [&] { return hlo::scan_loop(body->fragment, scan); });
}

OpPtr while_op(const OpPtr& body) {
  require_local(body);
  return memoised({kWhile, body->id}, "while_loop",
                  [&] { return hlo::while_loop(body->fragment); });
}

OpPtr cond_op(const OpPtr& if_true, const OpPtr& if_false, int64_t shared) {
  require_local(if_true);
  require_local(if_false);
  return memoised({kCond, if_true->id, if_false->id, shared}, "cond",
                  [&] { return hlo::conditional(if_true->fragment, if_false->fragment, shared); });
}

at::Tensor tensor_of(graph::ValuePtr value, const hlo::Ints& shape, c10::ScalarType dtype,
                     c10::Device device) {
  at::Tensor tensor = make_tensor(shape, c10::contiguous_strides(shape), dtype, device);
  if (tensor.numel() > 0) cell_of(tensor).value = std::move(value);
  return tensor;
}

std::vector<at::Tensor> run_op(const OpPtr& op, const std::vector<Operand>& operands,
                               const std::vector<c10::ScalarType>& dtypes, c10::Device device) {
  const hlo::Fragment& fragment = op->fragment;
  const size_t tokens = fragment.communicates ? 1 : 0;
  TORCH_CHECK(tokens + operands.size() == fragment.parameters.size(), op->name,
              ": the operands do not fit");
  for (const Operand& operand : operands) {
    const auto* tensor = std::get_if<at::Tensor>(&operand);
    TORCH_CHECK(tensor == nullptr || tensor->device() == device, op->name,
                ": expected all tensors on ", device, ", but found one on ", tensor->device());
  }
  graph::Device& target = graph::device(device.index());
  graph::Role role = role_of({}, target);
  role.communicates = fragment.communicates;
  std::vector<at::Tensor> results;
  {
    const auto recording = begin_op(target, role);
    graph::Tape& tape = recording.tape;
    Refs refs;
    if (tokens > 0) refs.push_back(tape.input({hlo::kBool, {1}}));
    for (const Operand& operand : operands) {
      refs.push_back(operand_for(tape, operand, fragment.parameters[refs.size()]));
    }
    const Ref first = tape.append(op, refs);
    for (size_t i = tokens; i < fragment.results.size(); ++i) {
      const auto& [held, shape] = fragment.results[i];
      const auto dtype = i - tokens < dtypes.size() ? dtypes[i - tokens] : to_scalar_type(held);
      results.push_back(tensor_of(tape.hold(first + static_cast<Ref>(i)), shape, dtype, device));
    }
  }
  flush_if_eager(device);
  return results;
}

at::Tensor random_state(int draws, c10::Device device) {
  const OpPtr join = graph::join_op({hlo::kU32, {}}, 3);
  const Draws reserved(std::nullopt, device, draws);
  const auto recording = begin_op(device);
  graph::Tape& tape = recording.tape;
  return tensor_of(tape.hold(tape.append(join, reserved.state(tape))), {3}, c10::kUInt32, device);
}

}  // namespace podling::aten
