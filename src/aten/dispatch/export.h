// Records a function as a program that any StableHLO runtime can run.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace podling::aten {

// Its text, and the arguments that it takes. One past them all is the key of its random numbers.
using Exported = std::pair<std::string, std::vector<size_t>>;

// Names the ops that are recorded from then on.
using Locate = std::function<void(std::string)>;

// `arguments` are new xla tensors, which `body` computes with. They have no values, before or
// after. Numbers become constants, and checks are left out.
Exported export_function(const std::vector<at::Tensor>& arguments,
                         const std::function<std::vector<at::Tensor>(const Locate&)>& body);

// The text of the program that would compute these tensors from what is recorded. Nothing runs.
std::string pending_program(const std::vector<at::Tensor>& tensors);

}  // namespace podling::aten
