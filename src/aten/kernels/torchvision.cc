// torchvision's ops on boxes, whose number differs from image to image.
#include <torch/library.h>

#include <bit>

#include "aten/dispatch/dispatcher.h"
#include "aten/kernels/spare_rows.h"

namespace podling::aten {
namespace {

using torch::jit::Stack;

// The lowerings' loops stop at the count, so a spare row costs little but memory.
int64_t bucket_of(const at::Tensor& boxes, int64_t always_affordable) {
  constexpr uint64_t kSmallest = 64;
  const auto bucket =
      static_cast<int64_t>(std::bit_ceil(std::max<uint64_t>(boxes.size(0), kSmallest)));
  return std::min(capacity_of(boxes).value_or(bucket), std::max(bucket, always_affordable));
}

void require_alike(const at::Tensor& a, const at::Tensor& b, const char* names) {
  TORCH_CHECK(a.device() == b.device(), names, " should be on the same device, but are on ",
              a.device(), " and ", b.device(), ". Move them to one with .to(device).");
  TORCH_CHECK(a.is_floating_point() && a.dtype() == b.dtype(), names,
              " should have the same floating-point type, got ", a.dtype(), " and ", b.dtype());
}

void nms(const c10::OperatorHandle& /*op*/, Stack* stack) {
  at::Tensor boxes;
  at::Tensor scores;
  double threshold = 0;
  torch::jit::pop(*stack, boxes, scores, threshold);
  TORCH_CHECK(boxes.dim() == 2 && boxes.size(1) == 4 && scores.sizes() == boxes.sizes().slice(0, 1),
              "nms: expected boxes of shape [N, 4] and scores of shape [N], got ", boxes.sizes(),
              " and ", scores.sizes());
  require_alike(boxes, scores, "nms: boxes and scores");
  const int64_t rows = bucket_of(boxes, 1 << 13);
  const auto ranked = call_own(
      "podling::nms",
      {with_spare_rows(boxes, rows), with_spare_rows(scores, rows), boxes.size(0), threshold});
  stack->emplace_back(ranked[0].index(c10::List<std::optional<at::Tensor>>({ranked[1]})));
}

// Its own op takes torchvision's arguments, and then the count.
template <bool kIsBackward>
void roi_align(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const at::Tensor first = arguments[0].toTensor();
  const at::Tensor rois = arguments[1].toTensor();
  TORCH_CHECK(first.dim() == 4 && rois.dim() == 2 && rois.size(1) == 5,
              "roi_align: expected an input of shape [N, C, H, W] and rois of shape [K, 5], got ",
              first.sizes(), " and ", rois.sizes());
  require_alike(first, rois, "roi_align: input and rois");
  const int64_t count = rois.size(0);
  // Otherwise the count is a part of the program already.
  const bool pads = count == 0 || capacity_of(rois) || is_on_host(rois);
  const int64_t rows = pads ? bucket_of(rois, 1 << 10) : count;
  arguments[1] = with_spare_rows(rois, rows);
  arguments.emplace_back(count);
  if (kIsBackward) {
    arguments[0] = with_spare_rows(first, rows);
    stack->emplace_back(call_own("podling::roi_align_backward", arguments)[0]);
  } else {
    const at::Tensor pooled = call_own("podling::roi_align", arguments)[0];
    stack->emplace_back(pads ? without_spare_rows(pooled, count) : pooled);
  }
}

TORCH_LIBRARY_FRAGMENT(podling, library) {
  library.def("nms(Tensor boxes, Tensor scores, int count, float threshold) -> (Tensor, Tensor)");
  library.def(
      "roi_align(Tensor input, Tensor rois, float scale, int height, int width, int ratio, "
      "bool aligned, int count) -> Tensor");
  library.def(
      "roi_align_backward(Tensor grad, Tensor rois, float scale, int height, int width, int N, "
      "int C, int H, int W, int ratio, bool aligned, int count) -> Tensor");
}

TORCH_LIBRARY_IMPL(torchvision, XLA, library) {
  impl_boxed<nms>(library, {"nms"});
  impl_boxed<roi_align<false>>(library, {"roi_align"});
  impl_boxed<roi_align<true>>(library, {"_roi_align_backward"});
}

}  // namespace
}  // namespace podling::aten
