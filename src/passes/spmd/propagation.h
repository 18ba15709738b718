// Works out how a program's values are split, before XLA does. Where the batch and a weight want
// the same mesh axis, as under FSDP, the batch gets it. A wrong guess costs time, and nothing else.
#pragma once

#include <set>

#include "hlo/ir/module.h"
#include "passes/rewriter.h"

namespace podling::passes {

// For each dimension, the mesh axes that split it.
using Axes = std::vector<Ints>;

bool is_split(const Axes& axes);
bool uses(const Axes& axes, int64_t axis);

class Propagation {
 public:
  explicit Propagation(const Module& module);

  // The one that most marks use. Marks on other meshes count as unknown. Null if nothing is split.
  const Mesh* mesh() const { return mesh_; }
  // Those of its axes that split anything. One that a reshape spreads over two dimensions is two to
  // XLA, and here is lost.
  int64_t axis_count() const;
  const DefUse& graph() const { return graph_; }
  // What follows from the marks without passing from a weight to an activation.
  const Axes& pinned(const Value& x) const { return pinned_[x.id]; }
  // That, and the axes that weights add.
  const Axes& axes(const Value& x) const { return axes_[x.id]; }
  Ints local_shape(const Value& x) const;

  // No product or look-up lies between it and the program's inputs.
  bool is_stored(const Value& x) const { return !is_computed_[x.id]; }
  // Each device has its own, by manual sharding.
  bool is_local(const Value& x) const { return is_local_[x.id]; }
  // The operand that plays the part of a weight, or -1.
  int weight_operand(const Instruction& it) const;

 private:
  Value unfenced(Value x) const;
  void classify(const Fragment& main);
  Values mark(const Module& module);
  void flood(Values pending);
  // From one of its operands, or else from its results. It adds what has changed to `changed`.
  void pass_through(const Instruction& it, const Value& from, std::optional<size_t> operand,
                    Values& changed);
  // The axes need not divide a dimension that is `as_it_was` where they come from.
  void offer(const Value& x, int64_t dim, const Ints& axes, bool as_it_was, Values& changed);
  void offer_reshaped(const Value& from, const Value& to, Values& changed);

  DefUse graph_;
  const Mesh* mesh_ = nullptr;
  std::vector<Axes> axes_, pinned_;
  std::vector<bool> is_computed_, is_local_, is_marked_;
  std::set<std::pair<int64_t, int64_t>> cuts_;  // an axis, and the size of its outer part
  bool crosses_products_backwards_ = false;
};

}  // namespace podling::passes
