#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "graph/execution/device_group.h"
#include "graph/recording/op.h"
#include "graph/recording/value.h"
#include "graph/trace.h"

namespace podling::graph {

// Memory that is worth spending, for one step, to avoid a compile or to keep a retry possible.
inline constexpr int64_t kSpareBytes = int64_t{256} << 20;

// Digests that are equal in every process that runs the same.
struct Fingerprint {
  // Where these differ, the programs cannot meet.
  uint64_t collectives = 0;
  uint64_t with_ancestors = 0;
};

// It expires when the thread ends.
using Thread = std::weak_ptr<const void>;
const std::shared_ptr<const void>& this_thread();

// What a tape recorded, with everything that running it needs.
struct Step {
  struct Input {
    DataPtr data;  // null for a scalar
    Scalar scalar;
    bool donatable = false;
    std::weak_ptr<Value> value;

    hlo::Type type() const { return data ? data->type : hlo::Type{scalar.dtype, {}}; }
    std::optional<hlo::ShardingPtr> sharding() const { return data ? data->sharding() : nullptr; }
    bool is_offloaded() const { return data && data->offloaded; }
  };

  // What a tensor gets in place of its last write, if a check before that write has failed.
  struct Undo {
    Ref earlier = kNoRef;   // the slot that it had before the last such check
    bool to_input = false;  // the input that the output replaces, failing that

    bool operator==(const Undo&) const = default;
  };

  struct Output {
    Ref slot;
    int32_t alias;  // the input whose memory it takes over, or -1
    DataPtr data;
    Undo undo = {};
    std::weak_ptr<Value> value;
  };

  // Where on its tape an op with checks was recorded, and by whom.
  struct CheckSite {
    size_t position;
    Thread thread;
  };

  // Calls visit(index, op, operands, first_slot) for each op in order.
  template <typename Visit>
  void for_each_op(Visit visit) const {
    size_t position = 0;
    Ref first_slot = 0;
    for (size_t index = 0; index < ops.size(); ++index) {
      const hlo::Fragment& fragment = ops[index]->fragment;
      visit(index, fragment, std::span(code).subspan(position + 1, fragment.parameters.size()),
            first_slot);
      position += 1 + fragment.parameters.size();
      first_slot += static_cast<Ref>(fragment.results.size());
    }
  }

  struct Replayed {
    const hlo::Value& operator[](Ref ref) const { return ref < 0 ? inputs[~ref] : slots[ref]; }

    const hlo::Values& inputs;
    hlo::Values slots;
    // Depends on every collective. Absent if there is none.
    std::optional<hlo::Value> token;
  };
  // Writes the ops into the current builder. `after_op` may change what has been written so far.
  Replayed replay(const hlo::Values& input_values,
                  const std::function<void(size_t op, Replayed&)>& after_op = nullptr) const;

  // The step that computes just these outputs. It renames their slots, but no alias or undo.
  Step ancestors(std::vector<Output> wanted) const;
  // For each slot, whether it follows from one of the chosen inputs or ops.
  std::vector<bool> descendants(const std::vector<bool>& of_inputs,
                                const std::function<bool(size_t op)>& is_chosen) const;
  bool is_differentiated(size_t op) const { return std::ranges::binary_search(differentiated, op); }
  // The first op that autograd has recorded, or else the first of all.
  size_t forward_pass_start() const { return differentiated.empty() ? 0 : differentiated[0]; }
  Fingerprint fingerprint() const;
  // A digest of each collective with its ancestors.
  std::vector<uint64_t> ancestry() const;

  // The outputs, in groups that share no op.
  std::vector<std::vector<Output>> unconnected_outputs() const;

  void append(const OpPtr& op, std::span<const Ref> operands, Origin origin = {});
  Origin origin(size_t op) const { return op < origins.size() ? origins[op] : Origin(); }
  // Where on its tape an op was recorded, or would be if it is one past the last.
  size_t position(size_t op) const { return positions.empty() ? op : positions[op]; }

  std::vector<OpPtr> ops;
  // For each op its id, then its operands. This is all that a program's body depends on.
  std::vector<int32_t> code;
  std::vector<Origin> origins;  // up to the last op that has one
  std::vector<Input> inputs;
  std::vector<Output> outputs;  // by ascending slot
  bool communicates = false;
  DeviceGroupPtr group;
  // Nothing is launched until it has finished, and has freed its inputs.
  bool runs_alone = false;
  // These are filled from their parts before it runs.
  std::vector<DataPtr> copies;

  // The rest serves to undo it. See undo.h, failures.h and recovery.h.
  uint64_t epoch = 0;                  // of its tape
  bool trains = false;                 // it holds some of a backward pass or an optimizer's step
  bool is_peek = false;                // it leaves its tape as it is
  std::vector<size_t> differentiated;  // the ops that autograd has recorded
  std::vector<Ref> replaced;           // by slot: what its tensor held before, or kNoRef
  std::vector<size_t> positions;       // set for a part of a step; see parts.h
  std::vector<CheckSite> check_sites;
  std::vector<Thread> writers;  // of tensors, in place
};

// Which op gives each slot of a step, and what each takes. It points into the step.
struct Wiring {
  explicit Wiring(const Step& step);
  hlo::Type type(Ref ref) const;

  const Step& step;
  std::vector<size_t> producer;                // by slot
  std::vector<std::span<const Ref>> operands;  // by op
  std::vector<Ref> first_slot;                 // by op, and then the number of slots
};

}  // namespace podling::graph
