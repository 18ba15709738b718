// Lets a program on the CPU plugin call a function of this process, through hlo::host_call.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace podling::runtime {

struct Plugin;

struct HostCall {
  struct Array {
    void* data;
    std::span<const int64_t> shape;
  };

  // Calls work(0) to work(count - 1) on XLA's threads, this one included, and waits for all.
  virtual void in_parallel(int64_t count, const std::function<void(int64_t)>& work) const = 0;

  std::span<const int64_t> numbers;
  std::vector<Array> operands;
  Array result{};
  int64_t threads = 1;

 protected:
  ~HostCall() = default;
};

// What it throws fails the program.
void set_host_function(void (*function)(const HostCall&));
// For a plugin whose platform is the CPU. It does nothing if the plugin has no such interface.
void connect_host_calls(const Plugin& plugin);
bool has_host_calls();

}  // namespace podling::runtime
