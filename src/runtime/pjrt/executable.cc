#include "runtime/pjrt/executable.h"

#include "hlo/ir/error.h"
#include "runtime/pjrt/values.h"
#include "runtime/protobuf.h"
#include "runtime/tiling.h"

namespace podling::runtime {

std::vector<hlo::Tiling> PjrtExecutable::result_tilings() const {
  const std::string module = optimized_module();
  const auto found = messages_in(module, /*spmd_output_sharding*/ 12);
  hlo::require(!found.empty(), "the PJRT plugin does not tell how it shards results");
  return parse_tilings(found[0]);
}

std::optional<std::string> PjrtExecutable::serialize() const {
  const auto call = PJRT_CALL(plugin_, Executable_Serialize, .executable = handle_);
  const std::unique_ptr<PJRT_SerializedExecutable, void (*)(PJRT_SerializedExecutable*)> owner(
      call.serialized_executable, call.serialized_executable_deleter);
  return std::string(call.serialized_bytes, call.serialized_bytes_size);
}

std::string PjrtExecutable::optimized_module() const {
  PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE};
  PJRT_CALL(plugin_, Executable_OptimizedProgram, .executable = handle_, .program = &program);
  std::string code(program.code_size, 0);
  program.code = code.data();
  PJRT_CALL(plugin_, Executable_OptimizedProgram, .executable = handle_, .program = &program);
  if (std::string_view(program.format, program.format_size) == "hlo") return code;
  return std::string(messages_in(code, /*hlo_module*/ 1).at(0));  // it comes with its config
}

PJRT_Executable_GetCompiledMemoryStats_Args PjrtExecutable::memory() const {
  return PJRT_CALL(plugin_, Executable_GetCompiledMemoryStats, .executable = handle_);
}

Attributes PjrtExecutable::cost() const {
  const auto found = PJRT_CALL(plugin_, Executable_GetCostAnalysis, .executable = handle_);
  return to_attributes({found.properties, found.num_properties});
}

LoadedExecutable::LoadedExecutable(Plugin plugin, PJRT_LoadedExecutable* loaded)
    : PjrtExecutable(plugin,
                     PJRT_CALL(plugin, LoadedExecutable_GetExecutable, .loaded_executable = loaded)
                         .executable),
      loaded(loaded),
      output_count(PJRT_CALL(plugin, Executable_NumOutputs, .executable = handle_).num_outputs),
      device_count(PJRT_CALL(plugin, LoadedExecutable_AddressableDevices, .executable = loaded)
                       .num_addressable_devices) {
  try {
    stats = memory();
  } catch (const hlo::Error&) {
    stats = {};  // a plugin need not tell
  }
}

std::unique_ptr<LoadedExecutable> compile_and_load(Plugin plugin, PJRT_Client* client,
                                                   const std::string& module,
                                                   const std::string& options) {
  const PJRT_Program program = mlir_program(module);
  const auto call =
      PJRT_CALL(plugin, Client_Compile, .client = client, .program = &program,
                .compile_options = options.data(), .compile_options_size = options.size());
  return std::make_unique<LoadedExecutable>(plugin, call.executable);
}

}  // namespace podling::runtime
