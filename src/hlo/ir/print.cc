#include "hlo/ir/print.h"

#include <span>

#include "hlo/ir/text.h"

namespace podling::hlo {
namespace {

constexpr std::string_view kLocation = " loc(";

template <typename Visit>
void for_each_line(std::string_view text, Visit visit) {
  for (size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
    visit(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
}

std::string names(std::span<const Value> values) {
  return join(values, [](const Value& value) { return print_id(value.id); });
}

std::string types(std::span<const Value> values) {
  return join(values, [](const Value& value) { return to_string(value.type); });
}

void print_plain(const Instruction& it, std::string& text) {
  const auto arguments = std::span(it.operands).first(it.operands.size() - it.captured);
  if (!it.results.empty()) text += names(it.results) + " = ";
  text += format("\"{}\"({})", it.operation->name, names(arguments));
  if (!it.regions.empty()) text += " (" + it.regions + ")";
  if (!it.operation->attributes.empty()) text += format(" {{{}}}", it.operation->attributes);
  text += format(" : ({}) -> ({})\n", types(arguments), types(it.results));
}

}  // namespace

void print(const Instruction& instruction, std::string& text) {
  if (!instruction.location || instruction.location->name.empty()) {
    return print_plain(instruction, text);
  }
  const std::string location =
      format("{}{})", kLocation, string_literal(instruction.location->name));
  std::string plain;
  print_plain(instruction, plain);
  for_each_line(plain, [&](std::string_view line) {
    text += line;
    if (line.ends_with(')')) text += location;  // other lines open a region
    text += '\n';
  });
}

std::string print_instructions(const Fragment& fragment) {
  std::string text;
  for (const Instruction& instruction : fragment.instructions) print(instruction, text);
  return text;
}

std::string describe(const Fragment& fragment) {
  std::string text = join(fragment.parameters, [](const Type& type) { return to_string(type); });
  text += "\n" + print_instructions(fragment) + join(fragment.result_ids, print_id);
  for (const auto& [holds, assertion] : fragment.checks) {
    text += format("\n{} {} {}", holds, static_cast<int>(assertion.kind), assertion.message);
  }
  return text;
}

// Above all '%' is escaped, which stands for a value wherever a Builder finds it.
std::string string_literal(std::string_view text) {
  constexpr std::string_view kPlain = "/._-:[]() ,{}$";
  std::string literal = "\"";
  for (const unsigned char c : text) {
    const bool plain =
        c < 128 && (std::isalnum(c) != 0 || kPlain.find(static_cast<char>(c)) != kPlain.npos);
    literal += plain ? std::string(1, static_cast<char>(c)) : format("\\{:02X}", c);
  }
  return literal + "\"";
}

uint64_t hash_without_locations(std::string_view module) {
  uint64_t hash = 0;
  for_each_line(module, [&](std::string_view line) {
    hash = hash * 0x9E3779B97F4A7C15 +
           std::hash<std::string_view>()(line.substr(0, line.find(kLocation)));
  });
  return hash;
}

}  // namespace podling::hlo
