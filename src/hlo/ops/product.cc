#include <algorithm>
#include <array>

#include "hlo/ir/text.h"
#include "hlo/ops/ops.h"

namespace podling::hlo {
namespace {

bool is_float8(DType dtype) { return is_float(dtype) && byte_size(dtype) == 1; }

// Each element of the result sums `terms` products.
Value emit_product(Operation operation, const Value& a, const Value& b, const Type& result,
                   double terms, Precision precision) {
  const bool are_alike = a.dtype() == b.dtype() || (is_float8(a.dtype()) && is_float8(b.dtype()));
  decline_unless(are_alike && a.dtype() != kBool, "cannot multiply {} by {}", name(a.dtype()),
                 name(b.dtype()));
  if (a.numel() == 0 || b.numel() == 0) return full(result.shape, 0, result.dtype);
  const Builder& builder = Builder::current();
  Values operands = {builder.before_widening(a), builder.before_widening(b)};
  if (operands[0].dtype() != operands[1].dtype()) operands = {a, b};

  // Narrow operands are multiplied exactly anyway, and a precision rules out a GPU's fusions.
  if (byte_size(operands[0].dtype()) < 4) precision = Precision::kDefault;
  constexpr std::array<std::string_view, 3> kNames = {"DEFAULT", "HIGH", "HIGHEST"};
  operation.attributes +=
      format(", precision_config = [#stablehlo<precision {0}>, #stablehlo<precision {0}>]",
             kNames[static_cast<size_t>(precision)]);
  operation.detail = precision;
  operation.flops = 2 * terms * static_cast<double>(product(result.shape));
  return emit(std::move(operation), operands, result);
}

// The result's dimensions are the first factors, and the contracted ones follow.
Rule dot_rule(const Value& a, const Value& b, const DotDims& dims, int64_t rank) {
  int64_t next = std::ssize(dims.batch_a);
  const auto factors = [&](const Value& x, const Ints& batch, const Ints& contracted) {
    Ints own(x.rank());
    for (int64_t i = 0; i < std::ssize(batch); ++i) own[batch[i]] = i;
    for (int64_t i = 0; i < std::ssize(contracted); ++i) own[contracted[i]] = rank + i;
    for (const int64_t dim : other_dims(x.rank(), concat(batch, contracted))) own[dim] = next++;
    return own;
  };
  return {{factors(a, dims.batch_a, dims.contract_a), factors(b, dims.batch_b, dims.contract_b)},
          {range(rank)}};
}

// The batch, the result's features and the contracted ones. Groups tie features to each other.
Rule convolution_rule(const ConvolutionDims& dims) {
  const bool is_dense = dims.feature_groups == 1 && dims.batch_groups == 1;
  const auto factors = [&](const Ints& roles, int64_t first, int64_t second) {
    Ints own(roles.size(), Rule::kWhole);
    if (is_dense || (first == 0 && dims.batch_groups == 1)) own[roles[0]] = first;
    if (is_dense) own[roles[1]] = second;
    return own;
  };
  Rule rule{{factors(dims.input, 0, 2), factors(dims.kernel, 1, 2)}, {factors(dims.output, 0, 1)}};
  if (dims.batch_groups > 1) {  // the gradient of a grouped weight, which sums over the batch
    rule.operands[0][dims.input[1]] = rule.operands[1][dims.kernel[1]] = 0;
  }
  return rule;
}

// Drops batch dimensions of size 1, and says where the contracted ones are afterwards.
std::pair<Value, Ints> without_batch(const Value& x, const Ints& batch, Ints contracted) {
  const Ints kept = other_dims(x.rank(), batch);
  for (int64_t& dim : contracted) dim = std::ranges::find(kept, dim) - kept.begin();
  const Value narrow = Builder::current().before_widening(x);
  return {convert(reshape(narrow, pick(x.shape(), kept)), x.dtype()), contracted};
}

Ints spatial(const Ints& dims) { return {dims.begin() + 2, dims.end()}; }

// "[b, f, 0, 1]".
std::string print_layout(const Ints& dims, const char* first, const char* second) {
  const auto letter = [&](int64_t role) {
    return role < 2 ? std::array{first, second}[role] : std::to_string(role - 2);
  };
  return "[" + join(inverse_permutation(dims), letter) + "]";
}

}  // namespace

Value dot(const Value& a, const Value& b, const DotDims& dims, Precision precision,
          std::optional<DType> result) {
  const Ints shared_a = concat(dims.batch_a, dims.contract_a);
  const Ints shared_b = concat(dims.batch_b, dims.contract_b);
  require(pick(a.shape(), shared_a) == pick(b.shape(), shared_b), "cannot multiply {} by {}",
          to_string(a.shape()), to_string(b.shape()));
  const Ints shape = concat(pick(a.shape(), concat(dims.batch_a, other_dims(a.rank(), shared_a))),
                            pick(b.shape(), other_dims(b.rank(), shared_b)));
  // XLA's CPU backend compiles a bfloat16 product with a batch of one, but may then fail to run it.
  if (!dims.batch_a.empty() && product(pick(a.shape(), dims.batch_a)) == 1) {
    const auto [left, left_dims] = without_batch(a, dims.batch_a, dims.contract_a);
    const auto [right, right_dims] = without_batch(b, dims.batch_b, dims.contract_b);
    return reshape(dot(left, right, {left_dims, right_dims}, precision, result), shape);
  }
  const std::string attributes = format(
      "dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = {}, "
      "rhs_batching_dimensions = {}, lhs_contracting_dimensions = {}, "
      "rhs_contracting_dimensions = {}>",
      to_string(dims.batch_a), to_string(dims.batch_b), to_string(dims.contract_a),
      to_string(dims.contract_b));
  return emit_product(
      {"stablehlo.dot_general", attributes, Form::kDot, dot_rule(a, b, dims, std::ssize(shape))}, a,
      b, {result.value_or(a.dtype()), shape},
      static_cast<double>(product(pick(a.shape(), dims.contract_a))), precision);
}

Value convolution(const Value& x, const Value& kernel, Window window, const ConvolutionDims& dims,
                  Precision precision) {
  require(x.rank() > 2 && x.rank() == kernel.rank() && x.rank() == std::ssize(dims.input),
          "cannot convolve {} with {}", to_string(x.shape()), to_string(kernel.shape()));
  const Ints input = pick(x.shape(), dims.input);
  const Ints filter = pick(kernel.shape(), dims.kernel);
  require(dims.feature_groups > 0 && dims.batch_groups > 0 &&
              input[1] == filter[1] * dims.feature_groups && input[0] % dims.batch_groups == 0 &&
              filter[0] % (dims.feature_groups * dims.batch_groups) == 0,
          "the channels of {} and {} do not match", to_string(input), to_string(filter));
  window.sizes = spatial(filter);
  const Window w = window.completed();
  const Ints output =
      concat({input[0] / dims.batch_groups, filter[0]}, w.positions(spatial(input)));
  const std::string attributes = format(
      "dimension_numbers = #stablehlo.conv<{}x{}->{}>, window_strides = {}, {}, "
      "lhs_dilation = {}, rhs_dilation = {}, feature_group_count = {} : i64, "
      "batch_group_count = {} : i64",
      print_layout(dims.input, "b", "f"), print_layout(dims.kernel, "o", "i"),
      print_layout(dims.output, "b", "f"), array_attribute(w.strides), w.padding_attribute(),
      array_attribute(w.base_dilation), array_attribute(w.dilation), dims.feature_groups,
      dims.batch_groups);
  // A dilated input is mostly zeros, which cost nothing.
  const double terms = static_cast<double>(filter[1] * product(w.sizes)) /
                       static_cast<double>(product(w.base_dilation));
  return emit_product(
      {"stablehlo.convolution", attributes, Form::kConvolution, convolution_rule(dims)}, x, kernel,
      {x.dtype(), pick(output, inverse_permutation(dims.output))}, terms, precision);
}

}  // namespace podling::hlo
