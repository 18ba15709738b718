// Ops that make a tensor's elements from numbers.
#include <algorithm>
#include <cmath>

#include "ops/indexing/indices.h"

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

// src/aten/kernels/ranges.cc has given `out` its length, so a range that moves compiles nothing.
LOWER("arange.start_out range.out", kWithoutMeta)(Scalar start, Scalar /*end*/, Scalar step,
                                                  Value out) {
  const DType dtype = math_dtype(out.dtype());
  require(!is_complex(dtype) && !is_complex(start.dtype()) && !is_complex(step.dtype()),
          "a complex range has no lowering");
  const Value values = is_float(dtype)
                           ? progression(start, step, out.numel(), dtype)
                           : start.cast(dtype) + iota({out.numel()}, 0, dtype) * step.cast(dtype);
  return convert(reshape(values, out.shape()), out.dtype());
};

// The CPU works integers out in float64 and truncates, so float32 could be off by one.
DType spacing_dtype(const Value& out) {
  require(out.dtype() != kBool, "expected numbers");
  return is_integer(out.dtype()) ? kF64 : math_dtype(out.dtype());
}

// Divided on the host, because XLA multiplies by a rounded reciprocal: linspace(0, 41, 42) would
// then miss the integers.
Value spacing(const Scalar& start, const Scalar& end, int64_t count, const Value& out) {
  const DType dtype = spacing_dtype(out);
  if (is_complex(dtype)) return (end.as(dtype) - start.as(dtype)) / (count - 1);
  const auto divide = [count, whole = is_integer(out.dtype())](double first, double last) {
    const double span = whole ? std::trunc(last) - std::trunc(first) : last - first;
    return span / static_cast<double>(count - 1);
  };
  return derive(divide, start, end).cast(dtype);
}

// In spacing_dtype(out). An out= tensor that has the right number of elements keeps its shape.
Value evenly_spaced(const Scalar& start, const Scalar& end, int64_t count, const Value& out) {
  require(count >= 0, "the number of steps is negative");
  const DType dtype = spacing_dtype(out);
  const DType given = is_integer(out.dtype()) ? out.dtype() : dtype;
  const Ints shape = out.numel() == count ? out.shape() : Ints{count};
  const Value first = convert(start.as(given), dtype);
  if (count <= 1) return broadcast(first, shape);
  const Value step = spacing(start, end, count, out);
  const Value i = reshape(iota({count}, 0, position_dtype(count)), shape);
  // Each half counts from its own end, which makes both ends exact.
  return select(i < count / 2, first + step * convert(i, dtype),
                convert(end.as(given), dtype) - step * convert(count - 1 - i, dtype));
}

LOWER("linspace.out", kWithoutMeta)(Scalar start, Scalar end, int64_t steps, Value out) {
  return convert(evenly_spaced(start, end, steps, out), out.dtype());
};

LOWER("logspace.out", kWithoutMeta)(Scalar start, Scalar end, int64_t steps, Scalar base,
                                    Value out) {
  const Value exponents = evenly_spaced(start, end, steps, out);
  return convert(pow(base.as(exponents.dtype()), exponents), out.dtype());
};

// Column minus row.
Value diagonals(int64_t rows, int64_t columns) {
  require(rows >= 0 && columns >= 0, "a size is negative");
  return iota({rows, columns}, 1, kI32) - iota({rows, columns}, 0, kI32);
}

LOWER("eye.out", kWithoutMeta)(int64_t n, Value out) {
  return convert(diagonals(n, n) == 0, out.dtype());
};

LOWER("eye.m_out", kWithoutMeta)(int64_t n, int64_t m, Value out) {
  return convert(diagonals(n, m) == 0, out.dtype());
};

Value indices_of(const Value& triangle) {
  return transpose(coordinates_of(triangle, result_type().shape.at(1)), {1, 0});
}

LOWER("tril_indices", kContiguous)(int64_t rows, int64_t columns, int64_t k) {
  return indices_of(diagonals(rows, columns) <= std::clamp(k, -rows, columns));
};

LOWER("triu_indices", kContiguous)(int64_t rows, int64_t columns, int64_t k) {
  return indices_of(diagonals(rows, columns) >= std::clamp(k, -rows, columns));
};

}  // namespace
}  // namespace podling::ops
