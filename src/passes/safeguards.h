// Keeps XLA's partitioner from the splits that it gets wrong, or aborts on.
#pragma once

#include "hlo/ir/target.h"
#include "passes/propagation.h"

namespace podling::passes {

class Safeguards {
 public:
  Safeguards(const Module& module, const Propagation& propagation, const Target& target);

  // What the instruction takes in place of these operands, and gives in place of this result.
  Values operands(const Instruction& it, Values given) const;
  Value result(const Instruction& it, const Value& given) const;

 private:
  Value for_fourier(const Instruction& it, const Value& x) const;
  Value with_whole_images(const Instruction& it, const Value& x) const;
  Value for_scatter(const Instruction& it, size_t operand, const Value& x) const;
  Sharding sharding_of(const Value& old) const { return {*mesh_, propagation_.axes(old)}; }

  const Propagation& propagation_;
  const Mesh* mesh_;  // null if nothing is split
  bool on_cpu_;
};

// XLA splits these wrongly, so each device must convolve its own part of the batch.
bool is_grouped_convolution(const Instruction& it);

// What a Fourier transform can keep of its operand's sharding.
Sharding batch_of_fourier(const Instruction& it, Sharding operand);

// With the last dimension minor on each device.
Value row_major(const Value& x, const Sharding& sharding);

}  // namespace podling::passes
