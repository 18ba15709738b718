// Just enough of the protocol buffer wire format for the few XLA messages that cross PJRT.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace podling::runtime {

std::string varint(uint64_t value);
std::string field(uint64_t number, int64_t value);
std::string field(uint64_t number, const std::string& message);

// The values of one field of `message`. Numbers may be packed or not.
std::vector<std::string_view> messages_in(std::string_view message, uint64_t number);
std::vector<int64_t> numbers_in(std::string_view message, uint64_t number);
// Of a field that is not repeated; 0 if it is absent.
int64_t number_in(std::string_view message, uint64_t number);

// Up to the zero bytes that follow the last field.
std::string_view without_padding(std::string_view message);

}  // namespace podling::runtime
