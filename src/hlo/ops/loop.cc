#include "hlo/ops/loop.h"

namespace podling::hlo {
namespace {

using Body = std::function<Values(const Value& step, const Values& state)>;

Values loop_until(const Operand& count, const Values& initial, const Body& body) {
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

}  // namespace

Values counted_loop(int64_t count, const Values& initial, const Body& body) {
  return count == 0 ? initial : loop_until(count, initial, body);
}

Values counted_loop(const Value& count, const Values& initial, const Body& body) {
  return loop_until(count, initial, body);
}

}  // namespace podling::hlo
