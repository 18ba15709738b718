// Householder's QR factorization. As in LAPACK, reflector j is I - tau[j] v v^H, where v is 1 in
// row j and is stored below the diagonal of column j.
#include "ops/core/lowering.h"
#include "ops/linalg/matrix.h"
#include "ops/pointwise/floating.h"

namespace podling::ops {
namespace {

using namespace matrix;  // NOLINT(google-build-using-namespace)

struct Reflectors {
  Value packed;
  Value tau;  // a row
};

Value reflect(const Value& c, const Value& stored, const Value& j, const Value& tau) {
  const Value i = row_numbers(stored);
  const Value v = select(i == j, 1, stored);
  const Value projection = sum(select(i >= j, conj(v) * c, 0), {row_dim(c)}, kKeepDim);
  return select(i >= j, c - v * (tau * projection), c);
}

// Scaled, so that the squares neither overflow nor vanish.
Value column_norm(const Value& x) {
  const Value largest = max(abs(x), {row_dim(x)}, kKeepDim);
  const Value scaled = abs(x) / select(largest == 0, 1, largest);
  return largest * sqrt(sum(scaled * scaled, {row_dim(x)}, kKeepDim));
}

Reflectors factor(const Value& a) {
  require_matrices({a});
  const Value zeros = full(resized(a, 1, diagonal_size(a)), 0, a.dtype());
  if (a.numel() == 0) return {a, zeros};
  const auto step = [](const Value& j, const Values& s) {
    const Value& r = s[0];
    const Value i = row_numbers(r);
    const Value k = column_numbers(r);
    const Value x = select(i >= j, column(r, j), 0);
    const Value head = row(x, j);
    const Value needed = max((i > j) & (x != 0), {row_dim(x)}, kKeepDim) | (imag(head) != 0);
    const Value image = convert(-copy_sign(column_norm(x), real(head)), r.dtype());
    const Value tau = select(needed, (image - head) / image, 0);
    const Value stored = select(i == j, image, x / (head - image));
    const Value next = select(k == j, stored, reflect(r, stored, j, conj(tau)));
    return Values{select(needed & (i >= j) & (k >= j), next, r),
                  select(column_numbers(s[1]) == j, tau, s[1])};
  };
  const Values state = counted_loop(diagonal_size(a), {a, zeros}, step);
  return {state[0], state[1]};
}

Reflectors given_reflectors(const Value& packed, const Value& tau) {
  require(tau.rank() + 1 == packed.rank(), "tau does not suit the reflectors");
  const Value taus = unsqueeze(tau, row_dim(packed));
  require_matrices({packed, taus});
  require(batch_shape(taus) == batch_shape(packed) && tau.size(-1) <= diagonal_size(packed),
          "tau does not suit the reflectors");
  return {packed, taus};
}

// Q c, or Q^H c.
Value multiply(const Reflectors& q, const Value& c, bool use_adjoint = false) {
  require_matrices({q.packed, c});
  const int64_t count = c.numel() == 0 ? 0 : q.tau.size(-1);
  return counted_loop(count, {c}, [&](const Value& step, const Values& s) {
    const Value j = use_adjoint ? step : count - 1 - step;
    const Value tau = column(q.tau, j);
    return Values{reflect(s[0], column(q.packed, j), j, use_adjoint ? conj(tau) : tau)};
  })[0];
}

Value first_columns(const Reflectors& q, int64_t count) {
  return multiply(q, identity(resized(q.packed, q.packed.size(-2), count), q.packed.dtype()));
}

LOWER("geqrf")(Value a) {
  const Reflectors q = factor(a);
  return Values{q.packed, squeeze(q.tau, row_dim(a))};
};

LOWER("linalg_qr")(Value a, std::string mode) {
  const Reflectors q = factor(a);
  const int64_t inner = mode == "complete" ? a.size(-2) : diagonal_size(a);
  return Values{mode == "r" ? full({0}, 0, a.dtype()) : first_columns(q, inner),
                upper_triangle(top_left(q.packed, inner, a.size(-1)))};
};

LOWER("linalg_householder_product")(Value packed, Value tau) {
  return first_columns(given_reflectors(packed, tau), packed.size(-1));
};

LOWER("ormqr")(Value packed, Value tau, Value c, bool left, bool use_adjoint) {
  const Reflectors q = given_reflectors(packed, tau);
  return left ? multiply(q, c, use_adjoint) : adjoint(multiply(q, adjoint(c), !use_adjoint));
};

}  // namespace
}  // namespace podling::ops
