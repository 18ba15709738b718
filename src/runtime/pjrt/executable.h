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

  size_t result_count() const;
  // The xla.HloModuleProto that one device runs.
  std::string optimized_module() const;
  PJRT_Executable_GetCompiledMemoryStats_Args memory() const;
  // The compiler's estimates, such as "flops".
  Attributes cost() const;

 private:
  Plugin plugin_;
  PJRT_Executable* handle_;
};

}  // namespace podling::runtime
