#include "graph/program/undo.h"

#include "hlo/ops/collective.h"
#include "hlo/ops/local_checks.h"

namespace podling::graph {

// Collectives before the forward pass, such as the broadcast of the first weights, must stay done.
size_t first_exchange(const Step& step) {
  size_t op = step.forward_pass_start();
  while (op < step.ops.size() && !step.ops[op]->fragment.communicates) ++op;
  return op;
}

Undoing::Undoing(const Step& step, const hlo::Value& earlier_status)
    : step_(step), first_exchange_(first_exchange(step)) {
  set_status(earlier_status % Status::kKinds);
  for (size_t op = 0; op < step.ops.size(); ++op) {
    if (step.ops[op]->fragment.communicates) last_exchange_ = op;
    has_local_values_ |= step.ops[op]->fragment.has(hlo::Form::kToLocal);
  }
  for (const auto& [slot, alias, data, undo, value] : step.outputs) {
    if (undo.earlier != kNoRef) fallbacks_[slot] = undo.earlier;
    if (undo.to_input) fallbacks_[undo.earlier != kNoRef ? undo.earlier : slot] = ~alias;
  }
}

void Undoing::set_status(const hlo::Value& status) {
  status_ = status;
  is_well_ = status == 0;
}

void Undoing::share_status(const hlo::Value& token) {
  hlo::Value worst = select(token, status_ % Status::kKinds, Status::of(Failure::kRuntimeError));
  if (const int64_t count = step_.group->replica_count(); count > 1) {
    worst = hlo::all_reduce({worst}, {.members = {hlo::range(count)}}, hlo::maximum)[0];
  }
  set_status(select(is_well_, worst, status_));
}

void Undoing::after_op(size_t op, Step::Replayed& replayed) {
  for (const hlo::Check& check : hlo::Builder::current().take_checks()) {
    assertions_.push_back(check.assertion);
    const bool is_index = check.assertion.kind == hlo::DeviceAssert::kIndexError;
    const int64_t code = std::ssize(assertions_) * Status::kKinds +
                         Status::of(is_index ? Failure::kIndexError : Failure::kRuntimeError);
    const hlo::Value holds =
        has_local_values_ ? holds_everywhere(check) : hlo::Value{check.holds, {hlo::kBool, {}}};
    set_status(select(is_well_ & ~holds, code, status_));
  }
  if (op >= first_exchange_ && op < last_exchange_) return;
  if (op == last_exchange_ && replayed.token) share_status(*replayed.token);

  // Later ops take the guarded values too, so that XLA can still update each tensor in place.
  hlo::Values& slots = replayed.slots;
  for (auto it = fallbacks_.begin(); it != fallbacks_.end() && it->first < std::ssize(slots);
       it = fallbacks_.erase(it)) {
    const auto [slot, ref] = *it;
    slots[slot] = select(is_well_, slots[slot], replayed[ref]);
  }
}

std::optional<hlo::Value> Undoing::status() const {
  return step_.communicates || !assertions_.empty() ? std::optional(status_) : std::nullopt;
}

}  // namespace podling::graph
