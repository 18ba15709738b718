#include "graph/op.h"

#include <atomic>

#include "graph/cache.h"
#include "hlo/collective.h"

namespace podling::graph {
namespace {

constexpr size_t kMostOps = 1 << 16;

struct HashText {
  size_t operator()(const hlo::Fragment& fragment) const {
    return std::hash<std::string>()(fragment.text);
  }
};

using Body = std::function<hlo::Value(const hlo::Values&)>;

OpPtr new_op(const hlo::Fragment& fragment, hlo::ShardingPtr sharding, std::string name,
             std::shared_ptr<const Slide> slide = nullptr) {
  static std::atomic<int32_t> next_id = 0;
  return std::make_shared<const Op>(
      Op{next_id++, fragment, communicates(fragment), sharding, std::move(name), std::move(slide)});
}

hlo::Fragment write(const std::vector<hlo::Type>& parameters, const Body& body) {
  hlo::Builder builder;
  hlo::Values values;
  for (const hlo::Type& type : parameters) values.push_back(builder.parameter(type));
  return builder.finish({body(values)});
}

}  // namespace

OpPtr intern(hlo::Fragment fragment, std::string name) {
  static auto& ops = immortal<Cache<hlo::Fragment, OpPtr, HashText>>(kMostOps);
  if (OpPtr known = ops.find(fragment)) return known;
  OpPtr op = new_op(fragment, nullptr, std::move(name));
  ops.insert(std::move(fragment), op);
  return op;
}

OpPtr make_op(const std::vector<hlo::Type>& parameters, const Body& body,
              std::shared_ptr<const Slide> slide) {
  hlo::Fragment fragment = write(parameters, body);
  if (!slide) return intern(std::move(fragment), "view");
  static auto& ops = immortal<Cache<hlo::Fragment, OpPtr, HashText>>(kMostOps);
  if (OpPtr known = ops.find(fragment)) return known;
  OpPtr op = new_op(fragment, nullptr, "view", std::move(slide));
  ops.insert(std::move(fragment), op);
  return op;
}

OpPtr constraint(const hlo::Type& type, hlo::ShardingPtr sharding) {
  static auto& ops = immortal<Cache<hlo::Ints, OpPtr>>(kMostOps);
  hlo::Ints key = hlo::concat(
      {static_cast<int64_t>(type.dtype), reinterpret_cast<intptr_t>(sharding)}, type.shape);
  if (OpPtr known = ops.find(key)) return known;
  OpPtr op = new_op(write({type}, [&](const hlo::Values& x) { return constrain(x[0], *sharding); }),
                    sharding, "mark_sharding");
  ops.insert(std::move(key), op);
  return op;
}

}  // namespace podling::graph
