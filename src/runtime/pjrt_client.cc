#include "runtime/pjrt_client.h"

#include <algorithm>
#include <array>

#include "hlo/error.h"
#include "runtime/compile_options.h"
#include "runtime/plugin.h"
#include "runtime/process.h"

namespace podling::runtime {
namespace {

// Below this a copy during the call is cheaper than waiting for a callback.
constexpr int64_t kSmallUploadBytes = 1 << 16;
// The TPU compiler refuses a few thousand separate parameters.
constexpr size_t kMostTpuParameters = 2000;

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

// Destructors have no one to report to, and in a forked child the plugin must not be called.
template <typename Args>
void destroy(Plugin plugin, PJRT_Error* (*function)(Args*), Args arguments) {
  if (!forked_from_client()) plugin.message(function(&arguments));
}
#define PJRT_DESTROY(plugin, type, ...)                \
  destroy(plugin, (plugin).api->PJRT_##type##_Destroy, \
          {.struct_size = PJRT_##type##_Destroy_Args_STRUCT_SIZE, __VA_ARGS__})

struct PjrtBuffer : Buffer {
  PjrtBuffer(Plugin plugin, PJRT_Buffer* handle) : plugin(plugin), handle(handle) {}
  ~PjrtBuffer() override { PJRT_DESTROY(plugin, Buffer, .buffer = handle); }
  Plugin plugin;
  PJRT_Buffer* handle;
};

struct PjrtExecutable : Executable {
  PjrtExecutable(Plugin plugin, PJRT_LoadedExecutable* handle) : plugin(plugin), handle(handle) {
    auto* inner =
        PJRT_CALL(plugin, LoadedExecutable_GetExecutable, .loaded_executable = handle).executable;
    output_count = PJRT_CALL(plugin, Executable_NumOutputs, .executable = inner).num_outputs;
    PJRT_DESTROY(plugin, Executable, .executable = inner);
  }
  ~PjrtExecutable() override { PJRT_DESTROY(plugin, LoadedExecutable, .executable = handle); }
  Plugin plugin;
  PJRT_LoadedExecutable* handle;
  size_t output_count;
};

class PjrtClient : public Client {
 public:
  PjrtClient(Plugin plugin, const Attributes& options) : plugin_(plugin) {
    std::vector<PJRT_NamedValue> named;
    for (const auto& [name, value] : options) named.push_back(to_named_value(name, value));
    client_ = PJRT_CALL(plugin_, Client_Create, .create_options = named.data(),
                        .num_options = named.size())
                  .client;
    note_client_started();
    const auto name = PJRT_CALL(plugin_, Client_PlatformName, .client = client_);
    platform_.assign(name.platform_name, name.platform_name_size);
    process_index_ = PJRT_CALL(plugin_, Client_ProcessIndex, .client = client_).process_index;

    const auto all = PJRT_CALL(plugin_, Client_Devices, .client = client_);
    for (PJRT_Device* device : std::span(all.devices, all.num_devices)) {
      global_devices_.push_back(describe(plugin_, device));
    }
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

  std::unique_ptr<Executable> compile(const std::string& module, size_t parameter_count,
                                      int device) override {
    const std::string options =
        CompileOptions{local_devices_.at(device).id,
                       platform_ == "tpu" && parameter_count > kMostTpuParameters}
            .serialize();
    constexpr std::string_view kFormat = "mlir";
    const PJRT_Program program{.struct_size = PJRT_Program_STRUCT_SIZE,
                               .code = const_cast<char*>(module.data()),
                               .code_size = module.size(),
                               .format = kFormat.data(),
                               .format_size = kFormat.size()};
    return std::make_unique<PjrtExecutable>(
        plugin_,
        PJRT_CALL(plugin_, Client_Compile, .client = client_, .program = &program,
                  .compile_options = options.data(), .compile_options_size = options.size())
            .executable);
  }

  std::vector<BufferPtr> execute(const Executable& executable, std::span<Buffer* const> arguments,
                                 std::span<const int64_t> keep, OnDone done) override {
    const auto& program = static_cast<const PjrtExecutable&>(executable);
    std::vector<PJRT_Buffer*> inputs;
    inputs.reserve(arguments.size());
    for (Buffer* argument : arguments) inputs.push_back(static_cast<PjrtBuffer*>(argument)->handle);
    std::vector<PJRT_Buffer*> outputs(program.output_count);

    PJRT_ExecuteOptions options{.struct_size = PJRT_ExecuteOptions_STRUCT_SIZE,
                                .non_donatable_input_indices = keep.data(),
                                .num_non_donatable_input_indices = keep.size()};
    PJRT_Buffer* const* input_list = inputs.data();
    PJRT_Buffer** output_list = outputs.data();
    PJRT_Event* event = nullptr;
    PJRT_CALL(plugin_, LoadedExecutable_Execute, .executable = program.handle, .options = &options,
              .argument_lists = &input_list, .num_devices = 1, .num_args = inputs.size(),
              .output_lists = &output_list, .device_complete_events = &event);

    std::vector<BufferPtr> results;
    results.reserve(outputs.size());
    for (PJRT_Buffer* output : outputs) {
      results.push_back(std::make_shared<PjrtBuffer>(plugin_, output));
    }
    on_ready(event, std::move(done));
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
  PJRT_Client* client_ = nullptr;
  std::string platform_;
  int process_index_ = 0;
  std::vector<PJRT_Device*> handles_;
  std::vector<DeviceInfo> local_devices_;
  std::vector<DeviceInfo> global_devices_;
};

}  // namespace

std::unique_ptr<Client> make_pjrt_client(const std::string& path, const Attributes& options) {
  const Plugin plugin = Plugin::load(path);
  try {
    return std::make_unique<PjrtClient>(plugin, options);
  } catch (const hlo::Error& error) {
    hlo::fail("the PJRT plugin {} could not start: {}", path, error.what());
  }
}

}  // namespace podling::runtime
