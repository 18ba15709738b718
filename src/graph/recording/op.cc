#include "graph/recording/op.h"

#include <atomic>

#include "graph/cache.h"
#include "hlo/ir/print.h"

namespace podling::graph {
namespace {

constexpr size_t kMostOps = 1 << 16;

using Ops = Cache<std::string, OpPtr, std::hash<std::string>>;

using Body = std::function<hlo::Value(const hlo::Values&)>;

OpPtr new_op(hlo::Fragment fragment, hlo::ShardingPtr sharding, std::string name,
             std::shared_ptr<const Slide> slide = nullptr) {
  static std::atomic<int32_t> next_id = 0;
  const uint64_t hash = std::hash<std::string>()(print_instructions(fragment));
  const bool writes_a_part =
      fragment.has(hlo::Form::kScatter) || fragment.has(hlo::Form::kUpdateSlice);
  return std::make_shared<const Op>(Op{next_id++, std::move(fragment), hash, sharding,
                                       std::move(name), std::move(slide), writes_a_part});
}

hlo::Fragment write(const std::vector<hlo::Type>& parameters, const Body& body) {
  return write_fragment(parameters, [&](const hlo::Values& x) { return hlo::Values{body(x)}; });
}

}  // namespace

OpPtr intern(hlo::Fragment fragment, std::string name, std::shared_ptr<const Slide> slide) {
  static auto& plain = immortal<Ops>(kMostOps);
  static auto& sliding = immortal<Ops>(kMostOps);
  return (slide ? sliding : plain).find_or_make(describe(fragment), [&] {
    return new_op(std::move(fragment), nullptr, std::move(name), std::move(slide));
  });
}

OpPtr make_op(const std::vector<hlo::Type>& parameters, const Body& body,
              std::shared_ptr<const Slide> slide) {
  return intern(write(parameters, body), "view", std::move(slide));
}

OpPtr constraint(const hlo::Type& type, hlo::ShardingPtr sharding) {
  static auto& ops = immortal<Cache<hlo::Ints, OpPtr>>(kMostOps);
  const hlo::Ints key = hlo::concat(
      {static_cast<int64_t>(type.dtype), reinterpret_cast<intptr_t>(sharding)}, type.shape);
  const auto body = [&](const hlo::Values& x) { return constrain(x[0], *sharding); };
  return ops.find_or_make(key,
                          [&] { return new_op(write({type}, body), sharding, "mark_sharding"); });
}

}  // namespace podling::graph
