// What is worked out once for an op, from its schema.
#pragma once

#include "aten/dispatch/dispatcher.h"
#include "ops/core/lowering.h"

namespace podling::aten {

struct Route {
  enum Form : uint8_t { kFunctional, kInPlace, kOut };

  explicit Route(const c10::OperatorHandle& op);

  // Of `base`, without its namespace and overload: "add".
  std::string base_name() const;

  c10::OperatorHandle op;
  Form form = kFunctional;
  // The op whose lowering, decomposition and meta kernel serve this one: its functional form, if
  // it has one, else itself. Its arguments are the first of this op's.
  c10::OperatorHandle base;
  const ops::Lowering* lowering = nullptr;

  struct Argument {
    bool run_time = false;  // numbers here are not part of the signature
    bool written = false;
    bool result = false;         // `self` of an in-place op, or an out= tensor
    bool may_be_on_cpu = false;  // an index, which PyTorch takes from the host
    std::optional<c10::Scalar> default_number;
  };
  std::vector<Argument> arguments;
  bool writes = false;
  // For a product or a look-up: which of its tensors is, as a rule, a layer's weight.
  std::optional<size_t> weight;
};

// For ATen ops, which are never unregistered.
const Route& route_of(const c10::OperatorHandle& op);

// One of the ops that registration.cc declares.
bool is_own(const c10::OperatorHandle& op);
bool is_aten(const c10::OperatorHandle& op);
// "add.Tensor".
std::string short_name(const c10::OperatorHandle& op);
// Every ATen op, by name without the overload: "aten::add".
const std::multimap<std::string, c10::OperatorHandle>& aten_ops();

}  // namespace podling::aten
