#include "ops/core/backend.h"

#include "backends/tpu/library.h"
#include "hlo/ops/call.h"

namespace podling::tpu {
namespace {

using namespace ops;  // NOLINT(google-build-using-namespace)

KernelLibrary& library = *new KernelLibrary();

Values call_kernel(const std::string& name, const Values& operands, const KernelOptions& options) {
  const std::variant<int64_t, std::string> answer = library(name, types_of(operands), options);
  if (const auto* reason = std::get_if<std::string>(&answer)) throw Declined(*reason);
  return call(defined_function(std::get<int64_t>(answer)), operands);
}

class TpuBackend : public Backend {
  const char* attention_kernel() const override { return "splash_attention"; }

  Values attention(const AttentionCall& call, const Target& /*target*/) const override {
    const AttentionMask& mask = call.mask;
    Values operands = {call.query, call.key, call.value};
    if (mask.query_segments)
      operands.insert(operands.end(), {*mask.query_segments, *mask.key_segments});
    if (mask.dense) {
      decline_unless(mask.dense->size(1) == 1, "each head has a mask of its own");
      operands.push_back(
          broadcast(*mask.dense, {mask.dense->size(0), 1, call.query.size(2), call.key.size(2)}));
    }
    if (const auto& saved = call.backward) {
      operands.insert(operands.end(), {saved->output, saved->log_sum, saved->grad});
    }
    const auto flag = [](bool is_set) { return int64_t{is_set ? 1 : 0}; };
    return call_kernel(call.backward ? "attention_backward" : "attention", operands,
                       {{"causal", flag(mask.is_causal)},
                        {"window", mask.window},
                        {"segments", flag(mask.query_segments.has_value())},
                        {"mask", flag(mask.dense.has_value())},
                        {"scale", call.scale}});
  }

  const char* grouped_product_kernel() const override { return "megablox"; }

  Value grouped_product(const Value& rows, const Value& weights, bool is_transposed,
                        const Value& sizes) const override {
    return call_kernel("grouped_product", {rows, weights, sizes},
                       {{"transposed", int64_t{is_transposed ? 1 : 0}}})
        .at(0);
  }

  Value grouped_outer_product(const Value& a, const Value& b, const Value& sizes) const override {
    return call_kernel("grouped_outer_product", {a, b, sizes}, {}).at(0);
  }
};

[[maybe_unused]] const bool is_registered = Backend::add(Platform::kTpu, new TpuBackend());

}  // namespace

void set_kernel_library(KernelLibrary given) { library = std::move(given); }

}  // namespace podling::tpu
