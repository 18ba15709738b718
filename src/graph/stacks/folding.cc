#include "graph/stacks/folding.h"

#include <algorithm>
#include <map>

#include "graph/stacks/columns.h"
#include "graph/stacks/stack_ops.h"

namespace podling::graph {
namespace {

using Role = Columns::Role;
constexpr int kNone = Columns::kNone;

class Folder {
 public:
  Folder(Step step, std::vector<StackRows>& made)
      : step_(std::move(step)),
        made_(made),
        wiring_(step_),
        columns_(step_, wiring_),
        outputs_(wiring_.producer.size()),
        is_wanted_(outputs_.size()),
        is_replaced_(step_.inputs.size()),
        slots_(outputs_.size(), kNoRef),
        inputs_(step_.inputs.size(), kNoRef),
        stacks_(columns_.all().size(), kNoRef) {}

  Step run() && {
    for (const Step::Output& output : step_.outputs) outputs_[output.slot] = &output;
    for (const Column& column : columns_.all()) keep_if_possible(column);
    for (const Step::Output* output : outputs_) {
      if (output != nullptr) want_versions(*output);
    }
    for (const Column& column : columns_.all()) stack_if_only_read(column);
    want_operands();

    folded_ = {.group = step_.group,
               .runs_alone = step_.runs_alone,
               .copies = std::move(step_.copies),
               .epoch = step_.epoch,
               .trains = step_.trains,
               .writers = step_.writers};
    for (op_ = 0; op_ < step_.ops.size(); ++op_) write_op();
    folded_.positions.push_back(step_.position(op_));
    folded_.check_sites = step_.check_sites;
    write_outputs();
    return std::move(folded_);
  }

 private:
  // A column of outputs that stays a stack.
  struct Kept {
    std::vector<int> versions;  // it and the columns that its tensors held before, latest first
    int alias;
    int earlier;
    bool to_input;
    hlo::ShardingPtr sharding;  // of a row
  };

  const std::vector<Ref>& rows(int column) const { return columns_.all()[column].rows; }
  Step::Input& input(Ref ref) { return step_.inputs[~ref]; }

  // The column that `map` gives for these rows. It is kNone if all give kNoRef.
  template <typename Map>
  std::optional<int> mapped(std::vector<Ref> refs, Map map) const {
    for (Ref& ref : refs) ref = map(ref);
    if (std::ranges::count(refs, kNoRef) == std::ssize(refs)) return kNone;
    const int column = columns_.find(refs);
    return column == kNone ? std::nullopt : std::optional(column);
  }

  // The stack of which these inputs are just the rows.
  DataPtr stack_of_inputs(const std::vector<Ref>& refs) {
    DataPtr stack;
    for (int64_t row = 0; row < std::ssize(refs); ++row) {
      if (refs[row] >= 0 || !input(refs[row]).data) return nullptr;
      const Data::Row& own = input(refs[row]).data->row;
      if (row == 0) stack = own.stack;
      if (!stack || own.stack != stack || own.index != row) return nullptr;
    }
    return stack->type.shape[0] == std::ssize(refs) ? stack : nullptr;
  }

  bool are_split_alike(const std::vector<Ref>& refs) {
    const std::optional<hlo::ShardingPtr> first = input(refs[0]).sharding();
    return first &&
           std::ranges::all_of(refs, [&](Ref it) { return input(it).sharding() == first; });
  }

  // Has these inputs copied into a stack before the step runs, and makes them its rows.
  void stack_inputs(const std::vector<Ref>& refs) {
    const auto stack = std::make_shared<Data>(stacked(input(refs[0]).type(), std::ssize(refs)));
    stack->place(of_stack(input(refs[0]).sharding().value_or(nullptr)));
    std::vector<DataPtr> parts;
    for (const Ref ref : refs) {
      const auto row = std::make_shared<Data>(input(ref).type());
      row->row = {stack, std::ssize(parts)};
      parts.push_back(std::exchange(input(ref).data, row));
    }
    stack->copy_from(std::move(parts));
    step_.copies.push_back(stack);
  }

  std::optional<Kept> plan_kept(const Column& column) {
    const auto is_output = [&](Ref ref) {
      return outputs_[ref] != nullptr && !outputs_[ref]->data->offloaded &&
             outputs_[ref]->undo.to_input == outputs_[column.rows[0]]->undo.to_input;
    };
    if (!column.op || !std::ranges::all_of(column.rows, is_output)) return std::nullopt;
    const auto alias = mapped(column.rows, [&](Ref slot) {
      return outputs_[slot]->alias < 0 ? kNoRef : ~outputs_[slot]->alias;
    });
    const auto earlier = mapped(column.rows, [&](Ref it) { return outputs_[it]->undo.earlier; });
    if (!alias || !earlier) return std::nullopt;
    if (*alias != kNone && !stack_of_inputs(rows(*alias)) && !are_split_alike(rows(*alias))) {
      return std::nullopt;
    }

    Kept kept{
        {columns_.find(column.rows)}, *alias, *earlier, outputs_[column.rows[0]]->undo.to_input};
    while (rows(kept.versions.back())[0] >= 0) {
      const auto before =
          mapped(rows(kept.versions.back()), [&](Ref slot) { return step_.replaced[slot]; });
      if (!before) return std::nullopt;
      if (*before == kNone) break;
      if (rows(*before)[0] < 0 && before != alias && !stack_of_inputs(rows(*before))) {
        return std::nullopt;
      }
      kept.versions.push_back(*before);
    }

    // Left to itself, the compiler might split a stack by row.
    const hlo::Ints shape = wiring_.type(column.rows[0]).shape;
    std::optional<hlo::ShardingPtr> sharding;
    if (!step_.group->partitioned() || shape.empty()) sharding = nullptr;
    if (*alias != kNone) sharding = input(rows(*alias)[0]).sharding();
    if (column.op->sharding != nullptr) sharding = at_boundary(of_row(column.op->sharding), shape);
    if (!sharding) return std::nullopt;
    kept.sharding = *sharding;
    return kept;
  }

  void keep_if_possible(const Column& column) {
    std::optional<Kept> kept = plan_kept(column);
    if (!kept) return;
    StackRows& values = made_.emplace_back();
    const auto stack =
        std::make_shared<Data>(stacked(wiring_.type(column.rows[0]), std::ssize(column.rows)));
    stack->place(of_stack(kept->sharding));
    for (const Ref slot : column.rows) {
      const Step::Output* output = std::exchange(outputs_[slot], nullptr);
      output->data->row = {stack, std::ssize(values)};
      values.push_back(output->value);
    }
    if (kept->alias != kNone && !stack_of_inputs(rows(kept->alias))) {
      stack_inputs(rows(kept->alias));
      for (const Ref ref : rows(kept->alias)) input(ref).donatable = true;  // the copy is ours
    }
    kept_.emplace_back(std::move(*kept), stack);
  }

  // Of an output that is no row. A failure may put back any version that its tensor has had.
  void want_versions(const Step::Output& output) {
    for (Ref version = output.slot; version != kNoRef; version = step_.replaced[version]) {
      if (version < 0) {
        is_replaced_[~version] = true;
        break;
      }
      is_wanted_[version] = true;
    }
    if (output.alias < 0) return;
    is_replaced_[output.alias] = true;
    if (columns_.place(~output.alias).column != kNone) output.data->stays_apart = true;
  }

  // As frozen weights are. Those that are written one by one would only be taken apart again.
  void stack_if_only_read(const Column& column) {
    if (!column.is_scanned || column.op || columns_.find(column.rows) == kNone) return;
    std::vector<ValuePtr> values;
    for (const Ref ref : column.rows) {
      const Data& data = *input(ref).data;
      values.push_back(input(ref).value.lock());
      if (!values.back() || is_replaced_[~ref] || data.row.stack || data.stays_apart) return;
    }
    if (!are_split_alike(column.rows)) return;
    stack_inputs(column.rows);
    for (size_t row = 0; row < values.size(); ++row)
      values[row]->data = input(column.rows[row]).data;
    made_.emplace_back(values.begin(), values.end());
  }

  void want_operands() {
    const auto want = [&](Ref ref) {
      if (ref >= 0) is_wanted_[ref] = true;
    };
    for (size_t op = 0; op < step_.ops.size(); ++op) {
      const auto& [kind, indices] = columns_.role(op);
      for (size_t i = 0; i < wiring_.operands[op].size() && kind != Role::kStacks; ++i) {
        const int column = kind == Role::kBundled ? columns_.bundle(op).operands[i]
                           : kind == Role::kPicks ? indices[i]
                                                  : kNone;
        if (column == kNone) want(wiring_.operands[op][i]);
      }
    }
    for (const Column& column : columns_.all()) {
      if (!column.op) std::ranges::for_each(column.rows, want);
    }
  }

  Ref append(const OpPtr& op, std::span<const Ref> operands) {
    if (step_.is_differentiated(op_)) folded_.differentiated.push_back(folded_.ops.size());
    const auto first = static_cast<Ref>(folded_.replaced.size());
    folded_.append(op, operands, step_.origin(op_));
    folded_.positions.push_back(step_.position(op_));
    folded_.replaced.resize(first + op->fragment.results.size(), kNoRef);
    return first;
  }

  Ref add_input(Step::Input input) {
    folded_.inputs.push_back(std::move(input));
    return ~static_cast<Ref>(folded_.inputs.size() - 1);
  }

  Ref stack_input(const DataPtr& stack) {
    const auto [entry, is_new] = stack_inputs_.try_emplace(stack.get());
    return is_new ? entry->second = add_input({stack}) : entry->second;
  }

  Ref slice(Ref stack, const hlo::Type& type, int64_t row) {
    const auto [number, is_new] = numbers_.try_emplace(row);
    if (is_new) number->second = add_input({.scalar = {hlo::kI32, {static_cast<uint64_t>(row)}}});
    return append(row_op(type), std::array{stack, number->second});
  }

  // A row that is replaced on its own is an input of its own, which the executor copies out.
  Ref row_of(Ref ref) {
    if (ref >= 0) return slots_[ref];
    Ref& known = inputs_[~ref];
    if (known != kNoRef) return known;
    const DataPtr& data = input(ref).data;
    if (!data || !data->row.stack || is_replaced_[~ref]) return known = add_input(input(ref));
    return known = slice(stack_input(data->row.stack), data->row.stack->type, data->row.index);
  }

  Ref stack_of(int column) {
    Ref& known = stacks_[column];
    if (known != kNoRef) return known;
    std::vector<Ref> refs = rows(column);
    if (const DataPtr stack = stack_of_inputs(refs)) {
      known = stack_input(stack);
      folded_.inputs[~known].donatable =
          std::ranges::all_of(refs, [&](Ref ref) { return input(ref).donatable; });
      return known;
    }
    const OpPtr join = join_op(wiring_.type(refs[0]), std::ssize(refs));
    for (Ref& ref : refs) ref = row_of(ref);
    return known = append(join, refs);
  }

  Ref pick(std::span<const Ref> given) {
    std::vector<Ref> operands;
    std::vector<hlo::Type> types;
    std::map<Ref, int64_t> starts;
    hlo::Ints positions;
    int64_t length = 0;
    for (const Ref ref : given) {
      const auto [column, row] = ref < 0 ? Columns::Place() : columns_.place(ref);
      const int64_t count = column == kNone ? 1 : std::ssize(rows(column));
      const Ref whole = column == kNone ? row_of(ref) : stack_of(column);
      if (starts.try_emplace(whole, length).second) {
        operands.push_back(whole);
        types.push_back(column == kNone ? wiring_.type(ref) : stacked(wiring_.type(ref), count));
        length += count;
      }
      positions.push_back(starts[whole] + row);
    }
    return append(pick_op(types, positions), operands);
  }

  void write_op() {
    const auto& [kind, indices] = columns_.role(op_);
    const std::span<const Ref> given = wiring_.operands[op_];
    const std::vector<hlo::Type>& results = step_.ops[op_]->fragment.results;
    const Ref first = wiring_.first_slot[op_];
    std::vector<Ref> operands;
    if (kind == Role::kAlone) {
      for (const Ref ref : given) operands.push_back(row_of(ref));
      const Ref now = append(step_.ops[op_], operands);
      for (Ref i = 0; i < std::ssize(results); ++i) slots_[first + i] = now + i;
      return;
    }
    if (kind == Role::kPicks) {
      slots_[first] = pick(given);
      return;
    }
    if (kind == Role::kStacks) {
      for (Ref i = 0; i < std::ssize(results); ++i) {
        slots_[first + i] = append(copy_op(results[i]), std::array{stack_of(indices[i])});
      }
      return;
    }
    if (kind == Role::kUnstacks) {
      for (size_t i = 0; i < indices.size(); ++i) {
        stacks_[indices[i]] = append(columns_.all()[indices[i]].op, std::array{row_of(given[i])});
      }
    } else if (const Bundle& bundle = columns_.bundle(op_); bundle.first_op == op_) {
      for (size_t i = 0; i < given.size(); ++i) {
        const int column = bundle.operands[i];
        operands.push_back(column == kNone ? row_of(given[i]) : stack_of(column));
      }
      const Ref now = append(bundle.op, operands);
      for (Ref i = 0; i < std::ssize(results); ++i) stacks_[bundle.first_result + i] = now + i;
    }
    // Here, and not where it is used, so that the same checks stand before it.
    for (Ref i = 0; i < std::ssize(results); ++i) {
      if (!is_wanted_[first + i]) continue;
      const auto [column, row] = columns_.place(first + i);
      slots_[first + i] =
          slice(stacks_[column], stacked(results[i], std::ssize(rows(column))), row);
    }
  }

  void write_outputs() {
    for (const auto& [kept, stack] : kept_) {
      for (size_t i = 1; i < kept.versions.size(); ++i) {
        folded_.replaced[stack_of(kept.versions[i - 1])] = stack_of(kept.versions[i]);
      }
      folded_.outputs.push_back(
          {stack_of(kept.versions[0]),
           kept.alias == kNone ? -1 : ~stack_of(kept.alias),
           stack,
           {kept.earlier == kNone ? kNoRef : stack_of(kept.earlier), kept.to_input}});
    }
    for (const Step::Output* output : outputs_) {
      if (output == nullptr) continue;
      for (Ref it = output->slot; it >= 0 && step_.replaced[it] != kNoRef;
           it = step_.replaced[it]) {
        folded_.replaced[slots_[it]] = row_of(step_.replaced[it]);
      }
      const auto [earlier, to_input] = output->undo;
      folded_.outputs.push_back({slots_[output->slot],
                                 output->alias < 0 ? -1 : ~row_of(~output->alias),
                                 output->data,
                                 {earlier == kNoRef ? kNoRef : slots_[earlier], to_input}});
    }
    std::ranges::sort(folded_.outputs, {}, &Step::Output::slot);
  }

  Step step_;
  std::vector<StackRows>& made_;
  Wiring wiring_;
  Columns columns_;
  std::vector<const Step::Output*> outputs_;  // by slot: those that are no rows
  std::vector<std::pair<Kept, DataPtr>> kept_;
  std::vector<bool> is_wanted_;    // by slot: on its own
  std::vector<bool> is_replaced_;  // by input: by an output that is no row

  Step folded_;
  size_t op_ = 0;
  // What stands for each slot, input and column there.
  std::vector<Ref> slots_, inputs_, stacks_;
  std::map<const Data*, Ref> stack_inputs_;
  std::map<int64_t, Ref> numbers_;
};

}  // namespace

Step fold(Step step, std::vector<StackRows>& made) { return Folder(std::move(step), made).run(); }

}  // namespace podling::graph
