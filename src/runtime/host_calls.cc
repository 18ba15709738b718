#include "runtime/host_calls.h"

#include <atomic>
#include <memory>
#include <mutex>

#include "hlo/host_call.h"
#include "runtime/ffi_api.h"
#include "runtime/plugin.h"

namespace podling::runtime {
namespace {

// The layout in ffi_api.h is known for 0.1 to this.
constexpr int kNewestMinorVersion = 3;

void (*host_function)(const HostCall&) = nullptr;
std::atomic<bool> is_connected = false;

// Whichever thread is free takes the next piece, so the caller never waits for one that is queued.
struct Pieces {
  Pieces(int64_t count, const std::function<void(int64_t)>& work) : count(count), work(work) {}

  void take_all() {
    for (int64_t piece = next++; piece < count; piece = next++) {
      try {
        work(piece);
      } catch (...) {
        const std::scoped_lock lock(mutex);
        failure = std::current_exception();
      }
      if (++done == count) done.notify_one();
    }
  }

  const int64_t count;
  const std::function<void(int64_t)>& work;
  std::atomic<int64_t> next = 0;
  std::atomic<int> done = 0;
  std::mutex mutex;
  std::exception_ptr failure;
};

HostCall::Array array_of(const ffi::Buffer* buffer) {
  return {buffer->data, {buffer->dims, static_cast<size_t>(buffer->rank)}};
}

class FfiCall final : public HostCall {
 public:
  explicit FfiCall(const ffi::CallFrame& frame) : frame_(frame) {
    const std::span arguments(frame.arguments.items, frame.arguments.size);
    numbers = std::span(static_cast<const int64_t*>(arguments[0]->data), arguments[0]->dims[0]);
    for (const ffi::Buffer* buffer : arguments.subspan(1)) operands.push_back(array_of(buffer));
    result = array_of(frame.results.items[0]);
    ffi::ThreadCountArgs ask{{}, frame.context, &threads};
    if (!succeeds(frame.api->thread_count(&ask))) threads = 1;
  }

  void in_parallel(int64_t count, const std::function<void(int64_t)>& work) const override {
    using Shared = std::shared_ptr<Pieces>;
    const Shared pieces = std::make_shared<Pieces>(count, work);
    const auto help = [](void* data) {
      (*std::unique_ptr<Shared>(static_cast<Shared*>(data)))->take_all();
    };
    for (int64_t i = 1; i < std::min(count, threads); ++i) {
      ffi::ScheduleArgs task{{}, frame_.context, help, new Shared(pieces)};
      if (!succeeds(frame_.api->schedule(&task))) delete static_cast<Shared*>(task.data);
    }
    pieces->take_all();
    for (int done = pieces->done; done < count; done = pieces->done) pieces->done.wait(done);
    if (pieces->failure) std::rethrow_exception(pieces->failure);
  }

 private:
  bool succeeds(ffi::Error* error) const {
    if (error == nullptr) return true;
    ffi::DestroyErrorArgs destroy{{}, error};
    frame_.api->destroy_error(&destroy);
    return false;
  }

  const ffi::CallFrame& frame_;
};

ffi::Error* handle(ffi::CallFrame* frame) {
  const auto* asked = static_cast<const ffi::MetadataExtension*>(frame->extension);
  if (asked != nullptr && asked->type == ffi::MetadataExtension::kType) {
    const ffi::Version& version = frame->api->version;
    is_connected = version.major == 0 && version.minor <= kNewestMinorVersion;
    asked->metadata->version = {{}, version.major, version.minor};
    asked->metadata->traits = 0;
    return nullptr;
  }
  try {
    host_function(FfiCall(*frame));
    return nullptr;
  } catch (const std::exception& error) {
    ffi::ErrorArgs failure{{}, error.what()};
    return frame->api->create_error(&failure);
  }
}

}  // namespace

void set_host_function(void (*function)(const HostCall&)) { host_function = function; }

void connect_host_calls(const Plugin& plugin) {
  constexpr std::string_view kPlatform = "Host";
  for (const PJRT_Extension_Base* it = plugin.api->extension_start; it != nullptr; it = it->next) {
    if (it->type != PJRT_Extension_Type_FFI || it->struct_size < sizeof(ffi::Extension)) continue;
    ffi::RegisterArgs handler{.name = hlo::kHostCallTarget.data(),
                              .name_size = hlo::kHostCallTarget.size(),
                              .handler = handle,
                              .platform = kPlatform.data(),
                              .platform_size = kPlatform.size()};
    if (plugin.message(reinterpret_cast<const ffi::Extension*>(it)->register_handler(&handler))) {
      is_connected = false;
    }
  }
}

bool has_host_calls() { return is_connected.load(std::memory_order_relaxed); }

}  // namespace podling::runtime
