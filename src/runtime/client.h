#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "hlo/type.h"

namespace podling::runtime {

// Row-major elements in host memory. They never change once shared.
struct HostArray {
  hlo::Type type;
  std::shared_ptr<std::byte> bytes;

  static HostArray allocate(hlo::Type type);
};

// An array on a device. It may exist before the program that fills it has run.
struct Buffer {
  virtual ~Buffer() = default;
};
using BufferPtr = std::shared_ptr<Buffer>;

struct Executable {
  virtual ~Executable() = default;
};

using Attribute = std::variant<bool, int64_t, double, std::string, hlo::Ints>;
using Attributes = std::map<std::string, Attribute>;

struct DeviceInfo {
  int id = 0;
  int process_index = 0;
  std::string kind;
  Attributes attributes;
};

// Called once, on any thread, when a program has ended; with the reason if it failed.
using OnDone = std::function<void(std::optional<std::string>)>;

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
  // Blocks until the buffer is ready.
  virtual HostArray download(const Buffer& buffer, const hlo::Type& type) = 0;

  virtual std::unique_ptr<Executable> compile(const std::string& module, size_t parameter_count,
                                              int device) = 0;
  // Starts the program and returns its results. Arguments that the module aliases to a result are
  // consumed, except those whose positions are in `keep`. If this throws, `done` is not called.
  virtual std::vector<BufferPtr> execute(const Executable& executable,
                                         std::span<Buffer* const> arguments,
                                         std::span<const int64_t> keep, OnDone done) = 0;
};

}  // namespace podling::runtime
