// A loaded PJRT plugin, and calls into it that throw instead of returning errors.
#pragma once

#include <pjrt_c_api.h>

#include <optional>
#include <string>

#include "runtime/process.h"

namespace podling::runtime {

// Calls PJRT_<function> with the given designated fields and returns its argument struct.
#define PJRT_CALL(plugin, function, ...) \
  (plugin).call(                         \
      (plugin).api->PJRT_##function,     \
      PJRT_##function##_Args{.struct_size = PJRT_##function##_Args_STRUCT_SIZE, __VA_ARGS__})

#define PJRT_DESTROY(plugin, type, ...)                 \
  (plugin).destroy((plugin).api->PJRT_##type##_Destroy, \
                   {.struct_size = PJRT_##type##_Destroy_Args_STRUCT_SIZE, __VA_ARGS__})

struct Plugin {
  // A plugin is never unloaded: its threads outlive any client.
  static Plugin load(const std::string& path);

  // Tells one release of the plugin from another, wherever each is installed.
  std::string build() const;

  template <typename Args>
  Args call(PJRT_Error* (*function)(Args*), Args arguments) const {
    check(function(&arguments));
    return arguments;
  }

  // Destructors have no one to report to, and in a forked child the plugin must not be called.
  template <typename Args>
  void destroy(PJRT_Error* (*function)(Args*), Args arguments) const {
    if (!forked_from_client()) message(function(&arguments));
  }

  // Both release the error.
  void check(PJRT_Error* error) const;
  std::optional<std::string> message(PJRT_Error* error) const;

  const PJRT_Api* api = nullptr;
};

}  // namespace podling::runtime
