// Calls of code that a program does not hold as instructions.
#pragma once

#include "hlo/ir/builder.h"

namespace podling::hlo {

// XLA partitions no custom call: split one with Site::on_each_device.
struct CustomCall {
  std::string target;
  std::string config;
  // Through XLA's foreign function interface, rather than the original one.
  bool is_typed = false;
  // From the minor dimension to the major. Results past the last layout, and all operands, are
  // row-major. With none at all, the compiler chooses.
  std::optional<std::vector<Ints>> result_layouts;
};

Values custom_call(const CustomCall& call, const Values& operands,
                   const std::vector<Type>& results);

Values call(const FunctionPtr& function, const Values& operands);

// Keeps a function for the life of the process, and gives the number that an op names it by.
int64_t define_function(Function function);
FunctionPtr defined_function(int64_t number);

}  // namespace podling::hlo
