#include "aten/dispatch/route.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>

#include "graph/cache.h"

namespace podling::aten {
namespace {

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

Route::Form form_of(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  if (std::ranges::any_of(arguments, &c10::Argument::is_out)) return Route::kOut;
  const bool returns_self = !arguments.empty() && is_written(arguments[0]) &&
                            schema.returns().size() == 1 && is_written(schema.returns()[0]);
  return returns_self ? Route::kInPlace : Route::kFunctional;
}

// "aten::add_" gives "aten::add", and "aten::__iand__" gives "aten::__and__".
std::string functional_name(std::string name, Route::Form form) {
  if (form != Route::kInPlace) return name;
  constexpr std::string_view kOperator = "aten::__i";
  if (name.starts_with(kOperator)) return name.erase(kOperator.size() - 1, 1);
  return name.substr(0, name.size() - 1);
}

c10::OperatorHandle base_of(const c10::OperatorHandle& op, Route::Form form) {
  if (form == Route::kFunctional || ops::find_lowering(short_name(op)) != nullptr) return op;
  std::vector<c10::Argument> inputs = op.schema().arguments();
  std::erase_if(inputs, [](const c10::Argument& argument) { return argument.is_out(); });
  const auto same_type = [](const c10::Argument& a, const c10::Argument& b) {
    return *a.real_type() == *b.real_type();
  };
  const auto [first, last] = aten_ops().equal_range(functional_name(op.schema().name(), form));
  for (auto entry = first; entry != last; ++entry) {
    const c10::FunctionSchema& schema = entry->second.schema();
    if (form_of(schema) == Route::kFunctional &&
        std::ranges::equal(schema.arguments(), inputs, same_type)) {
      return entry->second;
    }
  }
  return op;
}

std::optional<size_t> weight_of(std::string_view op) {
  if (op == "embedding" || op == "_embedding_bag_forward_only" || op == "mv") return 0;
  if (op == "mm" || op == "addmv" || op == "convolution" || op == "_grouped_mm") return 1;
  return op == "addmm" ? std::optional<size_t>(2) : std::nullopt;
}

}  // namespace

Route::Route(const c10::OperatorHandle& op)
    : op(op), form(form_of(op.schema())), base(is_aten(op) ? base_of(op, form) : op) {
  if (is_aten(op) || is_own(op)) lowering = ops::find_lowering(short_name(base));
  if (is_aten(op)) weight = weight_of(short_name(base));
  for (const c10::Argument& declared : op.schema().arguments()) {
    const size_t index = arguments.size();
    const auto use = lowering != nullptr && index < lowering->uses.size() ? lowering->uses[index]
                                                                          : ops::Lowering::kStatic;
    Argument& argument = arguments.emplace_back();
    argument.run_time = use == ops::Lowering::kRunTime;
    argument.written = is_written(declared) || use == ops::Lowering::kWritten;
    argument.result = declared.is_out() || (form == kInPlace && index == 0);
    argument.may_be_on_cpu = *declared.type() == *c10::ListType::ofOptionalTensors();
    if (const auto& value = declared.default_value(); value && value->isScalar()) {
      argument.default_number = value->toScalar();
    }
    writes |= argument.written;
  }
}

const Route& route_of(const c10::OperatorHandle& op) {
  thread_local ska::flat_hash_map<c10::OperatorHandle, const Route*> seen;
  const Route*& route = seen[op];
  if (route == nullptr) {
    static auto& mutex = graph::immortal<std::mutex>();
    static auto& routes = graph::immortal<std::unordered_map<c10::OperatorHandle, Route>>();
    const std::scoped_lock lock(mutex);
    route = &routes.try_emplace(op, op).first->second;
  }
  return *route;
}

bool is_own(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("podling::");
}

bool is_aten(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

std::string Route::base_name() const {
  const std::string& name = base.schema().name();
  return name.substr(name.find("::") + 2);
}

std::string short_name(const c10::OperatorHandle& op) {
  const auto& [name, overload] = op.operator_name();
  return name.substr(name.find("::") + 2) + (overload.empty() ? "" : "." + overload);
}

const std::multimap<std::string, c10::OperatorHandle>& aten_ops() {
  static const auto& table = []() -> auto& {
    auto& ops = graph::immortal<std::multimap<std::string, c10::OperatorHandle>>();
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (op && is_aten(*op)) ops.emplace(name.name, *op);
    }
    return ops;
  }();
  return table;
}

}  // namespace podling::aten
