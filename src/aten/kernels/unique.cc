// The forms of unique, from a sort and nonzero: the host reads only how many are left.
#include <ATen/WrapDimUtils.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include "aten/dispatch/dispatcher.h"
#include "aten/dispatch/record.h"

namespace podling::aten {
namespace {

// Each column costs a sort, so the CPU orders wider rows.
constexpr int64_t kMostColumns = 32;

at::Tensor lexicographic_order(const at::Tensor& rows) {
  at::Tensor order = rows.select(1, -1).argsort(/*stable=*/true, 0, /*descending=*/false);
  for (int64_t column = rows.size(1) - 2; column >= 0; --column) {
    const at::Tensor keys = rows.select(1, column).index_select(0, order);
    order = order.index_select(0, keys.argsort(/*stable=*/true, 0, /*descending=*/false));
  }
  return order;
}

// Groups of equal rows that are neighbours when taken in some order.
struct Runs {
  at::Tensor first_rows;
  at::Tensor run_of_row;
  at::Tensor lengths;
};

Runs find_runs(const at::Tensor& rows, const at::Tensor& order) {
  const at::Tensor ordered = rows.index_select(0, order);
  const at::Tensor changes = ordered.slice(0, 1).ne(ordered.slice(0, 0, -1)).any(1);
  const at::Tensor begins = at::cat({changes.new_ones({1}), changes});
  const at::Tensor starts = begins.nonzero().squeeze(1);
  return {order.index_select(0, starts), order.scatter(0, order, begins.cumsum(0).sub(1)),
          at::cat({starts, starts.new_full({1}, rows.size(0))}).diff()};
}

void unique(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = arguments_of(op, *stack);
  const bool consecutive = schema.name().ends_with("consecutive");
  const at::Tensor self = arguments[0].toTensor();
  const std::optional<int64_t> given_dim = named(op, arguments, "dim").toOptional<int64_t>();
  const at::Tensor source = given_dim ? self : self.flatten();
  const int64_t dim = at::maybe_wrap_dim(given_dim.value_or(0), source.dim());
  if (source.numel() == 0 || source.dim() == 0 || source.is_complex() ||
      (!consecutive && source.numel() / source.size(dim) > kMostColumns)) {
    record(op, stack);
    return;
  }

  const at::Tensor rows = source.movedim(dim, 0).reshape({source.size(dim), -1});
  const at::Tensor order = consecutive ? at::arange(rows.size(0), rows.options().dtype(c10::kLong))
                                       : lexicographic_order(rows);
  const Runs runs = find_runs(rows, order);
  const auto if_asked = [&](const char* flag, const at::Tensor& result) {
    return given_dim || named(op, arguments, flag) == true ? result : result.new_empty({0});
  };
  torch::jit::Stack results = {
      source.index_select(dim, runs.first_rows),
      if_asked("return_inverse", given_dim ? runs.run_of_row : runs.run_of_row.view(self.sizes())),
      if_asked("return_counts", runs.lengths)};
  results.resize(schema.returns().size());
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), results.begin(), results.end());
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  impl_boxed<unique>(library, {"_unique", "_unique2", "unique_dim", "unique_consecutive",
                               "unique_dim_consecutive"});
}

}  // namespace
}  // namespace podling::aten
