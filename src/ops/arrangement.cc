// Ops that only move elements.
#include <algorithm>

#include "ops/lowering.h"

namespace podling::ops {
namespace {

LOWER("cat")(Values tensors, int64_t dim) {
  // A tensor of shape [0] may stand among tensors of any rank.
  std::erase_if(tensors, [](const Value& x) { return x.shape() == Ints{0}; });
  if (tensors.empty()) return full({0}, 0, result_dtype());
  for (Value& x : tensors) x = convert(x, result_dtype());
  return concatenate(tensors, dim < 0 ? dim + tensors[0].rank() : dim);
};

LOWER("flip")(Value x, std::vector<Dim> dims) {
  return x.rank() == 0 ? x : reverse(x, {dims.begin(), dims.end()});
};

LOWER("constant_pad_nd")(Value x, Ints padding, Scalar value) {
  require(padding.size() % 2 == 0 && std::ssize(padding) <= 2 * x.rank(), "bad padding");
  Ints low(x.rank());
  Ints high(x.rank());
  for (size_t i = 0; i < padding.size() / 2; ++i) {
    low[low.size() - 1 - i] = padding[2 * i];
    high[high.size() - 1 - i] = padding[2 * i + 1];
  }
  return pad(x, value.as(x.dtype()), low, high);
};

// Column minus row, for each element of a batch of matrices.
Value diagonal_of(const Value& x) {
  return iota(x.shape(), x.rank() - 1, kI32) - iota(x.shape(), x.rank() - 2, kI32);
}

int64_t within(const Value& x, int64_t diagonal) {
  return std::clamp(diagonal, -x.size(-2), x.size(-1));
}

LOWER("tril")(Value x, int64_t k) { return select(diagonal_of(x) <= within(x, k), x, 0); };
LOWER("triu")(Value x, int64_t k) { return select(diagonal_of(x) >= within(x, k), x, 0); };

}  // namespace
}  // namespace podling::ops
