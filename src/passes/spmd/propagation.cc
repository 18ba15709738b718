#include "passes/spmd/propagation.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <utility>

#include "hlo/ops/control_flow.h"
#include "hlo/ops/uneven.h"

namespace podling::passes {
namespace {

bool is_product(const Instruction& it) {
  return it.form() == Form::kDot || it.form() == Form::kConvolution;
}

bool is_same(const Mesh& a, const Mesh& b) {
  return a.shape == b.shape && a.partitions == b.partitions;
}

// Slices, pads, sorts and windows keep the dimensions whose size they keep.
Rule guessed_rule(const Instruction& it) {
  const Value& first = it.results.at(0);
  const auto factors = [&](const Value& x) {
    Ints own(x.rank(), Rule::kWhole);
    for (int64_t dim = 0; dim < x.rank() && x.rank() == first.rank(); ++dim) {
      if (x.size(dim) == first.size(dim)) own[dim] = dim;
    }
    return own;
  };
  Rule rule;
  for (const Value& result : it.results) {
    if (result.shape() != first.shape() || !it.operation->callees.empty()) return {};
    rule.results.push_back(factors(result));
  }
  for (const Value& operand : it.operands) rule.operands.push_back(factors(operand));
  return rule;
}

// The sharding that an instruction gives its result, whatever its operands have.
ShardingPtr mark_of(const Instruction& it) {
  const bool marks = it.form() == Form::kConstraint || it.form() == Form::kToGlobal;
  return marks ? *it.detail<ShardingPtr>() : nullptr;
}

bool is_scan(const Instruction& it) {
  const auto* marker = it.detail<Marker>();
  return marker != nullptr && marker->kind == Marker::kLoop && marker->number != Marker::kNone;
}

// What a scan keeps for its backward pass may be local, while all else that it gives is not.
bool is_stacked_by(const Instruction& user, const Instruction* definition) {
  return is_scan(user) && definition != nullptr && definition->form() == Form::kUpdateSlice;
}

}  // namespace

bool is_split(const Axes& axes) { return !std::ranges::all_of(axes, &Ints::empty); }

bool uses(const Axes& axes, int64_t axis) {
  return std::ranges::count(axes | std::views::join, axis) > 0;
}

Propagation::Propagation(const Module& module)
    : graph_(module.main),
      axes_(module.main.id_count),
      is_computed_(module.main.id_count),
      is_local_(module.main.id_count),
      is_marked_(module.main.id_count) {
  const std::vector<Instruction>& instructions = module.main.instructions;
  classify(module.main);
  for (const Value& marked : mark(module)) flood({marked});
  // Only now, and in order, so that a mark on the output comes before one on a weight's gradient.
  crosses_products_backwards_ = true;
  for (const Instruction& it : instructions) {
    if (is_product(it) && is_split(axes(it.results[0]))) flood(it.results);
  }
  pinned_ = axes_;
  if (mesh_ == nullptr) return;
  Values ignored;
  for (const Instruction& it : instructions) {
    for (size_t i = 0; i < it.operands.size(); ++i) pass_through(it, it.operands[i], i, ignored);
    ignored.clear();
  }
}

int64_t Propagation::axis_count() const {
  if (mesh_ == nullptr) return 0;
  return std::ssize(mesh_->shape) - std::ranges::count(mesh_->shape, 1) + std::ssize(cuts_);
}

Ints Propagation::local_shape(const Value& x) const {
  if (mesh_ == nullptr) return x.shape();
  const Sharding sharding{*mesh_, axes(x)};
  return shard_shape(&sharding, x.shape());
}

// A recomputation takes its weights from behind a barrier, and through the choice that undoes
// writes after a failed check. Both also wait for activations.
Value Propagation::unfenced(Value x) const {
  while (const Instruction* it = graph_.definition[x.id]) {
    const Instruction* condition =
        it->is(Primitive::kSelect) ? graph_.definition[it->operands[0].id] : nullptr;
    if (it->operation->name == "stablehlo.optimization_barrier") {
      x = it->operands[x.id - it->results[0].id];
    } else if (it->form() == Form::kConstraint || it->is(Primitive::kConvert)) {
      x = it->operands[0];
    } else if (condition != nullptr && condition->form() == Form::kBroadcast &&
               condition->operands[0].rank() == 0) {
      x = it->operands[1];
    } else {
      break;
    }
  }
  return x;
}

int Propagation::weight_operand(const Instruction& it) const {
  if (it.form() == Form::kBroadcast || it.form() == Form::kGather) {
    return is_stored(unfenced(it.operands[0])) ? 0 : -1;
  }
  if (!is_product(it)) return -1;
  const Rule& rule = it.operation->rule;
  const auto has_first_factor = [](const Ints& factors) {
    return std::ranges::count(factors, 0) > 0;
  };
  const bool is_batched =
      !rule.results[0].empty() && std::ranges::all_of(rule.operands, has_first_factor);
  if (is_batched) return -1;
  return is_stored(it.operands[0]) && !is_stored(it.operands[1]) ? 0 : 1;
}

void Propagation::classify(const Fragment& main) {
  for (const Value& x : parameters_of(main)) axes_[x.id].resize(x.rank());
  for (const Instruction& it : main.instructions) {
    bool computed = is_product(it) || it.form() == Form::kGather || it.form() == Form::kComposite;
    bool local = it.form() == Form::kToLocal;
    for (const Value& operand : it.operands) {
      computed |= is_computed_[operand.id];
      local |= is_local_[operand.id] && !is_stacked_by(it, graph_.definition[operand.id]);
    }
    for (const Value& result : it.results) {
      axes_[result.id].resize(result.rank());
      is_computed_[result.id] = computed;
      is_local_[result.id] = local && it.form() != Form::kToGlobal;
    }
    for (size_t i = 0; is_scan(it) && i < it.results.size(); ++i) {
      const Value& next = it.operands[it.operands.size() - it.results.size() + i];
      if (is_local_[next.id]) is_local_[it.results[i].id] = true;
    }
  }
}

Values Propagation::mark(const Module& module) {
  std::vector<std::pair<Value, ShardingPtr>> marks;
  for (const Value& x : parameters_of(module.main)) {
    is_marked_[x.id] = true;
    marks.emplace_back(x, module.parameters[x.id].sharding);
  }
  for (const Instruction& it : module.main.instructions) {
    if (const ShardingPtr sharding = mark_of(it)) {
      is_marked_[it.results[0].id] = true;
      marks.emplace_back(it.results[0], at_boundary(sharding, it.results[0].shape()));
    }
  }
  std::erase_if(marks, [](const auto& mark) { return mark.second == nullptr; });

  std::map<Mesh, int64_t> counts;
  for (const auto& [x, sharding] : marks) {
    ++counts[sharding->mesh];
    if (mesh_ == nullptr || counts[sharding->mesh] > counts[*mesh_]) mesh_ = &sharding->mesh;
  }
  Values marked;
  for (const auto& [x, sharding] : marks) {
    if (!is_same(sharding->mesh, *mesh_)) continue;
    axes_[x.id] = sharding->axes;
    marked.push_back(x);
  }
  return marked;
}

void Propagation::flood(Values pending) {
  for (size_t next = 0; next < pending.size(); ++next) {
    const Value x = pending[next];
    for (const Instruction* user : graph_.users[x.id]) {
      for (size_t i = 0; i < user->operands.size(); ++i) {
        if (user->operands[i].id != x.id || std::cmp_equal(i, weight_operand(*user))) continue;
        pass_through(*user, x, i, pending);
      }
    }
    if (const Instruction* it = graph_.definition[x.id]) {
      pass_through(*it, x, std::nullopt, pending);
    }
  }
}

void Propagation::pass_through(const Instruction& it, const Value& from,
                               std::optional<size_t> operand, Values& changed) {
  const Form form = it.form();
  if (!is_split(axes(from)) || form == Form::kToLocal || form == Form::kToGlobal) return;
  if (form == Form::kReshape) {
    return offer_reshaped(from, operand ? it.results[0] : it.operands[0], changed);
  }
  const int weight = weight_operand(it);
  // The gradient of a weight is split as the weight is, which says nothing of what it is made from.
  const bool stops = form == Form::kReduce || form == Form::kSum || form == Form::kScatter ||
                     (is_product(it) && (!crosses_products_backwards_ ||
                                         (weight >= 0 && !is_stored(it.operands[weight]))));
  if (!operand && stops) return;

  const bool has_rule = form != Form::kOther && form != Form::kUpdateSlice &&
                        form != Form::kPadded && form != Form::kFourier;
  const Rule rule =
      has_rule || !it.operation->rule.results.empty() ? rule_of(it) : guessed_rule(it);
  const std::vector<Ints>& side = operand ? rule.operands : rule.results;
  const size_t position = operand.value_or(from.id - it.results[0].id);
  if (position >= side.size()) return;
  const auto offer_along = [&](const Value& to, const Ints& factors) {
    for (int64_t dim = 0; dim < std::ssize(factors) && to.id != from.id; ++dim) {
      const int64_t own = std::ranges::find(side[position], factors[dim]) - side[position].begin();
      if (factors[dim] != Rule::kWhole && own < from.rank()) {
        offer(to, dim, axes(from)[own], to.size(dim) == from.size(own), changed);
      }
    }
  };
  for (size_t i = 0; i < rule.results.size(); ++i) offer_along(it.results[i], rule.results[i]);
  if (!pinned_.empty()) return;  // the weights' axes only go forward
  for (size_t i = 0; i < rule.operands.size(); ++i) {
    if (std::cmp_not_equal(i, weight)) offer_along(it.operands[i], rule.operands[i]);
  }
}

void Propagation::offer(const Value& x, int64_t dim, const Ints& axes, bool as_it_was,
                        Values& changed) {
  Axes& own = axes_[x.id];
  if (is_marked_[x.id] || is_local_[x.id] || !own[dim].empty()) return;
  int64_t size = x.size(dim);
  for (const int64_t axis : axes) {
    if (uses(own, axis)) continue;
    const int64_t count = mesh_->shape[axis];
    if (size == 0 || (size % count != 0 && !as_it_was)) break;
    size = (size + count - 1) / count;
    own[dim].push_back(axis);
  }
  if (!own[dim].empty()) changed.push_back(x);
}

// An axis keeps its place in the flattened index: the product of the sizes that are outside it.
// An uneven split has no such place, and lasts only if its dimension does.
void Propagation::offer_reshaped(const Value& from, const Value& to, Values& changed) {
  std::map<int64_t, int64_t> axis_at;
  std::map<Ints, Ints> uneven;  // by place and size
  const Axes even = even_part({*mesh_, axes(from)}, from.shape()).axes;
  int64_t outside = 1;
  for (int64_t dim = 0; dim < from.rank(); outside *= from.size(dim++)) {
    if (even[dim] != axes(from)[dim]) uneven[{outside, from.size(dim)}] = axes(from)[dim];
    int64_t place = outside;
    for (const int64_t axis : even[dim]) {
      axis_at[place] = axis;
      place *= mesh_->shape[axis];
    }
  }
  outside = 1;
  for (int64_t dim = 0; dim < to.rank(); outside *= to.size(dim++)) {
    for (const auto& [place, axis] : axis_at) {
      const int64_t outer =
          outside % place == 0 ? std::gcd(outside / place, mesh_->shape[axis]) : 1;
      if (outer > 1 && outer < mesh_->shape[axis]) cuts_.emplace(axis, outer);
    }
    if (const auto kept = uneven.find({outside, to.size(dim)}); kept != uneven.end()) {
      offer(to, dim, kept->second, /*as_it_was=*/true, changed);
      continue;
    }
    Ints inside;
    for (int64_t place = outside; axis_at.contains(place); place *= mesh_->shape[inside.back()]) {
      inside.push_back(axis_at[place]);
    }
    offer(to, dim, inside, /*as_it_was=*/false, changed);
  }
}

}  // namespace podling::passes
