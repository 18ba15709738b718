// A tensor whose number of rows varies may be the first rows of a longer storage. A kernel that
// takes all of those, and the count at run time, keeps the count out of the program.
#pragma once

#include <ATen/core/Tensor.h>

namespace podling::aten {

// The rows of the value that the tensor is the start of. At least its own.
int64_t held_rows(const at::Tensor& tensor);
// Whether it awaits its upload, so that the host can pad it.
bool is_on_host(const at::Tensor& tensor);
// The tensor, then rows of anything, `rows` in all. It is not for autograd.
at::Tensor with_spare_rows(const at::Tensor& tensor, int64_t rows);
// Shortens a new, contiguous tensor. Its storage keeps the rest.
at::Tensor first_rows(at::Tensor fresh, int64_t count);

}  // namespace podling::aten
