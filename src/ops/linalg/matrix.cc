#include "ops/linalg/matrix.h"

#include "ops/core/lowering.h"

namespace podling::ops::matrix {
namespace {

Value substitute(const Value& a, const Value& b, Triangle triangle) {
  const int64_t n = a.size(-1);
  return counted_loop(n, {b}, [&](const Value& step, const Values& state) {
    const Value& x = state[0];
    const Value j = triangle.upper ? n - 1 - step : step;
    const Value factors = column(a, j);
    const Value solved = triangle.unit_diagonal ? row(x, j) : row(x, j) / row(factors, j);
    const Value i = row_numbers(x);
    const Value pending = triangle.upper ? i < j : i > j;
    return Values{select(pending, x - factors * solved, select(i == j, solved, x))};
  })[0];
}

}  // namespace

void require_matrices(const Values& matrices) {
  require_same_dtype(matrices);
  for (const Value& a : matrices) {
    require(a.rank() >= 2 && a.dtype() >= kF32, "expected full-precision matrices, got {}",
            to_string(a.type));
  }
}

Ints batch_shape(const Value& a) { return {a.shape().begin(), a.shape().end() - 2}; }

Ints resized(const Value& a, int64_t rows, int64_t columns) {
  return concat(batch_shape(a), {rows, columns});
}

Value broadcast_batch(const Value& a, const Value& other) {
  const Ints batch = broadcast_shapes(batch_shape(a), batch_shape(other));
  return broadcast(a, concat(batch, {a.size(-2), a.size(-1)}));
}

Value row_numbers(const Value& a) { return iota({a.size(-2), 1}, 0, kI32); }
Value column_numbers(const Value& a) { return iota({1, a.size(-1)}, 1, kI32); }
Value row(const Value& a, const Value& index) {
  return dynamic_slice_in_dim(a, row_dim(a), index, 1);
}
Value column(const Value& a, const Value& index) {
  return dynamic_slice_in_dim(a, column_dim(a), index, 1);
}

Value top_left(const Value& a, int64_t rows, int64_t columns) {
  return slice(a, Ints(a.rank(), 0), resized(a, rows, columns));
}

Value diagonal(const Value& a) {
  const int64_t n = diagonal_size(a);
  const Value square = top_left(a, n, n);
  return sum(select(row_numbers(square) == column_numbers(square), square, 0), {row_dim(a)},
             kKeepDim);
}

Value identity(const Ints& shape, DType dtype) {
  const int64_t rank = std::ssize(shape);
  return convert(iota(shape, rank - 2, kI32) == iota(shape, rank - 1, kI32), dtype);
}

Value transposed(const Value& a) { return move_dim(a, row_dim(a), column_dim(a)); }
Value adjoint(const Value& a) { return conj(transposed(a)); }
Value lower_triangle(const Value& a) { return select(row_numbers(a) >= column_numbers(a), a, 0); }
Value upper_triangle(const Value& a) { return select(row_numbers(a) <= column_numbers(a), a, 0); }

Value solve_triangular(const Value& a, const Value& b, Triangle triangle) {
  require_matrices({a, b});
  require(a.size(-2) == a.size(-1) && a.size(-1) == b.size(-2), "cannot solve {} for {}",
          to_string(a.shape()), to_string(b.shape()));
  Value sides = broadcast_batch(b, a);
  if (sides.numel() == 0) return sides;
  if (a.size(-1) <= kLargestUnblocked) return substitute(a, sides, triangle);
  return triangular_solve(broadcast_batch(a, b), sides, triangle);
}

}  // namespace podling::ops::matrix
