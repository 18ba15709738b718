// The bindings that show what the engine does: metrics, events and compiles.
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "graph/hooks.h"
#include "graph/metrics.h"
#include "graph/program/program.h"
#include "graph/program/recipe.h"
#include "python/bindings.h"

namespace podling {
namespace {

using graph::Recipe;

// Python stacks, numbered from 1. The GIL guards them.
class Stacks {
 public:
  int32_t current() {
    if (PyGILState_GetThisThreadState() == nullptr) return 0;
    const py::gil_scoped_acquire gil;
    Frames frames = walk();
    std::vector<uint64_t> key;
    for (const auto& [code, line] : frames) {
      key.insert(key.end(), {reinterpret_cast<uint64_t>(code.ptr()), static_cast<uint64_t>(line)});
    }
    if (const auto known = numbers_.find(key); known != numbers_.end()) return known->second;
    if (key.empty() || stacks_.size() == kMostStacks) return 0;
    stacks_.push_back(std::move(frames));
    return numbers_[key] = static_cast<int32_t>(stacks_.size());
  }

  // Code objects and lines, innermost first.
  using Frames = std::vector<std::pair<py::object, int>>;
  Frames frames(int32_t number) const { return number == 0 ? Frames() : stacks_.at(number - 1); }

 private:
  static constexpr size_t kMostStacks = 1 << 17;

  static Frames walk() {
    Frames frames;
    auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
    while (frame) {
      auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      frames.emplace_back(
          py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw))),
          PyFrame_GetLineNumber(raw));
      frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
    }
    return frames;
  }

  std::unordered_map<std::vector<uint64_t>, int32_t, graph::HashWords> numbers_;
  std::vector<Frames> stacks_;
};

using Type = std::pair<std::string, hlo::Ints>;
Type describe(const hlo::Type& type) { return {std::string(name(type.dtype)), type.shape}; }

// Name, number, operands, results, stack and scope.
using OpRow =
    std::tuple<std::string, int32_t, std::vector<graph::Ref>, std::vector<Type>, int32_t, int32_t>;

std::vector<OpRow> ops_of(const Recipe& recipe) {
  const graph::Step& step = recipe.body;
  std::vector<OpRow> rows;
  step.for_each_op([&](size_t i, const hlo::Fragment& op, auto operands, graph::Ref /*first*/) {
    std::vector<Type> results;
    results.reserve(op.results.size());
    for (const hlo::Type& type : op.results) results.push_back(describe(type));
    rows.emplace_back(step.ops[i]->name, step.ops[i]->id,
                      std::vector(operands.begin(), operands.end()), std::move(results),
                      step.origin(i).stack, step.origin(i).scope);
  });
  return rows;
}

// The op, the reason and the stack of each.
std::vector<std::tuple<std::string, std::string, int32_t>> declines_of(const Recipe& recipe) {
  std::vector<std::tuple<std::string, std::string, int32_t>> rows;
  if (!recipe.compiled) return rows;
  for (const auto& [op, reason, stack] : recipe.declines) rows.emplace_back(op, reason, stack);
  return rows;
}

void bind_compiles(py::module_& module) {
  py::class_<Recipe::Input>(module, "RecipeInput")
      .def_property_readonly("type", [](const Recipe::Input& it) { return describe(it.type); })
      .def_readonly("sharding", &Recipe::Input::sharding, py::return_value_policy::reference)
      .def_readonly("is_scalar", &Recipe::Input::is_scalar);
  py::class_<Recipe, graph::RecipePtr>(module, "Recipe")
      .def_readonly("number", &Recipe::number)
      .def_readonly("device", &Recipe::device)
      .def_readonly("cause", &Recipe::cause)
      .def_readonly("region", &Recipe::region)
      .def_readonly("inputs", &Recipe::inputs)
      .def_readonly("outputs", &Recipe::outputs)
      .def_property_readonly("op_count", [](const Recipe& it) { return it.body.ops.size(); })
      .def_property_readonly("compiled", [](const Recipe& it) { return it.compiled.load(); })
      .def_property_readonly("declines", declines_of)
      .def_property_readonly("has_slow_products",
                             [](const Recipe& it) { return it.compiled && it.has_slow_products; })
      .def_property_readonly(
          "kernel_failure",
          [](const Recipe& it) { return it.compiled ? it.kernel_failure : std::string(); })
      .def_property_readonly(
          "signature",
          [](const Recipe& it) { return it.compiled ? it.signature : hlo::Signature(); })
      .def("ops", ops_of)
      .def("take_module",
           [](Recipe& it) { return it.compiled ? std::exchange(it.module, {}) : std::string(); });
  module.def("on_compile", [](py::function observer) {
    graph::hooks.on_compile = [observer = observer.release()](const graph::RecipePtr& recipe,
                                                              const std::function<void()>& wait) {
      const py::gil_scoped_acquire gil;
      observer(recipe, py::cpp_function(wait, ReleaseGil()));
    };
  });

  static auto& modules = graph::immortal<std::vector<std::string>>();
  module.def("start_keeping_modules", [] {
    graph::observe_modules([](const std::string& text) { modules.push_back(text); });
  });
  module.def("stop_keeping_modules", [] {
    graph::observe_modules(nullptr);
    return std::exchange(modules, {});
  });
}

void bind_trace(py::module_& module) {
  static auto& stacks = graph::immortal<Stacks>();
  // How many more ops get a stack, where nothing traces them all.
  static std::atomic<int64_t> ops_to_locate = 0;
  static constexpr auto kOthers = static_cast<uint8_t>(~graph::kStacksOfOps);
  graph::hooks.locate = [] {
    if (ops_to_locate > 0 && ops_to_locate.fetch_sub(1) == 1) graph::noting &= kOthers;
    return stacks.current();
  };
  module.def("locate_next_ops", [](int64_t count) {
    if (ops_to_locate <= 0 && graph::notes(graph::kStacksOfOps)) return;
    ops_to_locate = count;
    graph::noting = (graph::noting & kOthers) | (count > 0 ? graph::kStacksOfOps : 0);
  });
  module.def("current_stack", [] { return stacks.current(); });
  module.def("frames", [](int32_t stack) { return stacks.frames(stack); });
  module.def("set_tracing", [](bool events, bool stacks_of_ops) {
    ops_to_locate = 0;
    graph::noting = (graph::noting & graph::kScopes) | (events ? graph::kEvents : 0) |
                    (stacks_of_ops ? graph::kStacksOfOps : 0);
  });
  module.def("set_scope", graph::set_scope);
  module.def("take_events", [] {
    py::list rows;
    for (const graph::Event& it : graph::take_events()) {
      rows.append(py::make_tuple(it.kind, it.detail, it.amount, it.start, it.duration, it.thread,
                                 it.stack));
    }
    return rows;
  });
}

}  // namespace

void bind_diagnostics(py::module_& module) {
  py::class_<graph::Metric>(module, "Metric")
      .def_readonly("count", &graph::Metric::count)
      .def_readonly("sum", &graph::Metric::sum)
      .def_readonly("samples", &graph::Metric::samples);
  module.def("counters", graph::counters);
  module.def("metrics", graph::metrics);
  module.def("clear_counters", graph::clear_counters);
  module.def("clear_metrics", graph::clear_metrics);
  bind_compiles(module);
  bind_trace(module);
}

}  // namespace podling
