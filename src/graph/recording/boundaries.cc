#include "graph/recording/boundaries.h"

#include <algorithm>

#include "graph/cache.h"

namespace podling::graph {
namespace {

// More than any model has layers.
constexpr size_t kMostUses = 1 << 14;

uint64_t use_of(const Role& role) {
  return HashWords()(std::array{(*role.weight)->identify(), role.use});
}

}  // namespace

std::optional<Boundaries::Boundary> Boundaries::before(const Role& role, uint64_t epoch) {
  if (role.pass == Role::kBackward || role.pass == Role::kLastBackward) {
    if (role.pass == Role::kLastBackward && ended_ != kByOptimizer) {
      ended_ = kByBackward;
      ended_epoch_ = epoch;
    }
    return std::nullopt;
  }

  const bool is_forward = role.pass == Role::kForward;
  const std::optional<Boundary> boundary = after_ending(role, epoch);
  if (boundary) reset();
  if (role.saved != nullptr && *role.weight) saved_.try_emplace(use_of(role), epoch, *role.saved);
  if (is_forward) {
    if (ended_ == kNot && !role.is_copy) forward_epoch_ = epoch;
    is_optimizing_ = false;
    return boundary;
  }
  const bool is_training = is_optimizing_ || (ended_ == kNot && forward_epoch_ == epoch);
  if (role.weight == nullptr || !*role.weight || is_training) return boundary;
  const std::optional<Boundary> repeated = at_weight(role, epoch);
  return boundary ? boundary : repeated;
}

// The round before has ended, and this op is the first to show that another has begun.
std::optional<Boundaries::Boundary> Boundaries::after_ending(const Role& role, uint64_t epoch) {
  const bool is_forward = role.pass == Role::kForward;
  // `total += loss` may come before the optimizer's step, so after a backward pass it takes more.
  if (ended_ == kByBackward && is_forward && role.takes_parameter) {
    return Boundary{"backward", ended_epoch_ == epoch};
  }
  if (ended_ == kByOptimizer &&
      (is_forward || (!is_optimizing_ && (role.weight != nullptr || role.communicates)))) {
    return Boundary{"step", ended_epoch_ == epoch, /*keeps_pins=*/true};
  }
  if (is_forward && !role.is_copy && !uses_.empty()) {
    // Training goes on. What was no loop, such as a teacher's forward pass, belongs to its step.
    const auto is_pending = [&](const auto& use) { return use.second == epoch; };
    return Boundary{"round", is_evaluating_ && std::ranges::any_of(uses_, is_pending)};
  }
  if (role.saved != nullptr && *role.weight && repeats_abandoned_pass(role, epoch)) {
    return Boundary{"round", true};
  }
  return std::nullopt;
}

// With no gradients to wait for, a weight that does the same again has come to the next batch or
// token.
std::optional<Boundaries::Boundary> Boundaries::at_weight(const Role& role, uint64_t epoch) {
  const uint64_t use = use_of(role);
  std::optional<Boundary> boundary;
  if (const auto known = uses_.find(use); known != uses_.end()) {
    boundary = {"round", known->second == epoch};
  }
  if (boundary || uses_.size() == kMostUses) reset();
  is_evaluating_ |= boundary.has_value();
  uses_[use] = epoch;
  return boundary;
}

// An evaluation that lacks no_grad: the graph of an earlier batch is gone, with no backward pass.
bool Boundaries::repeats_abandoned_pass(const Role& role, uint64_t epoch) {
  const auto known = saved_.find(use_of(role));
  if (known == saved_.end()) return false;
  const auto& [its_epoch, saved] = known->second;
  if (its_epoch == epoch) return saved.use_count() <= 1;  // the tape holds it too
  saved_.erase(known);
  return false;
}

void Boundaries::end_optimizer_step(uint64_t epoch) {
  reset();
  ended_ = kByOptimizer;
  ended_epoch_ = epoch;
}

void Boundaries::carry_over(uint64_t epoch, uint64_t next_epoch) {
  if (ended_epoch_ == epoch) ended_epoch_ = next_epoch;
  if (forward_epoch_ == epoch) forward_epoch_ = next_epoch;
  for (auto& [use, first] : saved_) {
    if (first.first == epoch) first.first = next_epoch;
  }
  for (auto& [use, its_epoch] : uses_) {
    if (its_epoch == epoch) its_epoch = next_epoch;
  }
}

void Boundaries::reset() {
  ended_ = kNot;
  is_optimizing_ = false;
  is_evaluating_ = false;
  forward_epoch_ = 0;
  if (!uses_.empty()) uses_ = {};
  if (!saved_.empty()) saved_.clear();
}

}  // namespace podling::graph
