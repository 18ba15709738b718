#pragma once

#include <ATen/core/Tensor.h>

namespace podling::aten {

// How much an integer tensor rises along each dimension, if the tape alone tells: as for position
// ids that come from arange. Nothing is computed or read.
std::optional<std::vector<int64_t>> slopes(const at::Tensor& tensor);

}  // namespace podling::aten
