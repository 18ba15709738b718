#include "runtime/protobuf.h"

#include "hlo/ir/error.h"

namespace podling::runtime {
namespace {

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

std::string_view take(std::string_view& bytes, uint64_t count) {
  hlo::require(count <= bytes.size(), "XLA returned a truncated message");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

uint64_t take_varint(std::string_view& bytes) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<uint8_t>(take(bytes, 1)[0]);
    value |= static_cast<uint64_t>(byte & 0x7F) << shift;
    if (byte < 0x80) break;
  }
  return value;
}

std::string_view take_value(std::string_view& bytes, uint64_t type) {
  if (type == kBytes) return take(bytes, take_varint(bytes));
  if (type != kVarint) return take(bytes, type == kFixed32 ? 4 : 8);
  const std::string_view start = bytes;
  take_varint(bytes);
  return start.substr(0, start.size() - bytes.size());
}

}  // namespace

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string field(uint64_t number, int64_t value) { return varint(number << 3) + varint(value); }

std::string field(uint64_t number, const std::string& message) {
  return varint(number << 3 | kBytes) + varint(message.size()) + message;
}

std::vector<std::string_view> messages_in(std::string_view message, uint64_t number) {
  std::vector<std::string_view> values;
  while (!message.empty()) {
    const uint64_t tag = take_varint(message);
    const std::string_view value = take_value(message, tag & 7);
    if (tag >> 3 == number) values.push_back(value);
  }
  return values;
}

std::vector<int64_t> numbers_in(std::string_view message, uint64_t number) {
  std::vector<int64_t> numbers;
  for (std::string_view packed : messages_in(message, number)) {
    while (!packed.empty()) numbers.push_back(static_cast<int64_t>(take_varint(packed)));
  }
  return numbers;
}

int64_t number_in(std::string_view message, uint64_t number) {
  const std::vector<int64_t> numbers = numbers_in(message, number);
  return numbers.empty() ? 0 : numbers.back();
}

std::string_view without_padding(std::string_view message) {
  std::string_view rest = message;
  while (!rest.empty() && rest[0] != 0) {
    const uint64_t tag = take_varint(rest);
    take_value(rest, tag & 7);
  }
  return message.substr(0, message.size() - rest.size());
}

}  // namespace podling::runtime
