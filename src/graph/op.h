#pragma once

#include <memory>

#include "hlo/builder.h"

namespace podling::graph {

// A fragment with a number. Equal fragments get the same one, and a number is never reused, so
// a list of numbers identifies a computation.
struct Op {
  int32_t id;
  hlo::Fragment fragment;
};
using OpPtr = std::shared_ptr<const Op>;

OpPtr intern(hlo::Fragment fragment);

// The op that applies `body` to parameters of these types.
OpPtr make_op(const std::vector<hlo::Type>& parameters,
              const std::function<hlo::Value(const hlo::Values&)>& body);

}  // namespace podling::graph
