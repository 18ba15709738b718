// The bindings for what a runtime offers beside running programs.
#include <malloc.h>
#include <pybind11/stl.h>

#include "graph/engine.h"
#include "python/bindings.h"
#include "runtime/cache/disk_cache.h"
#include "runtime/offline/compiler.h"

namespace podling {
namespace {

// A plugin records one trace at a time.
struct Tracing {
  std::mutex mutex;
  std::unique_ptr<runtime::DeviceTrace> trace;
};
Tracing& tracing = graph::immortal<Tracing>();

bool start_device_trace() {
  runtime::Client& client = graph::client();
  const std::scoped_lock lock(tracing.mutex);
  hlo::require(!tracing.trace, "a device trace is being recorded already. Stop that one first.");
  tracing.trace = client.start_trace();
  return tracing.trace != nullptr;
}

py::bytes stop_device_trace() {
  std::string space;
  {
    const py::gil_scoped_release no_gil;
    const std::scoped_lock lock(tracing.mutex);
    hlo::require(tracing.trace != nullptr, "no device trace is being recorded. Start one first.");
    space = std::exchange(tracing.trace, nullptr)->stop();
  }
  return space;
}

std::string sha256(std::string_view first, std::string_view second) {
  hlo::require(Py_IsInitialized() != 0, "Python has exited");
  const py::gil_scoped_acquire gil;
  const py::object hash = py::module_::import("hashlib").attr("sha256")();
  for (const std::string_view part : {first, second}) {
    hash.attr("update")(py::memoryview::from_memory(part));
  }
  return hash.attr("hexdigest")().cast<std::string>();
}

void set_disk_cache(const std::optional<std::string>& folder, bool readonly, uint64_t most_bytes,
                    std::string flags) {
  if (!folder) return runtime::set_disk_cache(nullptr);
  runtime::set_disk_cache(
      std::make_shared<runtime::DiskCache>(runtime::DiskCache::Settings{.folder = *folder,
                                                                        .readonly = readonly,
                                                                        .most_bytes = most_bytes,
                                                                        .flags = std::move(flags),
                                                                        .digest = sha256}));
}

std::tuple<int64_t, int64_t, std::optional<int64_t>> memory_stats(int device) {
  graph::device(device);  // raises if there is none
  const auto [used, peak, limit] = graph::client().memory_stats(device);
  return {used, peak, limit};
}

// In plain values, which can be sent to another process.
py::dict to_dict(const runtime::Analysis& found) {
  py::list shardings;
  for (const std::string& sharding : found.result_shardings) shardings.append(py::bytes(sharding));
  py::list instructions;
  for (const runtime::Instruction& it : found.instructions) {
    py::list results;
    for (const hlo::Type& type : it.results)
      results.append(py::make_tuple(name(type.dtype), py::tuple(py::cast(type.shape))));
    instructions.append(
        py::make_tuple(it.opcode, results, it.fused, it.channel, py::bytes(it.origin)));
  }
  using namespace py::literals;
  return py::dict("argument_bytes"_a = found.argument_bytes, "result_bytes"_a = found.result_bytes,
                  "alias_bytes"_a = found.alias_bytes, "temporary_bytes"_a = found.temporary_bytes,
                  "code_bytes"_a = found.code_bytes, "cost"_a = found.cost,
                  "result_shardings"_a = shardings, "result_tiles"_a = found.result_tiles,
                  "instructions"_a = instructions);
}

py::dict compile_offline(const runtime::OfflineCompiler& compiler, const std::string& module,
                         const std::string& options) {
  runtime::Analysis found;
  {
    const py::gil_scoped_release no_gil;
    found = compiler.compile(module, options);
  }
  return to_dict(found);
}

void bind_compiling(py::module_& module) {
  using hlo::Signature;
  py::class_<Signature::Array>(module, "ProgramArray")
      .def_property_readonly("dtype",
                             [](const Signature::Array& it) { return name(it.type.dtype); })
      .def_property_readonly("shape", [](const Signature::Array& it) { return it.type.shape; })
      .def_readonly("shard_shape", &Signature::Array::shard_shape)
      .def_readonly("on_host", &Signature::Array::on_host);
  py::class_<Signature>(module, "Signature")
      .def_readonly("arguments", &Signature::arguments)
      .def_readonly("results", &Signature::results)
      .def_readonly("aliased", &Signature::aliased)
      .def_readonly("undecided", &Signature::undecided)
      .def_readonly("has_status", &Signature::has_status)
      .def_readonly("only_copies", &Signature::only_copies)
      .def_readonly("product_flops", &Signature::product_flops);
  py::class_<runtime::CompileOptions>(module, "CompileOptions")
      .def(py::init([](std::vector<int> devices, bool partitioned, bool tupled) {
        return runtime::CompileOptions{std::move(devices), partitioned, tupled};
      }))
      .def("serialize",
           [](const runtime::CompileOptions& it) { return py::bytes(it.serialize()); });
  module.attr("MOST_TPU_PARAMETERS") = runtime::kMostTpuParameters;
  py::class_<runtime::OfflineCompiler>(module, "OfflineCompiler")
      .def(py::init(&runtime::make_offline_compiler))
      .def("devices", &runtime::OfflineCompiler::devices)
      .def("compile", compile_offline);
  module.def("analyze_dump", [](std::string_view dump) {
    const std::optional<runtime::Analysis> found = runtime::analyze_dump(dump);
    return found ? std::optional(to_dict(*found)) : std::nullopt;
  });
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.def("memory_stats", memory_stats, ReleaseGil());
  module.def("trim_heap", [] { malloc_trim(0); }, ReleaseGil());
  module.def("set_disk_cache", set_disk_cache);
  module.def("start_device_trace", start_device_trace, ReleaseGil());
  module.def("stop_device_trace", stop_device_trace);
  bind_compiling(module);
}

}  // namespace podling
