// Finds where a step does the same to every row of a stack, as an optimizer does to the weights of
// all layers.
#pragma once

#include "graph/recording/step.h"

namespace podling::graph {

// Operands that could be one stack.
struct Column {
  std::vector<Ref> rows;
  // What gives the stack, if that is no join of its rows.
  OpPtr op;
  // The step stacks it itself, for a loop.
  bool is_scanned = false;
};

// Equal ops, one for each row, which one op can replace. None depends on another, and no check
// stands between them.
struct Bundle {
  size_t first_op;
  OpPtr op;
  std::vector<int> operands;  // columns, or kNone for what all share
  int first_result;           // the other results' columns follow it
};

class Columns {
 public:
  static constexpr int kNone = -1;

  struct Place {
    int column = kNone;
    int row = 0;
  };

  // What has become of an op.
  struct Role {
    enum Kind : uint8_t { kAlone, kBundled, kStacks, kUnstacks, kPicks };
    Kind kind = kAlone;
    // Its bundle, or the column of each stack that it gives or takes, or of each operand.
    std::vector<int> indices;
  };

  Columns(const Step& step, const Wiring& wiring);

  const std::vector<Column>& all() const { return columns_; }
  const Bundle& bundle(size_t op) const { return bundles_[roles_[op].indices[0]]; }
  const Role& role(size_t op) const { return roles_[op]; }
  const Place& place(Ref ref) const { return places_[index(ref)]; }
  // The column with just these rows.
  int find(const std::vector<Ref>& rows) const;

 private:
  // An op, and which of its operands.
  using Use = std::pair<size_t, size_t>;

  size_t index(Ref ref) const { return ref + std::ssize(step_.inputs); }
  void add_kept_stacks();
  void add_stacking(size_t op);
  void add_unstacking(size_t op);
  void add_picking(size_t op);
  void follow_uses(int column);
  // These give kNone unless all goes well. The first then leaves nothing behind.
  int attempt(const std::vector<Ref>& rows);
  int column_of(const std::vector<Ref>& rows, int depth);
  int add_bundle(const std::vector<size_t>& ops, int depth);
  int operand_column(const std::vector<Ref>& rows, int depth);
  int add(Column column, bool is_placed = true);
  bool are_free(const std::vector<Ref>& rows) const;

  const Step& step_;
  const Wiring& wiring_;
  std::vector<Column> columns_;
  std::vector<Bundle> bundles_;
  std::vector<Role> roles_;             // by op
  std::vector<int> stages_;             // by op: equal where a failure undoes both or neither
  std::vector<bool> is_refused_;        // by op: as the first of a bundle
  std::vector<Place> places_;           // by index()
  std::vector<std::vector<Use>> uses_;  // by index()
};

}  // namespace podling::graph
