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
  bool allows_kernels() const override { return options_.allows_kernels; }
  Split split(const Rule& rule, const Values& operands) const override;
  Values on_each_device(const Rule& rule, const Values& operands, const Body& body) override;
  void note_kernel(std::string name) override { report_.kernels.push_back(std::move(name)); }
  void note_decline(std::string op, std::string reason) override;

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
