#include "passes/spmd/partition.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "hlo/ops/ops.h"
#include "hlo/ops/uneven.h"
#include "passes/spmd/gathered_weights.h"
#include "passes/spmd/safeguards.h"
#include "passes/spmd/site.h"
#include "passes/spmd/stationary_weights.h"

namespace podling::passes {
namespace {

// For each axis of `wanted` that `axes` uses, that axis.
Ints shared_axes(const Axes& axes, const Axes& wanted) {
  Ints shared;
  for (const int64_t axis : wanted | std::views::join) {
    if (uses(axes, axis)) shared.push_back(axis);
  }
  return shared;
}

// With these axes on the last dimension, and nowhere else.
Axes by_width(Axes axes, const Ints& moved) {
  for (Ints& own : axes) {
    std::erase_if(own, [&](int64_t axis) { return std::ranges::count(moved, axis) > 0; });
  }
  axes.back() = concat(axes.back(), moved);
  return axes;
}

// The splits on the way from the width to the other dimensions of `to`, without the last of them.
// XLA would gather everything, sooner than move axes to two dimensions at once.
std::vector<Axes> one_dimension_at_a_time(const Axes& from, const Axes& to) {
  std::vector<Axes> way = {from};
  for (size_t dim = 0; dim + 1 < to.size(); ++dim) {
    if (to[dim] == from[dim]) continue;
    Axes next = way.back();
    next[dim] = to[dim];
    std::erase_if(next.back(), [&](int64_t axis) { return std::ranges::count(to[dim], axis) > 0; });
    way.push_back(std::move(next));
  }
  if (way.size() > 1) way.pop_back();
  return way;
}

class Partitioner {
 public:
  Partitioner(const Module& module, const Target& target, const Options& options)
      : target_(target), options_(options), propagation_(module), rewriter_(module.main) {
    gathers_ = plan_gathers(module.main, propagation_, target, options.may_keep_weights);
    report.keeps_weights = !gathers_.kept.empty();
    const Safeguards safeguards(module, propagation_, target);
    for (const Instruction& it : module.main.instructions) {
      rewrite(it, safeguards.operands(it, rewriter_.begin(it)));
      for (const Value& result : it.results)
        rewriter_[result] = safeguards.result(it, rewriter_[result]);
      if (it.form() == Form::kToLocal) local_mesh_ = &(*it.detail<ShardingPtr>())->mesh;
      for (const Value& result : it.results) finish(it, result);
    }
  }

  Fragment finish() { return rewriter_.finish(); }

  // XLA would choose no uneven split for a result, and gather it.
  void keep_uneven_results(Module& module) const {
    for (size_t i = 0; i < module.main.results.size() && propagation_.mesh() != nullptr; ++i) {
      const Value x{module.main.result_ids[i], module.main.results[i]};
      const Sharding sharding{*propagation_.mesh(), propagation_.axes(x)};
      if (!module.result_shardings[i] && !is_even(&sharding, x.shape())) {
        module.result_shardings[i] = at_boundary(intern(sharding), x.shape());
      }
    }
  }

  Report report;

 private:
  Value constrained(const Value& x, const Axes& axes) const {
    return constrain(x, {*propagation_.mesh(), axes});
  }

  void rewrite(const Instruction& it, Values operands) {
    const std::vector<FunctionPtr>& callees = it.operation->callees;
    if (const auto* composite = it.detail<Composite>()) {
      CompositeSite site(it, propagation_, target_, options_, report);
      const Values results = composite->lower(operands, site);
      require(types_of(results) == types_of(it.results), "{} gives results of other types",
              it.operation->name);
      rewriter_.replace(it, results);
    } else if (options_.omits_users_functions && !callees.empty() && !callees[0]->origin.empty()) {
      for (const Value& result : it.results) rewriter_[result] = full_like(result, 0);
    } else if (it.form() == Form::kGather || it.form() == Form::kScatter) {
      rewrite_look_up(it, std::move(operands));
    } else if (is_grouped_convolution(it)) {
      convolve_on_each_device(it, operands);
    } else if (it.form() == Form::kFourier && is_split(propagation_.axes(it.operands[0]))) {
      transform_on_each_device(it, operands);
    } else if (!add_partial_sums(it)) {
      const int weight = propagation_.weight_operand(it);
      const auto stationary = around_stationary_weight(it, propagation_);
      if (weight >= 0 && it.form() != Form::kBroadcast && !stationary) {
        operands[weight] = gathered(it.operands[weight], it).value_or(operands[weight]);
      }
      if (must_be_aligned(it, propagation_)) {
        multiply_aligned(it, std::move(operands), stationary);
      } else if (stationary) {
        multiply_as(it, std::move(operands), *stationary);
      } else {
        rewriter_.keep(it, std::move(operands));
      }
    }
  }

  void multiply_as(const Instruction& it, Values operands, const std::array<Axes, 3>& axes) {
    for (size_t i = 0; i < 2; ++i) {
      operands[i] = constrained(pinned(operands[i], it.operands[i]), axes[i]);
    }
    rewriter_.keep(it, std::move(operands));
    // A sum over the devices is left to be scattered.
    Value& result = rewriter_[it.results[0]];
    if (is_split(axes[2])) result = constrained(result, axes[2]);
  }

  void multiply_aligned(const Instruction& it, Values operands,
                        const std::optional<std::array<Axes, 3>>& stationary) {
    const int weight = propagation_.weight_operand(it);
    const std::array own = {propagation_.axes(it.operands[0]), propagation_.axes(it.operands[1]),
                            propagation_.axes(it.results[0])};
    const std::array axes = aligned(it.operation->rule, stationary.value_or(own), weight);
    for (size_t i = 0; i < 2; ++i) {
      // As in `gathered`, a cast stays on the near side.
      const bool is_as_it_was = operands[i].id == rewriter_[it.operands[i]].id;
      if (is_as_it_was && own[i] != axes[i]) operands[i] = constrained(operands[i], own[i]);
      operands[i] = constrained(operands[i], axes[i]);
    }
    rewriter_.keep(it, std::move(operands));
    rewriter_[it.results[0]] = constrained(rewriter_[it.results[0]], axes[2]);
  }

  void convolve_on_each_device(const Instruction& it, const Values& operands) {
    const Rule& rule = it.operation->rule;
    CompositeSite site(it, propagation_, target_, options_, report);
    rewriter_.replace(it, site.on_each_device(rule, operands, [&](const Values& parts) {
      Type part = it.results[0].type;
      if (rule.results[0][0] == 0) part.shape[0] = parts[0].size(0);
      return Builder::current().copy(it, parts, {part});
    }));
  }

  // XLA would gather the batch.
  void transform_on_each_device(const Instruction& it, const Values& operands) {
    const Sharding sharding =
        batch_of_fourier(it, {*propagation_.mesh(), propagation_.axes(it.operands[0])});
    const Type part{it.results[0].dtype(), shard_shape(&sharding, it.results[0].shape())};
    const auto body = [&](const Values& own) { return Builder::current().copy(it, own, {part}); };
    rewriter_.replace(it, manual_computation(operands, {sharding}, {sharding}, body));
  }

  // A narrow product whose sum a weight's axis splits, as under tensor parallelism, or its
  // widening.
  std::optional<Value> partial_sum(const Value& x) {
    if (const auto known = narrow_sums_.find(x.id); known != narrow_sums_.end())
      return known->second;
    const Instruction* widening = propagation_.graph().definition[x.id];
    if (widening == nullptr || !widening->is(Primitive::kConvert)) return std::nullopt;
    const Value& narrow = widening->operands[0];
    const Instruction* it = propagation_.graph().definition[narrow.id];
    if (narrow.dtype() != kBF16 || it == nullptr || it->form() != Form::kDot ||
        propagation_.weight_operand(*it) != 1 || !propagation_.is_stored(it->operands[1])) {
      return std::nullopt;
    }
    const Ints& factors = it->operation->rule.operands[1];
    for (size_t dim = 0; dim < factors.size(); ++dim) {
      for (const int64_t axis : propagation_.axes(it->operands[1])[dim]) {
        if (factors[dim] >= narrow.rank() && !uses(propagation_.pinned(it->operands[0]), axis)) {
          return rewriter_[narrow];
        }
      }
    }
    return std::nullopt;
  }

  // XLA adds such products before it sends them, and would then send float32.
  bool add_partial_sums(const Instruction& it) {
    if (!it.is(Primitive::kAdd) || propagation_.mesh() == nullptr) return false;
    const std::optional<Value> a = partial_sum(it.operands[0]);
    const std::optional<Value> b = a ? partial_sum(it.operands[1]) : std::nullopt;
    if (!b) return false;
    const Value& result = it.results[0];
    rewriter_[result] = convert(narrow_sums_[result.id] = *a + *b, result.dtype());
    return true;
  }

  // One gather serves every transpose of a kept weight.
  std::optional<Value> gathered(const Value& weight, const Instruction& product) {
    const Instruction* it = propagation_.graph().definition[weight.id];
    if (it != nullptr && it->form() == Form::kTranspose) {
      const std::optional<Value> operand = gathered(it->operands[0], product);
      if (!operand) return std::nullopt;
      return Builder::current().copy(*it, {*operand}, {weight.type})[0];
    }
    if (const auto awaited = gathers_.awaited.find(&product); awaited != gathers_.awaited.end()) {
      const Axes& axes = propagation_.axes(weight);
      const Value& earlier = rewriter_[awaited->second->results[0]];
      return constrained(optimization_barrier({constrained(rewriter_[weight], axes), earlier})[0],
                         axes);
    }
    const auto wanted = gathers_.kept.find(weight.id);
    if (wanted == gathers_.kept.end()) return std::nullopt;
    const auto [entry, is_new] = gathered_.try_emplace(weight.id);
    if (is_new) {
      // The first constraint keeps a cast on the near side of the gather.
      entry->second =
          constrained(constrained(rewriter_[weight], propagation_.axes(weight)), wanted->second);
    }
    return entry->second;
  }

  // Where the batch and a table are split along the same axes, each device looks up all ids in its
  // own columns, and the rows then move to their part of the batch. The gradient goes the same way.
  void rewrite_look_up(const Instruction& it, Values operands) {
    const bool reads = it.form() == Form::kGather;
    const Value& table = reads ? it.operands[0] : it.results[0];
    const Value& rows = reads ? it.results[0] : it.operands[2];
    const Ints& factors = it.operation->rule.operands[0];
    const Ints moved =
        table.rank() == 2 && factors[0] == Rule::kWhole && factors[1] != Rule::kWhole
            ? shared_axes(propagation_.axes(table), propagation_.pinned(it.operands[1]))
            : Ints();
    if (moved.empty() || it.operands[1].size(-1) != 1 || rows.rank() != it.operands[1].rank()) {
      return rewriter_.keep(it, std::move(operands));
    }
    const Axes table_axes = by_width(propagation_.axes(table), moved);
    const int64_t columns = product(pick(propagation_.mesh()->shape, table_axes.back()));
    if (table.size(1) % columns != 0 || product(propagation_.local_shape(rows)) >= table.numel()) {
      return rewriter_.keep(it, std::move(operands));
    }
    Axes row_axes = by_width(propagation_.pinned(rows), table_axes.back());
    row_axes.back() = table_axes.back();
    Axes id_axes = row_axes;
    id_axes.back().clear();

    operands[0] = constrained(operands[0], table_axes);
    operands[1] = constrained(operands[1], id_axes);
    const std::vector<Axes> way = one_dimension_at_a_time(row_axes, propagation_.pinned(rows));
    if (!reads) {
      operands[2] = pinned(operands[2], rows);
      for (const Axes& axes : way | std::views::reverse)
        operands[2] = constrained(operands[2], axes);
    }
    rewriter_.keep(it, std::move(operands));
    Value& result = rewriter_[it.results[0]];
    for (const Axes& axes : reads ? way : std::vector<Axes>{table_axes})
      result = constrained(result, axes);
  }

  Value pinned(const Value& x, const Value& old) const {
    const Axes& axes = propagation_.pinned(old);
    return is_split(axes) ? constrain(x, {*propagation_.mesh(), axes}, /*open=*/all_dims(x)) : x;
  }

  void finish(const Instruction& it, const Value& result) {
    Value& x = rewriter_[result];
    if (propagation_.is_local(result)) {
      // The devices' values differ, so none may take a part of another's.
      x = constrain(x, {*local_mesh_, Axes(result.rank())});
    } else if (meets_a_weight(it) || it.form() == Form::kComposite) {
      x = pinned(x, result);
    }
    // On a GPU a gradient that is scattered by columns arrives transposed, and XLA would rather
    // transpose the weight and the optimizer's state to match than the gradient.
    if (target_.platform == Platform::kCuda && is_gradient_split_by_columns(it)) {
      const Sharding sharding{*propagation_.mesh(), propagation_.pinned(result)};
      if (is_even(&sharding, x.shape())) x = row_major(x, sharding);
    }
  }

  bool is_gradient_split_by_columns(const Instruction& it) const {
    const Value& x = it.results[0];
    const bool sums_rows = it.form() == Form::kScatter ||
                           (it.form() == Form::kDot && !propagation_.is_stored(it.operands[1]));
    return sums_rows && x.rank() == 2 && !propagation_.pinned(x)[1].empty();
  }

  // There the weight's axes would otherwise compete with the batch's.
  bool meets_a_weight(const Instruction& it) const {
    const int weight = propagation_.weight_operand(it);
    return weight >= 0 && is_split(propagation_.axes(it.operands[weight]));
  }

  const Target& target_;
  const Options& options_;
  Propagation propagation_;
  Rewriter rewriter_;
  GatheredWeights gathers_;
  std::map<int32_t, Value> gathered_, narrow_sums_;
  const Mesh* local_mesh_ = nullptr;
};

}  // namespace

Report partition(Module& module, const Target& target, const Options& options) {
  Partitioner partitioner(module, target, options);
  partitioner.keep_uneven_results(module);
  module.main = partitioner.finish();
  return std::move(partitioner.report);
}

}  // namespace podling::passes
