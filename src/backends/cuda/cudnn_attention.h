// cuDNN's fused attention, through the custom calls that XLA's GPU compiler knows.
#pragma once

#include "ops/core/backend.h"

namespace podling::cuda {

// As the methods of ops::Backend.
hlo::Values cudnn_attention(const ops::AttentionCall& call, const hlo::Target& target);
hlo::Values cudnn_attention_backward(const ops::AttentionCall& call, const hlo::Value& output,
                                     const hlo::Value& log_sum, const hlo::Value& grad,
                                     const hlo::Target& target);

}  // namespace podling::cuda
