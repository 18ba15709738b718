#include "graph/op.h"

#include <atomic>

#include "graph/cache.h"

namespace podling::graph {
namespace {

constexpr size_t kMostOps = 1 << 16;

struct HashText {
  size_t operator()(const hlo::Fragment& fragment) const {
    return std::hash<std::string>()(fragment.text);
  }
};

}  // namespace

OpPtr intern(hlo::Fragment fragment) {
  static auto& ops = immortal<Cache<hlo::Fragment, OpPtr, HashText>>(kMostOps);
  static std::atomic<int32_t> next_id = 0;
  if (OpPtr known = ops.find(fragment)) return known;
  auto op = std::make_shared<const Op>(Op{next_id++, fragment});
  ops.insert(std::move(fragment), op);
  return op;
}

OpPtr make_op(const std::vector<hlo::Type>& parameters,
              const std::function<hlo::Value(const hlo::Values&)>& body) {
  hlo::Builder builder;
  hlo::Values values;
  for (const hlo::Type& type : parameters) values.push_back(builder.parameter(type));
  return intern(builder.finish({body(values)}));
}

}  // namespace podling::graph
