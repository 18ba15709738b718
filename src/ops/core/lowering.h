// How an ATen op is defined in terms of hlo. docs/internals/architecture.md has a walk-through.
//
//   POINTWISE("silu")(Value x) { return x * logistic(x); };
//
// The parameters follow the op's schema; trailing ones may be left out. A lowering returns a Value,
// Values (a default Value is an undefined tensor) or nothing. Results are converted to the dtypes
// that PyTorch expects, and reshaped to its shapes where the element counts agree.
// If a lowering declines, as require() does, the call runs on the CPU. After any other exception
// the CPU only judges the call: it raises PyTorch's own error if the call is wrong, and else the
// bug does.
#pragma once

#include <type_traits>
#include <utility>

#include "ops/core/call.h"

namespace podling::ops {

// ---- Parameter types. Besides these: Value, Scalar, the static int64_t, double, bool, DType and
// std::string, and std::optional or std::vector of any.

// A tensor widened to the dtype that arithmetic on it runs in: float32 for half types.
struct Wide : Value {
  DType narrow;  // its own dtype
};
// An operand of a pointwise op that keeps its dtype.
struct Mask : Value {};
// A tensor that the op writes to, whether or not its schema says so. Widened like Wide.
struct InOut : Wide {
  size_t index;
  void assign(const Value& value) const { Call::current().updates.emplace_back(index, value); }
};
// A dimension of the first tensor, never negative. With one, 0-d tensors arrive with shape [1].
struct Dim {
  int64_t value;
  operator int64_t() const { return value; }  // NOLINT(google-explicit-constructor)
};
// Dimensions of the first tensor, ascending. None or an empty list means all.
struct Dims : Ints {};
struct Unused {};

struct Traits {
  enum Layout : uint8_t {
    kFromMeta,
    kContiguous,
    kChannelsLastIfAny,    // results of rank 4 or 5 are channels-last if any tensor argument is
    kChannelsLastIfFirst,  // ... if the first one is
  };

  // Operands are promoted and widened, and the result is broadcast. A one-element call on the CPU
  // decides the result's dtype and whether the dtypes are allowed.
  bool pointwise = false;
  Layout layout = kFromMeta;
  // The lowering checks everything and its results' types are final. For in-place ops,
  // result_type() is that of `self`.
  bool without_meta = false;
  // It may write to an expanded tensor, as fill_ does.
  bool allows_overlap = false;
  // Numbers that become part of the signature, because they deserve other code.
  bool (*constant_if)(double) = nullptr;
};

inline constexpr Traits kWithoutMeta{.without_meta = true};
inline constexpr Traits kContiguous{.layout = Traits::kContiguous};
inline constexpr Traits kLikeInput{.layout = Traits::kChannelsLastIfFirst};
inline constexpr Traits kLikeAnyInput{.layout = Traits::kChannelsLastIfAny};

struct Lowering {
  enum Use : uint8_t { kStatic, kRunTime, kWritten };

  Traits traits;
  std::vector<Use> uses;  // for each parameter
  std::function<Values(const List&)> run;
};

// `name` is as in native_functions.yaml: "add.Tensor", "relu".
const Lowering* find_lowering(std::string_view name);
std::vector<std::string> lowered_names();

// Raises unless all have one dtype. Meta kernels often let a mixture pass.
void require_same_dtype(const Values& values);
void require_float(const Value& x);
Wide widened(const Value& x);
// In its own dtype again.
Value narrowed(const Wide& x);
// An operand of a product or a convolution, which XLA_USE_BF16 rounds to bfloat16.
Wide factor(const Wide& x);
// Whether this argument of the call, or a widening of it, is stored with its last two dimensions
// swapped.
bool is_column_major(const Value& matrix);

namespace detail {

// `vectors` turns 0-d tensors into shape [1].
void unpack(const Argument& argument, bool vectors, Value& out);
void unpack(const Argument& argument, bool vectors, Wide& out);
void unpack(const Argument& argument, bool vectors, Mask& out);
void unpack(const Argument& argument, bool vectors, InOut& out);
void unpack(const Argument& argument, bool vectors, Dim& out);
void unpack(const Argument& argument, bool vectors, Dims& out);
void unpack(const Argument& argument, bool vectors, int64_t& out);
void unpack(const Argument& argument, bool vectors, double& out);
void unpack(const Argument& argument, bool vectors, bool& out);
void unpack(const Argument& argument, bool vectors, std::string& out);
void unpack(const Argument& argument, bool vectors, DType& out);
Scalar unpack_scalar(const Argument& argument);
const List& unpack_list(const Argument& argument);

template <typename T>
struct Parameter {
  static constexpr Lowering::Use kUse = std::is_same_v<T, InOut> ? Lowering::kWritten
                                        : std::is_base_of_v<Value, T> || std::is_same_v<T, Scalar>
                                            ? Lowering::kRunTime
                                            : Lowering::kStatic;
  static T get(const Argument& argument, bool vectors) {
    if constexpr (std::is_same_v<T, Scalar>) {
      return unpack_scalar(argument);
    } else {
      T out{};
      if constexpr (!std::is_same_v<T, Unused>) unpack(argument, vectors, out);
      return out;
    }
  }
};

template <typename T>
struct Parameter<std::optional<T>> : Parameter<T> {
  static std::optional<T> get(const Argument& argument, bool vectors) {
    if (std::holds_alternative<std::monostate>(argument)) return std::nullopt;
    return Parameter<T>::get(argument, vectors);
  }
};

template <typename T>
struct Parameter<std::vector<T>> : Parameter<T> {
  static std::vector<T> get(const Argument& argument, bool vectors) {
    std::vector<T> items;
    for (const Argument& item : unpack_list(argument)) {
      items.push_back(Parameter<T>::get(item, vectors));
    }
    return items;
  }
};

class Registration {
 public:
  // `names` are separated by spaces.
  explicit Registration(const char* names, Traits traits = {}) : names_(names), traits_(traits) {}
  Registration pointwise() const;

  template <typename Function>
  bool operator+(Function function) const {
    return adapt(+function);
  }

 private:
  template <typename Result, typename... Params>
  bool adapt(Result (*function)(Params...)) const {
    return add({Parameter<std::decay_t<Params>>::kUse...}, [function](const List& arguments) {
      return invoke(function, arguments, std::index_sequence_for<Params...>());
    });
  }

  template <typename Result, typename... Params, size_t... kIndex>
  static Values invoke(Result (*function)(Params...), const List& arguments,
                       std::index_sequence<kIndex...> /*indices*/) {
    [[maybe_unused]] constexpr bool kVectors = (std::is_same_v<Params, Dim> || ...);
    if constexpr (std::is_void_v<Result>) {
      function(Parameter<std::decay_t<Params>>::get(arguments.at(kIndex), kVectors)...);
      return {};
    } else {
      return {function(Parameter<std::decay_t<Params>>::get(arguments.at(kIndex), kVectors)...)};
    }
  }

  bool add(std::vector<Lowering::Use> uses, std::function<Values(const List&)> run) const;

  const char* names_;
  Traits traits_;
};

}  // namespace detail
}  // namespace podling::ops

#define PODLING_PASTE(a, b) a##b
#define PODLING_REGISTER(counter) [[maybe_unused]] const bool PODLING_PASTE(registered_, counter)

// NOLINTBEGIN(bugprone-macro-parentheses): they end in the start of a lambda.
// LOWER(names[, traits])(parameters) { body };
#define LOWER(...) PODLING_REGISTER(__COUNTER__) = detail::Registration(__VA_ARGS__) + []
#define POINTWISE(...) \
  PODLING_REGISTER(__COUNTER__) = detail::Registration(__VA_ARGS__).pointwise() + []
// The same for a named function, such as one instance of a template for an op's 2d and 3d forms.
#define LOWER_AS(function, ...) \
  PODLING_REGISTER(__COUNTER__) = detail::Registration(__VA_ARGS__) + &function
// NOLINTEND(bugprone-macro-parentheses)
