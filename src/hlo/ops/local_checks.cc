#include "hlo/ops/local_checks.h"

#include <unordered_set>

#include "hlo/ops/ops.h"
#include "hlo/ops/sharding.h"

namespace podling::hlo {
namespace {

// That of a to_local which leads to x with no to_global between them.
std::optional<Mesh> local_mesh(const Value& x) {
  std::unordered_set<const Instruction*> seen = {nullptr};
  std::vector pending = {Builder::current().definition(x)};
  while (!pending.empty()) {
    const Instruction* it = pending.back();
    pending.pop_back();
    if (!seen.insert(it).second || it->form() == Form::kToGlobal) continue;
    if (it->form() == Form::kToLocal) return (*it->detail<ShardingPtr>())->mesh;
    for (const Value& operand : it->operands) {
      pending.push_back(Builder::current().definition(operand));
    }
  }
  return std::nullopt;
}

}  // namespace

Value holds_everywhere(const Check& check) {
  Value holds{check.holds, {kBool, {}}};
  const std::optional<Mesh> mesh = local_mesh(holds);
  if (!mesh) return holds;
  const Sharding one_each{*mesh, {range(std::ssize(mesh->shape))}};
  return min(to_global(reshape(convert(holds, kI32), {1}), one_each), {0}) != 0;
}

}  // namespace podling::hlo
