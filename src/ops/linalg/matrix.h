// Batches of matrices, held in the last two dimensions. A vector is a matrix of one row or column,
// so that it broadcasts against its matrix. Indices are int32 scalars.
#pragma once

#include <algorithm>

#include "hlo/ops/linalg.h"
#include "ops/core/call.h"

namespace podling::ops::matrix {

// Up to this order, a loop over the columns compiles faster than XLA's blocked algorithms and
// rounds less, because they invert each block.
constexpr int64_t kLargestUnblocked = 128;

// Raises unless all are matrices of one dtype that LAPACK has.
void require_matrices(const Values& matrices);

inline int64_t row_dim(const Value& a) { return a.rank() - 2; }
inline int64_t column_dim(const Value& a) { return a.rank() - 1; }
inline int64_t diagonal_size(const Value& a) { return std::min(a.size(-2), a.size(-1)); }
Ints batch_shape(const Value& a);
// The shape of a's batch of other matrices.
Ints resized(const Value& a, int64_t rows, int64_t columns);
// Broadcasts a's batch against that of `other`.
Value broadcast_batch(const Value& a, const Value& other);

// A column of the numbers of a's rows, and a row of the numbers of its columns.
Value row_numbers(const Value& a);
Value column_numbers(const Value& a);
Value row(const Value& a, const Value& index);
Value column(const Value& a, const Value& index);
Value top_left(const Value& a, int64_t rows, int64_t columns);
// As a row.
Value diagonal(const Value& a);

Value identity(const Ints& shape, DType dtype);
Value transposed(const Value& a);
Value adjoint(const Value& a);
Value lower_triangle(const Value& a);
Value upper_triangle(const Value& a);

// The x for which a x = b, where only one triangle of a is read. The batches broadcast.
Value solve_triangular(const Value& a, const Value& b, Triangle triangle);

}  // namespace podling::ops::matrix
