#include "ops/random/threefry.h"

#include <array>
#include <cmath>
#include <numbers>

namespace podling::ops {
namespace {

// A random integer below 2^bits, as a float.
Value to_integer(const Words& words, int bits, DType dtype) {
  const auto& [high, low] = words;
  if (bits <= 31) return convert(bitcast(high >> (32 - bits), kI32), dtype);
  return convert(high >> (64 - bits), dtype) * 0x1p32 + convert(low, dtype);
}

}  // namespace

Words threefry(const Value& key0, const Value& key1, Value x0, Value x1) {
  constexpr std::array kRotations = {13, 15, 26, 6, 17, 29, 16, 24};
  const std::array keys = {key0, key1, key0 ^ key1 ^ 0x1BD11BDA};
  x0 = x0 + keys[0];
  x1 = x1 + keys[1];
  for (size_t round = 0; round < 20; ++round) {
    const int rotation = kRotations[round % kRotations.size()];
    x0 = x0 + x1;
    x1 = ((x1 << rotation) | (x1 >> (32 - rotation))) ^ x0;
    if (round % 4 == 3) {
      const size_t injection = round / 4 + 1;
      x0 = x0 + keys[injection % 3];
      x1 = x1 + (keys[(injection + 1) % 3] + injection);
    }
  }
  return {x0, x1};
}

Words random_words(const Ints& shape) {
  require(product(shape) <= int64_t{1} << 32, "one draw has at most 2^32 elements");
  Value position = full(shape, 0, kU32);
  for (int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    position = position * shape[dim] + iota(shape, dim, kU32);
  }
  const Values state = Call::current().next_random_state();
  return threefry(state[0], state[1], state[2], position);
}

Value to_uniform(const Words& words, DType dtype) {
  const int bits = significand_bits(dtype);
  return to_integer(words, bits, math_dtype(dtype)) * std::ldexp(1.0, -bits);
}

Value to_normal(const Words& words, DType dtype) {
  const DType math = math_dtype(dtype);
  const int bits = significand_bits(math) - 1;
  // Odd multiples of 2^-bits: symmetric, and never at the poles of erf_inv.
  const Value uniform = (to_integer(words, bits, math) * 2 + 1) * std::ldexp(1.0, -bits) - 1;
  return erf_inv(uniform) * std::numbers::sqrt2;
}

Value to_exponential(const Words& words, DType dtype) {
  const DType math = math_dtype(dtype);
  const double below_one = 1 - std::ldexp(1.0, -significand_bits(math));
  // All 64 bits count near 0, where races between many exponentials are decided.
  const Value uniform =
      convert(words.first, math) * 0x1p-32 + (convert(words.second, math) + 0.5) * 0x1p-64;
  return -log1p(-minimum(uniform, below_one));
}

int significand_bits(DType dtype) {
  require(dtype >= kF16 && dtype <= kF64, "cannot draw numbers of type {}", name(dtype));
  return std::array{11, 8, 24, 53}[static_cast<size_t>(dtype) - static_cast<size_t>(kF16)];
}

}  // namespace podling::ops
