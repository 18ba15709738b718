#pragma once

#include "hlo/ir/builder.h"

namespace podling::passes {

using namespace hlo;  // NOLINT(google-build-using-namespace): passes are written in its terms

// Writes a fragment anew, with its parameters, in a Builder of its own. The fragment has no checks.
class Rewriter {
 public:
  explicit Rewriter(const Fragment& fragment);

  // What has taken the place of a value of the fragment.
  Value& operator[](const Value& old) { return values_[old.id]; }
  // Begins with an instruction: what is written next has its location. Returns its new operands.
  Values begin(const Instruction& instruction);
  // Writes it unchanged, but for these operands.
  void keep(const Instruction& instruction, Values operands);
  void replace(const Instruction& instruction, const Values& results);
  // What has taken the place of the fragment's results.
  Values results() const;
  Fragment finish() const { return builder_.finish(results()); }

 private:
  const Fragment& fragment_;
  Builder builder_;
  Values values_;
};

// Who gives and who takes each value of a fragment, by its id.
struct DefUse {
  explicit DefUse(const Fragment& fragment);

  // Follows first operands back, through the instructions that it `crosses`.
  Value before(Value x, bool (*crosses)(const Instruction&)) const;

  std::vector<const Instruction*> definition;  // null for a parameter
  std::vector<std::vector<const Instruction*>> users;
  std::vector<bool> is_result;
};

Values parameters_of(const Fragment& fragment);

}  // namespace podling::passes
