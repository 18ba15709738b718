#include "graph/stacks/columns.h"

#include <algorithm>
#include <map>
#include <set>

#include "graph/stacks/stack_ops.h"

namespace podling::graph {
namespace {

// An optimizer's state is a few ops from its inputs. Longer searches only follow activations.
constexpr int kMostDepth = 16;

std::vector<Ref> consecutive(Ref first, int64_t count) {
  std::vector<Ref> refs(count);
  for (Ref& ref : refs) ref = first++;
  return refs;
}

}  // namespace

Columns::Columns(const Step& step, const Wiring& wiring)
    : step_(step),
      wiring_(wiring),
      roles_(step.ops.size()),
      is_refused_(step.ops.size()),
      places_(step.inputs.size() + wiring.producer.size()),
      uses_(places_.size()) {
  int stage = 0;
  for (size_t op = 0; op < step.ops.size(); ++op) {
    if (!step.ops[op]->fragment.checks.empty() || op == step.forward_pass_start()) stage += 2;
    stages_.push_back(stage + (step.is_differentiated(op) ? 1 : 0));
    for (size_t i = 0; i < wiring.operands[op].size(); ++i) {
      uses_[index(wiring.operands[op][i])].emplace_back(op, i);
    }
  }
  add_kept_stacks();
  for (size_t op = 0; op < step.ops.size(); ++op) {
    if (step.ops[op]->name == "stack_each") add_stacking(op);
    if (step.ops[op]->name == "unstack") add_unstacking(op);
  }
  for (int column = 0; column < std::ssize(columns_); ++column) follow_uses(column);
  for (size_t op = 0; op < step.ops.size(); ++op) {
    if (step.ops[op]->name == "cat" && roles_[op].kind == Role::kAlone) add_picking(op);
  }
}

int Columns::find(const std::vector<Ref>& rows) const {
  const int column = rows[0] == kNoRef ? kNone : place(rows[0]).column;
  return column != kNone && columns_[column].rows == rows ? column : kNone;
}

void Columns::add_kept_stacks() {
  std::map<const Data*, std::vector<Ref>> stacks;
  for (Ref input = 0; input < std::ssize(step_.inputs); ++input) {
    const DataPtr& data = step_.inputs[input].data;
    if (!data || !data->row.stack) continue;
    const auto& [stack, row] = data->row;
    auto& rows = stacks.try_emplace(stack.get(), stack->type.shape[0], kNoRef).first->second;
    rows[row] = ~input;
    if (std::ranges::find(rows, kNoRef) == rows.end()) add({rows});
  }
}

void Columns::add_stacking(size_t op) {
  const hlo::Fragment& fragment = step_.ops[op]->fragment;
  const size_t count = fragment.parameters.size() / fragment.results.size();
  for (size_t i = 0; i < fragment.parameters.size(); ++i) {
    if (stacked(fragment.parameters[i], static_cast<int64_t>(count)) !=
        fragment.results.at(i / count))
      return;
  }
  roles_[op].kind = Role::kStacks;
  for (size_t i = 0; i < fragment.results.size(); ++i) {
    const auto given = wiring_.operands[op].subspan(i * count, count);
    const std::vector<Ref> rows(given.begin(), given.end());
    const int found = attempt(rows);
    const int column = found != kNone ? found : add({rows}, /*is_placed=*/false);
    columns_[column].is_scanned = true;
    roles_[op].indices.push_back(column);
  }
}

void Columns::add_unstacking(size_t op) {
  const hlo::Fragment& fragment = step_.ops[op]->fragment;
  const int64_t count = fragment.parameters[0].shape.at(0);
  for (size_t i = 0; i < fragment.results.size(); ++i) {
    if (stacked(fragment.results[i], count) != fragment.parameters.at(i / count)) return;
  }
  roles_[op].kind = Role::kUnstacks;
  for (Ref i = 0; i < std::ssize(fragment.results); i += static_cast<Ref>(count)) {
    const OpPtr copy = copy_op(fragment.parameters[i / count]);
    roles_[op].indices.push_back(add({consecutive(wiring_.first_slot[op] + i, count), copy}));
  }
}

// A vector of one number from each weight, as of the norms that clipping takes.
void Columns::add_picking(size_t op) {
  const hlo::Fragment& fragment = step_.ops[op]->fragment;
  const auto count = std::ssize(fragment.parameters);
  const hlo::Type element{fragment.results[0].dtype, {1}};
  if (fragment.results[0].shape != hlo::Ints{count} ||
      std::ranges::count(fragment.parameters, element) != count) {
    return;
  }
  std::vector<int> columns;
  for (const Ref ref : wiring_.operands[op]) columns.push_back(ref < 0 ? kNone : place(ref).column);
  if (std::ranges::max(columns) != kNone) roles_[op] = {Role::kPicks, std::move(columns)};
}

// The n-th time that an op takes the first row goes with the n-th time that it takes each other.
void Columns::follow_uses(int column) {
  const std::vector<Ref> rows = columns_[column].rows;
  if (place(rows[0]).column != column) return;
  const std::vector<Use>& uses = uses_[index(rows[0])];
  for (auto use = uses.begin(); use != uses.end(); ++use) {
    const OpPtr& op = step_.ops[use->first];
    if (roles_[use->first].kind != Role::kAlone || op->fragment.results.empty()) continue;
    const auto is_alike = [&](const Use& it) {
      return it.second == use->second && step_.ops[it.first] == op;
    };
    const auto earlier = std::count_if(uses.begin(), use, is_alike);
    std::vector<Ref> results;
    for (const Ref row : rows) {
      auto left = earlier;
      for (const Use& its : uses_[index(row)]) {
        if (is_alike(its) && left-- == 0) results.push_back(wiring_.first_slot[its.first]);
      }
    }
    if (results.size() == rows.size()) attempt(results);
  }
}

int Columns::attempt(const std::vector<Ref>& rows) {
  const auto columns = std::ssize(columns_);
  const size_t bundles = bundles_.size();
  const int column = column_of(rows, 0);
  if (column != kNone) return column;
  for (auto added = columns; added < std::ssize(columns_); ++added) {
    for (const Ref ref : columns_[added].rows) {
      if (place(ref).column != added) continue;
      places_[index(ref)] = {};
      if (ref >= 0) roles_[wiring_.producer[ref]] = {};
    }
  }
  columns_.resize(columns);
  bundles_.resize(bundles);
  return kNone;
}

bool Columns::are_free(const std::vector<Ref>& rows) const {
  return std::ranges::all_of(rows, [&](Ref ref) { return place(ref).column == kNone; }) &&
         std::set(rows.begin(), rows.end()).size() == rows.size();
}

int Columns::column_of(const std::vector<Ref>& rows, int depth) {
  if (const int known = find(rows); known != kNone) return known;
  if (rows.size() < 2 || depth > kMostDepth || !are_free(rows)) return kNone;
  const auto is_array = [&](Ref ref) {
    return ref < 0 && step_.inputs[~ref].data && !step_.inputs[~ref].is_offloaded();
  };
  if (std::ranges::all_of(rows, is_array)) return add({rows});
  if (std::ranges::min(rows) < 0) return kNone;

  const size_t first = wiring_.producer[rows[0]];
  const Ref result = rows[0] - wiring_.first_slot[first];
  std::vector<size_t> ops;
  for (const Ref ref : rows) {
    const size_t op = ops.emplace_back(wiring_.producer[ref]);
    if (step_.ops[op] != step_.ops[first] || ref - wiring_.first_slot[op] != result ||
        stages_[op] != stages_[first] || roles_[op].kind != Role::kAlone) {
      return kNone;
    }
  }
  const int column = is_refused_[first] ? kNone : add_bundle(ops, depth);
  is_refused_[first] = column == kNone;
  return column == kNone ? kNone : column + result;
}

int Columns::operand_column(const std::vector<Ref>& rows, int depth) {
  const auto is_number = [&](Ref ref) { return ref < 0 && !step_.inputs[~ref].data; };
  return std::ranges::all_of(rows, is_number) ? add({rows}, /*is_placed=*/false)
                                              : column_of(rows, depth + 1);
}

int Columns::add_bundle(const std::vector<size_t>& ops, int depth) {
  const Op& op = *step_.ops[ops[0]];
  std::vector<std::vector<Ref>> operands(op.fragment.parameters.size());
  std::vector<bool> is_stack;
  for (size_t i = 0; i < operands.size(); ++i) {
    for (const size_t member : ops) operands[i].push_back(wiring_.operands[member][i]);
    const Ref first = operands[i][0];
    is_stack.push_back(!std::ranges::all_of(operands[i], [&](Ref ref) {
      return ref == first ||
             (std::max(ref, first) < 0 && !step_.inputs[~ref].data && !step_.inputs[~first].data &&
              step_.inputs[~ref].scalar == step_.inputs[~first].scalar);
    }));
  }
  Bundle bundle{std::ranges::min(ops), batched_op(op, is_stack, std::ssize(ops))};
  if (!bundle.op) return kNone;
  for (size_t i = 0; i < operands.size(); ++i) {
    bundle.operands.push_back(is_stack[i] ? operand_column(operands[i], depth) : kNone);
    if (is_stack[i] && bundle.operands[i] == kNone) return kNone;
  }
  // Its operands have taken one of them, so they depend on each other.
  if (std::ranges::any_of(ops, [&](size_t it) { return roles_[it].kind != Role::kAlone; })) {
    return kNone;
  }

  bundle.first_result = static_cast<int>(columns_.size());
  for (Ref result = 0; result < std::ssize(op.fragment.results); ++result) {
    std::vector<Ref> rows;
    rows.reserve(ops.size());
    for (const size_t member : ops) rows.push_back(wiring_.first_slot[member] + result);
    add({std::move(rows), bundle.op});
  }
  for (const size_t member : ops) {
    roles_[member] = {Role::kBundled, {static_cast<int>(bundles_.size())}};
  }
  return bundles_.emplace_back(std::move(bundle)).first_result;
}

int Columns::add(Column column, bool is_placed) {
  const auto number = static_cast<int>(columns_.size());
  for (int row = 0; is_placed && row < std::ssize(column.rows); ++row) {
    places_[index(column.rows[row])] = {number, row};
  }
  columns_.push_back(std::move(column));
  return number;
}

}  // namespace podling::graph
