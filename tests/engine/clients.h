// What the tests of real clients share.
#pragma once

#include <cstring>
#include <future>

#include "hlo/ir/module.h"
#include "hlo/ops/ops.h"
#include "runtime/pjrt/client.h"

namespace podling::runtime {

inline Client& cpu_client() {
  static Client& client =
      *make_pjrt_client(CPU_PLUGIN, {{"cpu_device_count", int64_t{2}}}).release();
  return client;
}

// Of x + addend for a vector, which it may overwrite.
inline std::string sum_module(int64_t length, int addend = 1, bool in_place = false) {
  hlo::Builder builder;
  hlo::Module module{.parameters = {{in_place ? 0 : -1, nullptr}}};
  module.main = builder.finish({builder.parameter({hlo::kI32, {length}}) + addend});
  return module.print();
}

inline BufferPtr filled(Client& client, int device, int64_t length, int32_t value) {
  const HostArray array = HostArray::allocate({hlo::kI32, {length}});
  std::fill_n(reinterpret_cast<int32_t*>(array.bytes.get()), length, value);
  return client.upload(array, device);
}

inline int32_t first_element(Client& client, const BufferPtr& buffer) {
  int32_t value = 0;
  std::memcpy(&value, client.download(*buffer, {hlo::kI32, buffer->shape()}).bytes.get(),
              sizeof value);
  return value;
}

// The one result of each device, once the program has ended.
inline Buffers run(Client& client, const Executable& program, const std::vector<Launch>& launches,
                   const hlo::Ints& keep = {}) {
  const auto ended = std::make_shared<std::promise<std::optional<std::string>>>();
  Buffers results;
  for (const Buffers& of_device : client.execute(
           program, launches, keep, [ended](const auto& error) { ended->set_value(error); })) {
    results.push_back(of_device.at(0));
  }
  if (const auto error = ended->get_future().get()) throw hlo::Error(*error);
  return results;
}

}  // namespace podling::runtime
