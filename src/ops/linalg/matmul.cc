// Matrix products.
#include "ops/core/backend.h"

namespace podling::ops {
namespace {

// Contracts a's last dimension with b's first after the batch.
Value contract(const Value& a, const Value& b) {
  const Ints batch = range(a.rank() - 2);
  const auto portable = [&] {
    return dot(a, b, {{a.rank() - 1}, {std::ssize(batch)}, batch, batch}, product_precision());
  };
  if (a.rank() != 2 || b.rank() != 2) return portable();
  return own_or_portable([&] { return backend().matrix_product(a, b); }, portable);
}

// The same, in the dtype that the platform prefers if `may_round`.
Value multiply(Wide a, Wide b, bool may_round = true) {
  require(a.narrow == b.narrow, "the operands' dtypes differ");
  // An outer product sums nothing, and is how positions become angles.
  if (a.rank() > 1 && a.size(-1) > 1) {
    a = factor(a);
    b = factor(b);
  }
  if (!may_round) return contract(a, b);
  return contract(backend().product_operand(a), backend().product_operand(b));
}

// beta * x + alpha * product. With a beta of 0, x is ignored even where it is NaN.
Value accumulate(const Wide& x, const Wide& like, Value product, const Scalar& beta,
                 const Scalar& alpha) {
  require(x.narrow == like.narrow, "the operands' dtypes differ");
  if (Call& call = Call::current(); call.is_narrow_product && x.rank() > 1) {
    call.is_narrow_product = false;  // x is no bias, but a mask or a running sum
    product = convert(product, x.dtype());
  }
  const Value addend =
      broadcast(product.dtype() == x.dtype() ? Value(x) : narrowed(factor(x)), product.shape());
  if (!alpha.is(1)) product = alpha.as(x.dtype()) * product;
  if (beta.is(1)) return product + addend;
  const Value factor = beta.as(x.dtype());
  return product + select(factor == 0, 0, factor * addend);
}

LOWER("mm mv bmm dot", kContiguous)(Wide a, Wide b) { return multiply(a, b); };
LOWER("vdot")(Wide a, Wide b) { return multiply({conj(a), a.narrow}, b); };

// A bias is added to a rounded product, which a GPU does in the product's own kernel.
LOWER("addmm addmv baddbmm", kContiguous)(Wide x, Wide a, Wide b, Scalar beta, Scalar alpha) {
  return accumulate(x, a, multiply(a, b, /*may_round=*/beta.is(1) && alpha.is(1)), beta, alpha);
};

LOWER("addr")(Value x, Value a, Value b, Scalar beta, Scalar alpha) {
  const auto promoted = [](const Value& value) { return widened(convert(value, result_dtype())); };
  const Value outer = unsqueeze(promoted(a), 1) * promoted(b);
  return accumulate(promoted(x), promoted(x), outer, beta, alpha);
};

LOWER("addbmm", kContiguous)(Wide x, Wide a, Wide b, Scalar beta, Scalar alpha) {
  return accumulate(x, a, sum(multiply(a, b, /*may_round=*/false), {0}), beta, alpha);
};

}  // namespace
}  // namespace podling::ops
