#pragma once

#include "runtime/client.h"
#include "runtime/pjrt/plugin.h"

namespace podling::runtime {

// A compiled program, which need not be loaded on any device. It owns the handle.
class PjrtExecutable : public Executable {
 public:
  PjrtExecutable(Plugin plugin, PJRT_Executable* handle) : plugin_(plugin), handle_(handle) {}
  ~PjrtExecutable() override { PJRT_DESTROY(plugin_, Executable, .executable = handle_); }
  PjrtExecutable(const PjrtExecutable&) = delete;
  PjrtExecutable& operator=(const PjrtExecutable&) = delete;

  std::vector<hlo::Tiling> result_tilings() const override;
  std::optional<std::string> serialize() const override;

  // The xla.HloModuleProto that one device runs.
  std::string optimized_module() const;
  PJRT_Executable_GetCompiledMemoryStats_Args memory() const;
  // The compiler's estimates, such as "flops".
  Attributes cost() const;

 protected:
  Plugin plugin_;
  PJRT_Executable* handle_;
};

// One that a client has loaded. It owns that handle too.
struct LoadedExecutable : PjrtExecutable {
  LoadedExecutable(Plugin plugin, PJRT_LoadedExecutable* loaded);
  ~LoadedExecutable() override { PJRT_DESTROY(plugin_, LoadedExecutable, .executable = loaded); }

  int64_t code_bytes() const override { return stats.generated_code_size_in_bytes; }

  PJRT_LoadedExecutable* loaded;
  size_t output_count;
  size_t device_count;
  PJRT_Executable_GetCompiledMemoryStats_Args stats;
};

// `options` is a serialized CompileOptions.
std::unique_ptr<LoadedExecutable> compile_and_load(Plugin plugin, PJRT_Client* client,
                                                   const std::string& module,
                                                   const std::string& options);

}  // namespace podling::runtime
