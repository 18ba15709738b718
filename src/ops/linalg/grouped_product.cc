// Products in which each group of rows has a matrix of its own, as in a mixture of experts. Where
// the groups end is known only at run time. Rows after the last group give zeros.
#include <algorithm>

#include "hlo/ir/composite.h"
#include "ops/core/backend.h"
#include "ops/linalg/grouped_tiles.h"

namespace podling::ops {
namespace {

// `rule` says which dimensions a kernel may have split.
Value as_composite(std::string_view name, const Values& operands, const Type& result,
                   const Rule& rule, std::function<Value(const Backend&, const Values&)> by_kernel,
                   std::function<Value(const Values&, const GroupedTiles&)> portable) {
  const Precision precision = product_precision();
  const auto lower = [=](const Values& given, Site& site) {
    const Backend& own = Backend::of(site.target());
    const auto results = site.try_kernel(own.grouped_product_kernel(), "a grouped product", [&] {
      return site.on_each_device(
          rule, given, [&](const Values& parts) { return Values{by_kernel(own, parts)}; });
    });
    if (results) return *results;
    return Values{portable(given, GroupedTiles(given[2], given[0].size(0), own, precision))};
  };
  return composite(name, format("precision = {}", static_cast<int>(precision)), operands, {result},
                   rule, {lower})[0];
}

// [rows, in] and [groups, in, out] give [rows, out].
Value grouped_product(const Value& rows, const Value& weights, bool is_transposed,
                      const Value& sizes) {
  constexpr int64_t kWhole = Rule::kWhole;
  // Transposing twice costs nothing, and leaves the weights as they are stored.
  const Value stored = is_transposed ? transpose(weights, {0, 2, 1}) : weights;
  const Ints columns = is_transposed ? Ints{kWhole, 0, kWhole} : Ints{kWhole, kWhole, 0};
  return as_composite(
      is_transposed ? "grouped_product_transposed" : "grouped_product", {rows, stored, sizes},
      {rows.dtype(), {rows.size(0), weights.size(2)}},
      {{{kWhole, kWhole}, columns, {kWhole}}, {{kWhole, 0}}},
      [=](const Backend& own, const Values& x) {
        const Value product = own.grouped_product(x[0], x[1], is_transposed, x[2]);
        return select(iota({product.size(0), 1}, 0, kI32) < sum(x[2], {0}), product, 0);
      },
      [=](const Values& x, const GroupedTiles& tiles) {
        return tiles.product(x[0], x[1], is_transposed);
      });
}

// [rows, m] and [rows, n] give [groups, m, n].
Value grouped_outer_product(const Value& a, const Value& b, const Value& sizes) {
  constexpr int64_t kWhole = Rule::kWhole;
  return as_composite(
      "grouped_outer_product", {a, b, sizes}, {a.dtype(), {sizes.numel(), a.size(1), b.size(1)}},
      {{{kWhole, 0}, {kWhole, 1}, {kWhole}}, {{kWhole, 0, 1}}},
      [](const Backend& own, const Values& x) {
        return own.grouped_outer_product(x[0], x[1], x[2]);
      },
      [](const Values& x, const GroupedTiles& tiles) { return tiles.outer_product(x[0], x[1]); });
}

Value sizes_of_groups(const Value& ends, int64_t length) {
  const Value sizes = ends - pad(ends, 0, {1}, {-1});
  assert_all(
      (sizes >= 0) & (ends <= length),
      {DeviceAssert::kRuntimeError, format("the offsets must rise from 0 to at most {}", length)});
  return sizes;
}

LOWER("_grouped_mm", kWithoutMeta)
(Value a, Value b, std::optional<Value> ends, std::optional<Value> bias,
 std::optional<DType> dtype) {
  require(a.dtype() == kF32 || a.dtype() == kBF16 || a.dtype() == kF16,
          "expected float32 or a half type");
  require(b.dtype() == a.dtype() && dtype.value_or(a.dtype()) == a.dtype(), "the dtypes differ");
  require(std::min(a.rank(), b.rank()) >= 2 && std::max(a.rank(), b.rank()) <= 3 &&
              a.size(-1) == b.size(-2) && !bias,
          "expected matrices that can be multiplied, and no bias");
  require(ends.has_value() == (a.rank() == 2 || b.rank() == 2),
          "expected offsets for a 2-D operand");
  const int64_t groups = ends ? ends->numel() : a.size(0);
  require((a.rank() == 2 || a.size(0) == groups) && (b.rank() == 2 || b.size(0) == groups),
          "the numbers of groups differ");
  if (!ends) {
    const auto operand = [](const Value& x) { return backend().product_operand(widened(x)); };
    return convert(dot(operand(a), operand(b), {{2}, {1}, {0}, {0}}, product_precision()),
                   a.dtype());
  }
  require(ends->dtype() == kI32 && ends->rank() == 1, "expected a vector of int32 offsets");
  const Ints shape = {a.size(-2), b.size(-1)};
  if (a.numel() == 0 || b.numel() == 0 || groups == 0) {
    return full(a.rank() == b.rank() ? concat({groups}, shape) : shape, 0, a.dtype());
  }
  if (a.rank() == b.rank()) {
    return grouped_outer_product(transpose(a, {1, 0}), b, sizes_of_groups(*ends, b.size(0)));
  }
  if (a.rank() == 2)
    return grouped_product(a, b, is_column_major(b), sizes_of_groups(*ends, a.size(0)));
  return transpose(grouped_product(transpose(b, {1, 0}), transpose(a, {0, 2, 1}),
                                   !is_column_major(a), sizes_of_groups(*ends, b.size(1))),
                   {1, 0});
};

}  // namespace
}  // namespace podling::ops
