#pragma once

#include <ATen/core/Generator.h>

namespace podling::aten {

at::Generator make_generator(c10::DeviceIndex index);
const at::Generator& default_generator(c10::DeviceIndex index);
// Seeds the default generator of every device, those not yet used included.
void seed_all_generators(uint64_t seed);

// A place in a stream of random numbers. One draw fills a tensor of any size.
struct Draw {
  uint64_t seed;
  uint64_t offset;
};

// Reserves `count` consecutive draws from `generator`, or else from the device's default.
Draw reserve_draws(const std::optional<at::Generator>& generator, c10::DeviceIndex index,
                   int count);

}  // namespace podling::aten
