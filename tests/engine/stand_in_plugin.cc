// The CPU plugin, made to look like one host of a pod: it finds the other host through the
// key-value store, cannot address that host's devices, keeps statistics and has a profiler.
// Without the option "process" it is a host on its own.
#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "runtime/pjrt/profiler_api.h"

namespace {

namespace profiler = podling::runtime::profiler;

// Neither the ids nor the processes are in order. Each digit is the id of a device.
const std::map<int64_t, std::string> kDevicesOf = {{0, "62"}, {3, "15"}};
constexpr int64_t kCpuDevices = 8;

const PJRT_Api* cpu = nullptr;

struct Host {
  int process = 0;
  std::vector<PJRT_Device*> all;
  std::vector<PJRT_Device*> own;
};
std::mutex mutex;
std::map<PJRT_Client*, Host> hosts;
std::map<PJRT_DeviceDescription*, int> processes;
std::map<PJRT_LoadedExecutable*, std::vector<PJRT_Device*>> devices_of_program;

#define ASK_CPU(function, ...)                                                                    \
  [&] {                                                                                           \
    PJRT_##function##_Args asked{.struct_size = PJRT_##function##_Args_STRUCT_SIZE, __VA_ARGS__}; \
    cpu->PJRT_##function(&asked);                                                                 \
    return asked;                                                                                 \
  }()

PJRT_DeviceDescription* description(PJRT_Device* device) {
  return ASK_CPU(Device_GetDescription, .device = device).device_description;
}

// Only the CPU plugin can make its own errors, so ours are told apart by address.
std::string last_error;
PJRT_Error* const kOwnError = reinterpret_cast<PJRT_Error*>(&last_error);
PJRT_Error* fail(PJRT_Error_Code /*code*/, const char* message, size_t size) {
  last_error.assign(message, size);
  return kOwnError;
}
PJRT_CallbackError report = fail;

PJRT_Error* exchange(PJRT_Client_Create_Args& create, int64_t process,
                     std::map<int64_t, std::string>& devices_of) {
  const auto key_of = [](int64_t index) { return "devices of " + std::to_string(index); };
  const std::string own_key = key_of(process);
  const std::string& own = kDevicesOf.at(process);
  PJRT_KeyValuePutCallback_Args put{.key = own_key.data(),
                                    .key_size = own_key.size(),
                                    .value = own.data(),
                                    .value_size = own.size(),
                                    .callback_error = &report,
                                    .user_arg = create.kv_put_user_arg};
  if (PJRT_Error* error = create.kv_put_callback(&put)) return error;
  for (const auto& entry : kDevicesOf) {
    const std::string key = key_of(entry.first);
    PJRT_KeyValueGetCallback_Args get{.key = key.data(),
                                      .key_size = key.size(),
                                      .timeout_in_ms = 60'000,
                                      .callback_error = &report,
                                      .user_arg = create.kv_get_user_arg};
    if (PJRT_Error* error = create.kv_get_callback(&get)) return error;
    devices_of[entry.first].assign(get.value, get.value_size);
    get.value_deleter_callback(get.value);
  }
  return nullptr;
}

PJRT_Error* create_client(PJRT_Client_Create_Args* create) {
  const int64_t process = create->num_options == 0 ? 0 : create->create_options[0].int64_value;
  std::map<int64_t, std::string> devices_of = {{0, "0"}};
  if (create->num_options > 0) {
    if (PJRT_Error* error = exchange(*create, process, devices_of)) return error;
  }
  const std::string name = "cpu_device_count";
  const PJRT_NamedValue count{.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                              .name = name.data(),
                              .name_size = name.size(),
                              .type = PJRT_NamedValue_kInt64,
                              .int64_value = kCpuDevices,
                              .value_size = 1};
  create->client = ASK_CPU(Client_Create, .create_options = &count, .num_options = 1).client;

  const std::scoped_lock lock(mutex);
  Host& host = hosts[create->client] = {.process = static_cast<int>(process)};
  for (const auto& [index, ids] : devices_of) {
    for (const char digit : ids) {
      auto* device =
          ASK_CPU(Client_LookupDevice, .client = create->client, .id = digit - '0').device;
      processes[description(device)] = static_cast<int>(index);
      host.all.push_back(device);
      if (index == process) host.own.push_back(device);
    }
  }
  return nullptr;
}

PJRT_Error* compile(PJRT_Client_Compile_Args* call) {
  if (PJRT_Error* error = cpu->PJRT_Client_Compile(call)) return error;
  const auto used = ASK_CPU(LoadedExecutable_AddressableDevices, .executable = call->executable);
  const std::scoped_lock lock(mutex);
  auto& own = devices_of_program[call->executable] = {};
  for (PJRT_Device* device : std::span(used.addressable_devices, used.num_addressable_devices)) {
    if (std::ranges::count(hosts.at(call->client).own, device) > 0) own.push_back(device);
  }
  return nullptr;
}

// The other host's devices take no part, so programs must have no collectives.
PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* call) {
  if (call->execute_device != nullptr) return cpu->PJRT_LoadedExecutable_Execute(call);
  const std::scoped_lock lock(mutex);
  const std::vector<PJRT_Device*>& own = devices_of_program.at(call->executable);
  if (call->num_devices != own.size()) {
    last_error = "expected arguments for each addressable device";
    return kOwnError;
  }
  for (size_t i = 0; i < own.size(); ++i) {
    PJRT_LoadedExecutable_Execute_Args one = *call;
    one.num_devices = 1;
    one.execute_device = own[i];
    one.argument_lists += i;
    one.output_lists += i;
    one.device_complete_events += i;
    if (PJRT_Error* error = cpu->PJRT_LoadedExecutable_Execute(&one)) return error;
  }
  return nullptr;
}

void play_a_host(PJRT_Api& api) {
  api.PJRT_Error_Message = [](PJRT_Error_Message_Args* call) {
    if (call->error != kOwnError) return cpu->PJRT_Error_Message(call);
    call->message = last_error.data();
    call->message_size = last_error.size();
  };
  api.PJRT_Error_Destroy = [](PJRT_Error_Destroy_Args* call) {
    if (call->error != kOwnError) cpu->PJRT_Error_Destroy(call);
  };
  api.PJRT_Client_Create = create_client;
  api.PJRT_Client_Compile = compile;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_Client_ProcessIndex = [](PJRT_Client_ProcessIndex_Args* call) -> PJRT_Error* {
    const std::scoped_lock lock(mutex);
    call->process_index = hosts.at(call->client).process;
    return nullptr;
  };
  api.PJRT_Client_Devices = [](PJRT_Client_Devices_Args* call) -> PJRT_Error* {
    const std::scoped_lock lock(mutex);
    call->devices = hosts.at(call->client).all.data();
    call->num_devices = hosts.at(call->client).all.size();
    return nullptr;
  };
  api.PJRT_Client_AddressableDevices =
      [](PJRT_Client_AddressableDevices_Args* call) -> PJRT_Error* {
    const std::scoped_lock lock(mutex);
    call->addressable_devices = hosts.at(call->client).own.data();
    call->num_addressable_devices = hosts.at(call->client).own.size();
    return nullptr;
  };
  api.PJRT_DeviceDescription_ProcessIndex =
      [](PJRT_DeviceDescription_ProcessIndex_Args* call) -> PJRT_Error* {
    const std::scoped_lock lock(mutex);
    call->process_index = processes.at(call->device_description);
    return nullptr;
  };
  api.PJRT_LoadedExecutable_AddressableDevices =
      [](PJRT_LoadedExecutable_AddressableDevices_Args* call) -> PJRT_Error* {
    const std::scoped_lock lock(mutex);
    call->addressable_devices = devices_of_program[call->executable].data();
    call->num_addressable_devices = devices_of_program[call->executable].size();
    return nullptr;
  };
  api.PJRT_Device_MemoryStats = [](PJRT_Device_MemoryStats_Args* call) -> PJRT_Error* {
    const int id =
        ASK_CPU(DeviceDescription_Id, .device_description = description(call->device)).id;
    call->bytes_in_use = 100 + id;
    call->peak_bytes_in_use = 200 + id;
    call->bytes_limit = 1000;
    call->peak_bytes_in_use_is_set = call->bytes_limit_is_set = true;
    return nullptr;
  };
}

// An XSpace with one plane, /device:TPU:0, whose last byte is a zero; then one of padding, as XLA
// adds.
std::string space("\x0a\x11\x12\x0d/device:TPU:0\x08\x00\x00", 20);
bool is_tracing = false;

const profiler::Api kProfiler{
    .error_destroy = [](profiler::ErrorArgs*) {},
    .error_message =
        [](profiler::ErrorArgs* call) {
          call->message = "busy";
          call->message_size = 4;
        },
    .create = [](profiler::CreateArgs*) -> profiler::Error* { return nullptr; },
    .destroy = [](profiler::SessionArgs*) -> profiler::Error* { return nullptr; },
    .start = [](profiler::SessionArgs*) -> profiler::Error* {
      if (is_tracing) return reinterpret_cast<profiler::Error*>(&is_tracing);
      is_tracing = true;
      return nullptr;
    },
    .stop = [](profiler::SessionArgs*) -> profiler::Error* {
      is_tracing = false;
      return nullptr;
    },
    .collect = [](profiler::CollectArgs* call) -> profiler::Error* {
      call->buffer = space.data();
      call->buffer_size = space.size();
      return nullptr;
    }};

}  // namespace

extern "C" [[gnu::visibility("default")]] const PJRT_Api* GetPjrtApi() {
  static profiler::Extension extension{{.type = PJRT_Extension_Type_Profiler}, &kProfiler};
  static PJRT_Extension_Base first{.type = PJRT_Extension_Type_Example, .next = &extension.base};
  static const PJRT_Api api = [] {
    void* library = dlopen(CPU_PLUGIN, RTLD_NOW | RTLD_LOCAL);
    cpu = reinterpret_cast<const PJRT_Api* (*)()>(dlsym(library, "GetPjrtApi"))();
    PJRT_Api changed = *cpu;
    changed.extension_start = &first;
    play_a_host(changed);
    return changed;
  }();
  return &api;
}
