#include "hlo/ops/call.h"

#include <algorithm>
#include <mutex>

#include "hlo/ir/composite.h"
#include "hlo/ir/print.h"
#include "hlo/ir/text.h"

namespace podling::hlo {
namespace {

struct Functions {
  std::mutex mutex;
  std::vector<FunctionPtr> defined;
};
Functions& functions = *new Functions();

std::string print_layouts(const std::vector<Type>& types, const std::vector<Ints>& given) {
  return join(range(std::ssize(types)), [&](size_t i) {
    Ints order = range(std::ssize(types[i].shape));
    std::ranges::reverse(order);
    if (i < given.size()) order = given[i];
    return format("dense<{}> : tensor<{}xindex>", order.empty() ? "" : to_string(order),
                  order.size());
  });
}

}  // namespace

Values custom_call(const CustomCall& call, const Values& operands,
                   const std::vector<Type>& results) {
  std::string attributes = format("call_target_name = {}, api_version = {} : i32",
                                  string_literal(call.target), call.is_typed ? 4 : 2);
  if (!call.config.empty()) attributes += ", backend_config = " + string_literal(call.config);
  if (call.result_layouts) {
    attributes +=
        format(", operand_layouts = [{}], result_layouts = [{}]",
               print_layouts(types_of(operands), {}), print_layouts(results, *call.result_layouts));
  }
  return Builder::current().emit({"stablehlo.custom_call", attributes}, operands, results);
}

Values call(const FunctionPtr& function, const Values& operands) {
  return Builder::current().emit({.name = "func.call",
                                  .attributes = "callee = @" + string_literal(function->name),
                                  .callees = {function}},
                                 operands, function->results);
}

int64_t define_function(Function function) {
  const std::scoped_lock lock(functions.mutex);
  functions.defined.push_back(std::make_shared<const Function>(std::move(function)));
  return std::ssize(functions.defined) - 1;
}

FunctionPtr defined_function(int64_t number) {
  const std::scoped_lock lock(functions.mutex);
  require(number >= 0 && number < std::ssize(functions.defined), "there is no function {}", number);
  return functions.defined[number];
}

Values composite(std::string_view name, std::string_view attributes, const Values& operands,
                 const std::vector<Type>& results, Rule rule, Composite lowering) {
  return Builder::current().emit({format("podling.{}", name), std::string(attributes),
                                  Form::kComposite, std::move(rule), std::move(lowering)},
                                 operands, results);
}

}  // namespace podling::hlo
