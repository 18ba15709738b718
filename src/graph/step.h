#pragma once

#include <span>
#include <vector>

#include "graph/op.h"
#include "graph/team.h"
#include "graph/trace.h"
#include "graph/value.h"

namespace podling::graph {

// Memory that is worth spending, for one step, to avoid a compile or to keep a retry possible.
inline constexpr int64_t kSpareBytes = int64_t{256} << 20;

// Digests that are equal in every process that runs the same.
struct Fingerprint {
  // Where these differ, the programs cannot meet.
  uint64_t collectives = 0;
  uint64_t with_ancestors = 0;
};

// What a tape recorded, with everything that running it needs.
struct Step {
  struct Input {
    DataPtr data;  // null for a scalar
    Scalar scalar;
    bool donatable = false;

    hlo::Type type() const { return data ? data->type : hlo::Type{scalar.dtype, {}}; }
    std::optional<hlo::ShardingPtr> sharding() const { return data ? data->sharding() : nullptr; }
  };

  struct Output {
    Ref slot;
    int32_t alias;  // the input whose memory it takes over, or -1
    DataPtr data;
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
    hlo::Values slots;
    // Depends on every collective. Absent if there is none.
    std::optional<hlo::Value> token;
  };
  // Writes the ops into the current builder. If `only` is not empty, ops for which it is false are
  // left out.
  Replayed replay(const hlo::Values& input_values, const std::vector<bool>& only = {}) const;

  // The step that computes just this slot, overwriting nothing. Its output has no Data yet.
  Step ancestors(Ref slot) const;
  Fingerprint fingerprint() const;

  // For each op, the lowest-numbered op that it is connected to through slots.
  std::vector<size_t> components() const;

  void append(const OpPtr& op, std::span<const Ref> operands, Origin origin = {});
  Origin origin(size_t op) const { return op < origins.size() ? origins[op] : Origin(); }

  std::vector<OpPtr> ops;
  // For each op its id, then its operands. This is all that a program's body depends on.
  std::vector<int32_t> code;
  std::vector<Origin> origins;  // up to the last op that has one
  std::vector<Input> inputs;
  std::vector<Output> outputs;  // by ascending slot
  bool has_checks = false;
  bool communicates = false;
  TeamPtr team;
};

}  // namespace podling::graph
