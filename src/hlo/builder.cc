#include "hlo/builder.h"

#include <algorithm>
#include <charconv>
#include <ranges>
#include <utility>

#include "hlo/text.h"

namespace podling::hlo {
namespace {

thread_local Builder* innermost = nullptr;

std::string print_names(const Values& values) {
  return join(values, [](const Value& value) { return print_id(value.id); });
}

std::string print_types(const Values& values) {
  return join(values, [](const Value& value) { return to_string(value.type); });
}

// Appends `text` with every %N replaced by %rename(N). No other '%' is ever printed.
template <typename Rename>
void append_renamed(std::string& out, std::string_view text, Rename rename) {
  for (size_t mark = text.find('%'); mark != std::string_view::npos; mark = text.find('%')) {
    out += text.substr(0, mark + 1);
    text.remove_prefix(mark + 1);
    int32_t id = 0;
    text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), id).ptr -
                       text.data());
    out += std::to_string(rename(id));
  }
  out += text;
}

}  // namespace

Builder::Builder() : outer_(std::exchange(innermost, this)) {}

Builder::~Builder() { innermost = outer_; }

Builder& Builder::current() {
  if (innermost == nullptr) fail("no hlo::Builder is alive on this thread");
  return *innermost;
}

Value Builder::parameter(Type type) {
  return parameters_.emplace_back(Value{next_id_++, std::move(type)});
}

std::string Builder::print_region(const Region& region, std::vector<int32_t>& reads) {
  Values parameters;
  for (const Type& type : region.parameters) parameters.push_back({next_id_++, type});
  const size_t first = instructions_.size();
  ++region_depth_;
  emit("stablehlo.return", region.body(parameters), {});
  --region_depth_;

  std::string text = format("{{\n^bb0({}):\n", join(parameters, [](const Value& value) {
                              return print_id(value.id) + ": " + to_string(value.type);
                            }));
  for (size_t i = first; i < instructions_.size(); ++i) {
    text += instructions_[i].text;
    reads.insert(reads.end(), instructions_[i].reads.begin(), instructions_[i].reads.end());
  }
  instructions_.resize(first);
  return text + "}";
}

Values Builder::emit(std::string_view op, const Values& operands, const std::vector<Type>& results,
                     std::string_view attributes, const std::vector<Region>& regions) {
  Instruction instruction;
  for (const Value& operand : operands) {
    require(operand.id >= 0, "{}: an operand has no value", op);
    instruction.reads.push_back(operand.id);
  }
  const std::string bodies =
      join(regions, [&](const Region& region) { return print_region(region, instruction.reads); });
  Values values;
  for (const Type& type : results) {
    instruction.writes.push_back(next_id_);
    values.push_back({next_id_++, type});
  }

  std::string& text = instruction.text;
  if (!values.empty()) text = print_names(values) + " = ";
  text += format("\"{}\"({})", op, print_names(operands));
  if (!bodies.empty()) text += " (" + bodies + ")";
  if (!attributes.empty()) text += format(" {{{}}}", attributes);
  text += format(" : ({}) -> ({})\n", print_types(operands), print_types(values));
  instructions_.push_back(std::move(instruction));
  return values;
}

Values Builder::paste(const Fragment& fragment, const Values& operands) {
  require(operands.size() == fragment.parameters.size(), "a fragment takes {} operands, not {}",
          fragment.parameters.size(), operands.size());
  Instruction instruction;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].type != fragment.parameters[i]) {
      fail("a fragment takes {}, not {}", to_string(fragment.parameters[i]),
           to_string(operands[i].type));
    }
    instruction.reads.push_back(operands[i].id);
  }
  const int32_t base = std::exchange(next_id_, next_id_ + fragment.id_count);
  const auto is_operand = [&](int32_t id) { return id < std::ssize(operands); };
  const auto rename = [&](int32_t id) { return is_operand(id) ? operands[id].id : base + id; };
  const auto expose = [&](int32_t id) {
    if (!is_operand(id)) instruction.writes.push_back(rename(id));
    return rename(id);
  };

  append_renamed(instruction.text, fragment.text, rename);
  Values results;
  for (size_t i = 0; i < fragment.results.size(); ++i) {
    results.push_back({expose(fragment.result_ids[i]), fragment.results[i]});
  }
  for (const Check& check : fragment.checks) {
    checks_.push_back({expose(check.holds), check.complaint});
  }
  instructions_.push_back(std::move(instruction));
  return results;
}

void Builder::check(const Value& holds, Complaint complaint) {
  require(region_depth_ == 0, "a check cannot stand inside a region");
  require(holds.type == Type{kBool, {}}, "a check takes a boolean scalar");
  checks_.push_back({holds.id, std::move(complaint)});
}

Value Builder::before_widening(const Value& value) const {
  const auto found = narrow_.find(value.id);
  return found == narrow_.end() ? value : found->second;
}

Fragment Builder::finish(const Values& results, std::vector<size_t>* used) const {
  std::vector<bool> needed(next_id_);
  for (const Value& result : results) needed.at(result.id) = true;
  for (const Check& check : checks_) needed[check.holds] = true;
  std::vector<const Instruction*> kept;
  for (const Instruction& instruction : instructions_ | std::views::reverse) {
    if (std::ranges::none_of(instruction.writes, [&](int32_t id) { return needed[id]; })) continue;
    for (const int32_t id : instruction.reads) needed[id] = true;
    kept.push_back(&instruction);
  }

  Fragment fragment;
  std::vector<int32_t> new_ids(next_id_, -1);
  const auto rename = [&](int32_t id) {
    if (new_ids[id] < 0) new_ids[id] = fragment.id_count++;
    return new_ids[id];
  };
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (used != nullptr && !needed[parameters_[i].id]) continue;
    if (used != nullptr) used->push_back(i);
    rename(parameters_[i].id);
    fragment.parameters.push_back(parameters_[i].type);
  }
  for (const Instruction* instruction : kept | std::views::reverse) {
    append_renamed(fragment.text, instruction->text, rename);
  }
  for (const Value& result : results) {
    fragment.results.push_back(result.type);
    fragment.result_ids.push_back(rename(result.id));
  }
  for (const Check& check : checks_) {
    fragment.checks.push_back({rename(check.holds), check.complaint});
  }
  return fragment;
}

Value emit(std::string_view op, const Values& operands, Type result, std::string_view attributes) {
  return Builder::current().emit(op, operands, {std::move(result)}, attributes)[0];
}

std::string array_attribute(const Ints& values) {
  if (values.empty()) return "array<i64>";
  return "array<i64: " + join(values, [](int64_t value) { return std::to_string(value); }) + ">";
}

}  // namespace podling::hlo
