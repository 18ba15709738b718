// Lets a program on the CPU plugin call a function of this process.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

namespace podling::runtime {
struct Plugin;
}

namespace podling::cpu {

// Stored programs call this name, so it changes whenever the meaning of a call does. The first
// operand holds the call's numbers. All arrays are row-major.
inline constexpr std::string_view kHostCallTarget = "podling_host_1";

struct HostCall {
  struct Array {
    void* data;
    std::span<const int64_t> shape;
  };

  std::span<const int64_t> numbers;
  std::vector<Array> operands;
  Array result{};
  int64_t threads = 1;
};

// XLA's threads share out the pieces, and the one that does the last then finishes. It outlives the
// call: of that, only the arrays' data stays valid.
struct HostWork {
  int64_t pieces = 1;
  std::function<void(int64_t piece)> run;
  std::function<void()> finish;  // may be empty
};

// In kernels.cc. What it or its work throws fails the program.
HostWork work_of(const HostCall& call);
// For a plugin whose platform is the CPU. False if the plugin has no such interface.
bool connect_host_calls(const runtime::Plugin& plugin);

}  // namespace podling::cpu
