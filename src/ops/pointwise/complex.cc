// Building complex numbers and taking them apart.
#include <numbers>

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

POINTWISE("complex")(Wide re, Wide im) { return complex(re, im); };

POINTWISE("polar")(Wide radius, Wide angle) {
  return complex(radius * cos(angle), radius * sin(angle));
};

POINTWISE("angle")(Value x) {
  if (is_complex(x.dtype())) return atan2(imag(x), real(x));
  return select(x < 0, std::numbers::pi, select(is_nan(x), x, 0));
};

// The public op is a composite, so its out= form has no functional lowering to derive from.
POINTWISE("_conj_physical conj_physical")(Value x) { return conj(x); };

}  // namespace
}  // namespace podling::ops
