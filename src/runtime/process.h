// What belongs to the process as a whole: its environment, its pages, and whether it was forked.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace podling::runtime {

// An empty one counts as unset. podling_host/base/environment.py lists them all.
std::optional<std::string> variable(const char* name);
// False if the variable is unset, "0" or "false".
bool flag(const char* name);

// XLA's threads do not survive fork(), so a child must not touch a client that its parent started.
void note_client_started();
bool forked_from_client();

// Whether it has over half of the memory maps that the kernel allows. Past all, XLA crashes.
bool is_short_of_memory_maps();
// XLA's CPU runtime allocates once it has consumed a program's arguments. This raises before that,
// if the kernel would refuse so much.
void require_host_memory(int64_t bytes);

// A large block then takes one fault for 2 MiB, where the kernel allows it.
void prefer_huge_pages(void* block, size_t bytes);

}  // namespace podling::runtime
