#include "graph/execution/recovery.h"

#include <algorithm>

#include "graph/execution/executor.h"
#include "graph/stacks/stack_ops.h"

namespace podling::graph {
namespace {

// The ops that give the largest values which no tensor keeps, or any that no device could hold.
void blame_largest(const Step& step, std::vector<bool>& is_suspect) {
  std::vector<int64_t> bytes(step.ops.size());
  step.for_each_op([&](size_t index, const hlo::Fragment& op, auto /*operands*/, Ref slot) {
    for (const hlo::Type& type : op.results) {
      const bool is_kept =
          std::ranges::binary_search(step.outputs, slot++, {}, &Step::Output::slot);
      if (!is_kept || type.bytes() > step.group->target().memory_bytes) {
        bytes[index] = std::max(bytes[index], type.bytes());
      }
    }
  });
  const int64_t largest = std::ranges::max(bytes);
  for (size_t op = 0; op < bytes.size(); ++op) {
    if (largest == 0 || bytes[op] > largest / 2) is_suspect[op] = true;
  }
}

}  // namespace

Recovery::Recovery(const Step& failed, bool is_out_of_memory, bool undoes_all) {
  std::vector<bool> is_suspect(failed.ops.size());
  for (size_t op = 0; op < is_suspect.size(); ++op) is_suspect[op] = failed.is_differentiated(op);
  if (is_out_of_memory && failed.differentiated.empty()) blame_largest(failed, is_suspect);
  if (!undoes_all) first_undone = std::ranges::find(is_suspect, true) - is_suspect.begin();

  std::vector<bool> is_missing;
  is_missing.reserve(failed.inputs.size());
  for (const Step::Input& input : failed.inputs)
    is_missing.push_back(input.data && input.data->failure());
  const std::vector<bool> is_spoiled =
      failed.descendants(is_missing, [&](size_t op) -> bool { return is_suspect[op]; });
  const Ref first_undone_slot = Wiring(failed).first_slot[first_undone];

  // A copy for each, as several may go back to one slot.
  Step with_copies = failed;
  std::vector<Step::Output> copies;
  for (const Step::Output& output : failed.outputs) {
    Ref version = output.slot;
    while (version >= first_undone_slot)
      version = failed.replaced.empty() ? kNoRef : failed.replaced[version];
    if (version == kNoRef) version = output.slot;
    if (version < 0) {
      restored.emplace_back(output.data, failed.inputs[~version]);
    } else if (is_spoiled[version]) {
      lost.push_back(output.data);
    } else {
      with_copies.append(copy_op(output.data->type), std::array{version});
      copies.push_back({static_cast<Ref>(is_spoiled.size() + copies.size()), -1, output.data});
    }
  }
  computed = with_copies.ancestors(std::move(copies));
}

bool restore(Data& output, const Step::Input& input, const DeviceGroup& group) {
  if (input.data->failure()) return false;
  // There has been no room for the stack, and the tensors must not lose their rows for that.
  if (std::vector<DataPtr> parts = input.data->parts(); parts.size() > 1) {
    output.place(input.sharding().value_or(nullptr));
    output.copy_from(std::move(parts));
    return true;
  }
  runtime::Buffers buffers = resident(*input.data, group);
  if (std::ranges::any_of(buffers, &runtime::Buffer::is_consumed)) return false;
  // What still holds the input must not lose it to the next step.
  for (size_t i = 0; i < buffers.size() && !input.donatable; ++i) {
    const hlo::Type shard{output.type.dtype, buffers[i]->shape()};
    buffers[i] =
        group.client().upload(group.client().download(*buffers[i], shard), group.devices()[i]);
  }
  output.place(input.sharding().value_or(nullptr));
  output.offloaded = input.is_offloaded() && input.donatable;
  output.fill(std::move(buffers));
  return true;
}

}  // namespace podling::graph
