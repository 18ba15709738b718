#include "aten/kernels/spare_rows.h"

#include <ATen/ops/constant_pad_nd.h>

#include "aten/buckets/buckets.h"
#include "aten/tensor/access.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/transfer.h"

namespace podling::aten {
namespace {

at::Tensor resized(const at::Tensor& tensor, int64_t rows) {
  if (rows <= tensor.size(0)) return tensor.narrow(0, 0, rows);
  std::vector<int64_t> margins(2 * tensor.dim());
  margins.back() = rows - tensor.size(0);
  return at::constant_pad_nd(tensor, margins);
}

runtime::HostArray host_copy(const at::Tensor& tensor) {
  const Cell cell = look_up_cell(tensor);
  const bool is_known = may_use_buckets() && cell.matches(tensor) && cell.value->data;
  return is_known ? cell.value->data->host() : runtime::HostArray();
}

}  // namespace

std::optional<int64_t> capacity_of(const at::Tensor& tensor) {
  const std::optional<PaddedView> padded = padded_view(tensor, look_up_cell(tensor));
  if (!may_use_buckets() || !padded || padded->dim != 0) return std::nullopt;
  return padded->capacity;
}

bool is_on_host(const at::Tensor& tensor) { return host_copy(tensor).bytes != nullptr; }

at::Tensor with_spare_rows(const at::Tensor& tensor, int64_t rows) {
  if (capacity_of(tensor)) return resized(with_padding(tensor, 0), rows);
  const runtime::HostArray host = host_copy(tensor);
  if (!host.bytes || rows == tensor.size(0)) return resized(tensor, rows);
  return upload(resized(as_tensor(host).to(tensor.scalar_type()), rows), tensor.device());
}

at::Tensor without_spare_rows(const at::Tensor& all, int64_t count) {
  if (may_use_buckets() && count >= kFewestPaddedRows && all.numel() > 0) {
    return first_rows(all, 0, count);
  }
  return all.narrow(0, 0, count).clone();
}

}  // namespace podling::aten
