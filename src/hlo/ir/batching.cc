#include "hlo/ir/batching.h"

#include <algorithm>

#include "hlo/ops/ops.h"

namespace podling::hlo {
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

class Batcher {
 public:
  Batcher(const Fragment& fragment, int64_t count)
      : fragment_(fragment),
        count_(count),
        values_(fragment.id_count),
        is_stack_(fragment.id_count) {}

  std::optional<Fragment> run(const std::vector<bool>& is_stack) {
    for (size_t id = 0; id < is_stack.size(); ++id) {
      const Type& type = fragment_.parameters[id];
      values_[id] = builder_.parameter(is_stack[id] ? stacked(type, count_) : type);
      is_stack_[id] = is_stack[id];
    }
    for (const Instruction& it : fragment_.instructions) {
      const bool takes_stack =
          std::ranges::any_of(it.operands, [&](const Value& x) -> bool { return is_stack_[x.id]; });
      const Values results =
          takes_stack ? batch(it) : builder_.copy(it, operands(it, 0), types_of(it.results));
      if (results.empty()) return std::nullopt;
      for (size_t i = 0; i < results.size(); ++i) {
        values_[it.results[i].id] = results[i];
        is_stack_[it.results[i].id] = takes_stack;
      }
    }
    Values results;
    for (const int32_t id : fragment_.result_ids) results.push_back(stack_of(id));
    return builder_.finish(results);
  }

 private:
  Value stack_of(int32_t id) const {
    const Value& x = values_[id];
    return is_stack_[id] ? x : broadcast(x, stacked(x.type, count_).shape);
  }

  // The first `stacks` of them as stacks.
  Values operands(const Instruction& it, size_t stacks) const {
    Values operands;
    for (const Value& x : it.operands) {
      operands.push_back(operands.size() < stacks ? stack_of(x.id) : values_[x.id]);
    }
    return operands;
  }

  Values batch(const Instruction& it) {
    const Type result = stacked(it.results.at(0).type, count_);
    const Rule& rule = it.operation->rule;
    const Value& first = values_[it.operands[0].id];
    switch (it.form()) {
      case Form::kElementwise:
        return builder_.copy(it, operands(it, it.operands.size()), {result});
      case Form::kReshape:
        return {reshape(first, result.shape)};
      case Form::kTranspose:
        return {transpose(first, concat({0}, after_first(rule.results[0])))};
      case Form::kBroadcast:
        return {
            broadcast_in_dim(first, result.shape, concat({0}, after_first(broadcast_dims(it))))};
      case Form::kReduce:
      case Form::kSum: {
        const size_t arrays = it.results.size();
        for (const Value& x : std::span(it.operands).subspan(arrays)) {
          if (is_stack_[x.id]) return {};
        }
        const Ints dims = other_dims(it.operands[0].rank(), rule.results[0]);
        return reduce_like(it, operands(it, arrays), after_first(dims));
      }
      default:
        return {};
    }
  }

  const Fragment& fragment_;
  int64_t count_;
  Builder builder_;
  Values values_;  // by the fragment's ids
  std::vector<bool> is_stack_;
};

}  // namespace

Type stacked(Type type, int64_t count) {
  type.shape.insert(type.shape.begin(), count);
  return type;
}

std::optional<Fragment> batched(const Fragment& fragment, const std::vector<bool>& is_stack,
                                int64_t count) {
  if (!fragment.checks.empty() || fragment.communicates || !fragment.callees.empty()) {
    return std::nullopt;
  }
  return Batcher(fragment, count).run(is_stack);
}

}  // namespace podling::hlo
