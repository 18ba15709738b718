#include "hlo/ops/collective.h"

#include <algorithm>

#include "hlo/ir/text.h"

namespace podling::hlo {
namespace {

// Short rows are filled with -1.
std::string table(std::string_view name, std::vector<Ints> rows) {
  size_t width = 0;
  for (const Ints& row : rows) width = std::max(width, row.size());
  for (Ints& row : rows) row.resize(width, -1);
  return format("{} = dense<[{}]> : tensor<{}x{}xi64>", name,
                join(rows, [](const Ints& row) { return to_string(row); }), rows.size(), width);
}

int64_t group_size(const Groups& groups) {
  for (const Ints& group : groups) {
    require(group.size() == groups[0].size(), "the groups must have one size");
  }
  return std::ssize(groups.at(0));
}

Ints split(Ints shape, int64_t dim, int64_t parts) {
  require(shape.at(dim) % parts == 0, "dimension {} of {} does not divide among {} replicas", dim,
          to_string(shape), parts);
  shape[dim] /= parts;
  return shape;
}

Operation collective(std::string name, std::string attributes) {
  return {.name = std::move(name), .attributes = std::move(attributes), .communicates = true};
}

Region reducer(const Value& like, const Combine& combine) {
  return combiner({like},
                  [&](const Values& a, const Values& b) { return Values{combine(a[0], b[0])}; });
}

// Each replica compiles its own program. Where they differ, XLA may lay an operand out differently
// in each, and would then combine the wrong elements. StableHLO cannot constrain that layout, but
// a vector has only one. The barriers keep XLA from moving the reshapes across the collective.
Value flat(const Value& x) { return optimization_barrier({reshape(x, {x.numel()})})[0]; }

Value shaped(const Value& vector, const Ints& shape) {
  return reshape(optimization_barrier({vector})[0], shape);
}

// Each replica's part of a dimension, one after another.
Value flat_parts(const Value& x, int64_t dim, int64_t count) {
  const Ints before(x.shape().begin(), x.shape().begin() + dim);
  const int64_t rest = x.numel() / std::max<int64_t>(product(before) * count, 1);
  return flat(transpose(reshape(x, {product(before), count, rest}), {1, 0, 2}));
}

// The inverse, for parts of that shape.
Value joined(const Value& vector, Ints shape, int64_t dim, int64_t count) {
  const int64_t before = product(Ints(shape.begin(), shape.begin() + dim));
  const int64_t rest = product(Ints(shape.begin() + dim, shape.end()));
  shape.at(dim) *= count;
  return reshape(transpose(shaped(vector, {count, before, rest}), {1, 0, 2}), shape);
}

}  // namespace

Values all_reduce(const Values& xs, const Groups& groups, const Combine& combine) {
  Values vectors;
  for (const Value& x : xs) {
    require(x.dtype() == xs[0].dtype(), "all_reduce: the operands differ in dtype");
    vectors.push_back(flat(x));
  }
  Values results =
      Builder::current().emit(collective("stablehlo.all_reduce", table("replica_groups", groups)),
                              vectors, types_of(vectors), {reducer(xs.at(0), combine)});
  for (size_t i = 0; i < xs.size(); ++i) results[i] = shaped(results[i], xs[i].shape());
  return results;
}

Value all_gather(const Value& x, int64_t dim, const Groups& groups) {
  const int64_t count = group_size(groups);
  const std::string attributes = "all_gather_dim = 0 : i64, " + table("replica_groups", groups);
  return joined(emit(collective("stablehlo.all_gather", attributes), {flat(x)},
                     {x.dtype(), {count * x.numel()}}),
                x.shape(), dim, count);
}

Value reduce_scatter(const Value& x, int64_t dim, const Groups& groups, const Combine& combine) {
  const int64_t count = group_size(groups);
  const Ints shape = split(x.shape(), dim, count);
  const std::string attributes = "scatter_dimension = 0 : i64, " + table("replica_groups", groups);
  return shaped(Builder::current().emit(collective("stablehlo.reduce_scatter", attributes),
                                        {flat_parts(x, dim, count)},
                                        {{x.dtype(), {product(shape)}}}, {reducer(x, combine)})[0],
                shape);
}

Value all_to_all(const Value& x, int64_t split_dim, int64_t concat_dim, const Groups& groups) {
  const int64_t count = group_size(groups);
  const Ints shape = split(x.shape(), split_dim, count);
  const std::string attributes =
      format("split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = {} : i64, {}",
             count, table("replica_groups", groups));
  const Value sent = flat_parts(x, split_dim, count);
  return joined(emit(collective("stablehlo.all_to_all", attributes), {sent}, sent.type), shape,
                concat_dim, count);
}

Value collective_permute(const Value& x, const std::vector<Ints>& pairs) {
  const Value sent = flat(x);
  return shaped(
      emit(collective("stablehlo.collective_permute", table("source_target_pairs", pairs)), {sent},
           sent.type),
      x.shape());
}

Value replica_id() { return emit("stablehlo.replica_id", {}, {kU32, {}}); }

Value token_of(const Value& x) {
  const Value first = slice(x, Ints(x.shape().size(), 0), Ints(x.shape().size(), 1));
  const Value number = convert(reshape(first, {}), kF32);
  return is_nan(number) | (number >= lowest(kF32));
}

}  // namespace podling::hlo
