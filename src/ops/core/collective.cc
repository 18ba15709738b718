// The ops behind torch_xla's collectives and its barrier. aten/dispatch/registration.cc declares
// them.
#include "hlo/ops/collective.h"

#include <algorithm>

#include "ops/core/lowering.h"

namespace podling::ops {
namespace {

Combine reduction(const std::string& name) {
  if (name == "sum") return std::plus<>();
  if (name == "mul") return std::multiplies<>();
  if (name == "and") return std::bit_and<>();
  if (name == "or") return std::bit_or<>();
  if (name == "xor") return std::bit_xor<>();
  if (name == "min") return minimum;
  require(name == "max", "the reduction must be sum, mul, and, or, xor, min or max");
  return maximum;
}

// XLA's collectives reduce only by sum, product, min and max. Others are gathered and folded.
bool is_bitwise(const std::string& op) { return op == "and" || op == "or" || op == "xor"; }

Value fold(const Value& stacked, const std::string& op) {
  const Value zero = scalar(0, stacked.dtype());
  return reduce(stacked, op == "and" ? ~zero : zero, {0}, false, reduction(op));
}

Values bitwise_all_reduce(Values xs, const std::string& op, const Groups& groups) {
  Values rows;
  for (const Value& x : xs) rows.push_back(reshape(x, {1, x.numel()}));
  const Value all = fold(all_gather(concatenate(rows, 1), 0, groups), op);
  int64_t start = 0;
  for (Value& x : xs) {
    x = reshape(slice_in_dim(all, 0, start, start + x.numel()), x.shape());
    start += x.numel();
  }
  return xs;
}

bool alone(const Groups& groups) {
  return std::ranges::all_of(groups.members, [](const Ints& group) { return group.size() == 1; });
}

// What travels is what is held, which under XLA_USE_BF16 may be narrower.
Value held(const Value& x) { return Builder::current().before_widening(x); }

Value scaled(const Value& x, const std::optional<Scalar>& scale) {
  if (!scale) return x;
  const DType dtype = is_inexact(x.dtype()) ? math_dtype(x.dtype()) : kF32;
  return convert(x, dtype) * scale->as(dtype);
}

// Applies `exchange` to all that have elements at once.
Values together(const Values& xs, const std::function<Values(const Values&)>& exchange) {
  Values sent;
  std::ranges::copy_if(xs, std::back_inserter(sent), &Value::numel);
  if (sent.empty()) return xs;
  const auto as_first = [&](const Value& x) { return held(x).dtype() == held(sent[0]).dtype(); };
  if (std::ranges::all_of(sent, as_first)) std::ranges::transform(sent, sent.begin(), held);
  const Values received = exchange(sent);
  Values results = xs;
  auto next = received.begin();
  for (Value& x : results) {
    if (x.numel() > 0) x = convert(*next++, x.dtype());
  }
  return results;
}

LOWER("all_reduce", kWithoutMeta)(Values xs, std::string op, std::optional<Scalar> scale,
                                  std::vector<Ints> members, bool independent) {
  const Groups groups{members, independent};
  const Combine combine = reduction(op);
  return together(xs, [&](const Values& sent) {
    Values sums = alone(groups)    ? sent
                  : is_bitwise(op) ? bitwise_all_reduce(sent, op, groups)
                                   : all_reduce(sent, groups, combine);
    for (Value& sum : sums) sum = scaled(sum, scale);
    return sums;
  });
};

// A sum in which only the roots take part. -0.0 is the identity that keeps the sign of a zero.
LOWER("broadcast", kWithoutMeta)(Values xs, Ints roots, std::vector<Ints> members,
                                 bool independent) {
  const Groups groups{members, independent};
  if (alone(groups)) return xs;
  const Value is_root = max(literal(roots, kU32) == replica_id(), {0});
  return together(xs, [&](Values sent) {
    for (Value& x : sent)
      x = is_float(x.dtype()) ? select(is_root, x, -0.0) : select(is_root, x, 0);
    return all_reduce(sent, groups, std::plus<>());
  });
};

LOWER("all_gather", kWithoutMeta)(Value x, Dim dim, std::vector<Ints> members, bool independent) {
  const Groups groups{members, independent};
  return alone(groups) ? x : convert(all_gather(held(x), dim, groups), x.dtype());
};

LOWER("reduce_scatter", kWithoutMeta)(Value x, std::string op, std::optional<Scalar> scale, Dim dim,
                                      std::vector<Ints> members, bool independent) {
  const Groups groups{members, independent};
  const Combine combine = reduction(op);
  const Value part = alone(groups)    ? x
                     : is_bitwise(op) ? fold(all_to_all(unsqueeze(x, 0), dim + 1, 0, groups), op)
                                      : reduce_scatter(held(x), dim, groups, combine);
  return convert(scaled(part, scale), x.dtype());
};

LOWER("all_to_all", kWithoutMeta)(Value x, Dim split_dim, Dim concat_dim, std::vector<Ints> members,
                                  bool independent) {
  const Groups groups{members, independent};
  return alone(groups) ? x : convert(all_to_all(held(x), split_dim, concat_dim, groups), x.dtype());
};

LOWER("collective_permute", kWithoutMeta)(Value x, std::vector<Ints> pairs) {
  return convert(collective_permute(held(x), pairs), x.dtype());
};

LOWER("optimization_barrier", kWithoutMeta)(Values xs) {
  return together(xs, optimization_barrier);
};

}  // namespace
}  // namespace podling::ops
