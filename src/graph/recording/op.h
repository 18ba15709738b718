#pragma once

#include <memory>

#include "hlo/ops/sharding.h"

namespace podling::graph {

struct Slide;

// A fragment with a number. Equal fragments get the same one, and a number is never reused, so
// a list of numbers identifies a computation.
struct Op {
  int32_t id;
  hlo::Fragment fragment;
  uint64_t hash;  // of its code, and equal in every process
  // Set if all that it does is to give its operand this sharding.
  hlo::ShardingPtr sharding;
  // For diagnostics: the first of the ops that gave this fragment.
  std::string name;
  // Set if it reads or writes a view, whose offset is its last operand: a scalar input.
  std::shared_ptr<const Slide> slide;
  // It may change a few elements of a large tensor, in that tensor's own memory.
  bool writes_a_part = false;
};
using OpPtr = std::shared_ptr<const Op>;

OpPtr intern(hlo::Fragment fragment, std::string name,
             std::shared_ptr<const Slide> slide = nullptr);

// The op that applies `body` to parameters of these types. It goes by the name "view".
OpPtr make_op(const std::vector<hlo::Type>& parameters,
              const std::function<hlo::Value(const hlo::Values&)>& body,
              std::shared_ptr<const Slide> slide = nullptr);

OpPtr constraint(const hlo::Type& type, hlo::ShardingPtr sharding);

}  // namespace podling::graph
