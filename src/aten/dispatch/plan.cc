#include "aten/dispatch/plan.h"

#include <ATen/MemoryOverlap.h>

#include "aten/dispatch/decomposition.h"
#include "aten/dispatch/hooks.h"
#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "aten/tensor/number.h"
#include "graph/cache.h"

namespace podling::aten {
namespace {

using ops::require;
using ops::Traits;

constexpr size_t kMostPlans = 1 << 16;

bool is_dtype(const c10::Argument& argument) {
  const c10::TypePtr& type = argument.real_type();
  const auto* optional = type->castRaw<c10::OptionalType>();
  return (optional != nullptr ? optional->getElementType() : type)->kind() ==
         c10::TypeKind::ScalarTypeType;
}

// What a lowering on this thread has thrown, if it was not declining. An exception's type would not
// survive the way out of a decomposition, which leads through Python.
thread_local std::optional<std::string> lowering_failure;

// Works out one signature. PyTorch's refusals and a declined call throw, and go to the CPU.
class Planner {
 public:
  Planner(const Route& route, const Signature& signature, c10::ArrayRef<c10::IValue> arguments)
      : route_(route),
        signature_(signature),
        arguments_(arguments),
        traits_(route.lowering != nullptr ? route.lowering->traits : Traits{}) {}

  Plan plan() {
    require(signature_.complete, "it takes an argument that cannot be recorded");
    Inference inference = infer(route_, arguments_);
    declare_tensors();
    hlo::Values values;
    if (route_.lowering != nullptr) {
      values = lower(inference);
    } else {
      Decomposed decomposed = decompose(route_, arguments_, held_, call_);
      values = std::move(decomposed.values);
      if (!inference.results) inference.results = std::move(decomposed.layouts);
    }

    require(!inference.results || inference.results->size() == values.size(),
            "its meta kernel returns another number of tensors");
    for (size_t i = 0; i < values.size(); ++i) {
      add_result(values[i], inference.results ? (*inference.results)[i] : Layout{});
    }
    for (const auto& [tensor, value] : call_.updates) add_update(tensor, value);
    return finish();
  }

 private:
  void declare_tensors() {
    for (const at::TensorBase* tensor : signature_.tensors) {
      const hlo::Type type{look_up_dtype(*tensor), tensor->sizes().vec()};
      held_.push_back(tensor->numel() == 0
                          ? hlo::full(type.shape, 0, type.dtype)
                          : call_.parameter(type, {ops::Source::kTensor, held_.size()}));
    }
  }

  hlo::Values lower(Inference& inference) {
    const bool convolves = route_.base.schema().name().find("convolution") != std::string::npos;
    call_.precision = convolves ? signature_.precisions.convolution : signature_.precisions.product;
    call_.narrows_factors = signature_.narrowing != Narrowing::kNone;
    call_.target = &graph::target();
    if (inference.promoted) call_.promoted = to_dtype(*inference.promoted);
    std::vector<Layout> none;
    std::vector<Layout>& layouts = inference.results ? *inference.results : none;
    for (const Layout& layout : layouts) {
      call_.expected.push_back({layout.defined() ? to_dtype(layout.dtype) : hlo::kF32,
                                {layout.sizes.begin(), layout.sizes.end()}});
    }
    for (size_t i = 0; i < arguments_.size(); ++i) {
      call_.arguments.push_back(translate(i, arguments_[i]));
    }
    hlo::Values values;
    try {
      values = route_.lowering->run(call_.arguments);
    } catch (const hlo::Declined&) {
      throw;
    } catch (const std::exception& error) {
      lowering_failure = error.what();
      throw;
    }
    for (size_t i = 0; i < layouts.size(); ++i) {
      if (layouts[i].defined()) layouts[i].dtype = to_scalar_type(call_.expected[i].dtype);
    }
    return values;
  }

  // Visits tensors and numbers in the order that Signature does.
  ops::Argument translate(size_t index, const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      const at::Tensor& tensor = value.toTensor();
      if (tensor.is_xla()) {
        const size_t position = next_tensor_++;
        return ops::Tensor{convert(held_[position], to_dtype(tensor.scalar_type())), position,
                           tensor.strides().vec()};
      }
      const bool wrapped = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return translate(index, host_number(tensor),
                       wrapped ? std::nullopt : std::optional(tensor.scalar_type()));
    }
    if (value.isInt() && is_dtype(route_.op.schema().arguments()[index])) {
      return to_dtype(value.toScalarType());
    }
    if (value.isScalar()) return translate(index, value.toScalar(), std::nullopt);
    if (value.isString()) return value.toStringRef();
    if (!value.isList()) return {};
    ops::List items;
    for (const c10::IValue& item : value.toListRef()) items.push_back(translate(index, item));
    return items;
  }

  ops::Scalar translate(size_t index, const c10::Scalar& number,
                        std::optional<c10::ScalarType> type) {
    if (!type && number.isFloatingPoint()) type = c10::get_default_dtype_as_scalartype();
    if (!type && number.isComplex()) type = c10::get_default_complex_dtype().toScalarType();
    const hlo::DType dtype = to_dtype(type.value_or(number.type()));
    if (is_run_time(route_, index, number)) return {dtype, next_number_++};
    const c10::complex<double> value = number.toComplexDouble();
    const int64_t integer = number.isIntegral(/*includeBool=*/true) ? integer_bits(number) : 0;
    return {dtype, ops::Scalar::Constant{value.real(), value.imag(), integer}};
  }

  std::optional<c10::MemoryFormat> forced_format(size_t rank) const {
    if (traits_.layout == Traits::kFromMeta) return std::nullopt;
    if (traits_.layout == Traits::kContiguous) return c10::MemoryFormat::Contiguous;
    for (const at::TensorBase* tensor : signature_.tensors) {
      const c10::MemoryFormat format = tensor->suggest_memory_format();
      if (tensor->sizes().size() == rank && format != c10::MemoryFormat::Contiguous) return format;
      if (traits_.layout == Traits::kChannelsLastIfFirst) break;
    }
    return c10::MemoryFormat::Contiguous;
  }

  void add_result(hlo::Value value, Layout layout) {
    if (value.id < 0) {
      require(route_.form == Route::kFunctional, "it leaves an out= tensor undefined");
      plan_.results.emplace_back();
      return;
    }
    const hlo::Ints expected(layout.sizes.begin(), layout.sizes.end());
    if (traits_.pointwise) value = broadcast(value, expected);
    if (layout.defined() && value.numel() == hlo::product(expected)) {
      value = reshape(value, expected);
    } else {
      layout.sizes = c10::DimVector(value.shape());
      if (!layout.defined()) layout.dtype = to_scalar_type(value.dtype());
      layout.restride(c10::MemoryFormat::Contiguous);
    }
    if (const auto format = forced_format(layout.sizes.size())) layout.restride(*format);
    value = convert(value, to_dtype(layout.dtype));

    if (route_.form != Route::kFunctional) {
      const at::TensorBase& target = result_tensor(plan_.results.size());
      // Only cat and pointwise ops are known to cast their result. Of those, inference has asked
      // the CPU.
      const bool casts = traits_.pointwise || (route_.op.schema().name() == "aten::cat" &&
                                               c10::canCast(layout.dtype, target.scalar_type()));
      require(target.scalar_type() == layout.dtype || casts,
              "its result does not have the dtype of the tensor that takes it");
      const bool fits = target.sizes() == c10::IntArrayRef(layout.sizes);
      require(fits || route_.form == Route::kOut, "its result does not have the shape of self");
      if (!traits_.allows_overlap) at::assert_no_internal_overlap(target);
      layout.dtype = target.scalar_type();
    }
    const bool narrows = layout.dtype == c10::kFloat && value.rank() > 0 && is_narrow_activation();
    plan_.results.push_back({layout, add_output(value, narrows ? c10::kBFloat16 : layout.dtype)});
  }

  // Of the next result. Those after the first are statistics.
  bool is_narrow_activation() const {
    return signature_.narrowing == Narrowing::kFactorsAndActivations && plan_.results.empty() &&
           ((call_.is_narrow_product && route_.form == Route::kFunctional) ||
            passes_narrow_activations(route_, held_));
  }

  const at::TensorBase& result_tensor(size_t result) const {
    for (size_t i = 0; i < signature_.tensors.size(); ++i) {
      if (route_.arguments[signature_.tensor_arguments[i]].result && result-- == 0) {
        return *signature_.tensors[i];
      }
    }
    hlo::fail("it has more results than out= tensors");
  }

  void add_update(size_t index, const hlo::Value& value) {
    const at::TensorBase& tensor = *signature_.tensors[index];
    // A decomposition may work in `self`, which is the result or, if functional, not ours to write.
    const Route::Argument& argument = route_.arguments[signature_.tensor_arguments[index]];
    if (argument.result || !argument.written || tensor.numel() == 0) return;
    at::assert_no_internal_overlap(tensor);
    plan_.updates.push_back(
        {index, add_output(reshape(value, tensor.sizes().vec()), tensor.scalar_type())});
  }

  int add_output(const hlo::Value& value, c10::ScalarType dtype) {
    if (value.numel() == 0) return -1;
    outputs_.push_back(convert(convert(value, to_dtype(dtype)), held_dtype(dtype, value.rank())));
    return static_cast<int>(outputs_.size()) - 1;
  }

  Plan finish() {
    std::vector<size_t> used;
    hlo::Fragment fragment = call_.builder.finish(outputs_, &used);
    if (outputs_.empty() && fragment.checks.empty()) return std::move(plan_);
    const std::string name = route_.base_name();
    for (hlo::Check& check : fragment.checks) check.assertion.message.insert(0, name + ": ");
    for (const size_t parameter : used) plan_.sources.push_back(call_.sources[parameter]);
    plan_.op = graph::intern(std::move(fragment), name);
    plan_.draws = call_.draws;
    return std::move(plan_);
  }

  const Route& route_;
  const Signature& signature_;
  c10::ArrayRef<c10::IValue> arguments_;
  Traits traits_;

  ops::Call call_;
  hlo::Values held_;  // the signature's tensors
  size_t next_tensor_ = 0;
  size_t next_number_ = 0;
  hlo::Values outputs_;
  Plan plan_;
};

std::string first_line(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  const std::string text =
      torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  return text.substr(0, text.find('\n'));
}

PlanPtr make_plan(const Route& route, const Signature& signature,
                  c10::ArrayRef<c10::IValue> arguments) {
  lowering_failure.reset();
  try {
    const PlainDispatch plain;
    return std::make_shared<const Plan>(Planner(route, signature, arguments).plan());
  } catch (const std::exception& error) {
    if (python_hooks.is_interrupt(error)) throw;
    return std::make_shared<const Plan>(
        Plan{.fallback = lowering_failure.value_or(first_line(error)),
             .has_failed = lowering_failure.has_value()});
  }
}

auto& plans = graph::immortal<graph::Cache<Signature::Key, PlanPtr>>(kMostPlans);

}  // namespace

PlanPtr plan_for(const Route& route, const Signature& signature,
                 c10::ArrayRef<c10::IValue> arguments) {
  PlanPtr plan = signature.complete ? plans.find(signature.key) : nullptr;
  if (plan) return plan;
  plan = make_plan(route, signature, arguments);
  if (!plan->fallback) keep_plan(signature, plan);
  return plan;
}

void keep_plan(const Signature& signature, PlanPtr plan) {
  if (signature.complete) plans.insert(signature.key, std::move(plan));
}

}  // namespace podling::aten
