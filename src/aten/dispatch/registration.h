#pragma once

namespace podling::aten {

// Hands every op that is not registered natively to the recording kernel. Call it once.
void register_kernels();

}  // namespace podling::aten
