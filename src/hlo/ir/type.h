#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace podling::hlo {

enum class DType : uint8_t {
  kBool,
  kU8,
  kU16,
  kU32,
  kU64,
  kI8,
  kI16,
  kI32,
  kI64,
  kF8E4M3,
  kF8E5M2,
  kF16,
  kBF16,
  kF32,
  kF64,
  kC64,
  kC128,
};
using enum DType;

constexpr bool is_unsigned(DType dtype) { return dtype >= kU8 && dtype <= kU64; }
constexpr bool is_integer(DType dtype) { return dtype >= kU8 && dtype <= kI64; }
constexpr bool is_float(DType dtype) { return dtype >= kF8E4M3 && dtype <= kF64; }
constexpr bool is_complex(DType dtype) { return dtype >= kC64; }
constexpr bool is_inexact(DType dtype) { return dtype >= kF8E4M3; }

// The dtype that arithmetic on `dtype` runs in: narrow floats accumulate in float32.
constexpr DType math_dtype(DType dtype) { return is_float(dtype) && dtype < kF32 ? kF32 : dtype; }

constexpr DType real_dtype(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == kC64 ? kF32 : kF64;
}

int64_t byte_size(DType dtype);
std::string_view name(DType dtype);
// The inverse of that.
DType dtype_named(std::string_view name);

// Sizes of a tensor, or a list of its dimensions.
using Ints = std::vector<int64_t>;

int64_t product(const Ints& sizes);
// 0, 1, ..., count - 1.
Ints range(int64_t count);
// The dimensions below `rank` that are not in `dims`.
Ints other_dims(int64_t rank, const Ints& dims);
// values[i] for each i of `indices`.
Ints pick(const Ints& values, const Ints& indices);
Ints inverse_permutation(const Ints& permutation);
Ints concat(Ints first, const Ints& second);
// With `items` in place of the entry at `position`.
Ints spliced(Ints list, int64_t position, const Ints& items);
Ints broadcast_shapes(const Ints& a, const Ints& b);
// "[2, 3]".
std::string to_string(const Ints& values);

struct Type {
  DType dtype = kF32;
  Ints shape;

  int64_t bytes() const { return product(shape) * byte_size(dtype); }
  bool operator==(const Type&) const = default;
};

// That of `count` such arrays, along a new first dimension.
Type stacked(Type type, int64_t count);
// "tensor<2x3xf32>".
std::string to_string(const Type& type);

}  // namespace podling::hlo
