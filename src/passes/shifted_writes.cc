#include "passes/shifted_writes.h"

#include <algorithm>
#include <set>

#include "hlo/ops/collective.h"
#include "hlo/ops/slice_starts.h"
#include "passes/rewriter.h"

namespace podling::passes {
namespace {

class Hazards {
 public:
  explicit Hazards(const Fragment& main) : graph_(main) {}

  // Whether an element of the update may come from one that the write has replaced before.
  bool has(const Instruction& write) const {
    const int32_t target = source(write.operands[0]);
    // Each with whether its elements still stand in the order of the update's.
    std::vector<std::pair<Value, bool>> pending = {{write.operands[1], true}};
    std::set<std::pair<int32_t, bool>> seen;
    while (!pending.empty()) {
      const auto [value, is_in_order] = pending.back();
      pending.pop_back();
      if (source(value) == target) return true;
      const Instruction* it = graph_.definition[value.id];
      if (value.id < target || it == nullptr || !seen.emplace(value.id, is_in_order).second)
        continue;
      if (it->operation->flops > 0 || it->operation->communicates) continue;  // it is not fused
      if (reads_safely(*it, write, is_in_order)) continue;
      for (const Value& operand : it->operands) {
        pending.emplace_back(operand, is_in_order && keeps_order(*it));
      }
    }
    return false;
  }

 private:
  // The value whose memory it may share.
  int32_t source(const Value& value) const {
    const auto is_view = [](const Instruction& it) {
      return it.form() == Form::kReshape || it.form() == Form::kTranspose;
    };
    return graph_.before(value, is_view).id;
  }

  static bool keeps_order(const Instruction& it) {
    if (it.form() != Form::kTranspose) {
      return it.form() == Form::kElementwise || it.form() == Form::kReshape;
    }
    Ints permutation = it.operation->rule.results[0];
    std::erase_if(permutation, [&](int64_t dim) { return it.operands[0].size(dim) == 1; });
    return std::ranges::is_sorted(permutation);
  }

  // The same, for one whose elements are in the order of that value's.
  int32_t ordered_source(const Value& value) const {
    const auto is_ordered_view = [](const Instruction& it) {
      return it.form() != Form::kElementwise && keeps_order(it);
    };
    return graph_.before(value, is_ordered_view).id;
  }

  std::optional<int64_t> start(const Instruction& it, size_t first_start, size_t dim) const {
    const auto* window = it.detail<SliceStarts>();
    if (window != nullptr && !window->starts.empty()) return window->starts[dim];
    const Instruction* constant = graph_.definition[it.operands[first_start + dim].id];
    const auto* number = constant != nullptr ? constant->detail<int64_t>() : nullptr;
    return number != nullptr ? std::optional(*number) : std::nullopt;
  }

  // Whether it takes a window of the target that is either the one written, or apart from it.
  bool reads_safely(const Instruction& it, const Instruction& write, bool is_in_order) const {
    const Value& target = write.operands[0];
    if (it.detail<SliceStarts>() == nullptr || it.operands[0].shape() != target.shape() ||
        ordered_source(it.operands[0]) != ordered_source(target)) {
      return false;
    }
    const Ints& read = it.results[0].shape();
    const Ints& written = write.operands[1].shape();
    bool is_same_or_apart = is_in_order && read == written;
    for (size_t dim = 0; dim < read.size(); ++dim) {
      const std::optional<int64_t> from = start(it, 1, dim);
      const std::optional<int64_t> to = start(write, 2, dim);
      if (from && to && (*from + read[dim] <= *to || *to + written[dim] <= *from)) return true;
      is_same_or_apart &=
          read[dim] == 1 || read[dim] == target.shape()[dim] || (from && from == to);
    }
    return is_same_or_apart;
  }

  DefUse graph_;
};

}  // namespace

void copy_before_shifted_writes(Fragment& main) {
  if (!main.has(Form::kUpdateSlice)) return;
  const Hazards hazards(main);
  std::set<const Instruction*> shifted;
  for (const Instruction& it : main.instructions) {
    if (it.form() == Form::kUpdateSlice && hazards.has(it)) shifted.insert(&it);
  }
  if (shifted.empty()) return;
  Rewriter rewriter(main);
  for (const Instruction& it : main.instructions) {
    Values operands = rewriter.begin(it);
    // To the compiler, the target is then another array, which follows from the update.
    if (shifted.contains(&it)) wait_for_token(token_of(std::span(operands).subspan(1)), operands);
    rewriter.keep(it, operands);
  }
  main = rewriter.finish();
}

}  // namespace podling::passes
