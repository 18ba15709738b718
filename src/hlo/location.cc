#include "hlo/location.h"

namespace podling::hlo {
namespace {

constexpr std::string_view kOpening = " loc(\"";

template <typename Visit>
void for_each_line(std::string_view text, Visit visit) {
  for (size_t end = text.find('\n'); end != std::string_view::npos; end = text.find('\n')) {
    visit(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
}

// Other code searches a program for '%', '=' and quotes.
std::string escaped(std::string_view name) {
  constexpr std::string_view kPlain = "/._-:[]() ";
  std::string text;
  for (const unsigned char c : name) {
    const bool plain =
        c < 128 && (std::isalnum(c) != 0 || kPlain.find(static_cast<char>(c)) != kPlain.npos);
    text += plain ? std::string(1, static_cast<char>(c)) : format("\\{:02X}", c);
  }
  return text;
}

}  // namespace

Fragment located(Fragment fragment, std::string_view name) {
  const std::string location = format("{}{}\")", kOpening, escaped(name));
  std::string text;
  for_each_line(fragment.text, [&](std::string_view line) {
    text += line;
    if (line.ends_with(')')) text += location;  // other lines open a region
    text += '\n';
  });
  fragment.text = std::move(text);
  return fragment;
}

uint64_t hash_without_locations(std::string_view module) {
  uint64_t hash = 0;
  for_each_line(module, [&](std::string_view line) {
    hash = hash * 0x9E3779B97F4A7C15 +
           std::hash<std::string_view>()(line.substr(0, line.find(kOpening)));
  });
  return hash;
}

}  // namespace podling::hlo
