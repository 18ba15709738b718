#include "graph/recording/value.h"

#include <algorithm>
#include <cstring>

#include "graph/stacks/stack_ops.h"
#include "hlo/ir/error.h"

namespace podling::graph {

void Failure::refuse() const {
  hlo::fail("this tensor has no value, because the step that computes it has failed: {}", what());
}

uint64_t Value::identify() {
  static std::atomic<uint64_t> last = 0;
  return identity != 0 ? identity : identity = ++last;
}

runtime::HostArray Data::host() const {
  const std::scoped_lock lock(mutex_);
  return {type, host_};
}

runtime::Buffers Data::buffers() const {
  const std::scoped_lock lock(mutex_);
  return buffers_;
}

void Data::fill(runtime::Buffers buffers) {
  const std::scoped_lock lock(mutex_);
  buffers_ = std::move(buffers);
  host_.reset();
  parts_.clear();
}

void Data::copy_from(std::vector<DataPtr> parts) {
  const std::scoped_lock lock(mutex_);
  for (const DataPtr& part : parts) step = std::max(step, part->whole().step);
  parts_ = std::move(parts);
}

std::vector<DataPtr> Data::parts() const {
  const std::scoped_lock lock(mutex_);
  return parts_;
}

bool Data::hand_over(runtime::Client& client, int device) {
  const std::scoped_lock lock(mutex_);
  runtime::BufferPtr buffer =
      host_.use_count() == 1 ? client.take_over({type, host_}, device) : nullptr;
  if (!buffer) return false;
  buffers_ = {std::move(buffer)};
  host_.reset();
  return true;
}

std::optional<hlo::ShardingPtr> Data::sharding() const {
  if (row.stack) return of_row(row.stack->sharding().value_or(nullptr));
  const std::scoped_lock lock(mutex_);
  return sharding_;
}

void Data::place(hlo::ShardingPtr sharding) {
  const std::scoped_lock lock(mutex_);
  sharding_ = sharding;
}

FailurePtr Data::failure() const {
  if (row.stack) return row.stack->failure();
  if (!failed_) return nullptr;
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void Data::fail(FailurePtr failure) {
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(failure);
  failed_ = true;
}

ValuePtr host_value(runtime::HostArray array, hlo::ShardingPtr sharding) {
  const hlo::DType dtype = array.type.dtype;
  return std::make_shared<Value>(Value{dtype, std::make_shared<Data>(std::move(array), sharding)});
}

runtime::HostArray Scalar::to_array() const {
  auto array = runtime::HostArray::allocate({dtype, {}});
  std::memcpy(array.bytes.get(), bits.data(), byte_size(dtype));
  return array;
}

}  // namespace podling::graph
