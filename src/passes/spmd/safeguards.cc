#include "passes/spmd/safeguards.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>

#include "hlo/ops/call.h"
#include "hlo/ops/ops.h"
#include "hlo/ops/uneven.h"

namespace podling::passes {

Safeguards::Safeguards(const Module& module, const Propagation& propagation, const Target& target)
    : propagation_(propagation),
      mesh_(propagation.mesh()),
      on_cpu_(target.platform == Platform::kCpu || target.interpreted) {
  // Propagation follows no split of a single element, but XLA does.
  if (mesh_ == nullptr && !module.meshes.empty()) mesh_ = module.meshes.data();
}

Values Safeguards::operands(const Instruction& it, Values given) const {
  if (mesh_ == nullptr) return given;
  switch (it.form()) {
    case Form::kPadded:
      // It pads a split operand once for all ops with the same window, whatever each pads with.
      for (size_t i = 0; i < it.results.size(); ++i) given[i] = optimization_barrier({given[i]})[0];
      return given;
    case Form::kFourier:
      return {for_fourier(it, given[0])};
    case Form::kConvolution:
      return {with_whole_images(it, given[0]), with_whole_images(it, given[1])};
    case Form::kScatter:
      for (size_t i = 0; i < given.size(); ++i) given[i] = for_scatter(it, i, given[i]);
      return given;
    default:
      // It takes a slice that shortens no shard for its operand, whose gathered copy is too long.
      return keeps_shards(it) ? optimization_barrier(given) : given;
  }
}

bool Safeguards::keeps_shards(const Instruction& it) const {
  if (it.operation->name != "stablehlo.slice") return false;
  const Sharding sharding = sharding_of(it.operands[0]);
  return shard_shape(&sharding, it.operands[0].shape()) ==
         shard_shape(&sharding, it.results[0].shape());
}

Value Safeguards::result(const Instruction& it, const Value& given) const {
  if (mesh_ == nullptr) return given;
  if (it.form() == Form::kFourier) return for_fourier(it, given);
  if (it.form() == Form::kConvolution) return with_whole_images(it, given);
  // It misplaces the elements along a split dimension that is padded both before and between them.
  if (const auto* dims = it.detail<Ints>(); dims != nullptr && !dims->empty()) {
    return constrain(given, {*mesh_, Axes(given.rank())}, other_dims(given.rank(), *dims));
  }
  if (it.form() == Form::kScatter) {
    const Sharding sharding = sharding_of(it.results[0]);
    if (!is_even(&sharding, given.shape())) return for_scatter(it, 0, given);
  }
  return given;
}

// It aborts on a short transform along a split dimension.
Value Safeguards::for_fourier(const Instruction& it, const Value& x) const {
  const Sharding sharding = batch_of_fourier(it, sharding_of(it.operands[0]));
  // The CPU's transform needs that layout, but takes over the one of a gather beside it.
  return on_cpu_ ? row_major(x, sharding) : constrain(x, sharding);
}

// It exchanges the wrong edges of a split image for some strides, dilations and paddings.
Value Safeguards::with_whole_images(const Instruction& it, const Value& x) const {
  if (is_grouped_convolution(it)) {
    return propagation_.mesh() != nullptr ? x : constrain(x, {*mesh_, Axes(x.rank())});
  }
  return constrain(x, {*mesh_, Axes(x.rank())}, /*open=*/{0, 1});
}

// It may scatter at the indices that pad an uneven split, or pair the wrong rows of a batch.
Value Safeguards::for_scatter(const Instruction& it, size_t operand, const Value& x) const {
  Ints open;
  for (int64_t dim = 0; dim < x.rank(); ++dim) {
    if (x.size(dim) == 1 || x.size(dim) % std::ssize(mesh_->partitions) == 0) open.push_back(dim);
  }
  if (std::ssize(open) == x.rank()) return x;
  // What lands in the padding of a table's rows does no harm.
  const Sharding table = sharding_of(it.results[0]);
  const Axes even = even_part(table, it.results[0].shape()).axes;
  const auto is_harmless = [&](int64_t dim) {
    return even[dim] == table.axes[dim] || it.operation->rule.operands[0][dim] == Rule::kWhole;
  };
  if (operand == 0 && even != table.axes && std::ranges::all_of(all_dims(x), is_harmless)) {
    return constrain(x, table, open);
  }
  return constrain(x, even_part(sharding_of(it.operands[operand]), x.shape()), open);
}

bool must_be_aligned(const Instruction& it, const Propagation& propagation) {
  const auto splits = [&](const Value& x) { return is_split(propagation.axes(x)); };
  return it.form() == Form::kDot && propagation.axis_count() >= 3 &&
         !propagation.is_local(it.results[0]) &&
         (splits(it.results[0]) || std::ranges::any_of(it.operands, splits));
}

std::array<Axes, 3> aligned(const Rule& rule, const std::array<Axes, 3>& wanted, int weight) {
  const std::array factors = {rule.operands[0], rule.operands[1], rule.results[0]};
  std::map<int64_t, Ints> of_factor;
  std::set<int64_t> taken;
  for (const size_t i : {weight == 0 ? 1 : 0, weight == 0 ? 0 : 1, 2}) {
    for (size_t dim = 0; dim < factors[i].size(); ++dim) {
      Ints& own = of_factor[factors[i][dim]];
      if (!own.empty()) continue;
      for (const int64_t axis : wanted[i][dim]) {
        if (taken.insert(axis).second) own.push_back(axis);
      }
    }
  }
  std::array<Axes, 3> axes;
  for (size_t i = 0; i < axes.size(); ++i) {
    for (const int64_t factor : factors[i]) axes[i].push_back(of_factor[factor]);
  }
  // A sum may still be scattered, as a weight's gradient is.
  const Axes kept = axes[2];
  for (size_t dim = 0; dim < kept.size(); ++dim) {
    const Ints& own = wanted[2][dim];
    const auto [mine, theirs] = std::ranges::mismatch(kept[dim], own);
    if (mine == kept[dim].end() &&
        std::none_of(theirs, own.end(), [&](int64_t axis) { return uses(kept, axis); })) {
      axes[2][dim] = own;
    }
  }
  return axes;
}

bool is_grouped_convolution(const Instruction& it) {
  return it.form() == Form::kConvolution &&
         std::ranges::count(it.operation->rule.results[0], 1) == 0;
}

Sharding batch_of_fourier(const Instruction& it, Sharding operand) {
  for (Ints& own : operand.axes | std::views::reverse | std::views::take(*it.detail<int64_t>())) {
    own.clear();
  }
  return even_part(std::move(operand), it.operands[0].shape());
}

Value row_major(const Value& x, const Sharding& sharding) {
  const CustomCall layout{.target = "LayoutConstraint", .result_layouts = std::vector<Ints>()};
  const auto body = [&](const Values& own) { return custom_call(layout, own, types_of(own)); };
  return manual_computation({x}, {sharding}, {sharding}, body)[0];
}

}  // namespace podling::passes
