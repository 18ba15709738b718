#include "hlo/ops/control_flow.h"

#include <array>

#include "hlo/ops/local_checks.h"
#include "hlo/ops/ops.h"

namespace podling::hlo {
namespace {

Values part(const Values& values, int64_t first, int64_t count) {
  return {values.begin() + first, values.begin() + first + count};
}

Values rest(const Values& values, int64_t first) { return {values.begin() + first, values.end()}; }

void extend(Values& values, const Values& more) {
  values.insert(values.end(), more.begin(), more.end());
}

Operation marker(std::string_view name, const Marker& detail, Rule rule = {}) {
  return {format("podling.{}", name), format("number = {}", detail.number), Form::kOther,
          std::move(rule), detail};
}

Value new_scope() { return emit(marker("scope", {Marker::kScope}), {}, {kBool, {}}); }

Value argument(const Value& x, const Value& scope, int64_t place = Marker::kNone) {
  return emit(marker("argument", {Marker::kArgument, place}), {x, scope}, x.type);
}

// A boolean enters as it is, so that attention can still tell what its mask is made of.
Values captured(Values values, const Value& scope) {
  for (Value& x : values) {
    if (x.dtype() != kBool) x = argument(x, scope);
  }
  return values;
}

// Each result is split as its counterparts in `a` and `b` are.
Values end(std::string_view name, const Marker& detail, Values operands, const Values& a,
           const Values& b) {
  require(types_of(a) == types_of(b), "the two ends of a {} differ in their types", name);
  Rule rule{std::vector<Ints>(operands.size()), {}};
  int64_t factors = 0;
  for (const Value& x : a) {
    for (int64_t& factor : rule.results.emplace_back(x.rank())) factor = factors++;
  }
  for (const Values* side : {&a, &b}) {
    extend(operands, *side);
    rule.operands.insert(rule.operands.end(), rule.results.begin(), rule.results.end());
  }
  return Builder::current().emit(marker(name, detail, std::move(rule)), operands, types_of(a));
}

Values enter(const Values& state, const Value& scope) {
  Values inside;
  for (const Value& x : state) inside.push_back(argument(x, scope, std::ssize(inside)));
  return inside;
}

Values leave(const Value& scope, int64_t count, const Values& state, Values next) {
  // With XLA_USE_BF16, a body may hold a result in another dtype than its operand.
  for (size_t i = 0; i < next.size(); ++i) next[i] = convert(next[i], state.at(i).dtype());
  return end("loop", {Marker::kLoop, count}, {scope}, state, next);
}

// A body's checks leave it as results, and are made after it.
Values all_true(const Fragment& body) {
  Values holds(body.checks.size(), scalar(1, kBool));
  return holds;
}

Values take_checks() {
  Values holds;
  for (const Check& check : Builder::current().take_checks()) {
    holds.push_back(holds_everywhere(check));
  }
  return holds;
}

void check(const Fragment& body, const Values& holds) {
  for (size_t i = 0; i < body.checks.size(); ++i) {
    Builder::current().check(holds[i], body.checks[i].assertion);
  }
}

}  // namespace

Fragment scan_loop(const Fragment& body, const Scan& scan) {
  const int64_t results = std::ssize(body.results);
  const int64_t first_summed = results - scan.summed;
  std::vector<Type> parameters = body.parameters;
  for (int64_t i = scan.state; i < scan.state + scan.sliced; ++i) {
    parameters.at(i).shape = concat({scan.count}, parameters[i].shape);
  }
  const auto stored = [&](DType dtype) {
    return scan.stacks_bits && (dtype == kBF16 || dtype == kF16) ? kU16 : dtype;
  };
  return write_fragment(parameters, [&](Values given) {
    for (int64_t i = scan.state; i < scan.state + scan.sliced; ++i) {
      given[i] = bitcast(given[i], stored(given[i].dtype()));
    }
    Values state = {scalar(0, kI32)};
    extend(state, part(given, 0, scan.state));
    for (int64_t i = scan.state; i < results; ++i) {
      const auto& [dtype, shape] = body.results[i];
      state.push_back(i < first_summed ? full(concat({scan.count}, shape), 0, stored(dtype))
                                       : full(shape, 0, dtype));
    }
    extend(state, all_true(body));

    const Value scope = new_scope();
    const Values now = enter(state, scope);
    const Value row = scan.reverse ? (scan.count - 1) - now[0] : now[0];
    Values operands = part(now, 1, scan.state);
    extend(operands, captured(rest(given, scan.state), scope));
    for (int64_t i = scan.state; i < scan.state + scan.sliced; ++i) {
      operands[i] =
          bitcast(squeeze(dynamic_slice_in_dim(operands[i], 0, row, 1), 0), parameters[i].dtype);
    }
    Values next = {now[0] + 1};
    extend(next, Builder::current().paste(body, operands));
    for (int64_t i = 1 + scan.state; i <= results; ++i) {
      const Value made = bitcast(next[i], now[i].dtype());
      next[i] = i <= first_summed ? update_slice_in_dim(now[i], 0, row, unsqueeze(made, 0))
                                  : now[i] + made;
    }
    for (const Value& holds : take_checks()) next.push_back(now[next.size()] & holds);

    Values last = leave(scope, scan.count, state, next);
    for (int64_t i = scan.state; i < first_summed; ++i) {
      last[1 + i] = bitcast(last[1 + i], body.results[i].dtype);
    }
    check(body, rest(last, 1 + results));
    return part(last, 1, results);
  });
}

Fragment while_loop(const Fragment& body) {
  const int64_t results = std::ssize(body.results);
  return write_fragment(body.parameters, [&](const Values& given) {
    Values state = part(given, 0, results);
    extend(state, all_true(body));

    const Value scope = new_scope();
    Values operands = part(enter(state, scope), 0, results);
    extend(operands, captured(rest(given, results), scope));
    Values next = Builder::current().paste(body, operands);
    for (const Value& holds : take_checks()) {
      next[0] = next[0] & holds;  // with wrong values it might never end
      next.push_back(holds);
    }

    const Values last = leave(scope, Marker::kNone, state, next);
    check(body, rest(last, results));
    return part(last, 0, results);
  });
}

Fragment conditional(const Fragment& if_true, const Fragment& if_false, int64_t shared) {
  const std::array branches = {&if_true, &if_false};
  std::vector<Type> parameters = {{kBool, {}}};
  for (const Fragment* branch : branches) {
    parameters.insert(parameters.end(), branch->parameters.begin(), branch->parameters.end());
  }
  return write_fragment(parameters, [&](const Values& given) {
    const auto run = [&](size_t which, int64_t first, const Value& scope) {
      const Fragment& branch = *branches.at(which);
      const Values operands = captured(part(given, first, std::ssize(branch.parameters)), scope);
      const Values own = Builder::current().paste(branch, operands);
      Values results;
      for (int64_t i = 0; i < shared; ++i) {
        results.push_back(convert(own.at(i), if_true.results[i].dtype));
      }
      for (size_t side = 0; side < branches.size(); ++side) {
        for (int64_t i = shared; i < std::ssize(branches[side]->results); ++i) {
          const auto& [dtype, shape] = branches[side]->results[i];
          results.push_back(side == which ? own[i] : full(shape, 0, dtype));
        }
      }
      for (size_t side = 0; side < branches.size(); ++side) {
        extend(results, side == which ? take_checks() : all_true(*branches[side]));
      }
      return results;
    };
    const Values head = {new_scope(), new_scope(), given[0]};
    const Values a = run(0, 1, head[0]);
    const Values b = run(1, 1 + std::ssize(if_true.parameters), head[1]);

    const Values last = end("branch", {Marker::kBranch}, head, a, b);
    const int64_t results = std::ssize(if_true.results) + std::ssize(if_false.results) - shared;
    check(if_true, rest(last, results));
    check(if_false, rest(last, results + std::ssize(if_true.checks)));
    return part(last, 0, results);
  });
}

}  // namespace podling::hlo
