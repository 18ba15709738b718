#include "runtime/pjrt/client.h"

#include <malloc.h>

#include <algorithm>
#include <mutex>
#include <numeric>

#include "hlo/ir/error.h"
#include "runtime/ledger.h"
#include "runtime/pjrt/executable.h"
#include "runtime/pjrt/trace.h"
#include "runtime/pjrt/tuning.h"
#include "runtime/pjrt/values.h"
#include "runtime/process.h"

namespace podling::runtime {
namespace {

// Below this a copy during the call is cheaper than waiting for a callback.
constexpr int64_t kSmallUploadBytes = 1 << 16;
// Compiling this much text leaves tens of MiB free in the heaps of the compiler's threads.
constexpr size_t kLargeModuleBytes = 1 << 13;

int64_t bytes_of(Plugin plugin, PJRT_Buffer* buffer) {
  const auto found = PJRT_CALL(plugin, Buffer_Dimensions, .buffer = buffer);
  return std::accumulate(
      found.dims, found.dims + found.num_dims,
      element_bytes(PJRT_CALL(plugin, Buffer_ElementType, .buffer = buffer).type),
      std::multiplies());
}

struct PjrtBuffer : Buffer {
  PjrtBuffer(Plugin plugin, PJRT_Buffer* handle, Ledger* ledger)
      : plugin(plugin), handle(handle), charge(ledger, ledger ? bytes_of(plugin, handle) : 0) {}
  ~PjrtBuffer() override { PJRT_DESTROY(plugin, Buffer, .buffer = handle); }

  hlo::Ints shape() const override {
    const auto found = PJRT_CALL(plugin, Buffer_Dimensions, .buffer = handle);
    return {found.dims, found.dims + found.num_dims};
  }
  int device_id() const override {
    return describe(plugin, PJRT_CALL(plugin, Buffer_Device, .buffer = handle).device).id;
  }
  bool is_consumed() const override {
    return PJRT_CALL(plugin, Buffer_IsDeleted, .buffer = handle).is_deleted;
  }

  Plugin plugin;
  PJRT_Buffer* handle;
  Ledger::Charge charge;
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
    const std::vector<PJRT_NamedValue> named = to_named_values(options);
    PJRT_Client_Create_Args create{.struct_size = PJRT_Client_Create_Args_STRUCT_SIZE,
                                   .create_options = named.data(),
                                   .num_options = named.size()};
    if (store_) connect(*store_, create);
    client_ = plugin_.call(plugin_.api->PJRT_Client_Create, create).client;
    note_client_started();
    const auto name = PJRT_CALL(plugin_, Client_PlatformName, .client = client_);
    platform_.assign(name.platform_name, name.platform_name_size);
    tuning_ = tune(platform_, plugin_);
    process_index_ = PJRT_CALL(plugin_, Client_ProcessIndex, .client = client_).process_index;

    const auto all = PJRT_CALL(plugin_, Client_Devices, .client = client_);
    global_devices_ = describe_all(plugin_, all.devices, all.num_devices);
    const auto own = PJRT_CALL(plugin_, Client_AddressableDevices, .client = client_);
    handles_.assign(own.addressable_devices, own.addressable_devices + own.num_addressable_devices);
    // A program takes its arguments in the order of its devices, which is by id.
    std::ranges::sort(handles_, {}, [&](PJRT_Device* it) { return describe(plugin_, it).id; });
    local_devices_ = describe_all(plugin_, handles_.data(), handles_.size());
    if (!handles_.empty() && !stats_of_plugin(0)) ledgers_ = std::vector<Ledger>(handles_.size());
  }

  ~PjrtClient() override { PJRT_DESTROY(plugin_, Client, .client = client_); }

  const std::string& platform() const override { return platform_; }
  int process_index() const override { return process_index_; }
  const std::vector<DeviceInfo>& local_devices() const override { return local_devices_; }
  const std::vector<DeviceInfo>& global_devices() const override { return global_devices_; }

  BufferPtr upload(const HostArray& array, int device) override {
    return from_host(array, device,
                     array.type.bytes() < kSmallUploadBytes
                         ? PJRT_HostBufferSemantics_kImmutableOnlyDuringCall
                         : PJRT_HostBufferSemantics_kImmutableUntilTransferCompletes);
  }

  BufferPtr take_over(const HostArray& array, int device) override {
    if (platform_ != "cpu" || array.type.bytes() < kSmallUploadBytes) return nullptr;
    return from_host(array, device, PJRT_HostBufferSemantics_kMutableZeroCopy);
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
    tuning_.before_new_program();
    auto program =
        compile_and_load(plugin_, client_, module, options.serialize() + tuning_.compile_options);
    if (module.size() >= kLargeModuleBytes) malloc_trim(0);
    return program;
  }

  std::vector<Buffers> execute(const Executable& executable, std::span<const Launch> launches,
                               std::span<const int64_t> keep, OnDone done) override {
    const auto& program = static_cast<const LoadedExecutable&>(executable);
    if (platform_ == "cpu") {
      require_host_memory(program.stats.temp_size_in_bytes);
      require_host_memory(program.stats.output_size_in_bytes - program.stats.alias_size_in_bytes);
    }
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
        plugin_, LoadedExecutable_Execute, .executable = program.loaded, .options = &options,
        .argument_lists = input_lists.data(), .num_devices = count, .num_args = argument_count,
        .output_lists = output_lists.data(), .device_complete_events = events.data(),
        .execute_device = count < program.device_count ? handles_.at(launches[0].device) : nullptr);

    const auto completion = std::make_shared<Completion>(std::move(done));
    std::vector<Buffers> results(count);
    for (size_t i = 0; i < count; ++i) {
      Ledger* const counts = ledger(launches[i].device);
      if (counts != nullptr) release_consumed(launches[i].arguments);
      results[i].reserve(program.output_count);
      for (PJRT_Buffer* output : std::span(output_lists[i], program.output_count)) {
        results[i].push_back(std::make_shared<PjrtBuffer>(plugin_, output, counts));
      }
      if (counts != nullptr) counts->add_temporaries(program.stats.temp_size_in_bytes);
      on_ready(events[i], [completion](std::optional<std::string> error) {
        const std::scoped_lock lock(completion->mutex);
        if (!completion->error) completion->error = std::move(error);
      });
    }
    return results;
  }

  // The CPU plugin calls all its releases "cpu", so the file counts too.
  std::string compiler_version() const override {
    const auto version = PJRT_CALL(plugin_, Client_PlatformVersion, .client = client_);
    return std::string(version.platform_version, version.platform_version_size) + plugin_.build() +
           tuning_.compile_options;
  }

  std::unique_ptr<Executable> load(const std::string& serialized,
                                   const CompileOptions& /*options*/) override {
    tuning_.before_new_program();
    const auto call = PJRT_CALL(plugin_, Executable_DeserializeAndLoad, .client = client_,
                                .serialized_executable = serialized.data(),
                                .serialized_executable_size = serialized.size());
    return std::make_unique<LoadedExecutable>(plugin_, call.loaded_executable);
  }

  bool calls_host() const override { return tuning_.calls_host; }

  MemoryStats memory_stats(int device) const override {
    if (!ledgers_.empty()) return ledgers_.at(device).stats();
    const std::optional<MemoryStats> stats = stats_of_plugin(device);
    hlo::require(stats.has_value(), "the PJRT plugin has no statistics of xla:{}", device);
    return *stats;
  }

  std::unique_ptr<DeviceTrace> start_trace() override { return start_pjrt_trace(plugin_); }

 private:
  BufferPtr from_host(const HostArray& array, int device, PJRT_HostBufferSemantics semantics) {
    const auto call =
        PJRT_CALL(plugin_, Client_BufferFromHostBuffer, .client = client_,
                  .data = array.bytes.get(), .type = buffer_type(array.type.dtype),
                  .dims = array.type.shape.data(), .num_dims = array.type.shape.size(),
                  .host_buffer_semantics = semantics, .device = handles_.at(device));
    auto buffer = std::make_shared<PjrtBuffer>(plugin_, call.buffer, ledger(device));
    if (semantics == PJRT_HostBufferSemantics_kImmutableOnlyDuringCall) {
      PJRT_DESTROY(plugin_, Event, .event = call.done_with_host_buffer);
    } else {
      on_ready(call.done_with_host_buffer, [keep_alive = array.bytes](const auto& /*error*/) {});
    }
    return buffer;
  }

  std::optional<MemoryStats> stats_of_plugin(int device) const {
    PJRT_Device_MemoryStats_Args found{.struct_size = PJRT_Device_MemoryStats_Args_STRUCT_SIZE,
                                       .device = handles_.at(device)};
    if (plugin_.message(plugin_.api->PJRT_Device_MemoryStats(&found))) return std::nullopt;
    return MemoryStats{
        found.bytes_in_use,
        found.peak_bytes_in_use_is_set ? found.peak_bytes_in_use : found.bytes_in_use,
        found.bytes_limit_is_set ? std::optional(found.bytes_limit) : std::nullopt};
  }

  // Null where the plugin counts for itself.
  Ledger* ledger(int device) { return ledgers_.empty() ? nullptr : &ledgers_.at(device); }

  static void release_consumed(const Buffers& arguments) {
    for (const BufferPtr& argument : arguments) {
      if (argument->is_consumed()) static_cast<PjrtBuffer&>(*argument).charge.release();
    }
  }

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
  Tuning tuning_;
  int process_index_ = 0;
  std::vector<PJRT_Device*> handles_;
  std::vector<DeviceInfo> local_devices_;
  std::vector<DeviceInfo> global_devices_;
  std::vector<Ledger> ledgers_;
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

}  // namespace podling::runtime
