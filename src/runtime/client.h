#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "hlo/ops/sharding.h"
#include "runtime/compile_options.h"
#include "runtime/host_array.h"

namespace podling::runtime {

// An array on a device. It may exist before the program that fills it has run.
struct Buffer {
  virtual ~Buffer() = default;
  virtual hlo::Ints shape() const = 0;
  virtual int device_id() const = 0;
  // Whether a program has taken over its memory.
  virtual bool is_consumed() const { return false; }
};
using BufferPtr = std::shared_ptr<Buffer>;
using Buffers = std::vector<BufferPtr>;

struct Executable {
  virtual ~Executable() = default;
  // For a partitioned program: how each result is split.
  virtual std::vector<hlo::Tiling> result_tilings() const = 0;
  // What it takes of a device's memory while it is loaded.
  virtual int64_t code_bytes() const { return 0; }
  // What Client::load takes. Nothing if the runtime cannot store programs.
  virtual std::optional<std::string> serialize() const { return std::nullopt; }
};

using Attribute = std::variant<bool, int64_t, double, std::string, hlo::Ints>;
using Attributes = std::map<std::string, Attribute>;

struct DeviceInfo {
  int id = 0;
  int process_index = 0;
  std::string kind;
  Attributes attributes;
};

// One device's memory, in bytes.
struct MemoryStats {
  int64_t used = 0;
  int64_t peak = 0;
  std::optional<int64_t> limit;
};

// A recording of what the devices do. It ends when it is stopped or destroyed.
struct DeviceTrace {
  virtual ~DeviceTrace() = default;
  // Returns a tensorflow.profiler.XSpace.
  virtual std::string stop() = 0;
};

// Called once, on any thread, when a program has ended; with the reason if it failed.
using OnDone = std::function<void(std::optional<std::string>)>;

// One device's part in running a program.
struct Launch {
  int device;
  Buffers arguments;
};

// One XLA runtime. Devices are numbered as in local_devices(). Every method is thread-safe.
class Client {
 public:
  virtual ~Client() = default;

  // "cpu", "tpu", "cuda".
  virtual const std::string& platform() const = 0;
  virtual int process_index() const = 0;
  virtual const std::vector<DeviceInfo>& local_devices() const = 0;
  virtual const std::vector<DeviceInfo>& global_devices() const = 0;

  virtual BufferPtr upload(const HostArray& array, int device) = 0;
  // A buffer in the array's own memory, which programs may then overwrite. It never blocks. Null
  // where the device has other memory, or a copy is as cheap.
  virtual BufferPtr take_over(const HostArray& /*array*/, int /*device*/) { return nullptr; }
  // Blocks until the buffer is ready.
  virtual HostArray download(const Buffer& buffer, const hlo::Type& type) = 0;

  virtual std::unique_ptr<Executable> compile(const std::string& module,
                                              const CompileOptions& options) = 0;
  // Starts the program on one device, or on all its local ones, and returns the results of each.
  // Arguments that the module aliases to a result are consumed, except those whose positions are
  // in `keep`. If this throws, `done` is not called.
  virtual std::vector<Buffers> execute(const Executable& executable,
                                       std::span<const Launch> launches,
                                       std::span<const int64_t> keep, OnDone done) = 0;

  // Differs between compilers that could give different code. Empty if programs cannot be stored.
  virtual std::string compiler_version() const { return {}; }
  // Takes what Executable::serialize gave under the same compiler version and options.
  virtual std::unique_ptr<Executable> load(const std::string& /*serialized*/,
                                           const CompileOptions& /*options*/) {
    return nullptr;
  }

  // Whether its programs may call functions of this process.
  virtual bool calls_host() const { return false; }
  // False if another platform's compiler stands in for its own.
  virtual bool compiles_kernels() const { return true; }

  virtual MemoryStats memory_stats(int /*device*/) const { return {}; }
  // Null if the runtime has no profiler.
  virtual std::unique_ptr<DeviceTrace> start_trace() { return nullptr; }
};

}  // namespace podling::runtime
