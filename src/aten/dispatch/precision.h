// The settings that trade the precision of float32 for speed.
#pragma once

#include "aten/dispatch/route.h"

namespace podling::aten {

// As PyTorch's settings for CUDA have them.
struct Precisions {
  hlo::Precision product = hlo::Precision::kDefault;
  hlo::Precision convolution = hlo::Precision::kDefault;

  static Precisions current();
  int64_t code() const {
    return 3 * static_cast<int64_t>(product) + static_cast<int64_t>(convolution);
  }
};

// What XLA_USE_BF16 does to the call that this thread is about to record. Products multiply in
// bfloat16, and their results stay so through the ops that autocast would leave them in. Tensors
// that come from anywhere else are never rounded: weights, gradients, positions, masks, counters.
enum class Narrowing : uint8_t { kNone, kFactors, kFactorsAndActivations };
Narrowing current_narrowing();

// Whether the op gives a narrow result if its activations are narrow.
bool passes_narrow_activations(const Route& route, c10::ArrayRef<hlo::Value> tensors);

}  // namespace podling::aten
