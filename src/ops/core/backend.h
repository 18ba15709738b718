// What a platform lowers in a way of its own. Each folder of src/backends/ has one. A method that
// declines, as all do here, leaves the call to the portable lowering.
#pragma once

#include "ops/core/lowering.h"
#include "ops/nn/attention_mask.h"

namespace podling::ops {

struct ConvolutionCall {
  // With the operands x and weight, dy and weight, or x and dy.
  enum Part : uint8_t { kForward, kInputGradient, kWeightGradient };

  Part part;
  Ints stride, padding, dilation;
  int64_t groups;
  Ints result_shape;
};

// The values are [batch, heads, rows, features], and key heads divide the others. The forward pass
// gives the output and the float32 log-sum-exp of each row, and the backward pass the gradients of
// the query, the key and the value.
struct AttentionCall {
  struct Backward {
    Value output, log_sum, grad;
  };

  Value query, key, value;
  AttentionMask mask;
  double scale;
  std::optional<Backward> backward;
};

class Backend {
 public:
  // Only while the library is being loaded.
  static bool add(Platform platform, const Backend* backend);
  static const Backend& of(const Target& target);
  virtual ~Backend() = default;

  // What a product or a convolution multiplies, and so the dtype of its result. Accelerators
  // accumulate in float32 whatever they are given, and a narrow result is less to write and send.
  virtual Value product_operand(const Wide& x) const { return narrowed(x); }
  virtual Value matrix_product(const Value& a, const Value& b) const;
  virtual Value convolution(const ConvolutionCall& call, const Value& a, const Value& b) const;
  // To float32.
  virtual Value float8_product(const Value& a, const Value& b) const;

  // Null if it has no such kernel. The counter "Kernel:<name>" counts its calls in programs.
  virtual const char* attention_kernel() const { return nullptr; }
  // One device's part, whose mask has no `bias` and no `rows`. Rows that see no key need only be
  // finite.
  virtual Values attention(const AttentionCall& call, const Target& target) const;

  virtual const char* grouped_product_kernel() const { return nullptr; }
  // As in grouped_product.cc, but with the int32 size of each group.
  virtual Value grouped_product(const Value& rows, const Value& weights, bool is_transposed,
                                const Value& sizes) const;
  virtual Value grouped_outer_product(const Value& a, const Value& b, const Value& sizes) const;
};

// That of the call being lowered.
inline const Backend& backend() { return Backend::of(*Call::current().target); }

// What `own` gives, unless it declines.
template <typename Own, typename Portable>
Value own_or_portable(Own own, Portable portable) {
  try {
    return own();
  } catch (const Declined&) {
    return portable();
  }
}

}  // namespace podling::ops
