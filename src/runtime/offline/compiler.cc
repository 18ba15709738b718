#include "runtime/offline/compiler.h"

#include "hlo/ir/error.h"
#include "runtime/pjrt/executable.h"
#include "runtime/pjrt/values.h"
#include "runtime/protobuf.h"
#include "runtime/tiling.h"

namespace podling::runtime {
namespace {

Analysis analyze_module(std::string_view module) {
  Analysis analysis{.instructions = instructions_in(module)};
  for (const std::string_view all : messages_in(module, /*spmd_output_sharding*/ 12)) {
    for (const std::string_view sharding : element_shardings(all)) {
      analysis.result_shardings.emplace_back(sharding);
      analysis.result_tiles.push_back(parse_tilings(sharding).at(0).counts);
    }
  }
  return analysis;
}

Analysis analyze(const PjrtExecutable& executable) {
  Analysis analysis = analyze_module(executable.optimized_module());
  const auto memory = executable.memory();
  analysis.argument_bytes = memory.argument_size_in_bytes;
  analysis.result_bytes = memory.output_size_in_bytes;
  analysis.alias_bytes = memory.alias_size_in_bytes;
  analysis.temporary_bytes = memory.temp_size_in_bytes;
  analysis.code_bytes = memory.generated_code_size_in_bytes;
  try {
    analysis.cost = executable.cost();
  } catch (const hlo::Error&) {
    analysis.cost = {};  // the CUDA plugin counts none without a device
  }
  return analysis;
}

class TopologyCompiler : public OfflineCompiler {
 public:
  TopologyCompiler(Plugin plugin, const std::string& name, std::span<const PJRT_NamedValue> options)
      : plugin_(plugin),
        topology_(PJRT_CALL(plugin, TopologyDescription_Create, .topology_name = name.data(),
                            .topology_name_size = name.size(), .create_options = options.data(),
                            .num_options = options.size())
                      .topology) {}
  ~TopologyCompiler() override {
    PJRT_DESTROY(plugin_, TopologyDescription, .topology = topology_);
  }

  std::vector<DeviceInfo> devices() const override {
    const auto all =
        PJRT_CALL(plugin_, TopologyDescription_GetDeviceDescriptions, .topology = topology_);
    return describe_all(plugin_, all.descriptions, all.num_descriptions);
  }

  Analysis compile(const std::string& module, const std::string& options) const override {
    const PJRT_Program program = mlir_program(module);
    return analyze({plugin_, PJRT_CALL(plugin_, Compile, .topology = topology_, .program = &program,
                                       .compile_options = options.data(),
                                       .compile_options_size = options.size())
                                 .executable});
  }

 private:
  Plugin plugin_;
  PJRT_TopologyDescription* topology_;
};

class ClientCompiler : public OfflineCompiler {
 public:
  ClientCompiler(Plugin plugin, std::span<const PJRT_NamedValue> options)
      : plugin_(plugin),
        client_(PJRT_CALL(plugin, Client_Create, .create_options = options.data(),
                          .num_options = options.size())
                    .client) {}
  ~ClientCompiler() override { PJRT_DESTROY(plugin_, Client, .client = client_); }

  std::vector<DeviceInfo> devices() const override {
    const auto all = PJRT_CALL(plugin_, Client_Devices, .client = client_);
    return describe_all(plugin_, all.devices, all.num_devices);
  }

  Analysis compile(const std::string& module, const std::string& options) const override {
    return analyze(*compile_and_load(plugin_, client_, module, options));
  }

 private:
  Plugin plugin_;
  PJRT_Client* client_;
};

}  // namespace

// The field numbers are those of xla/service/hlo.proto.
std::optional<Analysis> analyze_dump(std::string_view dump) {
  std::vector<std::string_view> assignment;
  try {
    assignment = messages_in(dump, /*buffer_assignment*/ 3);
  } catch (const hlo::Error&) {
    return std::nullopt;
  }
  if (assignment.empty()) return std::nullopt;
  Analysis analysis = analyze_module(messages_in(dump, /*hlo_module*/ 1).at(0));
  for (const std::string_view buffer : messages_in(assignment[0], /*buffer_allocations*/ 3)) {
    const auto has = [&](uint64_t field) { return number_in(buffer, field) != 0; };
    // A colour stands for another memory, such as a core's own.
    if (has(/*is_thread_local*/ 3) || has(/*color*/ 8) || has(/*is_constant*/ 12)) continue;
    const int64_t bytes = number_in(buffer, /*size*/ 2);
    const bool is_argument = has(/*is_entry_computation_parameter*/ 5);
    const bool is_result = has(/*maybe_live_out*/ 7);
    if (is_argument) analysis.argument_bytes += bytes;
    if (is_result) analysis.result_bytes += bytes;
    if (is_argument && is_result) analysis.alias_bytes += bytes;
    if (!is_argument && !is_result) analysis.temporary_bytes += bytes;
  }
  return analysis;
}

std::unique_ptr<OfflineCompiler> make_offline_compiler(const std::string& path,
                                                       const std::optional<std::string>& topology,
                                                       const Attributes& options) {
  const Plugin plugin = Plugin::load(path);
  const std::vector<PJRT_NamedValue> named = to_named_values(options);
  if (topology) return std::make_unique<TopologyCompiler>(plugin, *topology, named);
  return std::make_unique<ClientCompiler>(plugin, named);
}

}  // namespace podling::runtime
