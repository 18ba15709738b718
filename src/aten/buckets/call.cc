// Makes a call on whole buckets, as its RowRule allows.
#include <ATen/native/Resize.h>
#include <ATen/ops/arange.h>

#include <algorithm>
#include <map>

#include "aten/buckets/buckets.h"
#include "aten/buckets/rules.h"
#include "aten/dispatch/plan.h"
#include "aten/dispatch/record.h"
#include "aten/replay/replay.h"
#include "aten/tensor/access.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/device.h"
#include "aten/tensor/transfer.h"

namespace podling::aten {
namespace {

using hlo::Ints;
using torch::jit::Stack;

constexpr size_t kMostBytesPaddedOnHost = 4 << 20;

bool has(const Ints& factors, int64_t factor) { return std::ranges::count(factors, factor) > 0; }

at::Tensor record_own(const char* name, Stack stack) {
  record_exactly(route_of(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")), stack);
  return stack[0].toTensor();
}

at::Tensor resized(const at::TensorBase& tensor, int64_t dim, int64_t size) {
  c10::DimVector sizes(tensor.sizes());
  sizes[dim] = size;
  return view_like(tensor, tensor.storage(), sizes, tensor.strides(), tensor.storage_offset());
}

at::Tensor pad_rows(const at::Tensor& rows, int64_t dim, int64_t count, int64_t capacity,
                    const std::optional<c10::Scalar>& fill) {
  const at::Tensor padded = record_own("podling::pad_rows", {rows, dim, count, capacity, fill});
  at::Tensor result = make_ordered_like(rows, padded.sizes());
  assign(result, padded);
  return result;
}

at::Tensor pad_on_host(const at::Tensor& rows, int64_t dim, int64_t capacity) {
  const PlainDispatch plain;
  return rows.index_select(dim, at::arange(capacity).clamp_max(rows.size(dim) - 1));
}

// Makes `padded`, which is as `tensor`'s cell but for its length, the bucket of that cell.
void store(const at::TensorBase& tensor, const at::TensorBase& padded, int64_t dim) {
  const auto recording = graph_device(tensor).lock();
  Cell& cell = cell_of(tensor);
  if (!cell.value) cell.take_layout(tensor);
  cell.value = read_value(recording.tape, padded);
  cell.bucket = std::make_shared<Bucket>(tensor.device(), dim, cell.sizes[dim], padded.size(dim));
}

// Python's garbage collector decides how long a count lives, and hosts must record alike.
bool may_guess_counts(c10::Device device) {
  const graph::DeviceGroupPtr group = graph::device(device.index()).group();
  return !group->partitioned() || !group->depends_on_others(/*communicates=*/false);
}

// A call's operands, each lengthened to the capacity of its rows' bucket.
class PaddedCall {
 public:
  // The first operand may be the one that is written, and then is the result.
  PaddedCall(RowRule rule, Operands tensors, bool writes_first) : rule_(std::move(rule)) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      Operand& operand = operands_.emplace_back(*tensors[i], rule_.operands[i]);
      const Cell cell = look_up_cell(operand.given);
      operand.is_written = writes_first && i == 0;
      operand.is_fresh = operand.is_written && !cell.value && cell.sharding == nullptr &&
                         is_plain_write(operand.given);
      operand.padded = padded_view(operand.given, cell);
      // A weight that was once pruned by a mask has one size, which all should use.
      if (operand.padded && (!operand.padded->dim || is_parameter(tensors[i]))) {
        operand.padded.reset();
      }
    }
  }

  // False if the op needs the exact rows.
  bool lengthen() {
    if (!find_counts()) return false;
    if (rows_.empty()) guess_count();
    if (rows_.empty() || !std::ranges::all_of(rows_, [&](auto& it) { return allows(it.first); })) {
      return false;
    }
    for (const Ints& result : rule_.results) {
      if (std::ranges::count_if(result, [&](int64_t it) { return rows_.contains(it); }) > 1) {
        return false;
      }
    }
    for (auto& [factor, rows] : rows_) choose_capacity(factor, rows);
    for (Operand& operand : operands_) lengthen(operand);
    return true;
  }

  // Where an op has checks, its padding repeats the last row, and so passes them if that does.
  void fill_padding(bool has_checks) {
    for (size_t i = 0; i < operands_.size(); ++i) {
      Operand& operand = operands_[i];
      for (int64_t dim = 0; dim < operand.given.dim(); ++dim) {
        const Rows* rows = rows_along(operand, dim);
        const int64_t factor = operand.factors[dim];
        const bool is_combined = has(rule_.combined, factor);
        if (rows == nullptr || !(is_combined || (has_checks && !is_looked_up(factor)))) continue;
        const at::Tensor filled = pad_rows(operand.twin, dim, rows->count, rows->capacity,
                                           is_combined ? rule_.neutral[i] : std::nullopt);
        if (operand.is_written) {
          assign(operand.twin, filled);
        } else {
          operand.twin = filled;
        }
      }
    }
    for (const auto& [index, factor, wraps, raises_index_error] : rule_.lookups) {
      if (!rows_.contains(factor)) continue;
      at::Tensor& twin = operands_[index].twin;
      twin = record_own("podling::checked_rows",
                        {twin, rows_[factor].count, wraps, raises_index_error});
    }
  }

  const at::Tensor& twin(size_t operand) const { return operands_[operand].twin; }

  // The arguments, with the twins in the place of the tensors.
  Stack substitute(c10::ArrayRef<c10::IValue> arguments) const {
    Stack stack;
    auto operand = operands_.begin();
    for (const c10::IValue& argument : arguments) {
      stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
        if (!tensor.is_xla()) return tensor;
        // The op's role in the user's loop follows from it.
        if (tensor.requires_grad() && !operand->twin.is_same(tensor)) {
          operand->twin.set_requires_grad(true);
        }
        return (operand++)->twin;
      }));
    }
    return stack;
  }

  // Whether the results have the bucket's size where the rule says so.
  bool expects(const Plan& plan) const {
    for (size_t i = 0; i < plan.results.size(); ++i) {
      const Plan::Result& result = plan.results[i];
      const std::optional<int64_t> dim = result_dim(i);
      if (!dim || !result.defined()) continue;
      const Ints& factors = result_factors(i);
      if (result.sizes.size() != factors.size() || result.slot < 0 ||
          result.sizes[*dim] != rows_.at(factors[*dim]).capacity) {
        return false;
      }
    }
    return plan.updates.empty();
  }

  // The result that the user gets, for the one of the call on the twins.
  at::Tensor finish(size_t position, const at::Tensor& result) const {
    if (const Operand& self = operands_[0]; self.is_written) {
      if (self.padded) {
        store(self.given, self.padded->storage, look_up_cell(self.given).bucket->dim);
      } else if (const auto dim = result_dim(0)) {
        store(self.given, self.twin, *dim);
      }
      return self.given;
    }
    const std::optional<int64_t> dim = result_dim(position);
    if (!dim || !result.defined()) return result;
    return first_rows(result, *dim, rows_.at(result_factors(position)[*dim]).count);
  }

 private:
  struct Rows {
    int64_t count;
    int64_t capacity;
  };

  struct Operand {
    Operand(const at::TensorBase& tensor, Ints factors)
        : given(tensor), factors(std::move(factors)), twin(tensor) {}

    bool is_padded_along(int64_t dim) const { return padded && padded->dim == dim; }

    at::Tensor given;
    Ints factors;
    at::Tensor twin;
    std::optional<PaddedView> padded;
    bool is_written = false;
    bool is_fresh = false;  // written, and for the first time
  };

  const Ints& result_factors(size_t position) const {
    return rule_.results[std::min(position, rule_.results.size() - 1)];
  }

  std::optional<int64_t> result_dim(size_t position) const {
    const Ints& factors = result_factors(position);
    const auto found = std::ranges::find_if(factors, [&](auto it) { return rows_.contains(it); });
    return found == factors.end() ? std::nullopt : std::optional(found - factors.begin());
  }

  // Null unless the operand has rows of a bucket there, rather than broadcasting.
  const Rows* rows_along(const Operand& operand, int64_t dim) const {
    const auto found = rows_.find(operand.factors[dim]);
    return found == rows_.end() || operand.given.size(dim) == 1 ? nullptr : &found->second;
  }

  bool is_looked_up(int64_t factor) const {
    return std::ranges::count(rule_.lookups, factor, &RowRule::Lookup::factor) > 0;
  }

  bool find_counts() {
    for (const Operand& operand : operands_) {
      if (operand.given.numel() == 0) return false;
      if (!operand.padded) continue;
      const int64_t dim = *operand.padded->dim;
      const Rows own{operand.given.size(dim), operand.padded->capacity};
      Rows& rows = rows_.try_emplace(operand.factors[dim], own).first->second;
      rows.capacity = std::min(rows.capacity, own.capacity);
    }
    return true;
  }

  // Autograd and users make tensors such as zeros(n) and grad.expand(n) from a bucket's true size.
  // If a size only happens to be that, padding it is as right, and costs one more program.
  void guess_count() {
    for (const Operand& operand : operands_) {
      for (int64_t dim = 0; dim < operand.given.dim(); ++dim) {
        if (!operand.is_fresh && !(operand.given.stride(dim) == 0 && in_backward_pass())) continue;
        forget_old_masks();
        const int64_t count = operand.given.size(dim);
        const c10::Device device = operand.given.device();
        const std::optional<int64_t> capacity = live_capacity(device, count);
        if (!capacity || !may_guess_counts(device)) continue;
        rows_[operand.factors[dim]] = {count, *capacity};
        if (allows(operand.factors[dim], /*pads_on_host=*/false)) return;
        rows_.clear();
      }
    }
  }

  bool allows(int64_t factor, bool pads_on_host = true) const {
    const bool is_kept =
        std::ranges::any_of(rule_.results, [&](auto& it) { return has(it, factor); });
    const bool is_combined = has(rule_.combined, factor);
    if (factor < 0 || has(rule_.whole, factor) ||
        !(is_kept || is_combined || is_looked_up(factor))) {
      return false;
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& operand = operands_[i];
      if (i > 0 && operands_[0].is_written && operand.given.is_alias_of(operands_[0].given) &&
          !operand.given.is_same(operands_[0].given)) {
        return false;  // the twins would not overlap
      }
      for (int64_t dim = 0; dim < operand.given.dim(); ++dim) {
        if (operand.factors[dim] != factor || operand.given.size(dim) == 1) continue;
        const bool is_expanded = !operand.is_written && operand.given.stride(dim) == 0;
        const bool can_lengthen =
            operand.is_padded_along(dim) || operand.is_fresh || is_expanded ||
            (pads_on_host && !operand.is_written && !operand.padded && is_from_host(operand.given));
        if (operand.given.size(dim) != rows_.at(factor).count || !can_lengthen) return false;
      }
    }
    return !is_combined || has_neutral_operand(factor);
  }

  // A value that is broadcast over the rows would be added for the padding too.
  bool has_neutral_operand(int64_t factor) const {
    if (std::ranges::none_of(rule_.neutral, [](const auto& it) { return it.has_value(); })) {
      return true;
    }
    for (size_t i = 0; i < operands_.size(); ++i) {
      const Operand& operand = operands_[i];
      const auto dim = std::ranges::find(operand.factors, factor) - operand.factors.begin();
      if (rule_.neutral[i] && dim < operand.given.dim() && operand.given.size(dim) > 1) return true;
    }
    return false;
  }

  // Long rows get a tighter bucket than the indices that have selected them.
  void choose_capacity(int64_t factor, Rows& rows) const {
    const Operand& self = operands_[0];
    if (self.is_written && self.padded && has(self.factors, factor) &&
        self.is_padded_along(std::ranges::find(self.factors, factor) - self.factors.begin())) {
      rows.capacity = self.padded->capacity;
      return;
    }
    std::map<int64_t, int64_t> sizes;
    for (const Operand& operand : operands_) {
      for (int64_t dim = 0; dim < operand.given.dim(); ++dim) {
        int64_t& size = sizes[operand.factors[dim]];
        size = std::max(size, operand.given.size(dim));
      }
    }
    for (const std::vector<Ints>* tensors : {&rule_.operands, &rule_.results}) {
      for (const Ints& factors : *tensors) {
        if (!has(factors, factor)) continue;
        int64_t length = 1;
        for (const int64_t other : factors) {
          if (!rows_.contains(other)) length *= std::max<int64_t>(sizes[other], 1);
        }
        rows.capacity = std::min(rows.capacity, capacity_for(rows.count, length));
      }
    }
  }

  void lengthen(Operand& operand) const {
    at::Tensor& twin = operand.twin;
    if (operand.padded) twin = operand.padded->view;
    // Expanded dimensions come first, as they do not survive a copy.
    for (int64_t dim = 0; dim < twin.dim(); ++dim) {
      const Rows* rows = rows_along(operand, dim);
      if (rows != nullptr && twin.stride(dim) == 0) twin = resized(twin, dim, rows->capacity);
    }
    for (int64_t dim = 0; dim < twin.dim(); ++dim) {
      const Rows* rows = rows_along(operand, dim);
      if (rows == nullptr || operand.given.stride(dim) == 0) continue;
      if (operand.padded) {
        twin = resized(twin, dim, std::min(operand.padded->capacity, rows->capacity));
      } else {
        const at::Tensor exact = std::exchange(
            twin, make_ordered_like(twin, resized(twin, dim, rows->capacity).sizes()));
        if (!operand.is_fresh) assign(twin, pad_on_host(download(exact), dim, rows->capacity));
      }
      if (twin.size(dim) < rows->capacity) {
        twin = pad_rows(twin, dim, rows->count, rows->capacity, 0);
      }
    }
  }

  RowRule rule_;
  std::vector<Operand> operands_;
  std::map<int64_t, Rows> rows_;  // by factor
};

// Most calls have nothing to do with the buckets that are alive.
bool may_have_rows(Operands tensors) {
  return std::ranges::any_of(tensors, [](const at::TensorBase* tensor) {
    const auto recording = graph_device(*tensor).lock();
    const Cell& cell = cell_of(*tensor);
    return cell.bucket || !cell.value || std::ranges::count(tensor->strides(), 0) > 0;
  });
}

// Composites such as logsumexp work through out= forms.
bool record_functional_form(const Route& route, Stack& stack) {
  const size_t inputs = route.base.schema().arguments().size();
  if (route.arguments.size() != inputs + 1 || !stack.back().isTensor() ||
      route.base.hasTag(at::Tag::nondeterministic_seeded)) {
    return false;
  }
  const at::Tensor out = stack.back().toTensor();
  Stack functional = torch::jit::last(stack, inputs + 1).slice(0, inputs).vec();
  const bool is_apart = !look_up_cell(out).value && out.is_non_overlapping_and_dense();
  if (!is_apart || !record_in_bucket(route_of(route.base), functional)) return false;
  const at::Tensor& result = functional[0].toTensor();
  if (result.dtype() != out.dtype()) return false;
  at::native::resize_output(out, result.sizes());
  if (!copy_in_bucket(out, result)) assign(out, result);
  torch::jit::drop(stack, inputs + 1);
  stack.emplace_back(out);
  return true;
}

}  // namespace

bool may_use_buckets() {
  return ScratchTape::innermost() == nullptr && Recorder::active() == nullptr;
}

bool record_in_bucket(const Route& route, Stack& stack) {
  if (!may_use_buckets() || !is_aten(route.op)) return false;
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, route.arguments.size());
  const Signature signature(route, arguments);
  if (!may_have_rows(signature.tensors)) return false;
  if (route.form == Route::kOut && route.base != route.op) {
    return record_functional_form(route, stack);
  }
  if (expand_in_bucket(route, stack)) return true;
  std::optional<RowRule> rule = row_rule(route, arguments, signature.tensors);
  if (!rule || rule->operands.size() != signature.tensors.size()) return false;
  PaddedCall call(*std::move(rule), signature.tensors, route.form != Route::kFunctional);
  if (!call.lengthen()) return false;

  // A wrong call is refused with its true sizes, and the CPU never sees padding.
  Stack padded = call.substitute(arguments);
  const PlanPtr plan = plan_for(route, Signature(route, padded), padded);
  if (plan->fallback || !plan->op || !call.expects(*plan)) return false;
  call.fill_padding(!plan->op->fragment.checks.empty());
  padded = call.substitute(arguments);
  record_exactly(route, padded);

  torch::jit::drop(stack, route.arguments.size());
  for (size_t i = 0; i < padded.size(); ++i)
    stack.emplace_back(call.finish(i, padded[i].toTensor()));
  return true;
}

bool copy_in_bucket(const at::Tensor& tensor, const at::Tensor& source) {
  const std::array<const at::TensorBase*, 2> tensors = {&tensor, &source};
  if (!may_use_buckets() || tensor.device() != source.device() || tensor.dim() < source.dim() ||
      !may_have_rows(tensors)) {
    return false;
  }
  PaddedCall call(elementwise_rule(tensors), tensors, /*writes_first=*/true);
  if (!call.lengthen()) return false;
  assign(call.twin(0), call.twin(1));
  call.finish(0, tensor);
  return true;
}

std::optional<int64_t> padded_dim(const at::TensorBase& tensor) {
  if (!has_live_counts() || !tensor.is_xla()) return std::nullopt;
  const std::optional<PaddedView> padded = padded_view(tensor, look_up_cell(tensor));
  return padded ? padded->dim : std::nullopt;
}

at::Tensor with_padding(const at::Tensor& tensor, const std::optional<c10::Scalar>& fill) {
  const std::optional<PaddedView> padded = padded_view(tensor, look_up_cell(tensor));
  if (!padded || !padded->dim) return tensor;
  const int64_t dim = *padded->dim;
  return pad_rows(resized(padded->view, dim, padded->capacity), dim, tensor.size(dim),
                  padded->capacity, fill);
}

at::Tensor first_rows(const at::Tensor& padded, int64_t dim, int64_t count) {
  at::Tensor rows = make_ordered_like(padded, resized(padded, dim, count).sizes());
  store(rows, padded, dim);
  return rows;
}

at::Tensor upload_in_bucket(const at::Tensor& rows, int64_t dim, int64_t capacity,
                            c10::Device device) {
  return first_rows(upload(pad_on_host(rows, dim, capacity), device), dim, rows.size(dim));
}

bool is_from_host(const at::TensorBase& tensor) {
  const Cell cell = look_up_cell(tensor);
  if (!cell.value || cell.sharding != nullptr ||
      tensor.storage().nbytes() > kMostBytesPaddedOnHost) {
    return false;
  }
  const graph::DataPtr data = graph_device(tensor).data(*cell.value);
  return data && data->whole().step == 0;
}

}  // namespace podling::aten
