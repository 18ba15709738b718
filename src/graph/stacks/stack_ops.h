// The ops that make stacks, take rows out of them, and work on all their rows at once.
#pragma once

#include "graph/recording/op.h"

namespace podling::graph {

// The sharding of a stack of rows that have this one, and the reverse. No stack is split by row.
hlo::ShardingPtr of_stack(hlo::ShardingPtr row);
hlo::ShardingPtr of_row(hlo::ShardingPtr stack);

OpPtr join_op(const hlo::Type& row, int64_t count);
// It takes the stack and an int32. With a run-time number, all rows have one program or kernel.
OpPtr row_op(const hlo::Type& stack);
// Gives the elements at these positions, among those of all its operands.
OpPtr pick_op(const std::vector<hlo::Type>& operands, const hlo::Ints& positions);
OpPtr copy_op(const hlo::Type& type);
// Null if the op cannot be done to all rows at once.
OpPtr batched_op(const Op& op, const std::vector<bool>& is_stack, int64_t count);

}  // namespace podling::graph
