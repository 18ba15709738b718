#include "hlo/ops/collective.h"

#include <algorithm>

#include "hlo/ir/text.h"

namespace podling::hlo {
namespace {

constexpr const char* kReplicaId = "stablehlo.replica_id";

// Short rows are filled with -1.
std::string table(std::string_view name, std::vector<Ints> rows) {
  size_t width = 0;
  for (const Ints& row : rows) width = std::max(width, row.size());
  for (Ints& row : rows) row.resize(width, -1);
  return format("{} = dense<[{}]> : tensor<{}x{}xi64>", name,
                join(rows, [](const Ints& row) { return to_string(row); }), rows.size(), width);
}

int64_t group_size(const Groups& groups) {
  for (const Ints& group : groups.members) {
    require(group.size() == groups.members[0].size(), "the groups must have one size");
  }
  return std::ssize(groups.members.at(0));
}

Ints split(Ints shape, int64_t dim, int64_t parts) {
  require(shape.at(dim) % parts == 0, "dimension {} of {} does not divide among {} replicas", dim,
          to_string(shape), parts);
  shape[dim] /= parts;
  return shape;
}

std::string table(const Groups& groups) { return table("replica_groups", groups.members); }

// The groups come last among its attributes. Ops are told apart by their text, so it shows all.
Operation collective(std::string name, std::string attributes, const Groups& groups) {
  if (groups.are_independent)
    attributes += R"(mhlo.frontend_attributes = {podling_groups = "independent"}, )";
  return {.name = std::move(name),
          .attributes = attributes + table(groups),
          .detail = groups,
          .communicates = true};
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

Value& first_with_elements(std::span<Value> values) {
  const auto found = std::ranges::find_if(values, &Value::numel);
  return found == values.end() ? values[0] : *found;
}

}  // namespace

Values all_reduce(const Values& xs, const Groups& groups, const Combine& combine) {
  Values vectors;
  for (const Value& x : xs) {
    require(x.dtype() == xs[0].dtype(), "all_reduce: the operands differ in dtype");
    vectors.push_back(flat(x));
  }
  Values results = Builder::current().emit(collective("stablehlo.all_reduce", "", groups), vectors,
                                           types_of(vectors), {combiner(xs.at(0), combine)});
  for (size_t i = 0; i < xs.size(); ++i) results[i] = shaped(results[i], xs[i].shape());
  return results;
}

Value all_gather(const Value& x, int64_t dim, const Groups& groups) {
  const int64_t count = group_size(groups);
  return joined(emit(collective("stablehlo.all_gather", "all_gather_dim = 0 : i64, ", groups),
                     {flat(x)}, {x.dtype(), {count * x.numel()}}),
                x.shape(), dim, count);
}

Value reduce_scatter(const Value& x, int64_t dim, const Groups& groups, const Combine& combine) {
  const int64_t count = group_size(groups);
  const Ints shape = split(x.shape(), dim, count);
  const std::string attributes = "scatter_dimension = 0 : i64, ";
  return shaped(Builder::current().emit(collective("stablehlo.reduce_scatter", attributes, groups),
                                        {flat_parts(x, dim, count)},
                                        {{x.dtype(), {product(shape)}}}, {combiner(x, combine)})[0],
                shape);
}

Value all_to_all(const Value& x, int64_t split_dim, int64_t concat_dim, const Groups& groups) {
  const int64_t count = group_size(groups);
  const Ints shape = split(x.shape(), split_dim, count);
  const std::string attributes = format(
      "split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = {} : i64, ", count);
  const Value sent = flat_parts(x, split_dim, count);
  return joined(emit(collective("stablehlo.all_to_all", attributes, groups), {sent}, sent.type),
                shape, concat_dim, count);
}

Value collective_permute(const Value& x, const std::vector<Ints>& pairs) {
  const Value sent = flat(x);
  const Operation permute{.name = "stablehlo.collective_permute",
                          .attributes = table("source_target_pairs", pairs),
                          .communicates = true};
  return shaped(emit(permute, {sent}, sent.type), x.shape());
}

Value replica_id() { return emit({kReplicaId}, {}, {kU32, {}}); }

Values copy_among(const Instruction& instruction, const Values& operands, const Ints& replicas) {
  const Operation& operation = *instruction.operation;
  if (operation.name == kReplicaId) {
    const Value is_own = literal(range(std::ssize(replicas)), kU32) == replica_id();
    return Values{max(select(is_own, literal(replicas, kU32), 0), {0})};
  }
  const auto* all = instruction.detail<Groups>();
  if (all == nullptr || !all->are_independent) {
    return Builder::current().copy(instruction, operands, types_of(instruction.results));
  }
  Groups groups;
  for (Ints group : all->members) {
    if (!std::ranges::binary_search(replicas, group[0])) continue;
    for (int64_t& it : group) it = std::ranges::lower_bound(replicas, it) - replicas.begin();
    groups.members.push_back(std::move(group));
  }
  const size_t length = operation.attributes.size() - table(*all).size();
  Instruction renumbered = instruction;
  renumbered.operation = std::make_shared<const Operation>(
      collective(operation.name, operation.attributes.substr(0, length), groups));
  return Builder::current().copy(renumbered, operands, types_of(instruction.results));
}

// XLA would drop a choice between two zeros, and with it the order.
void wait_for_token(const Value& token, std::span<Value> operands) {
  Value& x = first_with_elements(operands);
  x = select(token, x, convert(token, x.dtype()));
}

Value token_of(std::span<Value> results) {
  const Value& x = first_with_elements(results);
  const Value first = slice(x, Ints(x.shape().size(), 0), Ints(x.shape().size(), 1));
  const Value number = convert(reshape(first, {}), kF32);
  return is_nan(number) | (number >= lowest(kF32));
}

}  // namespace podling::hlo
