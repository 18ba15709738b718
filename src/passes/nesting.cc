#include "passes/nesting.h"

#include <algorithm>
#include <map>
#include <set>

#include "hlo/ops/control_flow.h"
#include "hlo/ops/ops.h"
#include "passes/rewriter.h"

namespace podling::passes {
namespace {

constexpr int32_t kMain = -1;

// Scopes go by the ids of their markers, so an inner one has the greater.
class Nester {
 public:
  explicit Nester(const Fragment& fragment)
      : fragment_(fragment),
        graph_(fragment),
        rewriter_(fragment),
        is_constant_(fragment.id_count) {
    std::vector<std::set<int32_t>> scopes(fragment.id_count);  // that each value depends on
    for (const Instruction& it : fragment.instructions) {
      const auto* marker = it.detail<Marker>();
      std::set<int32_t> own;
      bool is_constant = marker == nullptr && !it.operation->communicates;
      for (const Value& x : it.operands) {
        own.insert(scopes[x.id].begin(), scopes[x.id].end());
        is_constant &= is_constant_[x.id];
      }
      if (marker != nullptr && marker->kind == Marker::kScope) {
        scopes[it.results[0].id] = {it.results[0].id};
        continue;
      }
      if (marker != nullptr && marker->kind != Marker::kArgument) own.erase(it.operands[0].id);
      if (marker != nullptr && marker->kind == Marker::kBranch) own.erase(it.operands[1].id);
      if (!is_constant) members_[own.empty() ? kMain : *own.rbegin()].push_back(&it);
      for (const Value& result : it.results) {
        scopes[result.id] = own;
        is_constant_[result.id] = is_constant;
      }
    }
  }

  Fragment finish() {
    Values results;
    for (const int32_t id : fragment_.result_ids) results.push_back({id});
    return Builder::current().finish(write(kMain, {}, results));
  }

 private:
  // Each region has its own: a loop would hold an iota that it captures in memory.
  using Constants = std::map<int32_t, Value>;

  Values renamed(Values values, Constants& constants) {
    for (Value& x : values) {
      if (is_constant_[x.id] && !constants.contains(x.id)) {
        const Instruction& it = *graph_.definition[x.id];
        const Values made =
            Builder::current().copy(it, renamed(it.operands, constants), types_of(it.results));
        for (size_t i = 0; i < made.size(); ++i) constants[it.results[i].id] = made[i];
      }
      x = is_constant_[x.id] ? constants[x.id] : rewriter_[x];
    }
    return values;
  }

  Values write(int32_t scope, const Values& state, const Values& results) {
    Constants constants;
    for (const Instruction* it : members_[scope]) {
      Builder::current().set_location(it->location);
      rewriter_.replace(*it, rewrite(*it, state, constants));
    }
    return renamed(results, constants);
  }

  Values rewrite(const Instruction& it, const Values& state, Constants& constants) {
    Builder& builder = Builder::current();
    const std::vector<Type> types = types_of(it.results);
    const auto* marker = it.detail<Marker>();
    if (marker == nullptr) return builder.copy(it, renamed(it.operands, constants), types);
    const int64_t number = marker->number;
    if (marker->kind == Marker::kArgument) {
      return number == Marker::kNone ? renamed({it.operands[0]}, constants) : Values{state[number]};
    }

    const Values second(it.operands.end() - std::ssize(types), it.operands.end());
    const Values first(it.operands.end() - 2 * std::ssize(types),
                       it.operands.end() - std::ssize(types));
    const auto body = [&](size_t scope, const Values& results) {
      return [&, scope](const Values& now) {
        Values made = write(it.operands[scope].id, now, results);
        builder.set_location(it.location);
        return made;
      };
    };
    if (marker->kind == Marker::kBranch) {
      return builder.emit({"stablehlo.if"}, renamed({it.operands[2]}, constants), types,
                          {{{}, body(0, first)}, {{}, body(1, second)}});
    }
    const auto goes_on = [&](const Values& now) {
      return Values{number == Marker::kNone ? now[0] : now[0] < number};
    };
    // The builder adds those of one round.
    const double later_flops = flops(it) - flops_of(it.operands[0]);
    return builder.emit({.name = "stablehlo.while", .flops = later_flops},
                        renamed(first, constants), types,
                        {{types, goes_on}, {types, body(0, second)}});
  }

  double flops(const Instruction& it) {
    const auto* marker = it.detail<Marker>();
    if (marker == nullptr || marker->kind == Marker::kArgument) return it.operation->flops;
    if (marker->kind == Marker::kBranch) return flops_of(it.operands[0]) + flops_of(it.operands[1]);
    return static_cast<double>(std::max<int64_t>(marker->number, 1)) * flops_of(it.operands[0]);
  }

  double flops_of(const Value& scope) {
    double total = 0;
    for (const Instruction* it : members_[scope.id]) total += flops(*it);
    return total;
  }

  const Fragment& fragment_;
  DefUse graph_;
  Rewriter rewriter_;
  std::vector<bool> is_constant_;
  std::map<int32_t, std::vector<const Instruction*>> members_;  // by their innermost scope
};

}  // namespace

bool has_markers(const Fragment& fragment) {
  return std::ranges::any_of(fragment.instructions,
                             [](const Instruction& it) { return it.detail<Marker>() != nullptr; });
}

Fragment nest(const Fragment& fragment) { return Nester(fragment).finish(); }

}  // namespace podling::passes
