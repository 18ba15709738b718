#include "ops/core/backend.h"

#include <array>

namespace podling::ops {
namespace {

constinit std::array<const Backend*, static_cast<size_t>(Platform::kOther) + 1> backends{};

[[noreturn]] void has_none() { decline("the platform has no lowering of its own"); }

}  // namespace

bool Backend::add(Platform platform, const Backend* backend) {
  backends[static_cast<size_t>(platform)] = backend;
  return true;
}

const Backend& Backend::of(const Target& target) {
  static const Backend& portable = *new Backend();
  const Backend* own = backends[static_cast<size_t>(target.platform)];
  return own != nullptr ? *own : portable;
}

Value Backend::matrix_product(const Value&, const Value&) const { has_none(); }
Value Backend::convolution(const ConvolutionCall&, const Value&, const Value&) const { has_none(); }
Value Backend::float8_product(const Value&, const Value&) const { has_none(); }
Values Backend::attention(const AttentionCall&, const Target&) const { has_none(); }
Value Backend::grouped_product(const Value&, const Value&, bool, const Value&) const { has_none(); }
Value Backend::grouped_outer_product(const Value&, const Value&, const Value&) const { has_none(); }

}  // namespace podling::ops
