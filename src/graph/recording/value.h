#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/client.h"

namespace podling::graph {

// Why a step has failed. Shared by all that it has left without a value.
struct Failure : hlo::Error {
  enum Kind : uint8_t { kRuntimeError, kIndexError, kOutOfMemory };

  Failure(Kind kind, const std::string& message) : Error(message), kind(kind) {}
  // For the use of such a value.
  [[noreturn]] void refuse() const;

  Kind kind;
};
using FailurePtr = std::shared_ptr<const Failure>;

// Elements that are not on a tape: a host copy awaiting its first use, or a step's result.
class Data {
 public:
  // See graph/stacks/stacks.h.
  struct Row {
    std::shared_ptr<Data> stack;
    int64_t index = 0;
  };

  explicit Data(runtime::HostArray host, hlo::ShardingPtr sharding = nullptr)
      : type(std::move(host.type)), host_(std::move(host.bytes)), sharding_(sharding) {}
  explicit Data(hlo::Type type) : type(std::move(type)) {}

  // The host copy; its bytes are null once it has been uploaded.
  runtime::HostArray host() const;
  // One for each device of the group.
  runtime::Buffers buffers() const;
  void fill(runtime::Buffers buffers);
  // Makes the host copy itself its buffer, if the client can and nothing else shares that copy.
  bool hand_over(runtime::Client& client, int device);

  // Until it is filled: the rows of which it is the stack, or the one row that it is a copy of.
  void copy_from(std::vector<std::shared_ptr<Data>> parts);
  std::vector<std::shared_ptr<Data>> parts() const;
  // What has its buffers, its step and its failure: itself, or its stack.
  const Data& whole() const { return row.stack ? *row.stack : *this; }

  // How it is split. For a partitioned step's result, unknown until the step has a program.
  std::optional<hlo::ShardingPtr> sharding() const;
  void place(hlo::ShardingPtr sharding);

  FailurePtr failure() const;
  void fail(FailurePtr failure);

  const hlo::Type type;
  // The step that fills it, or 0.
  uint64_t step = 0;
  // Its buffers lie in the host's memory, as do those of whatever replaces it.
  std::atomic<bool> offloaded = false;
  // It was written apart from the other layers' like it, as whatever replaces it will be.
  bool stays_apart = false;
  Row row;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<std::byte> host_;
  runtime::Buffers buffers_;
  std::vector<std::shared_ptr<Data>> parts_;
  std::optional<hlo::ShardingPtr> sharding_;
  FailurePtr failure_;
  std::atomic<bool> failed_ = false;
};
using DataPtr = std::shared_ptr<Data>;

// Names an operand on a tape: a slot (the n-th result recorded), or, if negative, input ~ref.
using Ref = int32_t;
inline constexpr Ref kNoRef = INT32_MIN;

// An immutable array that tensors hold. Only they and the tape hold it, never a running step, so
// its use count tells a cut which results are wanted and which inputs may be overwritten.
struct Value {
  hlo::DType dtype;
  // Null while the value is a slot on a tape.
  DataPtr data;

  // Its place on the tape of this epoch; guarded, like `data`, by the lock of that tape.
  uint64_t epoch = 0;
  Ref ref = 0;
  // The input whose memory this slot can take over, because it replaced it in a tensor.
  int32_t replaces = -1;
  bool overwritten = false;
  bool pinned = false;
  // See deferral.h. What the host has asked for is never deferred.
  bool deferred = false;
  bool wanted = false;
  // Of a slot: its data is to be offloaded.
  bool offloads = false;
  // Once set, it is shared with the value's casts, and with no other.
  uint64_t identity = 0;

  uint64_t identify();
};
using ValuePtr = std::shared_ptr<Value>;

ValuePtr host_value(runtime::HostArray array, hlo::ShardingPtr sharding = nullptr);

// A number that a program takes at run time, in the bytes of its dtype.
struct Scalar {
  hlo::DType dtype = hlo::kF32;
  std::array<uint64_t, 2> bits = {};

  runtime::HostArray to_array() const;
  bool operator==(const Scalar&) const = default;
};

}  // namespace podling::graph
