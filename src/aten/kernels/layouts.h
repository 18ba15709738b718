// The xla device holds dense tensors only, and refuses the others by name.
#pragma once

#include <c10/core/DispatchKeySet.h>

#include <string_view>

namespace podling::aten {

// Raises unless a tensor with these keys is dense.
void require_dense(std::string_view op, c10::DispatchKeySet keys);

}  // namespace podling::aten
