#include "passes/subgroup.h"

#include "hlo/ops/collective.h"
#include "passes/rewriter.h"

namespace podling::passes {

Fragment among(const Fragment& program, const Ints& replicas) {
  Rewriter rewriter(program);
  for (const Instruction& it : program.instructions) {
    const Values operands = rewriter.begin(it);
    if (const std::optional<Values> results = copy_among(it, operands, replicas)) {
      rewriter.replace(it, *results);
    } else {
      rewriter.keep(it, operands);
    }
  }
  return rewriter.finish();
}

}  // namespace podling::passes
