#include "passes/batching.h"

#include "hlo/ops/ops.h"
#include "passes/rewriter.h"

namespace podling::passes {
namespace {

Ints after_first(Ints dims) {
  for (int64_t& dim : dims) ++dim;
  return dims;
}

// The dimensions that those of a broadcast's operand become. Any will do for one of size 1.
Ints broadcast_dims(const Instruction& it) {
  Ints dims = it.operation->rule.operands[0];
  for (int64_t& dim : dims) {
    if (dim == Rule::kWhole) dim = other_dims(it.results[0].rank(), dims).front();
  }
  return dims;
}

// A value that is a stack already stays as it is.
Value as_stack(const Value& x, const Type& row, int64_t count) {
  return broadcast(x, stacked(row, count).shape);
}

// The instruction's results where some of its operands are stacks. Empty if it cannot take those.
Values batch(const Instruction& it, Values operands, int64_t count) {
  const Type result = stacked(it.results.at(0).type, count);
  const Rule& rule = it.operation->rule;
  switch (it.form()) {
    case Form::kElementwise:
      for (size_t i = 0; i < operands.size(); ++i) {
        operands[i] = as_stack(operands[i], it.operands[i].type, count);
      }
      return Builder::current().copy(it, operands, {result});
    case Form::kReshape:
      return {reshape(operands[0], result.shape)};
    case Form::kTranspose:
      return {transpose(operands[0], concat({0}, after_first(rule.results[0])))};
    case Form::kBroadcast:
      return {broadcast_in_dim(operands[0], result.shape,
                               concat({0}, after_first(broadcast_dims(it))))};
    case Form::kReduce:
    case Form::kSum:
      for (size_t i = 0; i < operands.size(); ++i) {
        const Type& row = it.operands[i].type;
        if (i < it.results.size()) {
          operands[i] = as_stack(operands[i], row, count);
        } else if (operands[i].type != row) {
          return {};  // all rows must start from one value
        }
      }
      return reduce_like(it, operands,
                         after_first(other_dims(it.operands[0].rank(), rule.results[0])));
    default:
      return {};
  }
}

}  // namespace

std::optional<Fragment> batched(const Fragment& fragment, const std::vector<bool>& is_stack,
                                int64_t count) {
  if (!fragment.checks.empty() || fragment.communicates || !fragment.callees.empty()) {
    return std::nullopt;
  }
  Builder builder;
  Values values(fragment.id_count);  // by the fragment's ids
  for (size_t id = 0; id < is_stack.size(); ++id) {
    const Type& type = fragment.parameters[id];
    values[id] = builder.parameter(is_stack[id] ? stacked(type, count) : type);
  }
  for (const Instruction& it : fragment.instructions) {
    Values operands = it.operands;
    for (Value& x : operands) x = values[x.id];
    const bool takes_stack = types_of(operands) != types_of(it.operands);
    const Values made =
        takes_stack ? batch(it, operands, count) : builder.copy(it, operands, types_of(it.results));
    if (made.empty()) return std::nullopt;
    for (size_t i = 0; i < made.size(); ++i) values[it.results[i].id] = made[i];
  }
  Values results;
  for (const int32_t id : fragment.result_ids) {
    results.push_back(as_stack(values[id], fragment.results[results.size()], count));
  }
  return builder.finish(results);
}

}  // namespace podling::passes
