// torch.equal, for which the host reads one boolean and not both tensors.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace podling::aten {
namespace {

bool equal(const at::Tensor& self, const at::Tensor& other) {
  TORCH_CHECK(self.device() == other.device(), "Cannot compare two tensors on different devices. ",
              "Got: ", self.device(), " and ", other.device());
  return self.sizes() == other.sizes() && self.eq(other).all().item<bool>();
}

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("equal", TORCH_FN(equal)); }

}  // namespace
}  // namespace podling::aten
