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
  return Builder::current().emit("stablehlo.while", initial, types, {},
                                 {{types, test}, {types, advance}});
}

void assert_all(const Value& condition, DeviceAssert assertion) {
  if (condition.numel() == 0) return;
  Builder::current().check(min(condition, all_dims(condition)), std::move(assertion));
}

}  // namespace podling::hlo
