// An op that is lowered with the whole program, when it is known how its operands are split and
// which instructions give them.
#pragma once

#include "hlo/ir/builder.h"
#include "hlo/ir/target.h"

namespace podling::hlo {

// A composite's place in the program.
class Site {
 public:
  using Body = std::function<Values(const Values&)>;

  struct Split {
    // Whether the first operand lies as the rule wants it, without moving.
    bool is_in_place = true;
    // Whether every mesh axis that splits it has found a factor. Along others the work is repeated.
    bool is_complete = true;
  };

  virtual ~Site() = default;

  virtual const Target& target() const = 0;

  // Here and below the first operand is the composite's own, and decides how the work is split.
  virtual Split split(const Rule& rule, const Values& operands) const = 0;
  // Has each device apply `body` to its own parts, which is how a custom call is split. Results
  // are summed over the factors that they lack. If `body` declines, nothing has been written.
  virtual Values on_each_device(const Rule& rule, const Values& operands, const Body& body) = 0;

  // What `lower` gives with the platform's `kernel`. Nothing if that is null, if the program is
  // compiled again without kernels, or if it declines. `podling explain` then says why for `op`,
  // unless that is null.
  virtual std::optional<Values> try_kernel(const char* kernel, const char* op,
                                           const std::function<Values()>& lower) = 0;
};

// What `lower` captures must follow from `attributes`, which tell one composite from another.
struct Composite {
  std::function<Values(const Values& operands, Site& site)> lower;
};

// `rule` says how shardings pass through it.
Values composite(std::string_view name, std::string_view attributes, const Values& operands,
                 const std::vector<Type>& results, Rule rule, Composite lowering);

}  // namespace podling::hlo
