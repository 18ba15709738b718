// A Client whose work a Python object does. No call here is made with an engine lock held.
#include <c10/util/ScopeExit.h>
#include <pybind11/stl.h>

#include <iostream>
#include <mutex>

#include "graph/cache.h"
#include "python/bindings.h"
#include "runtime/ledger.h"
#include "runtime/process.h"
#include "runtime/tiling.h"

namespace podling {
namespace {

using runtime::Buffers;

// Tensors die under engine locks, where the GIL cannot be awaited, so the next call frees these.
struct Dropped {
  std::mutex mutex;
  std::vector<py::handle> objects;
};
Dropped& dropped = graph::immortal<Dropped>();

struct Held {
  explicit Held(py::object object) : handle(object.release()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    if (runtime::forked_from_client()) return;
    const std::scoped_lock lock(dropped.mutex);
    dropped.objects.push_back(handle);
  }
  py::handle handle;
};

template <typename Call>
auto in_python(Call call) {
  const py::gil_scoped_acquire gil;
  std::unique_lock lock(dropped.mutex);
  const std::vector<py::handle> objects = std::exchange(dropped.objects, {});
  lock.unlock();
  for (const py::handle object : objects) object.dec_ref();
  try {
    return call();
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    throw hlo::Error(py::str(error.value()));
  }
}

struct PythonBuffer : runtime::Buffer, Held {
  PythonBuffer(py::object array, int device_id, runtime::Ledger& ledger, int64_t bytes)
      : Held(std::move(array)), id(device_id), charge(&ledger, bytes) {}
  hlo::Ints shape() const override {
    return in_python([&] { return handle.attr("shape").cast<hlo::Ints>(); });
  }
  int device_id() const override { return id; }
  bool is_consumed() const override {
    return in_python([&] { return handle.attr("is_deleted")().cast<bool>(); });
  }
  int id;
  runtime::Ledger::Charge charge;
};

struct PythonExecutable : runtime::Executable, Held {
  using Held::Held;
  std::vector<hlo::Tiling> result_tilings() const override {
    std::vector<hlo::Tiling> tilings;
    for (const std::string& sharding : in_python(
             [&] { return handle.attr("result_shardings")().cast<std::vector<std::string>>(); })) {
      tilings.push_back(runtime::parse_tilings(sharding).at(0));
    }
    return tilings;
  }
  std::optional<std::string> serialize() const override {
    return in_python([&] { return handle.attr("serialize")().cast<std::string>(); });
  }
  mutable std::atomic<bool> has_run = false;
  mutable hlo::Ints result_bytes;  // noted at the first run, under the GIL
};

py::memoryview bytes_of(const runtime::HostArray& array) {
  return py::memoryview::from_memory(array.bytes.get(), array.type.bytes());
}

hlo::Ints bytes_on_one_device(const py::list& outputs) {
  hlo::Ints bytes;
  for (const py::handle shards : outputs) {
    bytes.push_back(shards[py::int_(0)].attr("nbytes").cast<int64_t>());
  }
  return bytes;
}

void release_consumed(std::span<const runtime::Launch> launches) {
  const auto argument = [](const runtime::Launch& launch, size_t i) -> PythonBuffer& {
    return static_cast<PythonBuffer&>(*launch.arguments[i]);
  };
  const py::str is_deleted("is_deleted");
  for (size_t i = 0; i < launches[0].arguments.size(); ++i) {
    if (!argument(launches[0], i).handle.attr(is_deleted)().cast<bool>()) continue;
    for (const runtime::Launch& launch : launches) argument(launch, i).charge.release();
  }
}

class PythonClient : public runtime::Client {
 public:
  using Devices = std::vector<runtime::DeviceInfo>;

  explicit PythonClient(const py::object& client)
      : client_(client),
        platform_(client.attr("platform").cast<std::string>()),
        process_index_(client.attr("process_index").cast<int>()),
        local_devices_(client.attr("local_devices").cast<Devices>()),
        global_devices_(client.attr("global_devices").cast<Devices>()),
        compiler_version_(client.attr("compiler_version").cast<std::string>()),
        memory_bytes_(
            py::getattr(client, "memory_bytes", py::none()).cast<std::optional<int64_t>>()),
        compiles_kernels_(py::getattr(client, "compiles_kernels", py::bool_(true)).cast<bool>()),
        ledgers_(local_devices_.size()) {
    runtime::note_client_started();
  }

  const std::string& platform() const override { return platform_; }
  int process_index() const override { return process_index_; }
  const Devices& local_devices() const override { return local_devices_; }
  const Devices& global_devices() const override { return global_devices_; }

  runtime::BufferPtr upload(const runtime::HostArray& array, int device) override {
    return in_python([&] {
      return std::make_shared<PythonBuffer>(
          client_.handle.attr("upload")(bytes_of(array), name(array.type.dtype), array.type.shape,
                                        device),
          local_devices_[device].id, ledgers_[device], array.type.bytes());
    });
  }

  runtime::HostArray download(const runtime::Buffer& buffer, const hlo::Type& type) override {
    const auto array = runtime::HostArray::allocate(type);
    in_python([&] {
      client_.handle.attr("download")(static_cast<const PythonBuffer&>(buffer).handle,
                                      bytes_of(array));
    });
    return array;
  }

  std::unique_ptr<runtime::Executable> compile(const std::string& module,
                                               const runtime::CompileOptions& options) override {
    return in_python([&] {
      return std::make_unique<PythonExecutable>(client_.handle.attr("compile")(
          module, py::bytes(options.serialize()), options.device_ids, options.signature));
    });
  }

  // It returns when the program has ended. Only the executor's own thread waits for that.
  std::vector<Buffers> execute(const runtime::Executable& executable,
                               std::span<const runtime::Launch> launches,
                               std::span<const int64_t> keep, runtime::OnDone done) override {
    std::vector<std::vector<py::handle>> arguments(launches[0].arguments.size());
    for (const runtime::Launch& launch : launches) {
      for (size_t i = 0; i < arguments.size(); ++i) {
        arguments[i].push_back(static_cast<PythonBuffer&>(*launch.arguments[i]).handle);
      }
    }
    const auto& program = static_cast<const PythonExecutable&>(executable);
    // Gloo announces each new connection on standard output, which belongs to the user's program.
    const bool is_first = !program.has_run.exchange(true);
    if (is_first) std::cout.setstate(std::ios::failbit);
    const auto restore_output = c10::make_scope_exit([&] {
      if (is_first) std::cout.clear();
    });
    std::vector<Buffers> results(launches.size());
    in_python([&] {
      const auto temporaries = program.handle.attr("temporary_bytes").cast<int64_t>();
      if (platform_ == "cpu") runtime::require_host_memory(temporaries);
      const py::list outputs =
          program.handle.attr("run")(arguments, hlo::Ints(keep.begin(), keep.end()));
      if (program.result_bytes.empty()) program.result_bytes = bytes_on_one_device(outputs);
      release_consumed(launches);
      for (size_t i = 0; i < launches.size(); ++i) {
        const int device = launches[i].device;
        for (const py::handle shards : outputs) {
          results[i].push_back(std::make_shared<PythonBuffer>(
              shards[py::int_(i)], local_devices_[device].id, ledgers_[device],
              program.result_bytes[results[i].size()]));
        }
        ledgers_[device].add_temporaries(temporaries);
      }
    });
    done(std::nullopt);
    return results;
  }

  std::string compiler_version() const override { return compiler_version_; }

  std::unique_ptr<runtime::Executable> load(const std::string& serialized,
                                            const runtime::CompileOptions& options) override {
    return in_python([&] {
      return std::make_unique<PythonExecutable>(client_.handle.attr("load")(
          py::bytes(serialized), py::bytes(options.serialize()), options.device_ids));
    });
  }

  runtime::MemoryStats memory_stats(int device) const override {
    runtime::MemoryStats stats = ledgers_.at(device).stats();
    stats.limit = memory_bytes_;
    return stats;
  }

  bool compiles_kernels() const override { return compiles_kernels_; }

 private:
  Held client_;
  std::string platform_;
  int process_index_;
  Devices local_devices_;
  Devices global_devices_;
  std::string compiler_version_;
  std::optional<int64_t> memory_bytes_;
  bool compiles_kernels_;
  std::vector<runtime::Ledger> ledgers_;
};

}  // namespace

std::unique_ptr<runtime::Client> adopt_client(const py::object& client) {
  return std::make_unique<PythonClient>(client);
}

}  // namespace podling
