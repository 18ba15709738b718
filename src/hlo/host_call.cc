#include "hlo/host_call.h"

namespace podling::hlo {

Value host_call(const Ints& numbers, const Values& operands, const Type& result) {
  const Type list{kI64, {std::ssize(numbers)}};
  Values all = {
      emit("stablehlo.constant", {}, list,
           format("value = dense<{}> : tensor<{}xi64>", to_string(numbers), list.shape[0]))};
  all.insert(all.end(), operands.begin(), operands.end());
  return emit("stablehlo.custom_call", all, result,
              format("call_target_name = \"{}\", api_version = 4 : i32", kHostCallTarget));
}

}  // namespace podling::hlo
