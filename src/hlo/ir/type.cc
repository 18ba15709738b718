#include "hlo/ir/type.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "hlo/ir/error.h"
#include "hlo/ir/text.h"

namespace podling::hlo {
namespace {

struct Description {
  std::string_view name;
  int64_t bytes;
};

constexpr std::array<Description, 17> kDescriptions = {{
    {"i1", 1},
    {"ui8", 1},
    {"ui16", 2},
    {"ui32", 4},
    {"ui64", 8},
    {"i8", 1},
    {"i16", 2},
    {"i32", 4},
    {"i64", 8},
    {"f8E4M3FN", 1},
    {"f8E5M2", 1},
    {"f16", 2},
    {"bf16", 2},
    {"f32", 4},
    {"f64", 8},
    {"complex<f32>", 8},
    {"complex<f64>", 16},
}};

}  // namespace

int64_t byte_size(DType dtype) { return kDescriptions[static_cast<size_t>(dtype)].bytes; }

std::string_view name(DType dtype) { return kDescriptions[static_cast<size_t>(dtype)].name; }

DType dtype_named(std::string_view name) {
  const auto* found = std::ranges::find(kDescriptions, name, &Description::name);
  require(found != kDescriptions.end(), "xla tensors cannot have the element type {}", name);
  return static_cast<DType>(found - kDescriptions.begin());
}

int64_t product(const Ints& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

Ints range(int64_t count) {
  Ints result(std::max<int64_t>(count, 0));
  std::iota(result.begin(), result.end(), 0);
  return result;
}

Ints other_dims(int64_t rank, const Ints& dims) {
  Ints result = range(rank);
  std::erase_if(result, [&](int64_t dim) { return std::ranges::count(dims, dim) > 0; });
  return result;
}

Ints pick(const Ints& values, const Ints& indices) {
  Ints result;
  for (const int64_t index : indices) result.push_back(values.at(index));
  return result;
}

Ints inverse_permutation(const Ints& permutation) {
  Ints result(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) result.at(permutation[i]) = i;
  return result;
}

Ints concat(Ints first, const Ints& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Ints spliced(Ints list, int64_t position, const Ints& items) {
  require(position >= 0 && position < std::ssize(list), "there is no dimension {}", position);
  list.insert(list.erase(list.begin() + position), items.begin(), items.end());
  return list;
}

Type stacked(Type type, int64_t count) {
  type.shape.insert(type.shape.begin(), count);
  return type;
}

Ints broadcast_shapes(const Ints& a, const Ints& b) {
  if (a.size() < b.size()) return broadcast_shapes(b, a);
  Ints result = a;
  for (size_t i = 0; i < b.size(); ++i) {
    int64_t& size = result[a.size() - b.size() + i];
    if (size == 1) size = b[i];
    if (size != b[i] && b[i] != 1) {
      fail("the shapes {} and {} do not broadcast", to_string(a), to_string(b));
    }
  }
  return result;
}

std::string to_string(const Ints& values) {
  return "[" + join(values, [](int64_t value) { return std::to_string(value); }) + "]";
}

std::string to_string(const Type& type) {
  std::string text = "tensor<";
  for (const int64_t size : type.shape) text += std::to_string(size) + "x";
  return text.append(name(type.dtype)) + ">";
}

}  // namespace podling::hlo
