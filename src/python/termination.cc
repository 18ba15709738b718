// Keeps jaxlib from aborting a process before the watchdog has said why the job ends.
#include <chrono>
#include <exception>
#include <thread>
#include <typeinfo>

#include "python/bindings.h"

namespace podling {
namespace {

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
  module.def("outlive_jaxlib_coordinator", [] {
    if (previous == nullptr) previous = std::set_terminate(terminate_later);
  });
}

}  // namespace podling
