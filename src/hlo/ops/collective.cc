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

void split(Ints& shape, int64_t dim, int64_t parts) {
  require(shape.at(dim) % parts == 0, "dimension {} of {} does not divide among {} replicas", dim,
          to_string(shape), parts);
  shape[dim] /= parts;
}

Operation collective(std::string name, std::string attributes) {
  return {.name = std::move(name), .attributes = std::move(attributes), .communicates = true};
}

Region reducer(const Value& like, const Combine& combine) {
  return combiner({like},
                  [&](const Values& a, const Values& b) { return Values{combine(a[0], b[0])}; });
}

}  // namespace

Values all_reduce(const Values& xs, const Groups& groups, const Combine& combine) {
  std::vector<Type> types;
  for (const Value& x : xs) {
    require(x.dtype() == xs[0].dtype(), "all_reduce: the operands differ in dtype");
    types.push_back(x.type);
  }
  return Builder::current().emit(
      collective("stablehlo.all_reduce", table("replica_groups", groups)), xs, types,
      {reducer(xs.at(0), combine)});
}

Value all_gather(const Value& x, int64_t dim, const Groups& groups) {
  Type type = x.type;
  type.shape.at(dim) *= group_size(groups);
  return emit(collective("stablehlo.all_gather", format("all_gather_dim = {} : i64, {}", dim,
                                                        table("replica_groups", groups))),
              {x}, type);
}

Value reduce_scatter(const Value& x, int64_t dim, const Groups& groups, const Combine& combine) {
  Type type = x.type;
  split(type.shape, dim, group_size(groups));
  return Builder::current().emit(
      collective("stablehlo.reduce_scatter",
                 format("scatter_dimension = {} : i64, {}", dim, table("replica_groups", groups))),
      {x}, {type}, {reducer(x, combine)})[0];
}

Value all_to_all(const Value& x, int64_t split_dim, int64_t concat_dim, const Groups& groups) {
  const int64_t count = group_size(groups);
  Type type = x.type;
  split(type.shape, split_dim, count);
  type.shape.at(concat_dim) *= count;
  return emit(collective("stablehlo.all_to_all",
                         format("split_dimension = {} : i64, concat_dimension = {} : i64, "
                                "split_count = {} : i64, {}",
                                split_dim, concat_dim, count, table("replica_groups", groups))),
              {x}, type);
}

Value collective_permute(const Value& x, const std::vector<Ints>& pairs) {
  return emit(collective("stablehlo.collective_permute", table("source_target_pairs", pairs)), {x},
              x.type);
}

Value replica_id() { return emit("stablehlo.replica_id", {}, {kU32, {}}); }

Value token_of(const Value& x) {
  const Value first = slice(x, Ints(x.shape().size(), 0), Ints(x.shape().size(), 1));
  const Value number = convert(reshape(first, {}), kF32);
  return is_nan(number) | (number >= lowest(kF32));
}

}  // namespace podling::hlo
