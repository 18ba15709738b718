#include "passes/row_region.h"

#include <algorithm>
#include <ranges>
#include <set>

namespace podling::passes {
namespace {

int64_t row_count(const Ints& rows) {
  return std::ssize(rows) - std::ranges::count(rows, Rule::kWhole);
}

// Empty unless the op can be written again with fewer rows, for which no attribute may hold a size.
Rule resizable_rule(const Instruction& it) {
  constexpr std::array kForms = {Form::kElementwise, Form::kConstraint, Form::kTranspose,
                                 Form::kBroadcast,   Form::kIota,       Form::kReduce,
                                 Form::kSum,         Form::kDot};
  if (it.captured == 0 && std::ranges::count(kForms, it.form()) > 0) return rule_of(it);
  if (it.form() != Form::kReshape) return {};
  // One that only adds or drops dimensions of size 1.
  const auto factors = [](const Value& x) {
    Ints own;
    for (const int64_t size : x.shape()) own.push_back(size == 1 ? Rule::kWhole : row_count(own));
    return own;
  };
  Ints before = it.operands[0].shape();
  Ints after = it.results[0].shape();
  std::erase(before, 1);
  std::erase(after, 1);
  return before == after ? Rule{{factors(it.operands[0])}, {factors(it.results[0])}} : Rule();
}

class Finder {
 public:
  Finder(const Instruction& product, const Fragment& main, const DefUse& graph)
      : product_(product), main_(main), graph_(graph), follows_(main.id_count) {}

  std::optional<RowRegion> find() {
    const Value& logits = product_.results[0];
    Ints& rows = region_.rows[logits.id];
    for (int64_t dim = 0; dim < logits.rank(); ++dim) {
      const bool is_row = dim < logits.rank() - 1 && logits.size(dim) > 1;
      rows.push_back(is_row ? row_count(rows) : Rule::kWhole);
    }
    count_ = row_count(rows);
    follows_[logits.id] = true;
    members_ = {&product_};
    if (count_ == 0 || !follow_forward() || !add_sources()) return std::nullopt;
    const bool reduces_rows = std::ranges::any_of(members_, [&](const Instruction* it) {
      return it->form() == Form::kSum && is_wide(it->operands[0]) && has_all_rows(it->results[0]);
    });
    return reduces_rows && close() ? std::optional(std::move(region_)) : std::nullopt;
  }

 private:
  bool is_wide(const Value& x) const { return x.numel() >= product_.results[0].numel(); }
  bool has_all_rows(const Value& x) const { return row_count(region_.rows_of(x)) == count_; }

  // For each factor of the rule, the row dimension that it is. Nothing if the values disagree.
  std::optional<std::map<int64_t, int64_t>> row_factors(const Instruction& it,
                                                        const Rule& rule) const {
    std::map<int64_t, int64_t> found;
    const auto add = [&](const Value& x, const Ints& factors) {
      const Ints rows = region_.rows_of(x);
      for (size_t dim = 0; dim < rows.size(); ++dim) {
        if (rows[dim] == Rule::kWhole) continue;
        if (factors[dim] == Rule::kWhole) return false;
        if (found.try_emplace(factors[dim], rows[dim]).first->second != rows[dim]) return false;
      }
      return true;
    };
    if (rule.results.empty() || !add(it.results[0], rule.results[0])) return std::nullopt;
    for (size_t i = 0; i < it.operands.size(); ++i) {
      if (!add(it.operands[i], rule.operands[i])) return std::nullopt;
    }
    return std::ssize(found) <= count_ ? std::optional(std::move(found)) : std::nullopt;
  }

  static Ints rows_for(const Ints& factors, const std::map<int64_t, int64_t>& found) {
    Ints rows;
    for (const int64_t factor : factors) {
      rows.push_back(found.contains(factor) ? found.at(factor) : Rule::kWhole);
    }
    return rows;
  }

  // Finds the rows of all that follows from the product, and takes in whatever reads a wide value.
  bool follow_forward() {
    for (const Instruction* it = &product_ + 1; it <= &main_.instructions.back(); ++it) {
      bool follows = false;
      bool is_rowwise = true;
      bool reads_wide = false;
      for (const Value& operand : it->operands) {
        if (!follows_[operand.id]) continue;
        follows = true;
        is_rowwise &= has_all_rows(operand);
        reads_wide |= has_all_rows(operand) && is_wide(operand);
      }
      if (!follows) continue;
      for (const Value& result : it->results) follows_[result.id] = true;
      const Rule rule = is_rowwise ? resizable_rule(*it) : Rule();
      const auto found = row_factors(*it, rule);
      const Ints rows = found ? rows_for(rule.results[0], *found) : Ints();
      const int64_t kept = found ? row_count(rows) : -1;
      if (kept == count_) {
        for (const Value& result : it->results) region_.rows[result.id] = rows;
      }
      if (!reads_wide) continue;
      const bool adds_rows = kept == 0 && (it->form() == Form::kSum || it->form() == Form::kDot);
      if (kept != count_ && !adds_rows) return false;
      members_.insert(it);
    }
    return true;
  }

  // Takes in what lies between its members, and what would otherwise be a wide input.
  bool add_sources() {
    for (const Instruction& it : main_.instructions | std::views::reverse) {
      if (!members_.contains(&it)) continue;
      const Rule rule = resizable_rule(it);
      const auto found = row_factors(it, rule);
      if (!found) return false;
      for (size_t i = 0; i < it.operands.size(); ++i) {
        const Value& x = it.operands[i];
        const Ints rows = rows_for(rule.operands[i], *found);
        if (!is_read_.insert(x.id).second && region_.rows_of(x) != rows) return false;
        if (row_count(rows) > 0) region_.rows[x.id] = rows;
        const Instruction* source = graph_.definition[x.id];
        if (source == nullptr) continue;
        // A weight then enters once, however it is transposed.
        const bool is_cheap = row_count(rows) > 0 ? is_wide(x) && source->form() != Form::kDot
                                                  : source->form() == Form::kTranspose;
        if (follows_[x.id] || (is_cheap && row_factors(*source, resizable_rule(*source)))) {
          members_.insert(source);
        }
      }
    }
    return true;
  }

  // Lists the inputs and outputs. False if an output is wide.
  bool close() {
    const auto is_outside = [&](const Instruction* it) { return !members_.contains(it); };
    std::set<int32_t> listed = {product_.operands[0].id};
    if (!is_outside(graph_.definition[product_.operands[0].id])) return false;
    region_.inputs = {product_.operands[0]};
    for (const Instruction* it : members_) {
      region_.instructions.push_back(*it);
      for (const Value& x : it->operands) {
        if (is_outside(graph_.definition[x.id]) && listed.insert(x.id).second) {
          region_.inputs.push_back(x);
        }
      }
      for (const Value& x : it->results) {
        const bool leaves =
            graph_.is_result[x.id] || std::ranges::any_of(graph_.users[x.id], is_outside);
        if (!follows_[x.id] || !leaves) continue;
        if (has_all_rows(x) && is_wide(x)) return false;
        region_.outputs.push_back(x);
      }
    }
    region_.is_later = std::move(follows_);
    return true;
  }

  const Instruction& product_;
  const Fragment& main_;
  const DefUse& graph_;
  int64_t count_ = 0;          // of row dimensions
  std::vector<bool> follows_;  // from the product, by id
  std::set<int32_t> is_read_;
  std::set<const Instruction*> members_;  // their addresses are in the order of the program
  RowRegion region_;
};

}  // namespace

std::optional<RowRegion> RowRegion::around(const Instruction& product, const Fragment& main,
                                           const DefUse& graph) {
  return Finder(product, main, graph).find();
}

Ints RowRegion::rows_of(const Value& x) const {
  const auto found = rows.find(x.id);
  return found != rows.end() ? found->second : Ints(x.rank(), Rule::kWhole);
}

}  // namespace podling::passes
