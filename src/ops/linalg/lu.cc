// LU factorization with partial pivoting, and the solutions, inverses and determinants it gives.
#include "ops/core/lowering.h"
#include "ops/linalg/matrix.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

using namespace matrix;  // NOLINT(google-build-using-namespace)

struct Factors {
  Value lu;
  Value swaps;  // a row: step j exchanged row j with row swaps[j]

  // LAPACK counts from 1.
  Value pivots() const { return squeeze(swaps, row_dim(swaps)) + 1; }

  // The position of the first zero on the diagonal, or else 0.
  Value info() const {
    const Value u = diagonal(lu);
    const Value none = highest(kI32);
    const Value first =
        min(select(u == 0, column_numbers(u) + 1, none), {row_dim(u), column_dim(u)});
    return select(first == none, 0, first);
  }
};

// Row i of the result is row order[i] of a, where `order` is a column.
Value take_rows(const Value& a, const Value& order) {
  return gather_along(a, row_dim(a), broadcast(order, resized(a, order.size(-2), a.size(-1))));
}

Value swap_rows(const Value& a, const Value& j, const Value& others) {
  const Value i = row_numbers(a);
  return select(i == j, take_rows(a, others), select(i == others, row(a, j), a));
}

// The first of the largest elements from row j down, measured as LAPACK does.
Value pivot_row(const Value& candidates, const Value& j) {
  const Ints down = {row_dim(candidates)};
  const Value i = row_numbers(candidates);
  const Value size = select(i >= j, abs(real(candidates)) + abs(imag(candidates)), -1);
  const Value best = (size == max(size, down, kKeepDim)) | is_nan(size);
  return min(select(best, i, highest(kI32)), down, kKeepDim);
}

Factors factor(const Value& a) {
  require_matrices({a});
  const int64_t steps = diagonal_size(a);
  const Value no_swaps = full(resized(a, 1, steps), 0, kI32);
  if (a.numel() == 0) return {a, no_swaps};
  const Values state = counted_loop(steps, {a, no_swaps}, [](const Value& j, const Values& s) {
    const Value chosen = pivot_row(column(s[0], j), j);
    const Value lu = swap_rows(s[0], j, chosen);
    const Value pivot = column(row(lu, j), j);
    const Value multipliers = column(lu, j) / select(pivot == 0, 1, pivot);
    const Value k = column_numbers(lu);
    const Value below = select(k == j, multipliers, lu - multipliers * row(lu, j));
    return Values{select((row_numbers(lu) > j) & (k >= j), below, lu),
                  select(column_numbers(s[1]) == j, chosen, s[1])};
  });
  return {state[0], state[1]};
}

Factors given_factors(const Value& lu, const Value& pivots) {
  require_matrices({lu});
  const int64_t steps = diagonal_size(lu);
  require(pivots.type == Type{kI32, concat(batch_shape(lu), {steps})}, "the pivots do not suit LU");
  assert_all((pivots >= 1) & (pivots <= lu.size(-2)),
             {DeviceAssert::kRuntimeError,
              "the pivots must be between 1 and LU.size(-2). Pass the result of lu_factor"});
  return {lu, unsqueeze(pivots, row_dim(lu)) - 1};
}

// For each row of L U the row of A that it equals, or with `inverse` the other way round.
Value row_order(const Factors& factors, bool inverse = false) {
  const Value& lu = factors.lu;
  const int64_t steps = lu.numel() == 0 ? 0 : diagonal_size(lu);
  const Value unchanged = broadcast(row_numbers(lu), resized(lu, lu.size(-2), 1));
  return counted_loop(steps, {unchanged}, [&](const Value& step, const Values& s) {
    const Value j = inverse ? steps - 1 - step : step;
    return Values{swap_rows(s[0], j, column(factors.swaps, j))};
  })[0];
}

Value permutation_matrix(const Factors& factors) {
  return convert(row_numbers(factors.lu) == transposed(row_order(factors)), factors.lu.dtype());
}

Value lower_factor(const Value& lu) {
  const Value l = top_left(lu, lu.size(-2), diagonal_size(lu));
  return select(row_numbers(l) == column_numbers(l), 1, lower_triangle(l));
}

Value upper_factor(const Value& lu) {
  return upper_triangle(top_left(lu, diagonal_size(lu), lu.size(-1)));
}

// The x for which A x = b if `left`, and else x A = b. A^H may stand for A.
Value solve(const Factors& factors, const Value& b, bool left = true, bool use_adjoint = false) {
  if (!left) return adjoint(solve(factors, adjoint(b), /*left=*/true, !use_adjoint));
  require_matrices({factors.lu, b});
  const Value order = row_order(factors, use_adjoint);
  if (use_adjoint) {
    const Value both = adjoint(factors.lu);
    const Value y = solve_triangular(both, b, {});
    return take_rows(solve_triangular(both, y, {.upper = true, .unit_diagonal = true}), order);
  }
  const Value permuted = take_rows(broadcast_batch(b, factors.lu), order);
  const Value y = solve_triangular(factors.lu, permuted, {.unit_diagonal = true});
  return solve_triangular(factors.lu, y, {.upper = true});
}

void require_pivoting(bool pivot) { require(pivot, "the CPU has no LU without pivoting"); }
void require_no_check(bool check) { require(!check, "check_errors=True raises at the call"); }

LOWER("linalg_lu_factor_ex")(Value a, bool pivot, bool check_errors) {
  require_pivoting(pivot);
  require_no_check(check_errors);
  const Factors factors = factor(a);
  return Values{factors.lu, factors.pivots(), factors.info()};
};

LOWER("linalg_lu")(Value a, bool pivot) {
  require_pivoting(pivot);
  const Factors factors = factor(a);
  return Values{permutation_matrix(factors), lower_factor(factors.lu), upper_factor(factors.lu)};
};

LOWER("lu_unpack")(Value lu, Value pivots, bool unpack_data, bool unpack_pivots) {
  require_matrices({lu});
  const Value nothing = full({0}, 0, lu.dtype());
  return Values{unpack_pivots ? permutation_matrix(given_factors(lu, pivots)) : nothing,
                unpack_data ? lower_factor(lu) : nothing, unpack_data ? upper_factor(lu) : nothing};
};

LOWER("linalg_lu_solve")(Value lu, Value pivots, Value b, bool left, bool use_adjoint) {
  return solve(given_factors(lu, pivots), b, left, use_adjoint);
};

LOWER("_linalg_solve_ex")(Value a, Value b, bool left, bool check_errors) {
  require_no_check(check_errors);
  const Factors factors = factor(a);
  const bool vectors = b.rank() == 1 || b.shape() == concat(batch_shape(a), {a.size(-2)});
  if (vectors) b = unsqueeze(b, b.rank());
  return Values{solve(factors, b, left), factors.lu, factors.pivots(), factors.info()};
};

LOWER("linalg_inv_ex")(Value a, bool check_errors) {
  require_no_check(check_errors);
  const Factors factors = factor(a);
  return Values{solve(factors, identity(a.shape(), a.dtype())), factors.info()};
};

bool first_argument_is_contiguous() {
  const auto& tensor = std::get<Tensor>(Call::current().arguments.at(0));
  int64_t stride = 1;
  for (int64_t dim = tensor.value.rank(); dim-- > 0;) {
    if (tensor.value.size(dim) > 1 && tensor.strides[dim] != stride) return false;
    stride *= tensor.value.size(dim);
  }
  return true;
}

// PyTorch factors the transpose where that saves it a copy, and its derivatives count on that.
Factors factor_for_determinant(const Value& a) {
  require_matrices({a});
  return factor(is_float(a.dtype()) && first_argument_is_contiguous() ? transposed(a) : a);
}

// The product of a row of numbers, times the determinant of P.
Value signed_product(const Factors& factors, const Value& numbers) {
  const Value kept = factors.swaps == column_numbers(numbers);
  return prod(select(kept, numbers, -numbers), {row_dim(numbers), column_dim(numbers)});
}

LOWER("_linalg_det")(Value a) {
  const Factors factors = factor_for_determinant(a);
  return Values{signed_product(factors, diagonal(factors.lu)), factors.lu, factors.pivots()};
};

LOWER("_linalg_slogdet")(Value a) {
  const Factors factors = factor_for_determinant(a);
  const Value u = diagonal(factors.lu);
  return Values{signed_product(factors, signum(u)), sum(log(abs(u)), {column_dim(u)}), factors.lu,
                factors.pivots()};
};

}  // namespace
}  // namespace podling::ops
