// What the engine asks of the Python package. None is called with an engine lock held.
#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <string>

#include "graph/cache.h"

namespace podling::aten {

struct PythonHooks {
  // The name of an op with the same schema as this one ("add.Tensor") that decomposes it.
  std::function<std::optional<std::string>(const std::string& op)> find_decomposition;
  // Told of each op the first time that it runs on the CPU.
  std::function<void(const std::string& op, const std::string& reason)> warn_of_fallback;
  // Whether this is Ctrl-C or the like, which must reach the user even from a meta kernel.
  std::function<bool(const std::exception& error)> is_interrupt;
};

inline PythonHooks& python_hooks = graph::immortal<PythonHooks>();

}  // namespace podling::aten
