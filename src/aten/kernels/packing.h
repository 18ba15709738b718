// A PackedSequence's data has another number of rows in every batch. Here its bucket has those of
// the padded batch, and which is which is uploaded, so the lengths are no part of a program.
#pragma once

#include <ATen/core/Tensor.h>

namespace podling::aten {

// Whether they are all plain xla tensors. A subclass, a transform of torch.func or a forward-mode
// derivative needs PyTorch's own composites.
bool are_plain(at::TensorList tensors);

// Between packed rows and [steps, batch, ...]. Autograd differentiates both ways.
class Packing {
 public:
  // With at least as many steps as `batch_sizes` has.
  Packing(const at::Tensor& batch_sizes, int64_t steps, c10::Device device);
  // Whether `data` has the rows that `batch_sizes` says.
  static bool suits(const at::Tensor& data, const at::Tensor& batch_sizes);
  // The steps of the batch that `data` was packed from, or else a bucket.
  static int64_t steps_of(const at::Tensor& data, const at::Tensor& batch_sizes);

  at::Tensor pack(const at::Tensor& padded) const;
  // All steps, or the first `wanted`.
  at::Tensor unpack(const at::Tensor& data, std::optional<int64_t> wanted = std::nullopt,
                    const c10::Scalar& fill = 0.0) const;
  // On the CPU.
  const at::Tensor& lengths() const { return lengths_; }

 private:
  int64_t steps_, count_;
  at::Tensor lengths_;
  at::Tensor rows_, places_;  // each is the other's inverse, and -1 for padding
};

}  // namespace podling::aten
