// Keeps XLA's partitioner from the splits that it gets wrong, or aborts on.
#pragma once

#include <array>

#include "hlo/ir/target.h"
#include "passes/spmd/propagation.h"

namespace podling::passes {

class Safeguards {
 public:
  Safeguards(const Module& module, const Propagation& propagation, const Target& target);

  // What the instruction takes in place of these operands, and gives in place of this result.
  Values operands(const Instruction& it, Values given) const;
  Value result(const Instruction& it, const Value& given) const;

 private:
  bool keeps_shards(const Instruction& it) const;
  Value for_fourier(const Instruction& it, const Value& x) const;
  Value with_whole_images(const Instruction& it, const Value& x) const;
  Value for_scatter(const Instruction& it, size_t operand, const Value& x) const;
  Sharding sharding_of(const Value& old) const { return {*mesh_, propagation_.axes(old)}; }

  const Propagation& propagation_;
  const Mesh* mesh_;  // null if nothing is split
  bool on_cpu_;
};

// On a mesh of three axes or more, XLA misplaces the rows of many products whose operands and
// result are not split alike.
bool must_be_aligned(const Instruction& it, const Propagation& propagation);
// The splits of a product's operands and result, with each axis given to one factor. The weight
// gives way to the other operand, and the result to both.
std::array<Axes, 3> aligned(const Rule& rule, const std::array<Axes, 3>& wanted, int weight);

// XLA splits these wrongly, so each device must convolve its own part of the batch.
bool is_grouped_convolution(const Instruction& it);

// What a Fourier transform can keep of its operand's sharding.
Sharding batch_of_fourier(const Instruction& it, Sharding operand);

// With the last dimension minor on each device.
Value row_major(const Value& x, const Sharding& sharding);

}  // namespace podling::passes
