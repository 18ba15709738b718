// Ops whose lowerings take the number of rows from a shape, in terms of ops that have a RowRule.
#include <ATen/OpMathType.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>

#include "aten/buckets/buckets.h"
#include "aten/buckets/rules.h"
#include "aten/dispatch/inference.h"
#include "aten/dispatch/record.h"

namespace podling::aten {
namespace {

using torch::jit::Stack;
// Gives an undefined tensor to leave the call as it is.
using Expansion = at::Tensor (*)(const Route& route, Stack arguments);

at::Tensor mean_of(const at::Tensor& x, const std::optional<hlo::Ints>& dims, bool keeps_dims) {
  const at::Tensor total =
      x.sum(dims.value_or(hlo::Ints()), keeps_dims, at::toOpMathType(x.scalar_type()));
  return total.div(x.numel() / total.numel());
}

bool is_padded_float(const at::Tensor& x) { return x.is_floating_point() && padded_dim(x); }

at::Tensor mean(const Route& route, Stack arguments) {
  const at::Tensor& given = arguments[0].toTensor();
  const auto dtype = named(route.op, arguments, "dtype").toOptional<c10::ScalarType>();
  if (!padded_dim(given) || !c10::isFloatingType(dtype.value_or(given.scalar_type()))) return {};
  const at::Tensor x = dtype ? given.to(*dtype) : given;
  return mean_of(x, named(route.op, arguments, "dim").toOptional<hlo::Ints>(),
                 named(route.op, arguments, "keepdim") == true)
      .to(x.scalar_type());
}

at::Tensor variance(const Route& route, Stack arguments) {
  const at::Tensor& given = arguments[0].toTensor();
  if (!is_padded_float(given)) return {};
  const auto dims = arguments[1].toOptional<hlo::Ints>();
  const double correction = arguments[2].isNone() ? 1 : arguments[2].toScalar().toDouble();
  const at::Tensor x = given.to(at::toOpMathType(given.scalar_type()));
  const at::Tensor squares =
      x.sub(mean_of(x, dims, true)).square().sum(dims.value_or(hlo::Ints()), arguments[3].toBool());
  const int64_t count = x.numel() / squares.numel();
  const at::Tensor result = squares.div(std::max(static_cast<double>(count) - correction, 0.0));
  return (route.base_name() == "std" ? result.sqrt() : result).to(given.scalar_type());
}

at::Tensor with_reduction(const Route& route, Stack arguments, at::Reduction::Reduction reduction) {
  arguments[route.op.schema().argumentIndexWithName("reduction").value_or(0)] = reduction;
  record(route.op, &arguments);
  return arguments[0].toTensor();
}

at::Tensor loss(const Route& route, Stack arguments) {
  const int64_t reduction = named(route.op, arguments, "reduction").toInt();
  if (reduction == at::Reduction::None || !is_padded_float(arguments[0].toTensor())) return {};
  const at::Tensor each = with_reduction(route, std::move(arguments), at::Reduction::None);
  return reduction == at::Reduction::Mean ? each.mean() : each.sum();
}

at::Tensor loss_backward(const Route& route, Stack arguments) {
  const at::Tensor x = arguments[1].toTensor();
  if (named(route.op, arguments, "reduction").toInt() != at::Reduction::Mean ||
      !is_padded_float(x) || x.sizes() != arguments[2].toTensor().sizes() ||
      x.scalar_type() == c10::kHalf) {
    return {};  // float16 could overflow before it is divided
  }
  const at::Tensor slopes = with_reduction(route, std::move(arguments), at::Reduction::Sum);
  return slopes.div(x.numel());
}

// Joins whole buckets, and then closes the gaps between their rows.
at::Tensor cat(const Route& /*route*/, Stack arguments) {
  const std::vector<at::Tensor> parts = arguments[0].toTensorVector();
  const int64_t rank = parts[0].dim();
  const int64_t dim = arguments[1].toInt() + (arguments[1].toInt() < 0 ? rank : 0);
  const auto is_along = [&](const at::Tensor& part) { return padded_dim(part) == dim; };
  const auto fits = [&](const at::Tensor& part) {
    return part.dim() == rank && part.is_contiguous() && (is_along(part) || !padded_dim(part));
  };
  if (std::ranges::none_of(parts, is_along) || !std::ranges::all_of(parts, fits)) return {};

  std::vector<at::Tensor> buckets;
  std::vector<at::Tensor> positions;
  int64_t capacity = 0;
  for (const at::Tensor& part : parts) {
    positions.push_back(at::arange(capacity, capacity + part.size(dim)));
    capacity += buckets.emplace_back(with_padding(part, 0)).size(dim);
  }
  const at::Tensor list = at::cat(positions);
  return at::cat(buckets, dim)
      .index_select(dim, upload_in_bucket(list, 0, capacity, parts[0].device()));
}

// The backward pass of masked_select.
at::Tensor masked_scatter(const Route& /*route*/, Stack arguments) {
  at::Tensor self = arguments[0].toTensor();
  const at::Tensor& mask = arguments[1].toTensor();
  const at::Tensor& source = arguments[2].toTensor();
  const bool fills_exactly = mask.is_xla() && mask.scalar_type() == c10::kBool &&
                             source.dim() == 1 && mask.sizes() == self.sizes() &&
                             self.dtype() == source.dtype() &&
                             (padded_dim(source) || source.stride(0) == 0) &&
                             has_been_counted(mask) && count_selected(mask) == source.numel();
  if (!fills_exactly) return {};
  return self.index_put_(c10::List<std::optional<at::Tensor>>({mask}), source);
}

const auto& kExpansions = table_of<Expansion>({
    {"mean mean.dim", mean},
    {"var.correction std.correction", variance},
    {"mse_loss smooth_l1_loss huber_loss binary_cross_entropy", loss},
    {"mse_loss_backward smooth_l1_loss_backward huber_loss_backward "
     "binary_cross_entropy_backward",
     loss_backward},
    {"cat", cat},
    {"masked_scatter_", masked_scatter},
});

}  // namespace

bool expand_in_bucket(const Route& route, Stack& stack) {
  const auto found = kExpansions.find(short_name(route.op));
  if (found == kExpansions.end()) return false;
  const PlainDispatch plain;
  at::Tensor result = found->second(route, torch::jit::last(stack, route.arguments.size()).vec());
  if (!result.defined()) return false;
  torch::jit::drop(stack, route.arguments.size());
  stack.emplace_back(std::move(result));
  return true;
}

}  // namespace podling::aten
