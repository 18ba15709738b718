#include "runtime/pjrt/trace.h"

#include "hlo/ir/error.h"
#include "runtime/pjrt/profiler_api.h"
#include "runtime/protobuf.h"

namespace podling::runtime {
namespace {

class PjrtTrace : public DeviceTrace {
 public:
  explicit PjrtTrace(const profiler::Api& api) : api_(api) {
    // A tensorflow.ProfileOptions.
    const std::string options = field(/*host_tracer_level*/ 2, 2) +
                                field(/*device_tracer_level*/ 3, 1) + field(/*version*/ 5, 1) +
                                field(/*enable_hlo_proto*/ 7, 1);
    profiler::CreateArgs create{.options = options.data(), .options_size = options.size()};
    check(api_.create(&create));
    own_.session = create.session;
  }
  PjrtTrace(const PjrtTrace&) = delete;
  PjrtTrace& operator=(const PjrtTrace&) = delete;

  ~PjrtTrace() override {
    if (forked_from_client()) return;
    if (running_) message(api_.stop(&own_));
    message(api_.destroy(&own_));
  }

  void start() {
    check(api_.start(&own_));
    running_ = true;
  }

  std::string stop() override {
    running_ = false;
    check(api_.stop(&own_));
    // The header has a second call fill our buffer. XLA's plugins lend theirs in the first.
    profiler::CollectArgs collect{.session = own_.session};
    check(api_.collect(&collect));
    std::string own_buffer;
    if (collect.buffer == nullptr) {
      own_buffer.resize(collect.buffer_size);
      collect.buffer = own_buffer.data();
      check(api_.collect(&collect));
    }
    // They also add a zero byte, which protobuf parsers refuse.
    return std::string(without_padding({collect.buffer, collect.buffer_size}));
  }

 private:
  std::optional<std::string> message(profiler::Error* error) const {
    if (error == nullptr) return std::nullopt;
    profiler::ErrorArgs about{.error = error};
    api_.error_message(&about);
    std::string text(about.message, about.message_size);
    api_.error_destroy(&about);
    return text;
  }

  void check(profiler::Error* error) const {
    if (const auto text = message(error)) hlo::fail("the device's profiler failed: {}", *text);
  }

  const profiler::Api& api_;
  profiler::SessionArgs own_;
  bool running_ = false;
};

}  // namespace

std::unique_ptr<DeviceTrace> start_pjrt_trace(Plugin plugin) {
  for (const PJRT_Extension_Base* it = plugin.api->extension_start; it != nullptr; it = it->next) {
    if (it->type != PJRT_Extension_Type_Profiler) continue;
    const profiler::Api* api = reinterpret_cast<const profiler::Extension*>(it)->api;
    if (api == nullptr) continue;
    auto trace = std::make_unique<PjrtTrace>(*api);
    trace->start();
    return trace;
  }
  return nullptr;
}

}  // namespace podling::runtime
