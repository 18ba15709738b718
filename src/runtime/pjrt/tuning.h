// What a backend does to its platform's plugin when a client starts.
#pragma once

#include <functional>
#include <string>

namespace podling::runtime {

struct Plugin;

struct Tuning {
  std::string compile_options;  // serialized; they extend each program's
  bool calls_host = false;      // whether programs may call functions of this process
  std::function<void()> before_new_program = [] {};
};
using Tuner = Tuning (*)(const Plugin&);

// Only while the library is being loaded.
void register_tuner(const std::string& platform, Tuner tuner);
Tuning tune(const std::string& platform, const Plugin& plugin);

}  // namespace podling::runtime
