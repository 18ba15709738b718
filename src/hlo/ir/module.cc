#include "hlo/ir/module.h"

#include <algorithm>

#include "hlo/ir/print.h"
#include "hlo/ir/text.h"

namespace podling::hlo {
namespace {

constexpr const char* kOnHost = R"(mhlo.memory_kind = "pinned_host")";

std::string with_attributes(const Type& type, const std::vector<std::string>& attributes) {
  if (attributes.empty()) return to_string(type);
  return format("{} {{{}}}", to_string(type), join(attributes, std::identity()));
}

std::string placed(ShardingPtr sharding, const Type& type) {
  return "sdy.sharding = " + sharding_attribute(sharding, type.shape.size());
}

}  // namespace

ShardingPtr Module::use(ShardingPtr sharding) {
  if (sharding != nullptr && std::ranges::count(meshes, sharding->mesh) == 0) {
    meshes.push_back(sharding->mesh);
  }
  return sharding;
}

Signature Module::signature() const {
  Signature signature{.has_status = has_status};
  for (int64_t i = 0; i < std::ssize(parameters); ++i) {
    const Type& type = main.parameters.at(i);
    const auto [alias, sharding, on_host] = parameters[i];
    signature.arguments.push_back({type, shard_shape(sharding, type.shape), on_host});
    if (alias >= 0) signature.aliased.push_back(i);
  }
  for (int64_t i = 0; i < std::ssize(main.results); ++i) {
    const Type& type = main.results[i];
    const std::optional<ShardingPtr> sharding = partitioned ? result_shardings.at(i) : nullptr;
    signature.results.push_back(
        {type, shard_shape(sharding.value_or(nullptr), type.shape), results_on_host.contains(i)});
    if (!sharding && !type.shape.empty()) signature.undecided.push_back(i);
  }
  for (const Instruction& it : main.instructions) signature.product_flops += it.operation->flops;
  return signature;
}

std::string Module::print() const {
  const std::string inputs = join(range(std::ssize(parameters)), [&](int64_t i) {
    const auto [alias, sharding, on_host] = parameters[i];
    std::vector<std::string> attributes;
    if (partitioned) attributes.push_back(placed(sharding, main.parameters.at(i)));
    if (on_host) attributes.emplace_back(kOnHost);
    if (alias >= 0) attributes.push_back(format("tf.aliasing_output = {} : i32", alias));
    return format("%{}: {}", i, with_attributes(main.parameters.at(i), attributes));
  });
  const std::string outputs = join(range(std::ssize(main.results)), [&](int64_t i) {
    const auto sharding = partitioned ? result_shardings.at(i) : std::nullopt;
    std::vector<std::string> attributes;
    if (sharding) attributes.push_back(placed(*sharding, main.results[i]));
    if (results_on_host.contains(i)) attributes.emplace_back(kOnHost);
    return with_attributes(main.results[i], attributes);
  });

  std::set<std::string> declarations;  // meshes that differ only in their names share one
  if (partitioned) declarations.insert(mesh_declaration({}));
  for (const Mesh& mesh : meshes) declarations.insert(mesh_declaration(mesh));
  std::string text = "module @step {\n";
  for (const std::string& declaration : declarations) text += declaration;
  for (const FunctionPtr& callee : main.callees) text += callee->text + "\n";
  return text + format(
                    "func.func public @main({}) -> ({}) {{\n{}"
                    "\"func.return\"({}) : ({}) -> ()\n}}\n}}\n",
                    inputs, outputs, print_instructions(main), join(main.result_ids, print_id),
                    join(main.results, [](const Type& type) { return to_string(type); }));
}

}  // namespace podling::hlo
