#include "aten/kernels/packing.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/_pack_padded_sequence_backward_native.h>
#include <ATen/ops/_pack_padded_sequence_native.h>
#include <ATen/ops/_pad_packed_sequence_native.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>

#include "aten/dispatch/dispatcher.h"
#include "aten/kernels/spare_rows.h"
#include "aten/tensor/transfer.h"

namespace podling::aten {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Pair = std::tuple<at::Tensor, at::Tensor>;

// The first `count` of rows[index]. Packed rows are in a bucket even if they fill it.
struct TakeRows : torch::autograd::Function<TakeRows> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& rows,
                            const at::Tensor& index, const at::Tensor& inverse, int64_t count,
                            bool packs, const c10::Scalar& fill) {
    context->saved_data = {
        {"index", index}, {"inverse", inverse}, {"count", rows.size(0)}, {"packs", packs}};
    const at::Tensor all =
        call_own("podling::take_rows", {with_spare_rows(rows, inverse.size(0)), index, fill})[0];
    return packs || count < all.size(0) ? without_spare_rows(all, count) : all;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    auto& saved = context->saved_data;
    grads[0] = apply(grads[0], saved["inverse"].toTensor(), saved["index"].toTensor(),
                     saved["count"].toInt(), !saved["packs"].toBool(), c10::Scalar(0.0));
    grads.resize(6);
    return grads;
  }
};

Pair pack(const at::Tensor& input, const at::Tensor& lengths, bool batch_first) {
  if (!input.is_xla() || !lengths.is_cpu() || input.dim() < 2 || input.numel() == 0) {
    return at::native::_pack_padded_sequence(input, lengths, batch_first);
  }
  const at::Tensor padded = batch_first ? input.transpose(0, 1) : input;
  // The CPU judges the lengths.
  const at::Tensor batch_sizes = std::get<1>(at::native::_pack_padded_sequence(
      at::empty(padded.sizes().slice(0, 2), at::kByte), lengths, /*batch_first=*/false));
  if (batch_sizes.size(0) > padded.size(0)) {
    return at::native::_pack_padded_sequence(input, lengths, batch_first);
  }
  const at::NoGradGuard differentiated_above;
  return {Packing(batch_sizes, padded.size(0), input.device()).pack(padded), batch_sizes};
}

at::Tensor pack_backward(const at::Tensor& grad, c10::SymIntArrayRef sizes,
                         const at::Tensor& batch_sizes, bool batch_first) {
  if (!are_plain(grad) || !Packing::suits(grad, batch_sizes)) {
    return at::native::_pack_padded_sequence_backward_symint(grad, sizes, batch_sizes, batch_first);
  }
  const Packing packing(batch_sizes, sizes[batch_first ? 1 : 0].expect_int(), grad.device());
  return batch_first ? packing.unpack(grad).transpose(0, 1) : packing.unpack(grad);
}

Pair pad(const at::Tensor& data, const at::Tensor& batch_sizes, bool batch_first,
         const c10::Scalar& fill, int64_t total_length) {
  if (!are_plain(data) || !Packing::suits(data, batch_sizes) ||
      (total_length > 0 && total_length < batch_sizes.size(0))) {
    return at::native::_pad_packed_sequence(data, batch_sizes, batch_first, fill, total_length);
  }
  const int64_t wanted = std::max(total_length, batch_sizes.size(0));
  const int64_t steps = std::max(wanted, Packing::steps_of(data, batch_sizes));
  const Packing packing(batch_sizes, steps, data.device());
  const at::Tensor padded = packing.unpack(data, wanted, fill);
  return {batch_first ? padded.transpose(0, 1) : padded, packing.lengths()};
}

TORCH_LIBRARY_FRAGMENT(podling, library) {
  library.def("take_rows(Tensor rows, Tensor index, Scalar fill) -> Tensor");
}

void implement(torch::Library& library) {
  library.impl("_pack_padded_sequence_backward", TORCH_FN(pack_backward));
  library.impl("_pad_packed_sequence", TORCH_FN(pad));
}

// Above autograd, which differentiates the ops that they call; and below, for inference mode.
TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { implement(library); }
TORCH_LIBRARY_IMPL(aten, XLA, library) {
  implement(library);
  library.impl("_pack_padded_sequence", TORCH_FN(pack));
}

}  // namespace

bool are_plain(at::TensorList tensors) {
  return std::ranges::all_of(tensors, [](const at::Tensor& it) {
    return it.is_xla() && !at::isTensorSubclassLike(it) && !it._fw_grad(/*level=*/0).defined();
  });
}

Packing::Packing(const at::Tensor& batch_sizes, int64_t steps, c10::Device device)
    : steps_(steps), count_(batch_sizes.sum().item<int64_t>()) {
  const auto batch = batch_sizes[0].item<int64_t>();
  const at::Tensor is_real = at::arange(batch).lt(batch_sizes.unsqueeze(1));
  lengths_ = is_real.sum(0);
  const at::Tensor real = is_real.flatten().nonzero().squeeze(1);
  const at::Tensor rows = at::full({steps * batch}, -1, at::kInt);
  const at::Tensor places = rows.clone();
  rows.index_copy_(0, real, at::arange(count_, at::kInt));
  places.narrow(0, 0, count_).copy_(real);
  rows_ = upload(rows, device);
  places_ = upload(places, device);
}

bool Packing::suits(const at::Tensor& data, const at::Tensor& batch_sizes) {
  return data.dim() > 0 && data.numel() > 0 && batch_sizes.is_cpu() && batch_sizes.dim() == 1 &&
         batch_sizes.scalar_type() == at::kLong && !at::isTensorSubclassLike(batch_sizes) &&
         batch_sizes.sum().item<int64_t>() == data.size(0) &&
         batch_sizes.min().item<int64_t>() > 0 && batch_sizes.diff().le(0).all().item<bool>();
}

int64_t Packing::steps_of(const at::Tensor& data, const at::Tensor& batch_sizes) {
  constexpr uint64_t kFewest = 16;
  const auto batch = batch_sizes[0].item<int64_t>();
  const int64_t held = capacity_of(data).value_or(is_on_host(data) ? 0 : data.size(0));
  if (held % batch == 0 && held / batch >= batch_sizes.size(0)) return held / batch;
  return static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(batch_sizes.size(0), kFewest)));
}

at::Tensor Packing::pack(const at::Tensor& padded) const {
  return TakeRows::apply(padded.flatten(0, 1), places_, rows_, count_, /*packs=*/true,
                         c10::Scalar(0.0));
}

at::Tensor Packing::unpack(const at::Tensor& data, std::optional<int64_t> wanted,
                           const c10::Scalar& fill) const {
  const int64_t steps = wanted.value_or(steps_);
  const int64_t batch = lengths_.size(0);
  return TakeRows::apply(data, rows_, places_, steps * batch, /*packs=*/false, fill)
      .unflatten(0, {steps, batch});
}

}  // namespace podling::aten
