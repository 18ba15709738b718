// For kernels that take a whole bucket along the first dimension, and its count at run time.
// Autograd does not differentiate these.
#pragma once

#include <ATen/core/Tensor.h>

namespace podling::aten {

// That of the bucket which holds the rows, if any.
std::optional<int64_t> capacity_of(const at::Tensor& tensor);
// Whether it awaits its upload, so that the host can pad it.
bool is_on_host(const at::Tensor& tensor);
// The tensor, then rows of anything, `rows` in all.
at::Tensor with_spare_rows(const at::Tensor& tensor, int64_t rows);
// A new tensor of the first `count` rows, with `all` as their bucket wherever one may be.
at::Tensor without_spare_rows(const at::Tensor& all, int64_t count);

}  // namespace podling::aten
