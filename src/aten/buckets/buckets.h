// Ops on rows that are held in a bucket (aten/tensor/bucket.h).
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

namespace podling::aten {

struct Route;

// ---- call.cc. The first two do nothing, and say so, if the op needs the exact rows.

bool record_in_bucket(const Route& route, torch::jit::Stack& stack);
bool copy_in_bucket(const at::Tensor& tensor, const at::Tensor& source);
// Not in a decomposition or a replay, which stand for one set of sizes.
bool may_use_buckets();
// The dimension of `tensor` whose rows are followed by padding.
std::optional<int64_t> padded_dim(const at::TensorBase& tensor);
// With all of its bucket, whose padding is `fill` or else repeats the last row.
at::Tensor with_padding(const at::Tensor& tensor, const std::optional<c10::Scalar>& fill);
// A new tensor of the first `count` rows of `padded`, which is their bucket.
at::Tensor first_rows(const at::Tensor& padded, int64_t dim, int64_t count);
// The same of a CPU tensor's rows.
at::Tensor upload_in_bucket(const at::Tensor& rows, int64_t dim, int64_t capacity,
                            c10::Device device);
// Whether its elements have come from the host, so that padding them needs no program.
bool is_from_host(const at::TensorBase& tensor);

// ---- expansions.cc

// Records an op that depends on the number of rows as simpler ones, which take it at run time.
bool expand_in_bucket(const Route& route, torch::jit::Stack& stack);

// ---- counts.cc

// Reads it, unless this mask has been counted before.
int64_t count_selected(const at::Tensor& mask);
bool has_been_counted(const at::Tensor& mask);
// So that the counts of masks that are gone are no longer live.
void forget_old_masks();
// A list of positions along `dim` of `source`: in a bucket, once such lists have varied in length.
at::Tensor bucket_if_varying(const at::Tensor& list, const at::Tensor& source, int64_t dim);

}  // namespace podling::aten
