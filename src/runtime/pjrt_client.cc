#include "runtime/pjrt_client.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "hlo/error.h"
#include "runtime/plugin.h"
#include "runtime/process.h"
#include "runtime/protobuf.h"
#include "runtime/tiling.h"

namespace podling::runtime {
namespace {

// Below this a copy during the call is cheaper than waiting for a callback.
constexpr int64_t kSmallUploadBytes = 1 << 16;

PJRT_Buffer_Type buffer_type(hlo::DType dtype) {
  constexpr std::array kTypes = {
      PJRT_Buffer_Type_PRED,     PJRT_Buffer_Type_U8,     PJRT_Buffer_Type_U16,
      PJRT_Buffer_Type_U32,      PJRT_Buffer_Type_U64,    PJRT_Buffer_Type_S8,
      PJRT_Buffer_Type_S16,      PJRT_Buffer_Type_S32,    PJRT_Buffer_Type_S64,
      PJRT_Buffer_Type_F8E4M3FN, PJRT_Buffer_Type_F8E5M2, PJRT_Buffer_Type_F16,
      PJRT_Buffer_Type_BF16,     PJRT_Buffer_Type_F32,    PJRT_Buffer_Type_F64,
      PJRT_Buffer_Type_C64,      PJRT_Buffer_Type_C128};
  return kTypes[static_cast<size_t>(dtype)];
}

// The result points into `name` and `value`.
PJRT_NamedValue to_named_value(const std::string& name, const Attribute& value) {
  PJRT_NamedValue named{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                        .name = name.data(),
                        .name_size = name.size(),
                        .value_size = 1};
  if (const auto* text = std::get_if<std::string>(&value)) {
    named.type = PJRT_NamedValue_kString;
    named.string_value = text->data();
    named.value_size = text->size();
  } else if (const auto* list = std::get_if<hlo::Ints>(&value)) {
    named.type = PJRT_NamedValue_kInt64List;
    named.int64_array_value = list->data();
    named.value_size = list->size();
  } else if (const auto* integer = std::get_if<int64_t>(&value)) {
    named.type = PJRT_NamedValue_kInt64;
    named.int64_value = *integer;
  } else if (const auto* real = std::get_if<double>(&value)) {
    named.type = PJRT_NamedValue_kFloat;
    named.float_value = static_cast<float>(*real);
  } else {
    named.type = PJRT_NamedValue_kBool;
    named.bool_value = std::get<bool>(value);
  }
  return named;
}

Attribute to_attribute(const PJRT_NamedValue& named) {
  switch (named.type) {
    case PJRT_NamedValue_kString:
      return std::string(named.string_value, named.value_size);
    case PJRT_NamedValue_kInt64List:
      return hlo::Ints(named.int64_array_value, named.int64_array_value + named.value_size);
    case PJRT_NamedValue_kInt64:
      return named.int64_value;
    case PJRT_NamedValue_kFloat:
      return static_cast<double>(named.float_value);
    default:
      return named.bool_value;
  }
}

DeviceInfo describe(Plugin plugin, PJRT_Device* device) {
  auto* about = PJRT_CALL(plugin, Device_GetDescription, .device = device).device_description;
  const auto kind = PJRT_CALL(plugin, DeviceDescription_Kind, .device_description = about);
  DeviceInfo info{
      PJRT_CALL(plugin, DeviceDescription_Id, .device_description = about).id,
      PJRT_CALL(plugin, DeviceDescription_ProcessIndex, .device_description = about).process_index,
      {kind.device_kind, kind.device_kind_size},
      {}};
  const auto list = PJRT_CALL(plugin, DeviceDescription_Attributes, .device_description = about);
  for (const PJRT_NamedValue& named : std::span(list.attributes, list.num_attributes)) {
    info.attributes.emplace(std::string(named.name, named.name_size), to_attribute(named));
  }
  return info;
}

// The result points into `module`.
PJRT_Program mlir_program(const std::string& module) {
  constexpr std::string_view kFormat = "mlir";
  return {.struct_size = PJRT_Program_STRUCT_SIZE,
          .code = const_cast<char*>(module.data()),
          .code_size = module.size(),
          .format = kFormat.data(),
          .format_size = kFormat.size()};
}

struct PjrtBuffer : Buffer {
  PjrtBuffer(Plugin plugin, PJRT_Buffer* handle) : plugin(plugin), handle(handle) {}
  ~PjrtBuffer() override { PJRT_DESTROY(plugin, Buffer, .buffer = handle); }

  hlo::Ints shape() const override {
    const auto found = PJRT_CALL(plugin, Buffer_Dimensions, .buffer = handle);
    return {found.dims, found.dims + found.num_dims};
  }
  int device_id() const override {
    return describe(plugin, PJRT_CALL(plugin, Buffer_Device, .buffer = handle).device).id;
  }

  Plugin plugin;
  PJRT_Buffer* handle;
};

struct PjrtExecutable : Executable {
  PjrtExecutable(Plugin plugin, PJRT_LoadedExecutable* handle)
      : plugin(plugin),
        handle(handle),
        inner(PJRT_CALL(plugin, LoadedExecutable_GetExecutable, .loaded_executable = handle)
                  .executable),
        output_count(PJRT_CALL(plugin, Executable_NumOutputs, .executable = inner).num_outputs),
        device_count(PJRT_CALL(plugin, LoadedExecutable_AddressableDevices, .executable = handle)
                         .num_addressable_devices) {}
  ~PjrtExecutable() override {
    PJRT_DESTROY(plugin, Executable, .executable = inner);
    PJRT_DESTROY(plugin, LoadedExecutable, .executable = handle);
  }

  std::vector<hlo::Tiling> result_tilings() const override {
    PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE};
    PJRT_CALL(plugin, Executable_OptimizedProgram, .executable = inner, .program = &program);
    std::string code(program.code_size, 0);
    program.code = code.data();
    PJRT_CALL(plugin, Executable_OptimizedProgram, .executable = inner, .program = &program);
    const bool has_config = std::string_view(program.format, program.format_size) != "hlo";
    const std::string_view module = has_config ? messages_in(code, /*hlo_module*/ 1).at(0) : code;
    const auto found = messages_in(module, /*spmd_output_sharding*/ 12);
    hlo::require(!found.empty(), "the PJRT plugin does not tell how it shards results");
    return parse_tilings(found[0]);
  }

  Plugin plugin;
  PJRT_LoadedExecutable* handle;
  PJRT_Executable* inner;
  size_t output_count;
  size_t device_count;
};

// Calls `done` when the last device has let go of it.
struct Completion {
  explicit Completion(OnDone done) : done(std::move(done)) {}
  ~Completion() { done(std::move(error)); }

  OnDone done;
  std::mutex mutex;
  std::optional<std::string> error;
};

class PjrtClient : public Client {
 public:
  PjrtClient(Plugin plugin, const Attributes& options, std::shared_ptr<KeyValueStore> store)
      : plugin_(plugin), store_(std::move(store)) {
    std::vector<PJRT_NamedValue> named;
    for (const auto& [name, value] : options) named.push_back(to_named_value(name, value));
    PJRT_Client_Create_Args create{.struct_size = PJRT_Client_Create_Args_STRUCT_SIZE,
                                   .create_options = named.data(),
                                   .num_options = named.size()};
    if (store_) connect(*store_, create);
    client_ = plugin_.call(plugin_.api->PJRT_Client_Create, create).client;
    note_client_started();
    const auto name = PJRT_CALL(plugin_, Client_PlatformName, .client = client_);
    platform_.assign(name.platform_name, name.platform_name_size);
    process_index_ = PJRT_CALL(plugin_, Client_ProcessIndex, .client = client_).process_index;

    const auto all = PJRT_CALL(plugin_, Client_Devices, .client = client_);
    for (PJRT_Device* device : std::span(all.devices, all.num_devices)) {
      global_devices_.push_back(describe(plugin_, device));
    }
    std::ranges::sort(global_devices_, {}, &DeviceInfo::id);
    const auto own = PJRT_CALL(plugin_, Client_AddressableDevices, .client = client_);
    handles_.assign(own.addressable_devices, own.addressable_devices + own.num_addressable_devices);
    for (PJRT_Device* device : handles_) local_devices_.push_back(describe(plugin_, device));
  }

  ~PjrtClient() override { PJRT_DESTROY(plugin_, Client, .client = client_); }

  const std::string& platform() const override { return platform_; }
  int process_index() const override { return process_index_; }
  const std::vector<DeviceInfo>& local_devices() const override { return local_devices_; }
  const std::vector<DeviceInfo>& global_devices() const override { return global_devices_; }

  BufferPtr upload(const HostArray& array, int device) override {
    const bool small = array.type.bytes() < kSmallUploadBytes;
    const auto call = PJRT_CALL(
        plugin_, Client_BufferFromHostBuffer, .client = client_, .data = array.bytes.get(),
        .type = buffer_type(array.type.dtype), .dims = array.type.shape.data(),
        .num_dims = array.type.shape.size(),
        .host_buffer_semantics = small ? PJRT_HostBufferSemantics_kImmutableOnlyDuringCall
                                       : PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes,
        .device = handles_.at(device));
    auto buffer = std::make_shared<PjrtBuffer>(plugin_, call.buffer);
    if (small) {
      PJRT_DESTROY(plugin_, Event, .event = call.done_with_host_buffer);
    } else {
      on_ready(call.done_with_host_buffer, [keep_alive = array.bytes](const auto& /*error*/) {});
    }
    return buffer;
  }

  HostArray download(const Buffer& buffer, const hlo::Type& type) override {
    HostArray array = HostArray::allocate(type);
    // Without a layout the bytes would arrive in the device's order, which a TPU chooses freely.
    hlo::Ints order = hlo::range(std::ssize(type.shape));
    std::ranges::reverse(order);
    PJRT_Buffer_MemoryLayout layout{
        .struct_size = PJRT_Buffer_MemoryLayout_STRUCT_SIZE,
        .tiled = {.struct_size = PJRT_Buffer_MemoryLayout_Tiled_STRUCT_SIZE,
                  .minor_to_major = order.data(),
                  .minor_to_major_size = order.size()},
        .type = PJRT_Buffer_MemoryLayout_Type_Tiled};
    PJRT_Event* event =
        PJRT_CALL(plugin_, Buffer_ToHostBuffer,
                  .src = static_cast<const PjrtBuffer&>(buffer).handle, .host_layout = &layout,
                  .dst = array.bytes.get(), .dst_size = static_cast<size_t>(type.bytes()))
            .event;
    PJRT_Event_Await_Args await{.struct_size = PJRT_Event_Await_Args_STRUCT_SIZE, .event = event};
    PJRT_Error* error = plugin_.api->PJRT_Event_Await(&await);
    PJRT_DESTROY(plugin_, Event, .event = event);
    plugin_.check(error);
    return array;
  }

  std::unique_ptr<Executable> compile(const std::string& module,
                                      const CompileOptions& options) override {
    const std::string bytes = options.serialize();
    const PJRT_Program program = mlir_program(module);
    return std::make_unique<PjrtExecutable>(
        plugin_, PJRT_CALL(plugin_, Client_Compile, .client = client_, .program = &program,
                           .compile_options = bytes.data(), .compile_options_size = bytes.size())
                     .executable);
  }

  std::vector<Buffers> execute(const Executable& executable, std::span<const Launch> launches,
                               std::span<const int64_t> keep, OnDone done) override {
    const auto& program = static_cast<const PjrtExecutable&>(executable);
    const size_t count = launches.size();
    const size_t argument_count = launches[0].arguments.size();
    std::vector<PJRT_Buffer*> inputs;
    inputs.reserve(count * argument_count);
    std::vector<PJRT_Buffer*> outputs(count * program.output_count);
    std::vector<PJRT_Buffer* const*> input_lists;
    std::vector<PJRT_Buffer**> output_lists;
    for (const Launch& launch : launches) {
      input_lists.push_back(inputs.data() + inputs.size());
      output_lists.push_back(outputs.data() + output_lists.size() * program.output_count);
      for (const BufferPtr& argument : launch.arguments) {
        inputs.push_back(static_cast<PjrtBuffer&>(*argument).handle);
      }
    }

    PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                                .non_donatable_input_indices = keep.data(),
                                .num_non_donatable_input_indices = keep.size()};
    std::vector<PJRT_Event*> events(count);
    PJRT_CALL(
        plugin_, LoadedExecutable_Execute, .executable = program.handle, .options = &options,
        .argument_lists = input_lists.data(), .num_devices = count, .num_args = argument_count,
        .output_lists = output_lists.data(), .device_complete_events = events.data(),
        .execute_device = count < program.device_count ? handles_.at(launches[0].device) : nullptr);

    const auto completion = std::make_shared<Completion>(std::move(done));
    std::vector<Buffers> results(count);
    for (size_t i = 0; i < count; ++i) {
      results[i].reserve(program.output_count);
      for (PJRT_Buffer* output : std::span(output_lists[i], program.output_count)) {
        results[i].push_back(std::make_shared<PjrtBuffer>(plugin_, output));
      }
      on_ready(events[i], [completion](std::optional<std::string> error) {
        const std::scoped_lock lock(completion->mutex);
        if (!completion->error) completion->error = std::move(error);
      });
    }
    return results;
  }

 private:
  // Takes over the event.
  void on_ready(PJRT_Event* event, OnDone done) const {
    using Waiter = std::pair<Plugin, OnDone>;
    const auto notify = [](PJRT_Error* error, void* argument) {
      const std::unique_ptr<Waiter> waiter(static_cast<Waiter*>(argument));
      waiter->second(waiter->first.message(error));
    };
    PJRT_CALL(plugin_, Event_OnReady, .event = event, .callback = notify,
              .user_arg = new Waiter(plugin_, std::move(done)));
    PJRT_DESTROY(plugin_, Event, .event = event);
  }

  Plugin plugin_;
  std::shared_ptr<KeyValueStore> store_;
  PJRT_Client* client_ = nullptr;
  std::string platform_;
  int process_index_ = 0;
  std::vector<PJRT_Device*> handles_;
  std::vector<DeviceInfo> local_devices_;
  std::vector<DeviceInfo> global_devices_;
};

}  // namespace

std::unique_ptr<Client> make_pjrt_client(const std::string& path, const Attributes& options,
                                         std::shared_ptr<KeyValueStore> store) {
  const Plugin plugin = Plugin::load(path);
  try {
    return std::make_unique<PjrtClient>(plugin, options, std::move(store));
  } catch (const hlo::Error& error) {
    hlo::fail("the PJRT plugin {} could not start: {}", path, error.what());
  }
}

void compile_offline(const std::string& path, const std::string& topology,
                     const std::string& module, const CompileOptions& options) {
  const Plugin plugin = Plugin::load(path);
  const auto release = [&](PJRT_TopologyDescription* description) {
    PJRT_DESTROY(plugin, TopologyDescription, .topology = description);
  };
  const std::unique_ptr<PJRT_TopologyDescription, decltype(release)> description(
      PJRT_CALL(plugin, TopologyDescription_Create, .topology_name = topology.data(),
                .topology_name_size = topology.size())
          .topology,
      release);
  const std::string bytes = options.serialize();
  const PJRT_Program program = mlir_program(module);
  PJRT_Executable* executable =
      PJRT_CALL(plugin, Compile, .topology = description.get(), .program = &program,
                .compile_options = bytes.data(), .compile_options_size = bytes.size())
          .executable;
  PJRT_DESTROY(plugin, Executable, .executable = executable);
}

}  // namespace podling::runtime
