// What uses the job's store without the GIL, which a user's long call may hold for minutes.
#include <c10/util/hash.h>
#include <torch/csrc/utils/pybind.h>

#include <condition_variable>
#include <thread>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "hlo/ir/error.h"
#include "python/bindings.h"

namespace podling {
namespace {

using namespace std::chrono_literals;
using StorePtr = c10::intrusive_ptr<c10d::Store>;

// Values are signed, as in podling/job/signing.py. A plugin's threads may not wait for the GIL.
class TorchStore : public runtime::KeyValueStore {
 public:
  TorchStore(StorePtr store, std::string secret)
      : store_(std::move(store)), secret_(std::move(secret)) {}

  void put(const std::string& key, const std::string& value) override {
    store_->set(key, tag(key, value) + value);
  }

  // Polls, because a store that waits serves no other thread meanwhile.
  std::optional<std::string> get(const std::string& key,
                                 std::chrono::milliseconds patience) override {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!store_->check({key})) {
      if (std::chrono::steady_clock::now() >= deadline) return std::nullopt;
      std::this_thread::sleep_for(10ms);
    }
    const std::string stored = store_->get_to_str(key);
    std::string value = stored.substr(std::min(kTagSize, stored.size()));
    hlo::require(stored.starts_with(tag(key, value)),
                 "the value {} in the job's store is not signed with this rank's PODLING_JOB_KEY",
                 key);
    return value;
  }

 private:
  static constexpr size_t kTagSize = 40;

  std::string tag(const std::string& key, const std::string& value) const {
    return c10::sha1(secret_ + c10::sha1(secret_ + c10::sha1(key).str() + value).str()).str();
  }

  StorePtr store_;
  std::string secret_;
};

// Counts a key up twice a second, until it is stopped or the store is gone.
class Heartbeat {
 public:
  Heartbeat(const py::object& store, std::string key) {
    std::thread([state = state_, store = store.cast<StorePtr>(), key = std::move(key)] {
      std::unique_lock lock(state->busy);
      try {
        for (; !state->stopped; state->wake.wait_for(lock, 500ms)) store->add(key, 1);
      } catch (const std::exception&) {
        state->stopped = true;  // the watchdog reports it
      }
    }).detach();
  }

  // Waits for a beat that is under way, but not for a store that has frozen.
  void stop() {
    state_->stopped = true;
    const std::unique_lock lock(state_->busy, 2s);
    state_->wake.notify_all();
  }

 private:
  struct State {
    std::timed_mutex busy;
    std::condition_variable_any wake;
    std::atomic<bool> stopped = false;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace

std::shared_ptr<runtime::KeyValueStore> adopt_store(const py::object& store, std::string secret) {
  return std::make_shared<TorchStore>(store.cast<StorePtr>(), std::move(secret));
}

void bind_store(py::module_& module) {
  py::class_<Heartbeat>(module, "Heartbeat")
      .def(py::init<const py::object&, std::string>())
      .def("stop", &Heartbeat::stop, ReleaseGil());
}

}  // namespace podling
