#include "runtime/client.h"

#include <new>

#include "hlo/error.h"

namespace podling::runtime {

HostArray HostArray::allocate(hlo::Type type) {
  constexpr std::align_val_t kAlignment{64};
  void* memory = ::operator new(type.bytes(), kAlignment, std::nothrow);
  hlo::require(memory != nullptr, "out of host memory: cannot allocate {} bytes", type.bytes());
  const auto release = [](std::byte* bytes) { ::operator delete(bytes, kAlignment); };
  return {std::move(type), {static_cast<std::byte*>(memory), release}};
}

}  // namespace podling::runtime
