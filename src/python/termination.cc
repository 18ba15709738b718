// How the process may be ended, where Python has no say.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <exception>
#include <thread>
#include <typeinfo>

#include "python/bindings.h"

namespace podling {
namespace {

// A handler that is written in Python cannot see who sent the signal.
void heed_sigterm_only_from(pid_t pid) {
  static std::atomic<pid_t> heeded;
  heeded = pid;
  struct sigaction action = {};
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  action.sa_sigaction = [](int /*number*/, siginfo_t* info, void* /*context*/) {
    if (info->si_pid == heeded) _exit(0);
  };
  sigaction(SIGTERM, &action, nullptr);
}

std::terminate_handler previous = nullptr;

// When rank 0 is gone, a thread of jaxlib's calls into Python with a status that it cannot convert,
// or with the interpreter already closing. No option of jaxlib's prevents either.
bool is_lost_coordinator() {
  if (!std::current_exception()) return Py_IsInitialized() == 0;
  try {
    throw;
  } catch (const std::bad_cast&) {
    return true;
  } catch (...) {
    return false;
  }
}

// Meanwhile the watchdog says why the job ends, and ends it.
[[noreturn]] void terminate_later() {
  if (is_lost_coordinator()) {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) PyEval_SaveThread();
    std::this_thread::sleep_for(std::chrono::seconds(25));
  }
  previous();
  std::abort();
}

}  // namespace

void bind_termination(py::module_& module) {
  module.def("heed_sigterm_only_from", heed_sigterm_only_from);
  module.def("outlive_jaxlib_coordinator", [] {
    if (previous == nullptr) previous = std::set_terminate(terminate_later);
  });
}

}  // namespace podling
