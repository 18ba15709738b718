#include "backends/cuda/cudnn_attention.h"

namespace podling::cuda {
namespace {

using namespace ops;  // NOLINT(google-build-using-namespace)

class CudaBackend : public Backend {
  // XLA hands such a product, with the scales that follow it, to cuBLASLt.
  Value float8_product(const Value& a, const Value& b) const override {
    decline_unless(Call::current().target->compute_capability >= 89, "the GPU has no float8");
    return dot(a, b, {{1}, {0}}, Precision::kDefault, kF32);
  }

  const char* attention_kernel() const override { return "cudnn_attention"; }

  Values attention(const AttentionCall& call, const Target& target) const override {
    return cudnn_attention(call, target);
  }
};

[[maybe_unused]] const bool is_registered = Backend::add(Platform::kCuda, new CudaBackend());

}  // namespace
}  // namespace podling::cuda
