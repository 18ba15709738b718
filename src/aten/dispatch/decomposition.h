#pragma once

#include "aten/dispatch/inference.h"

namespace podling::aten {

struct Decomposed {
  hlo::Values values;
  std::vector<Layout> layouts;
};

// Runs PyTorch's decomposition of the op on a scratch tape and writes what it recorded into `call`.
// `tensors` are the values of the signature's tensors there, as they are held.
Decomposed decompose(const Route& route, c10::ArrayRef<c10::IValue> arguments,
                     const hlo::Values& tensors, ops::Call& call);

}  // namespace podling::aten
