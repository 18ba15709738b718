#include "aten/kernels/spare_rows.h"

#include <ATen/ops/constant_pad_nd.h>

#include <utility>

#include "aten/replay/replay.h"
#include "aten/tensor/access.h"
#include "aten/tensor/transfer.h"

namespace podling::aten {
namespace {

std::vector<int64_t> sizes_with(const at::Tensor& tensor, int64_t rows) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes[0] = rows;
  return sizes;
}

at::Tensor padded(const at::Tensor& tensor, int64_t rows) {
  std::vector<int64_t> margins(2 * tensor.dim());
  margins.back() = rows - tensor.size(0);
  return at::constant_pad_nd(tensor, margins);
}

runtime::HostArray host_copy(const at::Tensor& tensor) {
  const Cell cell = look_up_cell(tensor);
  // A replay has another value here.
  const bool is_known = cell.matches(tensor) && cell.value->data && Recorder::active() == nullptr;
  return is_known ? cell.value->data->host() : runtime::HostArray();
}

}  // namespace

bool is_on_host(const at::Tensor& tensor) { return host_copy(tensor).bytes != nullptr; }

int64_t held_rows(const at::Tensor& tensor) {
  Cell cell = look_up_cell(tensor);
  const auto bytes = c10::multiply_integers(cell.sizes) * tensor.element_size();
  if (cell.sizes.empty() || std::cmp_not_equal(bytes, tensor.storage().nbytes())) {
    return tensor.size(0);
  }
  const int64_t rows = std::exchange(cell.sizes[0], tensor.size(0));
  const bool is_start = cell.matches(tensor) && cell.strides[0] == tensor.stride(0);
  return is_start ? std::max(rows, tensor.size(0)) : tensor.size(0);
}

at::Tensor with_spare_rows(const at::Tensor& tensor, int64_t rows) {
  const int64_t held = std::min(held_rows(tensor), rows);
  at::Tensor all = tensor.as_strided(sizes_with(tensor, held), tensor.strides());
  if (held == rows) return all;
  if (const runtime::HostArray host = host_copy(all); host.bytes) {
    return upload(padded(as_tensor(host).to(all.scalar_type()), rows), all.device());
  }
  return padded(all, rows);
}

at::Tensor first_rows(at::Tensor fresh, int64_t count) {
  fresh.unsafeGetTensorImpl()->set_sizes_contiguous(sizes_with(fresh, count));
  return fresh;
}

}  // namespace podling::aten
