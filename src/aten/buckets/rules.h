// Which dimensions of an op's operands and results run over the same rows.
#pragma once

#include <sstream>
#include <unordered_map>

#include "aten/dispatch/signature.h"
#include "graph/cache.h"

namespace podling::aten {

// Gives each dimension a factor, as hlo::Rule does. A dimension of size 1 broadcasts.
struct RowRule {
  struct Lookup {
    size_t index;  // the operand whose elements are positions along `factor`
    int64_t factor;
    bool wraps;  // negative ones count from the end
    bool raises_index_error = true;
  };

  std::vector<hlo::Ints> operands;  // one for each tensor of the signature
  std::vector<hlo::Ints> results;   // the last stands for any further ones
  // No padding is possible along these factors.
  hlo::Ints whole;
  // Along these, rows are combined, so the padding must be neutral.
  hlo::Ints combined;
  // For each operand, that neutral number. Without one, the last row is repeated.
  std::vector<std::optional<c10::Scalar>> neutral;
  std::vector<Lookup> lookups;
};

RowRule elementwise_rule(c10::ArrayRef<const at::TensorBase*> tensors);
// Nothing for an op that needs the exact rows. It takes a wrong call too, which PyTorch will
// refuse.
std::optional<RowRule> row_rule(const Route& route, c10::ArrayRef<c10::IValue> arguments,
                                c10::ArrayRef<const at::TensorBase*> tensors);

// A table by op, from entries whose names are separated by spaces.
template <typename Value>
const auto& table_of(std::initializer_list<std::pair<const char*, Value>> entries) {
  auto& table = graph::immortal<std::unordered_map<std::string, Value>>();
  for (const auto& [names, value] : entries) {
    std::istringstream words(names);
    for (std::string name; words >> name;) table.emplace(name, value);
  }
  return table;
}

}  // namespace podling::aten
