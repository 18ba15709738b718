// cuDNN's fused attention, through the custom calls that XLA's GPU compiler knows.
#pragma once

#include "ops/core/backend.h"

namespace podling::cuda {

// As ops::Backend::attention.
hlo::Values cudnn_attention(const ops::AttentionCall& call, const hlo::Target& target);

}  // namespace podling::cuda
