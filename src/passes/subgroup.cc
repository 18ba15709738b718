#include "passes/subgroup.h"

#include "hlo/ops/collective.h"
#include "passes/rewriter.h"

namespace podling::passes {

Fragment among(const Fragment& program, const Ints& replicas) {
  Rewriter rewriter(program);
  for (const Instruction& it : program.instructions) {
    rewriter.replace(it, copy_among(it, rewriter.begin(it), replicas));
  }
  return rewriter.finish();
}

}  // namespace podling::passes
