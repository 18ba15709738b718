#pragma once

namespace podling::aten {

// Whether programs call PyTorch's CPU kernels. Only one that runs on a single CPU device can.
bool uses_cpu_kernels();

}  // namespace podling::aten
