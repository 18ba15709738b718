// Compiling for devices that need not exist, to learn what a program would ask of them.
#pragma once

#include "runtime/client.h"
#include "runtime/offline/instructions.h"

namespace podling::runtime {

// All of it is for one device.
struct Analysis {
  int64_t argument_bytes = 0;
  int64_t result_bytes = 0;
  int64_t alias_bytes = 0;  // of results that take over an argument's memory
  int64_t temporary_bytes = 0;
  int64_t code_bytes = 0;
  Attributes cost;
  // For a partitioned program: each result's xla.OpSharding, and its tiles along each dimension.
  std::vector<std::string> result_shardings;
  std::vector<hlo::Ints> result_tiles;
  std::vector<Instruction> instructions;
};

// From the xla.HloProto that XLA dumps once it has assigned buffers, before it has made any code or
// counted the cost. Nothing if `dump` is only a part of one.
std::optional<Analysis> analyze_dump(std::string_view dump);

class OfflineCompiler {
 public:
  virtual ~OfflineCompiler() = default;
  // By id.
  virtual std::vector<DeviceInfo> devices() const = 0;
  // `options` is a serialized CompileOptions.
  virtual Analysis compile(const std::string& module, const std::string& options) const = 0;
};

// For a topology such as "v5e:2x2". Without one, as the CPU plugin needs, it starts a client.
std::unique_ptr<OfflineCompiler> make_offline_compiler(const std::string& path,
                                                       const std::optional<std::string>& topology,
                                                       const Attributes& options);

}  // namespace podling::runtime
