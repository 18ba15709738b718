#include "backends/cuda/cudnn_attention.h"

#include "hlo/ops/call.h"

namespace podling::cuda {
namespace {

using namespace ops;  // NOLINT(google-build-using-namespace)

// Operands have their rows before their heads, as a model computes them. Results have the heads
// first, and a layout that puts the rows first in memory.
const Ints kRowsFirst = {3, 1, 2, 0};
// The compiler gives it its size.
const Type kWorkspace{kU8, {0}};

Value rows_first(const Value& x) { return transpose(x, {0, 2, 1, 3}); }

void require_supported(const AttentionCall& call, const Target& target) {
  const DType dtype = call.query.dtype();
  decline_unless(target.compute_capability >= 80,
                 "cuDNN needs a GPU of the Ampere generation or later");
  decline_unless(dtype == kBF16 || dtype == kF16,
                 "its dtype is {}, and cuDNN takes bfloat16 and float16, as under torch.autocast",
                 name(dtype));
  const bool is_hopper = target.compute_capability >= 90;
  const int64_t most = is_hopper ? 256 : 128;
  for (const int64_t size : {call.query.size(3), call.value.size(3)}) {
    decline_unless(size % 8 == 0 && size <= most,
                   "its head size is {}, and cuDNN takes multiples of 8 up to {}", size, most);
  }
  decline_unless(is_hopper || call.query.size(3) == call.value.size(3),
                 "its values have another head size than its keys");
  const int64_t rows = call.query.size(2);
  const int64_t keys = call.key.size(2);
  decline_unless(keys > 1 && (!call.mask.is_causal || rows <= keys),
                 "it has {} queries for {} keys", rows, keys);
  decline_unless(!call.mask.may_hide_all() || (rows % 2 == 0 && keys % 2 == 0),
                 "it has {} queries and {} keys, and with a mask cuDNN takes only even lengths",
                 rows, keys);
}

// cuDNN's lengths express only padding at the end, and nothing may be read to learn where it is.
// So padding and packing are a bias, which all heads and layers share.
std::optional<Value> bias_of(const AttentionCall& call) {
  AttentionMask rest = call.mask;
  rest.is_causal = false;
  const int64_t rows = call.query.size(2);
  const int64_t keys = call.key.size(2);
  const std::optional<Value> allowed = rest.allowed(scalar(0, kI32), rows, keys);
  if (!allowed) return std::nullopt;
  // Not infinite: cuDNN subtracts such numbers from each other.
  const double hidden = call.query.dtype() == kBF16 ? -0x1p41 : -0x1p15;
  return broadcast(select(*allowed, scalar(0, call.query.dtype()), hidden),
                   {allowed->size(0), allowed->size(1), rows, keys});
}

// An operand of a product is scores [batch, heads, rows, keys], or else has its heads third.
std::string product_config(std::string_view name, bool has_scores, int left, int right) {
  return format(R"("{}_dot_dimension_numbers": {{"lhs_contracting_dimensions": ["{}"], )"
                R"("rhs_contracting_dimensions": ["{}"], "lhs_batch_dimensions": ["0", "{}"], )"
                R"("rhs_batch_dimensions": ["0", "2"]}}, )",
                name, left, right, has_scores ? 1 : 2);
}

// An xla.gpu.GpuBackendConfig as JSON.
std::string config_of(const AttentionCall& call) {
  const std::string products =
      call.backward ? product_config("bmm1_grad_gemm1", true, 2, 1) +
                          product_config("bmm1_grad_gemm2", true, 3, 1) +
                          product_config("bmm2_grad_gemm1", true, 2, 1) +
                          product_config("bmm2_grad_gemm2", false, 3, 3)
                    : product_config("bmm1", false, 3, 3) + product_config("bmm2", true, 3, 1);
  const Value& query = call.query;
  return format(
      R"({{"operation_queue_id": "0", "cudnn_fmha_backend_config": {{"algorithm": {{"algo_id": "0", )"
      R"("math_type": "TENSOR_OP_MATH", "tuning_knobs": {{"17": "1", "24": "0"}}, )"
      R"("is_cudnn_frontend": true, "workspace_size": "0"}}, "fmha_scale": {}, )"
      R"("intermediate_tensor_shape": {{"element_type": "{}", "dimensions": ["{}", "{}", "{}", "{}"], )"
      R"("layout": {{"minor_to_major": ["3", "2", "1", "0"]}}, )"
      R"("is_dynamic_dimension": [false, false, false, false]}}, "is_flash_attention": true, )"
      R"("mask_type": "{}", {}"dropout_rate": 0.0, "seed": 42, "sliding_window_length": {}, )"
      R"("max_seg_per_batch": 1, "is_paged_attention": false}}}})",
      call.scale, query.dtype() == kBF16 ? "BF16" : "F16", query.size(0), query.size(1),
      query.size(2), call.key.size(2), call.mask.is_causal ? "CAUSAL" : "NO_MASK", products,
      call.mask.window);
}

}  // namespace

Values cudnn_attention(const AttentionCall& call, const Target& target) {
  require_supported(call, target);
  const auto& backward = call.backward;
  Values operands = {rows_first(call.query), rows_first(call.key), rows_first(call.value)};
  if (backward) operands.insert(operands.end(), {backward->log_sum, rows_first(backward->grad)});
  const std::optional<Value> bias = bias_of(call);
  if (bias) operands.push_back(*bias);
  if (backward) operands.push_back(rows_first(backward->output));

  const Ints rows = pick(call.query.shape(), {0, 1, 2});
  std::vector<Type> types = {
      {call.query.dtype(), concat(rows, {call.value.size(3)})}, {kF32, rows}, kWorkspace};
  if (backward) types = {call.query.type, call.key.type, call.value.type, kWorkspace};
  Values results = custom_call({.target = format("__cudnn$fmha{}Softmax{}", bias ? "ScaleBias" : "",
                                                 backward ? "Backward" : ""),
                                .config = config_of(call),
                                .result_layouts = std::vector(backward ? 3 : 1, kRowsFirst)},
                               operands, types);
  results.pop_back();
  return results;
}

}  // namespace podling::cuda
