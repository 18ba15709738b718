#pragma once

#include <cstdint>
#include <string>

namespace podling::hlo {

enum class Platform : uint8_t { kCpu, kCuda, kTpu, kOther };

// What a program is lowered for. No such hardware need exist.
struct Target {
  Platform platform = Platform::kOther;
  std::string kind;  // as PJRT names a device: "TPU v5 lite"
  // Of a GPU: 90 for the compute capability 9.0.
  int compute_capability = 0;
  int64_t memory_bytes = int64_t{16} << 30;  // of one device
  // The CPU runs a TPU's programs, with their kernels interpreted.
  bool interpreted = false;
  // Programs may call functions of this process.
  bool calls_host = false;

  // Whether its programs can keep values in the host's memory.
  bool has_host_memory() const {
    return !interpreted && (platform == Platform::kTpu || platform == Platform::kCuda);
  }
  // A product whose float32 result takes this much of a device is not held whole, if only a loss
  // needs it. Chunks of smaller ones would cost more memory traffic than they save.
  int64_t large_logits_bytes() const { return memory_bytes / 64; }
};

}  // namespace podling::hlo
