#include "graph/program/recipe.h"

namespace podling::graph {
namespace {

std::atomic<uint64_t> next_number = 1;

}  // namespace

Recipe::Recipe(const Step& step, int device, std::string cause)
    : number(next_number++),
      device(device),
      cause(std::move(cause)),
      body{.ops = step.ops, .code = step.code, .origins = step.origins} {
  for (const Step::Input& input : step.inputs) {
    inputs.push_back({input.type(), input.sharding().value_or(nullptr), !input.data});
  }
  for (const Step::Output& output : step.outputs) outputs.push_back(output.slot);
}

}  // namespace podling::graph
