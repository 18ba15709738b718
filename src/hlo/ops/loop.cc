#include "hlo/ops/loop.h"

namespace podling::hlo {

Values counted_loop(int64_t count, const Values& initial,
                    const std::function<Values(const Value& step, const Values& state)>& body) {
  if (count == 0) return initial;
  Values state = initial;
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

}  // namespace podling::hlo
