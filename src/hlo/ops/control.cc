#include <algorithm>

#include "hlo/ops/ops.h"

namespace podling::hlo {

Values while_loop(const Values& initial, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body) {
  const std::vector<Type> types = types_of(initial);
  const auto test = [&](const Values& state) { return Values{condition(state)}; };
  const auto advance = [&](const Values& state) {
    Values next = body(state);
    require(std::ranges::equal(next, types, {}, &Value::type), "a loop changes its state's types");
    return next;
  };
  return Builder::current().emit({"stablehlo.while"}, initial, types,
                                 {{types, test}, {types, advance}});
}

Values counted_loop(const Operand& count, Values state,
                    const std::function<Values(const Value& step, const Values& state)>& body) {
  if (count.is_zero()) return state;
  state.push_back(scalar(0, kI32));
  state = while_loop(
      state, [&](const Values& now) { return now.back() < count; },
      [&](const Values& now) {
        Values next = body(now.back(), {now.begin(), now.end() - 1});
        next.push_back(now.back() + 1);
        return next;
      });
  state.pop_back();
  return state;
}

Values optimization_barrier(const Values& xs) {
  return Builder::current().emit({"stablehlo.optimization_barrier"}, xs, types_of(xs));
}

void assert_all(const Value& condition, DeviceAssert assertion) {
  if (condition.numel() == 0) return;
  Builder::current().check(min(condition, all_dims(condition)), std::move(assertion));
}

}  // namespace podling::hlo
