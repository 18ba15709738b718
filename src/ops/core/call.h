// One op call as a lowering sees it, free of ATen types.
#pragma once

#include <variant>

#include "hlo/ir/target.h"
#include "hlo/ops/ops.h"

namespace podling::ops {

using namespace hlo;  // NOLINT(google-build-using-namespace): lowerings are written in its terms

// In a lowering, a requirement that fails declines the call.
template <typename... Args>
void require(bool holds, fmt::format_string<Args...> pattern, Args&&... arguments) {
  decline_unless(holds, pattern, std::forward<Args>(arguments)...);
}

// Gives the call's n-th run-time number.
using Numbers = std::function<double(size_t)>;
using Formula = std::function<double(const Numbers&)>;

// Where a parameter of the lowered fragment comes from on every later call.
struct Source {
  enum Kind : uint8_t { kTensor, kNumber, kRandomState };
  Kind kind;
  size_t index;
  // For numbers:
  DType dtype = kF32;
  bool checked = false;  // raise if it does not fit `dtype`
  Formula formula;       // if set, gives the number in place of `index`
};

// A Scalar, float or int argument, or a 0-d tensor. Its value is normally known only at run time,
// so that changing it compiles nothing.
class Scalar {
 public:
  struct Constant {
    double real = 0;
    double imag = 0;
    int64_t integer = 0;
  };

  // `dtype` is that of a 0-d tensor; for a Python number, PyTorch's default for its kind.
  Scalar(DType dtype, size_t index) : dtype_(dtype), state_(index) {}
  Scalar(DType dtype, Constant constant) : dtype_(dtype), state_(constant) {}
  explicit Scalar(Formula formula) : dtype_(kF64), state_(std::move(formula)) {}
  explicit Scalar(const Value& value) : dtype_(value.dtype()), state_(value) {}

  DType dtype() const { return dtype_; }
  // As PyTorch converts a Scalar: a number that overflows `dtype` raises.
  Value as(DType dtype) const { return load(dtype, /*checked=*/true); }
  // As PyTorch converts a tensor: it wraps around.
  Value cast(DType dtype) const { return load(dtype, /*checked=*/false); }
  // Set if the number is part of the signature: the schema's default, or see Traits::constant_if.
  std::optional<Constant> constant() const;
  bool is(double number) const;
  Formula formula() const;

 private:
  Value load(DType dtype, bool checked) const;

  DType dtype_;
  std::variant<size_t, Constant, Formula, Value> state_;
};

// A number that the host works out, in double precision, on every call. `compute` may throw to
// refuse its arguments.
template <typename Compute, std::same_as<Scalar>... Inputs>
Scalar derive(Compute compute, const Inputs&... inputs) {
  return Scalar([compute, ... formulas = inputs.formula()](const Numbers& numbers) {
    return static_cast<double>(compute(formulas(numbers)...));
  });
}

// The number, which the host refuses on every call unless it `holds`.
Scalar checked(const Scalar& number, bool (*holds)(double), const char* assertion);

// A tensor argument, in the dtype that PyTorch sees.
struct Tensor {
  Value value;
  size_t index;  // among the call's tensors
  Ints strides;
};

struct Argument;
using List = std::vector<Argument>;
// None is monostate. Booleans and enumerations other than dtypes are constant Scalars.
struct Argument : std::variant<std::monostate, Tensor, Scalar, std::string, List, DType> {
  using variant::variant;
};

// The call being lowered on this thread.
class Call : public Scoped<Call> {
 public:
  static Call& current();

  Value parameter(Type type, Source source);
  // Two key words and a counter that no other draw shares.
  Values next_random_state();

  Builder builder;
  List arguments;
  // What PyTorch's meta kernel says of each result. A lowering may correct the dtypes.
  std::vector<Type> expected;
  // The dtype that a pointwise op's operands are promoted to.
  std::optional<DType> promoted;
  Precision precision = Precision::kDefault;
  // Under XLA_USE_BF16, and then whether the result is such a product and no more. See factor().
  bool narrows_factors = false;
  bool is_narrow_product = false;
  const Target* target = nullptr;

  std::vector<Source> sources;                    // one for each of the builder's parameters
  std::vector<std::pair<size_t, Value>> updates;  // new values of the call's tensors
  int draws = 0;

 private:
  Values random_state_;
};

inline Type& result_type(size_t result = 0) { return Call::current().expected.at(result); }
inline Precision product_precision() { return Call::current().precision; }
inline DType result_dtype(size_t result = 0) { return result_type(result).dtype; }

}  // namespace podling::ops
