// The operations that lowerings are written in. Each throws hlo::Declined for a dtype that XLA
// lacks it for, and hlo::Error for operands that do not fit. Dimensions are never negative here.
#pragma once

#include <concepts>
#include <optional>
#include <span>

#include "hlo/ir/builder.h"

namespace podling::hlo {

// ---- Constants (constant.cc)

// An operand of an elementwise op: a value, or a C++ number that takes the other operand's dtype.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): `x * 0.5` should read as the formula.
  Operand(const Value& value) : value_(value) {}
  Operand(double number) : real_(number) {}
  Operand(std::integral auto number)
      : real_(static_cast<double>(number)), integer_(static_cast<int64_t>(number)) {}
  // NOLINTEND(google-explicit-constructor)

  const std::optional<Value>& value() const { return value_; }
  bool is_zero() const { return !value_ && real_ == 0; }
  // The value, which must have this dtype, or the number as a scalar of it.
  Value as(DType dtype) const;

 private:
  std::optional<Value> value_;
  double real_ = 0;
  std::optional<int64_t> integer_;
};

// Row-major elements in the machine's byte order; a boolean takes a byte.
Value literal(const Type& type, std::span<const std::byte> bytes);
Value literal(const Ints& values, DType dtype = kI64);
Value literal(const std::vector<double>& values, DType dtype);
Value scalar(const Operand& number, DType dtype);
Value full(const Ints& shape, const Operand& number, DType dtype);
Value full_like(const Value& x, const Operand& number);
Value iota(const Ints& shape, int64_t dim, DType dtype);
// The identities of max and min: infinities where the dtype has them.
Value lowest(DType dtype);
Value highest(DType dtype);

// ---- Elementwise (elementwise.cc). Operands broadcast as in NumPy but must share a dtype.

Value convert(const Value& x, DType dtype);
// Between dtypes of different widths this adds or consumes a last dimension.
Value bitcast(const Value& x, DType dtype);

// On booleans, + is or and * is and. Integer / truncates, and % takes the dividend's sign.
Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
Value operator/(const Operand& a, const Operand& b);
Value operator%(const Operand& a, const Operand& b);
Value operator&(const Operand& a, const Operand& b);
Value operator|(const Operand& a, const Operand& b);
Value operator^(const Operand& a, const Operand& b);
Value operator<<(const Operand& a, const Operand& b);
Value operator>>(const Operand& a, const Operand& b);
Value operator==(const Operand& a, const Operand& b);
Value operator!=(const Operand& a, const Operand& b);
Value operator<(const Operand& a, const Operand& b);
Value operator<=(const Operand& a, const Operand& b);
Value operator>(const Operand& a, const Operand& b);
Value operator>=(const Operand& a, const Operand& b);
Value operator-(const Value& x);
Value operator~(const Value& x);

// Both propagate NaN.
Value maximum(const Operand& a, const Operand& b);
Value minimum(const Operand& a, const Operand& b);
Value pow(const Operand& a, const Operand& b);
Value atan2(const Operand& a, const Operand& b);
Value next_after(const Operand& a, const Operand& b);
Value complex(const Operand& real, const Operand& imag);
Value select(const Value& condition, const Operand& if_true, const Operand& if_false);
Value clamp(const Value& x, const Operand& low, const Operand& high);

Value abs(const Value& x);
Value real(const Value& x);
Value imag(const Value& x);
Value conj(const Value& x);
Value is_nan(const Value& x);
Value is_finite(const Value& x);

// X(function, op): ops on floats whose result has the operand's type.
#define PODLING_FLOAT_FUNCTIONS(X)              \
  X(exp, "stablehlo.exponential")               \
  X(expm1, "stablehlo.exponential_minus_one")   \
  X(log, "stablehlo.log")                       \
  X(log1p, "stablehlo.log_plus_one")            \
  X(logistic, "stablehlo.logistic")             \
  X(sqrt, "stablehlo.sqrt")                     \
  X(rsqrt, "stablehlo.rsqrt")                   \
  X(sin, "stablehlo.sine")                      \
  X(cos, "stablehlo.cosine")                    \
  X(tan, "stablehlo.tan")                       \
  X(tanh, "stablehlo.tanh")                     \
  X(floor, "stablehlo.floor")                   \
  X(ceil, "stablehlo.ceil")                     \
  X(round_even, "stablehlo.round_nearest_even") \
  X(asin, "chlo.asin")                          \
  X(acos, "chlo.acos")                          \
  X(atan, "chlo.atan")                          \
  X(sinh, "chlo.sinh")                          \
  X(cosh, "chlo.cosh")                          \
  X(asinh, "chlo.asinh")                        \
  X(acosh, "chlo.acosh")                        \
  X(atanh, "chlo.atanh")                        \
  X(erf, "chlo.erf")                            \
  X(erfc, "chlo.erfc")                          \
  X(erf_inv, "chlo.erf_inv")                    \
  X(lgamma, "chlo.lgamma")                      \
  X(digamma, "chlo.digamma")
#define PODLING_DECLARE(function, op) Value function(const Value& x);
PODLING_FLOAT_FUNCTIONS(PODLING_DECLARE)
#undef PODLING_DECLARE

// ---- Shapes (shape.cc)

Value reshape(const Value& x, const Ints& shape);
// Dimension i of the result is dimension permutation[i] of x.
Value transpose(const Value& x, const Ints& permutation);
Value move_dim(const Value& x, int64_t from, int64_t to);
Value unsqueeze(const Value& x, int64_t dim);
Value squeeze(const Value& x, int64_t dim);
// Dimension i of x becomes dimension dims[i] of the result.
Value broadcast_in_dim(const Value& x, const Ints& shape, const Ints& dims);
Value broadcast(const Value& x, const Ints& shape);
// Empty `steps` are all 1.
Value slice(const Value& x, const Ints& starts, const Ints& limits, Ints steps = {});
Value slice_in_dim(const Value& x, int64_t dim, int64_t start, int64_t limit, int64_t step = 1);
// `starts` are integer scalars, clamped so that the window fits.
Value dynamic_slice(const Value& x, const Values& starts, const Ints& sizes);
Value update_slice(const Value& x, const Value& update, const Values& starts);
Value update_slice(const Value& x, const Value& update, const Ints& starts);
// `size` elements from a start that is known only at run time, and the inverse.
Value dynamic_slice_in_dim(const Value& x, int64_t dim, const Value& start, int64_t size);
Value update_slice_in_dim(const Value& x, int64_t dim, const Value& start, const Value& update);
// Negative padding crops. Empty `interior` is all 0.
Value pad(const Value& x, const Operand& fill, const Ints& low, const Ints& high,
          Ints interior = {});
// Each element times[i] times in a row along dimension i.
Value repeat_each(const Value& x, const Ints& times);
Value concatenate(const Values& parts, int64_t dim);
Value reverse(const Value& x, const Ints& dims);

// ---- Reductions (reduce.cc)

using Combine = std::function<Value(const Value&, const Value&)>;
// Combines two tuples of scalars into one.
using CombineAll = std::function<Values(const Values&, const Values&)>;
constexpr bool kKeepDim = true;

Values reduce(const Values& xs, const Values& initial, const Ints& dims, const CombineAll& combine);
Value reduce(const Value& x, const Value& initial, const Ints& dims, bool keep_dims,
             const Combine& combine);
// Narrow floats accumulate in float32.
Value sum(const Value& x, const Ints& dims, bool keep_dims = false);
Value mean(const Value& x, const Ints& dims, bool keep_dims = false);
Value prod(const Value& x, const Ints& dims, bool keep_dims = false);
// On booleans these are `any` and `all`.
Value max(const Value& x, const Ints& dims, bool keep_dims = false);
Value min(const Value& x, const Ints& dims, bool keep_dims = false);
inline Ints all_dims(const Value& x) { return range(x.rank()); }

// One entry for each dimension that the window moves in; an empty list means "none".
struct Window {
  Ints sizes;
  Ints strides;
  Ints low;
  Ints high;
  Ints dilation;
  Ints base_dilation;

  // With every list at its full length.
  Window completed() const;
  Ints positions(const Ints& input) const;
  std::string padding_attribute() const;
};

Values reduce_window(const Values& xs, const Values& initial, const Window& window,
                     const CombineAll& combine);
Value reduce_window(const Value& x, const Value& initial, const Window& window,
                    const Combine& combine);
// Inclusive prefix reduction along `dim`.
Value scan(const Value& x, const Value& initial, int64_t dim, const Combine& combine);
// The reduction `original`, of another builder's, over other dimensions of other operands.
Values reduce_like(const Instruction& original, const Values& operands, const Ints& dims);
// Adds in the dtype of x itself, which matters where the addends lie on several devices.
Value narrow_sum(const Value& x, const Ints& dims);
// The region that applies `combine` to scalars of this dtype.
Region combiner(const Value& like, const Combine& combine);

// ---- Products (product.cc). Accelerators accumulate narrow floats in float32, and round once.
// Operands that were widened are multiplied as they were before, to a result that is not rounded.

enum class Precision : uint8_t { kDefault, kHigh, kHighest };

struct DotDims {
  Ints contract_a;
  Ints contract_b;
  Ints batch_a;
  Ints batch_b;
};

// The result has the batch dimensions, then the rest of a's, then the rest of b's.
Value dot(const Value& a, const Value& b, const DotDims& dims, Precision precision,
          std::optional<DType> result = std::nullopt);

// Each list names dimensions: {batch, feature, spatial...}, or for the kernel
// {output feature, input feature, spatial...}.
struct ConvolutionDims {
  Ints input;
  Ints kernel;
  Ints output;
  int64_t feature_groups = 1;
  int64_t batch_groups = 1;
};

// `window` covers the spatial dimensions and takes its sizes from the kernel.
Value convolution(const Value& x, const Value& kernel, Window window, const ConvolutionDims& dims,
                  Precision precision);

// ---- Indexing (index.cc). XLA clamps or drops bad indices: check them first.

// x[indices...] with indices[i] addressing dims[i]. The indices broadcast to one shape, which comes
// first in the result, followed by the dimensions of x that are not indexed.
Value gather(const Value& x, const Ints& dims, const Values& indices);
// The inverse of gather: `updates` broadcasts to the shape that it returns, and each element
// becomes combine(old, update).
Value scatter(const Value& x, const Ints& dims, const Values& indices, const Value& updates,
              const Combine& combine);
// out[i, j, k] = x[i, index[i, j, k], k] for dim 1. The other dimensions must be equal.
Value gather_along(const Value& x, int64_t dim, const Value& index);
Value scatter_along(const Value& x, int64_t dim, const Value& index, const Value& updates,
                    const Combine& combine);
// Stable. `before` sees one scalar of each operand for either side.
Values sort(const Values& xs, int64_t dim,
            const std::function<Value(const Values&, const Values&)>& before);
// The int32 positions of the k largest elements in the last dimension, largest first. Floats are
// ordered by sign and bits, so a NaN is largest or smallest as its sign says.
Value top_k(const Value& x, int64_t k);

// ---- Control (control.cc)

Values while_loop(const Values& initial, const std::function<Value(const Values&)>& condition,
                  const std::function<Values(const Values&)>& body);
// Runs `body` for each int32 step from 0 to count - 1. Unlike a C++ loop, it is compiled once.
Values counted_loop(const Operand& count, Values state,
                    const std::function<Values(const Value& step, const Values& state)>& body);
// The same values. The compiler moves and merges no work across it.
Values optimization_barrier(const Values& xs);
// Makes the program report `assertion` unless every element of `condition` is true.
void assert_all(const Value& condition, DeviceAssert assertion);

}  // namespace podling::hlo
