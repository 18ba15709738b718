#include "ops/core/lowering.h"

#include <algorithm>
#include <map>
#include <sstream>

namespace podling::ops {
namespace {

// Never destroyed: autograd's threads may still be recording while the process exits.
std::map<std::string, Lowering, std::less<>>& registry() {
  static auto* lowerings = new std::map<std::string, Lowering, std::less<>>();
  return *lowerings;
}

const Tensor* first_tensor(const List& arguments) {
  for (const Argument& argument : arguments) {
    if (const auto* tensor = std::get_if<Tensor>(&argument)) return tensor;
    const auto* list = std::get_if<List>(&argument);
    if (const Tensor* tensor = list != nullptr ? first_tensor(*list) : nullptr) return tensor;
  }
  return nullptr;
}

int64_t first_rank() {
  const Tensor* tensor = first_tensor(Call::current().arguments);
  if (tensor == nullptr) decline("a dimension needs a tensor");
  return tensor->value.rank();
}

Scalar::Constant constant_of(const Argument& argument) {
  const auto constant = detail::unpack_scalar(argument).constant();
  if (!constant) decline("expected a static number");
  return *constant;
}

Value as_given(const Argument& argument, bool vectors) {
  const auto* tensor = std::get_if<Tensor>(&argument);
  const auto* number = std::get_if<Scalar>(&argument);
  if (tensor == nullptr && number == nullptr) decline("expected a tensor");
  const Value value = tensor != nullptr ? tensor->value : number->cast(number->dtype());
  return vectors && value.rank() == 0 ? reshape(value, {1}) : value;
}

}  // namespace

const Lowering* find_lowering(std::string_view name) {
  const auto found = registry().find(name);
  return found == registry().end() ? nullptr : &found->second;
}

std::vector<std::string> lowered_names() {
  std::vector<std::string> names;
  for (const auto& entry : registry()) names.push_back(entry.first);
  return names;
}

void require_same_dtype(const Values& values) {
  for (const Value& value : values) {
    require(value.dtype() == values[0].dtype(), "expected {}, got {}", name(values[0].dtype()),
            name(value.dtype()));
  }
}

void require_float(const Value& x) {
  require(is_float(x.dtype()), "expected a floating-point tensor, got {}", name(x.dtype()));
}

Wide widened(const Value& x) { return {convert(x, math_dtype(x.dtype())), x.dtype()}; }

Value narrowed(const Wide& x) {
  return x.narrow == x.dtype() ? Value(x)
                               : convert(Builder::current().before_widening(x), x.narrow);
}

Wide factor(const Wide& x) {
  Call& call = Call::current();
  if (!call.narrows_factors || x.narrow != kF32) return x;
  call.is_narrow_product = true;
  return {convert(convert(call.builder.before_widening(x), kBF16), kF32), kBF16};
}

bool is_column_major(const Value& matrix) {
  const Value given = Builder::current().before_widening(matrix);
  for (const Argument& argument : Call::current().arguments) {
    const auto* tensor = std::get_if<Tensor>(&argument);
    if (tensor != nullptr && (tensor->value.id == matrix.id || tensor->value.id == given.id)) {
      return tensor->strides.at(matrix.rank() - 2) < tensor->strides.back();
    }
  }
  return false;
}

namespace detail {

void unpack(const Argument& argument, bool vectors, Value& out) {
  const std::optional<DType> promoted = Call::current().promoted;
  if (!promoted) {
    out = as_given(argument, vectors);
    return;
  }
  const DType math = math_dtype(*promoted);
  if (const auto* number = std::get_if<Scalar>(&argument)) {
    // Arithmetic takes a number at full precision; a comparison rounds it like the other side.
    out = convert(number->cast(result_dtype() == kBool ? *promoted : math), math);
  } else {
    out = convert(convert(as_given(argument, vectors), *promoted), math);
  }
}

void unpack(const Argument& argument, bool vectors, Wide& out) {
  out = widened(as_given(argument, vectors));
}

void unpack(const Argument& argument, bool vectors, Mask& out) {
  out = {as_given(argument, vectors)};
}

void unpack(const Argument& argument, bool vectors, InOut& out) {
  require(std::holds_alternative<Tensor>(argument), "only an xla tensor can be written to");
  unpack(argument, vectors, static_cast<Wide&>(out));
  out.index = std::get<Tensor>(argument).index;
}

void unpack(const Argument& argument, bool /*vectors*/, Dim& out) {
  const int64_t rank = std::max<int64_t>(first_rank(), 1);
  const int64_t dim = constant_of(argument).integer;
  require(dim >= -rank && dim < rank, "the dimension {} is out of range", dim);
  out.value = dim < 0 ? dim + rank : dim;
}

void unpack(const Argument& argument, bool vectors, Dims& out) {
  if (std::holds_alternative<Scalar>(argument)) {
    out.push_back(Parameter<Dim>::get(argument, vectors));
  } else if (const auto* list = std::get_if<List>(&argument)) {
    for (const Argument& item : *list) out.push_back(Parameter<Dim>::get(item, vectors));
  }
  std::ranges::sort(out);
  require(std::ranges::adjacent_find(out) == out.end(), "a dimension is repeated");
  if (out.empty() || first_rank() == 0) out = {range(first_rank())};
}

void unpack(const Argument& argument, bool /*vectors*/, int64_t& out) {
  out = constant_of(argument).integer;
}

void unpack(const Argument& argument, bool /*vectors*/, double& out) {
  require(constant_of(argument).imag == 0, "expected a real number");
  out = constant_of(argument).real;
}

void unpack(const Argument& argument, bool /*vectors*/, bool& out) {
  out = constant_of(argument).real != 0;
}

void unpack(const Argument& argument, bool /*vectors*/, std::string& out) {
  require(std::holds_alternative<std::string>(argument), "expected a string");
  out = std::get<std::string>(argument);
}

void unpack(const Argument& argument, bool /*vectors*/, DType& out) {
  require(std::holds_alternative<DType>(argument), "expected a dtype");
  out = std::get<DType>(argument);
}

Scalar unpack_scalar(const Argument& argument) {
  if (const auto* tensor = std::get_if<Tensor>(&argument)) return Scalar(tensor->value);
  require(std::holds_alternative<Scalar>(argument), "expected a number");
  return std::get<Scalar>(argument);
}

const List& unpack_list(const Argument& argument) {
  require(std::holds_alternative<List>(argument), "expected a list");
  return std::get<List>(argument);
}

Registration Registration::pointwise() const {
  Traits traits = traits_;
  traits.pointwise = true;
  return Registration(names_, traits);
}

bool Registration::add(std::vector<Lowering::Use> uses,
                       std::function<Values(const List&)> run) const {
  const Lowering lowering{traits_, std::move(uses), std::move(run)};
  std::istringstream names(names_);
  for (std::string name; names >> name;) {
    hlo::require(registry().emplace(name, lowering).second, "{} has two lowerings", name);
  }
  return true;
}

}  // namespace detail
}  // namespace podling::ops
