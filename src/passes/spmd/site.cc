#include "passes/spmd/site.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "hlo/ops/ops.h"

namespace podling::passes {

CompositeSite::CompositeSite(const Instruction& instruction, const Propagation& propagation,
                             const Target& target, const Options& options, Report& report)
    : instruction_(instruction),
      first_(propagation.axes(instruction.operands[0])),
      mesh_(propagation.is_local(instruction.results[0]) ? nullptr : propagation.mesh()),
      target_(target),
      options_(options),
      report_(report) {}

Site::Split CompositeSite::split(const Rule& rule, const Values& operands) const {
  return mesh_ != nullptr ? Split(assign(rule, operands)) : Split();
}

std::optional<Values> CompositeSite::try_kernel(const char* kernel, const char* op,
                                                const std::function<Values()>& lower) {
  if (kernel == nullptr || !options_.allows_kernels) return std::nullopt;
  try {
    Values results = lower();
    report_.kernels.emplace_back(kernel);
    return results;
  } catch (const Declined& reason) {
    const int32_t stack = instruction_.location ? instruction_.location->stack : 0;
    if (op != nullptr) report_.declines.push_back({op, reason.what(), stack});
    return std::nullopt;
  }
}

CompositeSite::Assignment CompositeSite::assign(const Rule& rule, const Values& operands) const {
  Ints room;  // how many more parts each factor can be split into
  for (size_t i = 0; i < operands.size(); ++i) {
    for (int64_t dim = 0; dim < operands[i].rank(); ++dim) {
      const int64_t factor = rule.operands.at(i).at(dim);
      if (factor == Rule::kWhole) continue;
      room.resize(std::max(std::ssize(room), factor + 1));
      room[factor] = std::gcd(room[factor], operands[i].size(dim));
    }
  }
  Assignment assignment{.of_factor = Axes(room.size())};
  const auto place = [&](int64_t axis, int64_t factor) {
    if (uses(assignment.of_factor, axis) || mesh_->shape[axis] == 1) return true;
    if (factor == Rule::kWhole || room[factor] == 0 || room[factor] % mesh_->shape[axis] != 0) {
      return false;
    }
    room[factor] /= mesh_->shape[axis];
    assignment.of_factor[factor].push_back(axis);
    return true;
  };

  Ints homeless;
  for (size_t dim = 0; dim < first_.size(); ++dim) {
    for (const int64_t axis : first_[dim]) {
      if (!place(axis, rule.operands[0].at(dim))) homeless.push_back(axis);
    }
  }
  assignment.is_in_place = homeless.empty();
  Ints factors = range(std::ssize(room));
  if (is_split(assignment.of_factor) || !homeless.empty()) {
    std::ranges::reverse(factors);  // as a split sequence becomes split heads
  } else {
    homeless =
        range(std::ssize(mesh_->shape));  // most likely a split batch, of which no mark tells
  }
  for (const int64_t axis : homeless) {
    assignment.is_complete &=
        std::ranges::any_of(factors, [&](int64_t factor) { return place(axis, factor); });
  }
  return assignment;
}

Values CompositeSite::on_each_device(const Rule& rule, const Values& operands, const Body& body) {
  if (mesh_ == nullptr) {
    return Builder::current().paste(write_fragment(types_of(operands), body), operands);
  }
  const Axes of_factor = assign(rule, operands).of_factor;
  const auto sharding_for = [&](const Ints& factors) {
    Sharding sharding{*mesh_, {}};
    for (const int64_t factor : factors) {
      sharding.axes.push_back(factor == Rule::kWhole ? Ints() : of_factor.at(factor));
    }
    return sharding;
  };
  std::vector<Sharding> in;
  in.reserve(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) in.push_back(sharding_for(rule.operands[i]));
  // Partial sums stand side by side in a new first dimension.
  std::vector<Sharding> out;
  for (const Ints& factors : rule.results) {
    Sharding& sharding = out.emplace_back(sharding_for(factors));
    Ints summed;
    for (const int64_t axis : of_factor | std::views::join) {
      if (!uses(sharding.axes, axis)) summed.push_back(axis);
    }
    if (!summed.empty()) sharding.axes.insert(sharding.axes.begin(), summed);
  }
  const auto is_partial = [&](size_t i) { return out[i].axes.size() > rule.results[i].size(); };

  Values results = manual_computation(operands, in, out, [&](const Values& own) {
    Values parts = body(own);
    for (size_t i = 0; i < parts.size(); ++i) {
      if (is_partial(i)) parts[i] = unsqueeze(parts[i], 0);
    }
    return parts;
  });
  for (size_t i = 0; i < results.size(); ++i) {
    if (is_partial(i)) results[i] = narrow_sum(results[i], {0});
  }
  return results;
}

}  // namespace podling::passes
