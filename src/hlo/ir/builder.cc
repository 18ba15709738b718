#include "hlo/ir/builder.h"

#include <algorithm>
#include <charconv>
#include <ranges>
#include <unordered_set>
#include <utility>

#include "hlo/ir/print.h"
#include "hlo/ir/text.h"

namespace podling::hlo {
namespace {

// `text` with every %N replaced by %rename(N). No other '%' is ever printed.
template <typename Rename>
std::string renamed(std::string_view text, Rename rename) {
  std::string out;
  for (size_t mark = text.find('%'); mark != std::string_view::npos; mark = text.find('%')) {
    out += text.substr(0, mark + 1);
    text.remove_prefix(mark + 1);
    int32_t id = 0;
    text.remove_prefix(std::from_chars(text.data(), text.data() + text.size(), id).ptr -
                       text.data());
    out += std::to_string(rename(id));
  }
  return out += text;
}

template <typename Holder>
void add_effects(Holder& holder, const Operation& operation) {
  holder.communicates |= operation.communicates;
  for (const FunctionPtr& callee : operation.callees) {
    const auto is_same = [&](const FunctionPtr& known) { return known->name == callee->name; };
    if (std::ranges::none_of(holder.callees, is_same)) holder.callees.push_back(callee);
  }
}

}  // namespace

Builder& Builder::current() {
  if (innermost() == nullptr) fail("no hlo::Builder is alive on this thread");
  return *innermost();
}

Value Builder::parameter(Type type) {
  return parameters_.emplace_back(Value{next_id_++, std::move(type)});
}

void Builder::add_region(const Region& region, Instruction& holder, Operation& operation) {
  Values parameters;
  std::unordered_set<int32_t> known;
  for (const Type& type : region.parameters) {
    known.insert(next_id_);
    parameters.push_back({next_id_++, type});
  }
  const size_t first = instructions_.size();
  ++region_depth_;
  emit({region.terminator}, region.body(parameters), {});
  --region_depth_;

  std::string& text = holder.regions;
  if (!text.empty()) text += ", ";
  text += format("{{\n^bb0({}):\n", join(parameters, [](const Value& value) {
                   return print_id(value.id) + ": " + to_string(value.type);
                 }));
  for (Instruction& inner : instructions_ | std::views::drop(first)) {
    inner.location = nullptr;  // it is printed with the holder's
    print(inner, text);
    add_effects(operation, *inner.operation);
    operation.flops += inner.operation->flops;
    for (const Value& operand : inner.operands) {
      if (!known.insert(operand.id).second) continue;
      holder.operands.push_back(operand);
      ++holder.captured;
    }
    for (const Value& result : inner.results) {
      known.insert(result.id);
      definitions_[result.id] = -1;
    }
  }
  instructions_.resize(first);
  text += '}';
}

Values Builder::append(Instruction instruction, const std::vector<Type>& results) {
  definitions_.resize(next_id_, -1);
  instruction.results.reserve(results.size());
  for (const Type& type : results) {
    instruction.results.push_back({next_id_++, type});
    definitions_.push_back(static_cast<int32_t>(instructions_.size()));
  }
  instruction.location = location_;
  return instructions_.emplace_back(std::move(instruction)).results;
}

Values Builder::emit(Operation operation, const Values& operands, const std::vector<Type>& results,
                     const std::vector<Region>& regions) {
  for (const Value& operand : operands) {
    require(operand.id >= 0, "{}: an operand has no value", operation.name);
  }
  Instruction instruction{.operands = operands};
  for (const Region& region : regions) add_region(region, instruction, operation);
  instruction.operation = std::make_shared<const Operation>(std::move(operation));
  return append(std::move(instruction), results);
}

Values Builder::copy(const Instruction& original, Values operands,
                     const std::vector<Type>& results) {
  Instruction instruction{original.operation, std::move(operands), original.captured};
  if (!original.regions.empty()) {
    std::unordered_map<int32_t, int32_t> ids;
    for (size_t i = original.operands.size() - original.captured; i < original.operands.size();
         ++i) {
      ids[original.operands[i].id] = instruction.operands[i].id;
    }
    instruction.regions = renamed(original.regions, [&](int32_t id) {
      const auto [entry, is_new] = ids.try_emplace(id, next_id_);
      if (is_new) ++next_id_;
      return entry->second;
    });
  }
  return append(std::move(instruction), results);
}

Values Builder::paste(const Fragment& fragment, const Values& operands) {
  require(operands.size() == fragment.parameters.size(), "a fragment takes {} operands, not {}",
          fragment.parameters.size(), operands.size());
  std::vector<int32_t> ids(fragment.id_count);
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].type != fragment.parameters[i]) {
      fail("a fragment takes {}, not {}", to_string(fragment.parameters[i]),
           to_string(operands[i].type));
    }
    ids[i] = operands[i].id;
  }
  for (const Instruction& instruction : fragment.instructions) {
    Values own = instruction.operands;
    for (Value& operand : own) operand.id = ids[operand.id];
    const Values results = copy(instruction, std::move(own), types_of(instruction.results));
    for (size_t i = 0; i < results.size(); ++i) ids[instruction.results[i].id] = results[i].id;
  }
  for (const Check& check : fragment.checks) checks_.push_back({ids[check.holds], check.assertion});
  Values results;
  for (size_t i = 0; i < fragment.results.size(); ++i) {
    results.push_back({ids[fragment.result_ids[i]], fragment.results[i]});
  }
  return results;
}

const Instruction* Builder::definition(const Value& value) const {
  const bool is_known = value.id < std::ssize(definitions_) && definitions_[value.id] >= 0;
  return is_known ? &instructions_[definitions_[value.id]] : nullptr;
}

void Builder::check(const Value& holds, DeviceAssert assertion) {
  require(region_depth_ == 0, "a check cannot stand inside a region");
  require(holds.type == Type{kBool, {}}, "a check takes a boolean scalar");
  checks_.push_back({holds.id, std::move(assertion)});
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
    const auto is_needed = [&](const Value& result) { return needed[result.id]; };
    if (std::ranges::none_of(instruction.results, is_needed)) continue;
    for (const Value& operand : instruction.operands) needed[operand.id] = true;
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
  fragment.instructions.reserve(kept.size());
  for (const Instruction* original : kept | std::views::reverse) {
    Instruction& instruction = fragment.instructions.emplace_back(*original);
    for (Value& result : instruction.results) result.id = rename(result.id);
    for (Value& operand : instruction.operands) operand.id = rename(operand.id);
    instruction.regions = renamed(original->regions, rename);
    add_effects(fragment, *instruction.operation);
  }
  for (const Value& result : results) {
    fragment.results.push_back(result.type);
    fragment.result_ids.push_back(rename(result.id));
  }
  for (const Check& check : checks_) {
    fragment.checks.push_back({rename(check.holds), check.assertion});
  }
  return fragment;
}

Value emit(Operation operation, const Values& operands, Type result) {
  return Builder::current().emit(std::move(operation), operands, {std::move(result)})[0];
}

Fragment write_fragment(const std::vector<Type>& parameters,
                        const std::function<Values(const Values&)>& body) {
  Builder builder;
  Values values;
  for (const Type& type : parameters) values.push_back(builder.parameter(type));
  return builder.finish(body(values));
}

std::string array_attribute(const Ints& values) {
  if (values.empty()) return "array<i64>";
  return "array<i64: " + join(values, [](int64_t value) { return std::to_string(value); }) + ">";
}

}  // namespace podling::hlo
