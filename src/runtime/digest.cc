// FIPS 180-4. PyTorch ships only SHA-1, and OpenSSL would be one more thing to install.
#include "runtime/digest.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "hlo/error.h"

namespace podling::runtime {
namespace {

using std::rotr;
using State = std::array<uint32_t, 8>;
constexpr size_t kBlockBytes = 64;

// The standard's constants are the first 32 bits after the point in roots of the first primes.
template <size_t kCount>
std::array<uint32_t, kCount> fractions_of_roots(int degree) {
  std::array<uint32_t, kCount> fractions{};
  for (size_t found = 0, number = 2; found < kCount; ++number) {
    size_t divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor < number) continue;
    const double root = std::pow(static_cast<double>(number), 1.0 / degree);
    fractions[found++] = static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
  }
  return fractions;
}

void absorb(State& state, const char* block) {
  static const auto kRounds = fractions_of_roots<64>(3);
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < kBlockBytes; ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  }
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t early = words[i - 15];
    const uint32_t late = words[i - 2];
    words[i] = words[i - 16] + (rotr(early, 7) ^ rotr(early, 18) ^ early >> 3) + words[i - 7] +
               (rotr(late, 17) ^ rotr(late, 19) ^ late >> 10);
  }
  State next = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const uint32_t chosen =
        h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) + kRounds[i] + words[i];
    const uint32_t majority =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {chosen + majority, a, b, c, d + chosen, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

}  // namespace

std::string sha256(std::initializer_list<std::string_view> parts) {
  State state = fractions_of_roots<8>(2);
  std::string block;
  uint64_t bits = 0;
  const auto add = [&](std::string_view bytes) {
    while (!bytes.empty()) {
      const size_t count = std::min(kBlockBytes - block.size(), bytes.size());
      block += bytes.substr(0, count);
      bytes.remove_prefix(count);
      if (block.size() < kBlockBytes) break;
      absorb(state, block.data());
      block.clear();
    }
  };
  for (const std::string_view part : parts) {
    add(part);
    bits += 8 * part.size();
  }
  std::string padding = "\x80";
  while ((block.size() + padding.size() + sizeof bits) % kBlockBytes != 0) padding += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) padding += static_cast<char>(bits >> shift);
  add(padding);

  std::string digits;
  for (const uint32_t word : state) digits += hlo::format("{:08x}", word);
  return digits;
}

}  // namespace podling::runtime
