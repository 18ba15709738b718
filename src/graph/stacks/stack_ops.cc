#include "graph/stacks/stack_ops.h"

#include "graph/cache.h"
#include "hlo/ops/ops.h"
#include "passes/batching.h"

namespace podling::graph {
namespace {

constexpr size_t kMostOps = 1 << 12;

enum Kind : uint8_t { kJoin, kRow, kPick, kCopy, kBatched };

template <typename Make>
OpPtr memoised(const hlo::Ints& key, Make make) {
  static auto& ops = immortal<Cache<hlo::Ints, std::optional<OpPtr>>>(kMostOps);
  return ops.find_or_make(key, make).value_or(nullptr);
}

hlo::Ints key_of(Kind kind, const hlo::Type& type) {
  return hlo::concat({kind, static_cast<int64_t>(type.dtype)}, type.shape);
}

}  // namespace

hlo::ShardingPtr of_stack(hlo::ShardingPtr row) {
  if (row == nullptr) return nullptr;
  hlo::Sharding stack = *row;
  stack.axes.emplace(stack.axes.begin());
  return hlo::intern(std::move(stack));
}

hlo::ShardingPtr of_row(hlo::ShardingPtr stack) {
  if (stack == nullptr) return nullptr;
  return hlo::intern({stack->mesh, {stack->axes.begin() + 1, stack->axes.end()}});
}

OpPtr join_op(const hlo::Type& row, int64_t count) {
  return memoised(key_of(kJoin, stacked(row, count)), [&] {
    return make_op(std::vector(count, row), [](hlo::Values rows) {
      for (hlo::Value& x : rows) x = unsqueeze(x, 0);
      return concatenate(rows, 0);
    });
  });
}

OpPtr row_op(const hlo::Type& stack) {
  return memoised(key_of(kRow, stack), [&] {
    return make_op({stack, {hlo::kI32, {}}}, [](const hlo::Values& x) {
      return squeeze(dynamic_slice_in_dim(x[0], 0, x[1], 1), 0);
    });
  });
}

OpPtr pick_op(const std::vector<hlo::Type>& operands, const hlo::Ints& positions) {
  hlo::Ints key = {kPick};
  for (const hlo::Type& type : operands) {
    key = hlo::concat(hlo::concat(key, key_of(kPick, type)), {-1});
  }
  return memoised(hlo::concat(key, positions), [&] {
    return make_op(operands, [&](hlo::Values parts) {
      for (hlo::Value& x : parts) x = reshape(x, {x.numel()});
      return gather(concatenate(parts, 0), {0}, {hlo::literal(positions, hlo::kI32)});
    });
  });
}

OpPtr copy_op(const hlo::Type& type) {
  return memoised(key_of(kCopy, type),
                  [&] { return make_op({type}, [](const hlo::Values& x) { return x[0]; }); });
}

OpPtr batched_op(const Op& op, const std::vector<bool>& is_stack, int64_t count) {
  hlo::Ints key = {kBatched, op.id, count};
  key.insert(key.end(), is_stack.begin(), is_stack.end());
  return memoised(key, [&]() -> OpPtr {
    if (op.sharding != nullptr && is_stack[0]) {
      return constraint(stacked(op.fragment.results[0], count), of_stack(op.sharding));
    }
    if (op.slide || op.fragment.results.empty()) return nullptr;
    std::optional<hlo::Fragment> fragment = passes::batched(op.fragment, is_stack, count);
    return fragment ? intern(std::move(*fragment), op.name) : nullptr;
  });
}

}  // namespace podling::graph
