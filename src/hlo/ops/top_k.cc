#include "hlo/ops/top_k.h"

namespace podling::hlo {

Value top_k(const Value& x, int64_t k) {
  require(x.rank() > 0 && k >= 0 && k <= x.size(-1), "cannot take the top {} of {}", k,
          to_string(x.shape()));
  Ints shape = x.shape();
  shape.back() = k;
  return Builder::current().emit("chlo.top_k", {x}, {{x.dtype(), shape}, {kI32, shape}},
                                 format("k = {} : i64", k))[1];
}

}  // namespace podling::hlo
