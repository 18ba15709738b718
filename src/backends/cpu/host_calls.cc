#include "backends/cpu/host_calls.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>

#include "backends/cpu/ffi_api.h"
#include "runtime/pjrt/plugin.h"

namespace podling::cpu {
namespace {

// The layout in ffi_api.h is known for 0.1 to this.
constexpr int kNewestMinorVersion = 3;

std::atomic<bool> is_connected = false;

bool succeeds(const ffi::Api& api, ffi::Error* error) {
  if (error == nullptr) return true;
  ffi::DestroyErrorArgs destroy{{}, error};
  api.destroy_error(&destroy);
  return false;
}

ffi::Error* error_of(const ffi::Api& api, const char* message) {
  ffi::ErrorArgs failure{{}, message};
  return api.create_error(&failure);
}

// Whichever thread is free takes the next piece, and none waits for another.
class Job {
 public:
  Job(const ffi::Api& api, ffi::Future* future, HostWork work)
      : api_(api), future_(future), work_(std::move(work)) {}

  void take_pieces() {
    for (int64_t piece = next_++; piece < work_.pieces; piece = next_++) {
      attempt([&] { work_.run(piece); });
      if (++done_ == work_.pieces) finish();
    }
  }

 private:
  void attempt(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception& error) {
      const std::scoped_lock lock(mutex_);
      failure_ = error.what();
    }
  }

  void finish() {
    if (work_.finish && !failure_) attempt(work_.finish);
    // The rest of the program may run inside the next call, so the work's memory goes first.
    work_.run = nullptr;
    work_.finish = nullptr;
    if (failure_) {
      ffi::FailFutureArgs failed{{}, future_, error_of(api_, failure_->c_str())};
      succeeds(api_, api_.fail_future(&failed));
    } else {
      ffi::FutureArgs fulfilled{{}, future_};
      succeeds(api_, api_.fulfil_future(&fulfilled));
    }
  }

  const ffi::Api& api_;
  ffi::Future* future_;
  HostWork work_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> done_ = 0;
  std::mutex mutex_;
  std::optional<std::string> failure_;
};

HostCall::Array array_of(const ffi::Buffer* buffer) {
  return {buffer->data, {buffer->dims, static_cast<size_t>(buffer->rank)}};
}

HostCall call_of(const ffi::CallFrame& frame) {
  const std::span arguments(frame.arguments.items, frame.arguments.size);
  HostCall call;
  call.numbers = std::span(static_cast<const int64_t*>(arguments[0]->data), arguments[0]->dims[0]);
  for (const ffi::Buffer* buffer : arguments.subspan(1)) call.operands.push_back(array_of(buffer));
  call.result = array_of(frame.results.items[0]);
  ffi::ThreadCountArgs ask{{}, frame.context, &call.threads};
  if (!succeeds(*frame.api, frame.api->thread_count(&ask))) call.threads = 1;
  return call;
}

ffi::Error* start(ffi::CallFrame& frame) {
  const HostCall call = call_of(frame);
  HostWork work = work_of(call);
  const int64_t helpers = std::min(work.pieces, call.threads) - 1;
  ffi::FutureArgs made{};
  if (ffi::Error* error = frame.api->create_future(&made)) return error;
  frame.future = made.future;

  using Shared = std::shared_ptr<Job>;
  const Shared job = std::make_shared<Job>(*frame.api, made.future, std::move(work));
  const auto help = [](void* data) {
    (*std::unique_ptr<Shared>(static_cast<Shared*>(data)))->take_pieces();
  };
  for (int64_t i = 0; i < helpers; ++i) {
    ffi::ScheduleArgs task{{}, frame.context, help, new Shared(job)};
    if (!succeeds(*frame.api, frame.api->schedule(&task))) delete static_cast<Shared*>(task.data);
  }
  job->take_pieces();
  return nullptr;
}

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
    return start(*frame);
  } catch (const std::exception& error) {
    return error_of(*frame->api, error.what());
  }
}

}  // namespace

bool connect_host_calls(const runtime::Plugin& plugin) {
  constexpr std::string_view kPlatform = "Host";
  for (const PJRT_Extension_Base* it = plugin.api->extension_start; it != nullptr; it = it->next) {
    if (it->type != PJRT_Extension_Type_FFI || it->struct_size < sizeof(ffi::Extension)) continue;
    ffi::RegisterArgs handler{.name = kHostCallTarget.data(),
                              .name_size = kHostCallTarget.size(),
                              .handler = handle,
                              .platform = kPlatform.data(),
                              .platform_size = kPlatform.size()};
    if (plugin.message(reinterpret_cast<const ffi::Extension*>(it)->register_handler(&handler))) {
      is_connected = false;
    }
  }
  return is_connected;
}

}  // namespace podling::cpu
