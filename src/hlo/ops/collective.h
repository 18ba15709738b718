// Communication between the replicas of a program.
#pragma once

#include <span>

#include "hlo/ops/ops.h"

namespace podling::hlo {

// Replicas, in groups that each communicate by themselves. Only all_reduce takes groups of unequal
// sizes. It is the detail of a collective's Operation.
struct Groups {
  std::vector<Ints> members;
  // Whether a group may run the collective without the others. If not, they hold every replica.
  bool are_independent = false;

  bool operator==(const Groups&) const = default;
};

// `xs` share a dtype.
Values all_reduce(const Values& xs, const Groups& groups, const Combine& combine);
Value all_gather(const Value& x, int64_t dim, const Groups& groups);
Value reduce_scatter(const Value& x, int64_t dim, const Groups& groups, const Combine& combine);
Value all_to_all(const Value& x, int64_t split_dim, int64_t concat_dim, const Groups& groups);
// Each pair is {source, target}. A replica that is no target gets zeros.
Value collective_permute(const Value& x, const std::vector<Ints>& pairs);
Value replica_id();

// The instruction's results in a program that only these replicas run, and that numbers them anew.
// They are whole groups. Most instructions do not depend on that, and are copied as they are.
Values copy_among(const Instruction& instruction, const Values& operands, const Ints& replicas);

// A boolean scalar that is true, but that the compiler cannot have before these results of an op.
Value token_of(std::span<Value> results);
// Makes an op with these operands come after that one.
void wait_for_token(const Value& token, std::span<Value> operands);

}  // namespace podling::hlo
