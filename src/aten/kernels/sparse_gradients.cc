// There are no sparse tensors, so a table that asks for a sparse gradient gets it dense.
#include <ATen/core/Tensor.h>
#include <ATen/ops/embedding_dense_backward.h>
#include <torch/library.h>

namespace podling::aten {
namespace {

at::Tensor as_dense(const at::Tensor& grad, const at::Tensor& ids, int64_t rows, int64_t padding,
                    bool scale_by_frequency) {
  return at::embedding_dense_backward(grad, ids, rows, padding, scale_by_frequency);
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("embedding_sparse_backward", TORCH_FN(as_dense));
}

}  // namespace
}  // namespace podling::aten
