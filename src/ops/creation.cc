// Ops that make a tensor's elements from numbers.
#include <algorithm>
#include <cmath>

#include "ops/indices.h"

namespace podling::ops {
namespace {

constexpr Traits kFill{.without_meta = true, .allows_overlap = true};

LOWER("fill_.Scalar", kFill)(Value x, Scalar value) {
  return broadcast(value.as(x.dtype()), x.shape());
};

LOWER("fill_.Tensor", kFill)(Value x, Value value) {
  require(value.rank() == 0, "the value must be 0-d");
  return broadcast(convert(value, x.dtype()), x.shape());
};

LOWER("zero_", kFill)(Value x) { return full_like(x, 0); };

// Derivative formulas use it for a gradient that is zero everywhere.
LOWER("_efficientzerotensor")() { return full(result_type().shape, 0, result_dtype()); };

// ---- PyTorch's factories make an empty tensor and call the out= form, which is lowered here.

constexpr Traits kIntoOut{.without_meta = true};

// start + i * step. Counting from the element nearest to zero avoids cancellation, so float32
// arithmetic comes within rounding of the CPU's float64.
Value progression(const Scalar& start, const Scalar& step, int64_t count, DType dtype) {
  const Scalar origin = derive(
      [count](double first, double gap) {
        const double crossing = std::round(-first / gap);
        return crossing > 0 ? std::min(crossing, static_cast<double>(count - 1)) : 0;
      },
      start, step);
  const Scalar nearest = derive([](double first, double gap, double i) { return first + i * gap; },
                                start, step, origin);
  const DType position = position_dtype(count);
  const Value distance = iota({count}, 0, position) - origin.cast(position);
  return nearest.cast(dtype) + convert(distance, dtype) * step.cast(dtype);
}

// src/aten/ranges.cc has given `out` its length, so a range that moves compiles nothing.
LOWER("arange.start_out range.out", kIntoOut)(Scalar start, Scalar /*end*/, Scalar step,
                                              Value out) {
  const DType dtype = math_dtype(out.dtype());
  require(!is_complex(dtype) && !is_complex(start.dtype()) && !is_complex(step.dtype()),
          "a complex range has no lowering");
  const Value values = is_float(dtype)
                           ? progression(start, step, out.numel(), dtype)
                           : start.cast(dtype) + iota({out.numel()}, 0, dtype) * step.cast(dtype);
  return convert(reshape(values, out.shape()), out.dtype());
};

Value evenly_spaced(const Scalar& start, const Scalar& end, int64_t count, DType dtype) {
  require(count >= 0, "the number of steps is negative");
  if (count <= 1) return broadcast(start.as(dtype), {count});
  const Value first = start.as(dtype);
  const Value last = end.as(dtype);
  const Value step = (last - first) / (count - 1);
  const Value i = iota({count}, 0, position_dtype(count));
  // Each half counts from its own end, which makes both ends exact.
  return select(i < count / 2, first + step * convert(i, dtype),
                last - step * convert(count - 1 - i, dtype));
}

// An out= tensor that has the right number of elements keeps its shape.
Value shaped_for(const Value& out, const Value& values) {
  return convert(out.numel() == values.numel() ? reshape(values, out.shape()) : values,
                 out.dtype());
}

// The CPU works integers out in float64 and truncates, so float32 could be off by one.
DType spacing_dtype(const Value& out) {
  require(out.dtype() != kBool, "expected numbers");
  return is_integer(out.dtype()) ? kF64 : math_dtype(out.dtype());
}

Scalar truncated_for(const Value& out, const Scalar& number) {
  if (!is_integer(out.dtype())) return number;
  return Scalar(number.as(out.dtype()));
}

LOWER("linspace.out", kIntoOut)(Scalar start, Scalar end, int64_t steps, Value out) {
  return shaped_for(out, evenly_spaced(truncated_for(out, start), truncated_for(out, end), steps,
                                       spacing_dtype(out)));
};

LOWER("logspace.out", kIntoOut)(Scalar start, Scalar end, int64_t steps, Scalar base, Value out) {
  const DType dtype = spacing_dtype(out);
  const Value exponents =
      evenly_spaced(truncated_for(out, start), truncated_for(out, end), steps, dtype);
  return shaped_for(out, pow(base.as(dtype), exponents));
};

// Column minus row.
Value diagonals(int64_t rows, int64_t columns) {
  require(rows >= 0 && columns >= 0, "a size is negative");
  return iota({rows, columns}, 1, kI32) - iota({rows, columns}, 0, kI32);
}

LOWER("eye.out", kIntoOut)(int64_t n, Value out) {
  return convert(diagonals(n, n) == 0, out.dtype());
};

LOWER("eye.m_out", kIntoOut)(int64_t n, int64_t m, Value out) {
  return convert(diagonals(n, m) == 0, out.dtype());
};

Value indices_of(const Value& triangle) {
  return transpose(coordinates_of(triangle, result_type().shape.at(1)), {1, 0});
}

LOWER("tril_indices", {.layout = Traits::kContiguous})(int64_t rows, int64_t columns, int64_t k) {
  return indices_of(diagonals(rows, columns) <= std::clamp(k, -rows, columns));
};

LOWER("triu_indices", {.layout = Traits::kContiguous})(int64_t rows, int64_t columns, int64_t k) {
  return indices_of(diagonals(rows, columns) >= std::clamp(k, -rows, columns));
};

}  // namespace
}  // namespace podling::ops
