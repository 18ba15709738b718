#include "aten/buckets/rules.h"

#include <ATen/core/Reduction.h>

#include <algorithm>

namespace podling::aten {
namespace {

using hlo::Ints;
using Neutral = std::optional<c10::Scalar>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Call {
  c10::IValue operator[](std::string_view name) const { return named(route.op, arguments, name); }
  int64_t rank(size_t operand) const { return tensors[operand]->dim(); }
  int64_t wrapped(int64_t dim) const { return dim < 0 ? dim + rank(0) : dim; }
  int64_t dim() const { return wrapped((*this)["dim"].toInt()); }

  const Route& route;
  c10::ArrayRef<c10::IValue> arguments;
  c10::ArrayRef<const at::TensorBase*> tensors;
};

using Maybe = std::optional<RowRule>;
using Maker = std::function<Maybe(const Call&)>;

Ints span(int64_t first, int64_t count) {
  Ints factors = hlo::range(count);
  for (int64_t& factor : factors) factor += first;
  return factors;
}

// Those of an operand that broadcasts against `factors`. Dimensions beyond them get a whole one.
Ints aligned(const Ints& factors, int64_t rank) {
  Ints all = hlo::concat(Ints(rank, -1), factors);
  return {all.end() - rank, all.end()};
}

RowRule combining(RowRule rule, Ints factors, const Neutral& neutral) {
  rule.combined = std::move(factors);
  rule.neutral.assign(rule.operands.size(), neutral);
  return rule;
}

Maybe elementwise(const Call& call) { return elementwise_rule(call.tensors); }

// Each element's number follows from its flat position, which only the first size leaves alone.
Maybe random(const Call& call) {
  RowRule rule = elementwise_rule(call.tensors);
  rule.whole = span(1, std::max<int64_t>(call.rank(0) - 1, 0));
  return rule;
}

Maybe loss(const Call& call) {
  const bool is_backward = !call["grad_output"].isNone();
  const int64_t reduction = call["reduction"].toInt();
  const bool is_apart = is_backward ? reduction != at::Reduction::Mean : reduction == 0;
  return is_apart ? elementwise(call) : std::nullopt;
}

Maybe across_dim(const Call& call) {
  RowRule rule = elementwise_rule(call.tensors);
  rule.whole = {call.dim()};
  return rule;
}

Maker along_dim(const Neutral& neutral) {
  return [=](const Call& call) -> Maybe {
    return combining(elementwise_rule(call.tensors), {call.dim()}, neutral);
  };
}

// The sort is stable, so padding that ties with a row stays behind it.
Maybe sort(const Call& call) {
  const bool descending = call["descending"].toBool();
  if (call.tensors[0]->is_floating_point()) {
    return along_dim(descending ? -kInfinity : std::numeric_limits<double>::quiet_NaN())(call);
  }
  if (call.tensors[0]->scalar_type() != c10::kLong) return across_dim(call);
  return along_dim(descending ? INT64_MIN : INT64_MAX)(call);
}

Maker reduction(const Neutral& neutral) {
  return [=](const Call& call) -> Maybe {
    const c10::IValue given = call["dim"];
    Ints dims = given.isInt() ? Ints{given.toInt()} : given.isList() ? given.toIntVector() : Ints();
    for (int64_t& dim : dims) dim = call.wrapped(dim);
    if (dims.empty()) dims = hlo::range(call.rank(0));
    RowRule rule = combining(elementwise_rule(call.tensors), dims, neutral);
    Ints& result = rule.results[0];
    std::ranges::replace_if(result, [&](int64_t it) { return std::ranges::count(dims, it); }, -1);
    if (call["keepdim"] != true) std::erase(result, -1);
    return rule;
  };
}

// Without a dimension the result is a flat position, which only the first size leaves alone.
Maybe position_of_extremum(const Call& call) {
  Maybe rule = reduction(std::nullopt)(call);
  if (rule && call["dim"].isNone()) rule->whole = span(1, std::max<int64_t>(call.rank(0) - 1, 0));
  return rule;
}

Maybe norm(const Call& call) {
  const c10::IValue& order = call.arguments[1];
  return reduction(!order.isNone() && order.toScalar().toDouble() < 0 ? kInfinity : 0)(call);
}

// As in einsum, with k for the dimension that is summed over.
Maker product(const std::vector<std::string_view>& operands, std::string_view result) {
  return [=](const Call& call) -> Maybe {
    if (call.tensors.size() != operands.size()) return std::nullopt;
    RowRule rule{.results = {Ints(result.begin(), result.end())}};
    for (size_t i = 0; i < operands.size(); ++i) {
      rule.operands.push_back(aligned({operands[i].begin(), operands[i].end()}, call.rank(i)));
    }
    return combining(rule, {'k'}, 0);
  };
}

Maybe layer_norm(const Call& call) {
  const auto normalized = std::ssize(call["normalized_shape"].toIntVector());
  const int64_t leading = call.rank(0) - normalized;
  if (leading < 0) return std::nullopt;
  RowRule rule = elementwise_rule(call.tensors);
  rule.whole = span(leading, normalized);
  if (call["grad_out"].isNone()) return rule;
  rule.results.push_back(rule.whole);
  return combining(rule, hlo::range(leading), 0);
}

// Padded samples get the label that is ignored.
Maybe nll_loss(const Call& call) {
  const size_t scores = call["grad_output"].isNone() ? 0 : 1;
  if (call.tensors.size() < scores + 2 || call.rank(scores) != 2 ||
      call.tensors[scores + 1]->scalar_type() != c10::kLong) {
    return std::nullopt;
  }
  RowRule rule{.whole = {1}, .combined = {0}};
  for (size_t i = 0; i < call.tensors.size(); ++i) {
    rule.operands.push_back(
        aligned(i == scores ? Ints{0, 1} : Ints{i <= scores + 1 ? 0 : 1}, call.rank(i)));
    rule.neutral.emplace_back(i == scores + 1 ? call["ignore_index"].toInt() : 0);
  }
  const bool is_reduced = call["reduction"].toInt() != at::Reduction::None;
  rule.results = {is_reduced ? Ints() : Ints{0}, {}};
  if (scores == 1) rule.results = {{0, 1}};
  return rule;
}

Maybe embedding(const Call& call) {
  if (call.tensors.size() != 2) return std::nullopt;
  const Ints ids = span(2, call.rank(1));
  return RowRule{.operands = {aligned({0, 1}, call.rank(0)), ids},
                 .results = {hlo::concat(ids, {1})},
                 .lookups = {{1, 0, false}}};
}

Maybe embedding_backward(const Call& call) {
  if (call.tensors.size() != 2 || call["scale_grad_by_freq"].toBool()) return std::nullopt;
  const Ints ids = span(2, call.rank(1));
  return RowRule{.operands = {aligned(hlo::concat(ids, {1}), call.rank(0)), ids},
                 .results = {{0, 1}},
                 .combined = ids,
                 .neutral = {0, std::nullopt}};
}

Maybe one_hot(const Call& call) {
  RowRule rule = elementwise_rule(call.tensors);
  rule.results[0].push_back(-1);
  return rule;
}

// For an op that takes (self, dim, index[, source]). `adds` is absent if it only reads.
Maker indexing(bool by_element, std::optional<bool> adds) {
  return [=](const Call& call) -> Maybe {
    const int64_t rank = call.rank(0);
    const int64_t dim = call.dim();
    if (call.tensors.size() < (adds == true ? 3 : 2) || dim < 0 || dim >= rank) return std::nullopt;
    Ints picked = hlo::range(rank);
    picked[dim] = rank;
    RowRule rule{
        .operands = {hlo::range(rank), aligned(by_element ? picked : Ints{rank}, call.rank(1))},
        .results = {adds ? hlo::range(rank) : picked}};
    if (call.tensors.size() > 2) rule.operands.push_back(aligned(picked, call.rank(2)));
    rule.lookups = {{1, dim, call.route.base_name() == "index_fill", !by_element}};
    if (!adds) return rule;
    rule = combining(rule, {rank}, std::nullopt);
    if (*adds) rule.neutral.back() = 0;
    return rule;
  };
}

// x[indices], and x[indices] = values.
Maybe subscripts(const Call& call) {
  const int64_t rank = call.rank(0);
  Ints dims;
  int64_t index_rank = 0;
  const c10::ArrayRef<c10::IValue> indices = call.arguments[1].toListRef();
  for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
    if (!indices[dim].isTensor() || !indices[dim].toTensor().defined()) continue;
    dims.push_back(dim);
    index_rank = std::max(index_rank, indices[dim].toTensor().dim());
  }
  if (dims.empty() || dims.back() >= rank || call.tensors.size() <= dims.size()) return {};
  const bool has_values = call.tensors.size() > dims.size() + 1;
  RowRule rule{.operands = {hlo::range(rank)}, .results = {hlo::range(rank)}};

  if (call.tensors[1]->scalar_type() == c10::kBool) {
    if (dims.size() > 1 || (has_values && call.tensors.back()->numel() != 1)) return std::nullopt;
    rule.operands.push_back(span(dims[0], call.rank(1)));
    if (has_values) rule.operands.push_back(aligned({}, call.tensors.back()->dim()));
    return rule;
  }

  const Ints common = span(rank, index_rank);
  for (size_t i = 1; i <= dims.size(); ++i) {
    rule.operands.push_back(aligned(common, call.rank(i)));
    rule.lookups.push_back({i, dims[i - 1], true});
  }
  // As in NumPy, neighbouring indices leave their dimensions in place; others put them first.
  const bool adjacent = dims.back() - dims.front() + 1 == std::ssize(dims);
  Ints picked = hlo::other_dims(rank, dims);
  picked.insert(picked.begin() + (adjacent ? dims.front() : 0), common.begin(), common.end());
  if (call["values"].isNone()) {
    rule.results = {picked};
    return rule;
  }
  if (has_values) rule.operands.push_back(aligned(picked, call.tensors.back()->dim()));
  rule = combining(rule, common, std::nullopt);
  if (!call["accumulate"].toBool()) return rule;
  if (!has_values) return std::nullopt;
  rule.neutral.back() = 0;
  return rule;
}

const auto& kMakers = table_of<Maker>({
    {"fill_.Scalar fill_.Tensor zero_ arange.start_out cumsum cumprod", elementwise},
    {"native_dropout bernoulli bernoulli_.float bernoulli_.Tensor uniform_ normal_", random},
    {"mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss "
     "huber_loss_backward binary_cross_entropy binary_cross_entropy_backward",
     loss},
    {"cat topk", across_dim},
    {"_softmax _log_softmax", along_dim(-kInfinity)},
    {"_softmax_backward_data _log_softmax_backward_data", along_dim(0)},
    {"sort.stable", sort},
    {"sum sum.dim_IntList nansum count_nonzero.dim_IntList", reduction(0)},
    {"prod prod.dim_int", reduction(1)},
    {"amax amin aminmax max min max.dim min.dim any any.dim all all.dim", reduction(std::nullopt)},
    {"argmax argmin", position_of_extremum},
    {"linalg_vector_norm norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype", norm},
    {"mm", product({"ik", "kj"}, "ij")},
    {"addmm", product({"ij", "ik", "kj"}, "ij")},
    {"bmm", product({"bik", "bkj"}, "bij")},
    {"mv", product({"ik", "k"}, "i")},
    {"dot", product({"k", "k"}, "")},
    {"native_layer_norm native_layer_norm_backward", layer_norm},
    {"nll_loss_forward nll_loss_backward", nll_loss},
    {"embedding", embedding},
    {"embedding_dense_backward", embedding_backward},
    {"one_hot", one_hot},
    {"index_select", indexing(/*by_element=*/false, std::nullopt)},
    {"index_add", indexing(/*by_element=*/false, /*adds=*/true)},
    {"index_copy index_fill.int_Scalar", indexing(/*by_element=*/false, /*adds=*/false)},
    {"gather", indexing(/*by_element=*/true, std::nullopt)},
    {"scatter_add", indexing(/*by_element=*/true, /*adds=*/true)},
    {"scatter.src scatter.value", indexing(/*by_element=*/true, /*adds=*/false)},
    {"index.Tensor _index_put_impl_", subscripts},
});

}  // namespace

RowRule elementwise_rule(c10::ArrayRef<const at::TensorBase*> tensors) {
  int64_t rank = 0;
  for (const at::TensorBase* tensor : tensors) rank = std::max(rank, tensor->dim());
  RowRule rule{.results = {hlo::range(rank)}};
  for (const at::TensorBase* tensor : tensors) {
    rule.operands.push_back(aligned(rule.results[0], tensor->dim()));
  }
  return rule;
}

std::optional<RowRule> row_rule(const Route& route, c10::ArrayRef<c10::IValue> arguments,
                                c10::ArrayRef<const at::TensorBase*> tensors) {
  const std::string name = short_name(route.base);
  if (tensors.empty() || (route.form == Route::kOut && name != "arange.start_out")) return {};
  if (const auto found = kMakers.find(name); found != kMakers.end()) {
    return found->second({route, arguments, tensors});
  }
  const bool is_pointwise = route.lowering != nullptr ? route.lowering->traits.pointwise
                                                      : route.base.hasTag(at::Tag::pointwise);
  if (!is_pointwise || route.base.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
  return elementwise_rule(tensors);
}

}  // namespace podling::aten
