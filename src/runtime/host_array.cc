#include "runtime/host_array.h"

#include <cstring>
#include <new>
#include <utility>

#include "hlo/ir/error.h"
#include "runtime/process.h"

namespace podling::runtime {
namespace {

// Calls visit(offset in the whole, offset in the block, length) for each unbroken run of bytes.
template <typename Visit>
void for_each_run(const hlo::Type& whole, const hlo::Ints& start, const hlo::Ints& shape,
                  Visit visit) {
  size_t outer = shape.size();
  int64_t length = byte_size(whole.dtype);
  while (outer > 0) {
    length *= shape[--outer];
    if (shape[outer] != whole.shape[outer]) break;
  }
  const int64_t total = hlo::product(shape) * byte_size(whole.dtype);
  for (int64_t position = 0; position < total; position += length) {
    int64_t run = position / length;
    int64_t offset = 0;
    int64_t stride = byte_size(whole.dtype);
    for (size_t dim = shape.size(); dim-- > 0; stride *= whole.shape[dim]) {
      offset += start[dim] * stride;
      if (dim < outer) offset += std::exchange(run, run / shape[dim]) % shape[dim] * stride;
    }
    visit(offset, position, length);
  }
}

}  // namespace

HostArray HostArray::allocate(hlo::Type type) {
  constexpr std::align_val_t kAlignment{64};
  void* memory = ::operator new(type.bytes(), kAlignment, std::nothrow);
  hlo::require(memory != nullptr, "out of host memory: cannot allocate {} bytes", type.bytes());
  prefer_huge_pages(memory, type.bytes());
  const auto release = [](std::byte* bytes) { ::operator delete(bytes, kAlignment); };
  return {std::move(type), {static_cast<std::byte*>(memory), release}};
}

HostArray HostArray::block(const hlo::Ints& start, const hlo::Ints& shape) const {
  HostArray part{{type.dtype, shape}, nullptr};
  const int64_t total = part.type.bytes();
  for_each_run(type, start, shape, [&](int64_t from, int64_t to, int64_t length) {
    if (length == total) {
      part.bytes = {bytes, bytes.get() + from};
      return;
    }
    if (!part.bytes) part = allocate(part.type);
    std::memcpy(part.bytes.get() + to, bytes.get() + from, length);
  });
  return part;
}

void HostArray::set_block(const hlo::Ints& start, const HostArray& block) const {
  for_each_run(type, start, block.type.shape, [&](int64_t to, int64_t from, int64_t length) {
    std::memcpy(bytes.get() + to, block.bytes.get() + from, length);
  });
}

}  // namespace podling::runtime
