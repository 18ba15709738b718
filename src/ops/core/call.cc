#include "ops/core/call.h"

#include <utility>

namespace podling::ops {
namespace {

Value constant_value(const Scalar::Constant& number, DType from, DType to) {
  if (!is_inexact(from)) return scalar(number.integer, to);
  if (is_complex(to)) return complex(scalar(number.real, real_dtype(to)), number.imag);
  if (to == kBool) return scalar(number.real != 0 || number.imag != 0, to);
  return is_float(to) ? scalar(number.real, to) : scalar(static_cast<int64_t>(number.real), to);
}

}  // namespace

std::optional<Scalar::Constant> Scalar::constant() const {
  const auto* constant = std::get_if<Constant>(&state_);
  return constant != nullptr ? std::optional(*constant) : std::nullopt;
}

bool Scalar::is(double number) const {
  const std::optional<Constant> known = constant();
  return known && known->real == number && known->imag == 0;
}

Formula Scalar::formula() const {
  if (const auto known = constant()) return [real = known->real](const Numbers&) { return real; };
  if (const auto* formula = std::get_if<Formula>(&state_)) return *formula;
  require(std::holds_alternative<size_t>(state_), "the host cannot compute with a device tensor");
  return [index = std::get<size_t>(state_)](const Numbers& numbers) { return numbers(index); };
}

Value Scalar::load(DType dtype, bool checked) const {
  if (const auto known = constant()) return constant_value(*known, dtype_, dtype);
  if (const auto* value = std::get_if<Value>(&state_)) {
    require(!checked || is_complex(dtype) || !is_complex(dtype_), "a complex number may not fit");
    return convert(reshape(*value, {}), dtype);
  }
  Source source{Source::kNumber, 0, dtype, checked};
  if (const auto* index = std::get_if<size_t>(&state_)) {
    source.index = *index;
  } else {
    source.formula = formula();
  }
  return Call::current().parameter({dtype, {}}, std::move(source));
}

Scalar checked(const Scalar& number, bool (*holds)(double), const char* assertion) {
  const auto check = [=](double value) {
    require(holds(value), "{}{}", assertion, value);
    return value;
  };
  return derive(check, number);
}

Call& Call::current() {
  if (innermost() == nullptr) fail("no op is being lowered on this thread");
  return *innermost();
}

Value Call::parameter(Type type, Source source) {
  sources.push_back(std::move(source));
  return builder.parameter(std::move(type));
}

Values Call::next_random_state() {
  if (random_state_.empty()) {
    for (size_t word = 0; word < 3; ++word) {
      random_state_.push_back(parameter({kU32, {}}, {Source::kRandomState, word}));
    }
  }
  Values state = random_state_;
  if (draws > 0) state[2] = state[2] + draws;
  ++draws;
  return state;
}

}  // namespace podling::ops
