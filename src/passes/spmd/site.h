#pragma once

#include "hlo/ir/composite.h"
#include "passes/passes.h"
#include "passes/spmd/propagation.h"

namespace podling::passes {

// The place of one composite.
class CompositeSite : public Site {
 public:
  CompositeSite(const Instruction& instruction, const Propagation& propagation,
                const Target& target, const Options& options, Report& report);

  const Target& target() const override { return target_; }
  Split split(const Rule& rule, const Values& operands) const override;
  Values on_each_device(const Rule& rule, const Values& operands, const Body& body) override;
  std::optional<Values> try_kernel(const char* kernel, const char* op,
                                   const std::function<Values()>& lower) override;

 private:
  struct Assignment : Split {
    Axes of_factor;
  };

  Assignment assign(const Rule& rule, const Values& operands) const;

  const Instruction& instruction_;
  const Axes& first_;
  const Mesh* mesh_;  // null if each device does all of the work
  const Target& target_;
  const Options& options_;
  Report& report_;
};

}  // namespace podling::passes
