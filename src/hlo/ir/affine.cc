#include "hlo/ir/affine.h"

#include <algorithm>

#include "hlo/ops/ops.h"

namespace podling::hlo {
namespace {

// Nothing that is this small and this shallow overflows an int32.
constexpr int kDeepest = 8;
constexpr int64_t kLargestTerm = 1 << 28;

Ints long_dims(const Value& x) {
  Ints dims = all_dims(x);
  std::erase_if(dims, [&](int64_t dim) { return x.size(dim) == 1; });
  return dims;
}

// Nothing unless `instruction`, which gives `result`, only arranges its operand.
std::optional<Embedded> before(const Instruction& instruction, const Embedded& result) {
  const Form form = instruction.form();
  if (form == Form::kConstraint) return Embedded{instruction.operands[0], result.dims};
  if (form != Form::kReshape && form != Form::kBroadcast && form != Form::kTranspose) {
    return std::nullopt;
  }
  const Value& x = instruction.operands[0];
  Embedded operand{x, Ints(x.rank(), Embedded::kNowhere)};
  const Ints from = long_dims(x);
  Ints to = long_dims(result.value);
  if (form != Form::kReshape) {
    const Rule& rule = instruction.operation->rule;
    to = pick(inverse_permutation(rule.results[0]), pick(rule.operands[0], from));
  }
  if (pick(x.shape(), from) != pick(result.value.shape(), to)) return std::nullopt;
  for (size_t i = 0; i < from.size(); ++i) operand.dims[from[i]] = result.dims[to[i]];
  return operand;
}

bool varies(const Embedded& given, int64_t dim, int depth) {
  const Embedded x = given.source();
  if (std::ranges::count(x.dims, dim) == 0) return false;
  const Instruction* instruction = Builder::current().definition(x.value);
  if (instruction == nullptr || instruction->form() != Form::kElementwise || depth == kDeepest) {
    return true;
  }
  return std::ranges::any_of(instruction->operands, [&](const Value& operand) {
    return varies({operand, x.dims}, dim, depth + 1);
  });
}

bool is_constant(const Affine& form) {
  return std::ranges::all_of(form.slopes, [](int64_t slope) { return slope == 0; });
}

// a * scale_a + b * scale_b.
std::optional<Affine> combined(Affine a, int64_t scale_a, const Affine& b, int64_t scale_b) {
  a.offset = a.offset * scale_a + b.offset * scale_b;
  for (size_t i = 0; i < a.slopes.size(); ++i) {
    a.slopes[i] = a.slopes[i] * scale_a + b.slopes[i] * scale_b;
    if (std::abs(a.slopes[i]) > 1) return std::nullopt;
  }
  return std::abs(a.offset) <= kLargestTerm ? std::optional(a) : std::nullopt;
}

std::optional<Affine> form_of(const Embedded& given, int64_t rank, int depth) {
  const Embedded x = given.source();
  const Instruction* instruction = Builder::current().definition(x.value);
  if (instruction == nullptr || depth == kDeepest) return std::nullopt;
  if (x.value.dtype() != kI32 && x.value.dtype() != kI64) return std::nullopt;
  Affine form{0, Ints(rank)};
  if (const auto* constant = instruction->detail<int64_t>()) {
    form.offset = *constant;
    const bool is_small = *constant >= -kLargestTerm && *constant <= kLargestTerm;
    return is_small ? std::optional(form) : std::nullopt;
  }
  if (instruction->form() == Form::kIota) {
    const Ints& factors = instruction->operation->rule.results[0];
    const int64_t dim = x.dims[std::ranges::find(factors, Rule::kWhole) - factors.begin()];
    if (dim != Embedded::kNowhere) form.slopes[dim] = 1;
    return form;
  }
  if (instruction->detail<Primitive>() == nullptr) return std::nullopt;
  std::vector<Affine> terms;
  for (const Value& operand : instruction->operands) {
    const std::optional<Affine> term = form_of({operand, x.dims}, rank, depth + 1);
    if (!term) return std::nullopt;
    terms.push_back(*term);
  }
  if (instruction->is(Primitive::kConvert)) return terms[0];
  if (instruction->is(Primitive::kAdd)) return combined(terms[0], 1, terms[1], 1);
  if (instruction->is(Primitive::kSubtract)) return combined(terms[0], 1, terms[1], -1);
  if (!instruction->is(Primitive::kMultiply)) return std::nullopt;
  if (is_constant(terms[0])) return combined(terms[1], terms[0].offset, form, 0);
  return is_constant(terms[1]) ? combined(terms[0], terms[1].offset, form, 0) : std::nullopt;
}

}  // namespace

Embedded Embedded::whole(const Value& value) {
  Embedded embedded{value, Ints(value.rank(), kNowhere)};
  for (const int64_t dim : long_dims(value)) embedded.dims[dim] = dim;
  return embedded;
}

Embedded Embedded::source() const {
  const Instruction* instruction = Builder::current().definition(value);
  const auto operand = instruction != nullptr ? before(*instruction, *this) : std::nullopt;
  return operand ? operand->source() : *this;
}

std::optional<std::vector<Embedded>> Embedded::operands_of(Primitive primitive) const {
  const Instruction* instruction = Builder::current().definition(value);
  if (instruction == nullptr || !instruction->is(primitive)) return std::nullopt;
  std::vector<Embedded> operands;
  for (const Value& operand : instruction->operands) operands.push_back({operand, dims});
  return operands;
}

bool Embedded::varies_along(int64_t dim) const { return varies(*this, dim, 0); }

Value Embedded::along(const Ints& outer_dims, const Ints& shape) const {
  Ints kept;       // its own dimensions, in the order of `outer_dims`
  Ints positions;  // theirs in the result
  Ints limits(value.rank(), 1);
  for (int64_t position = 0; position < std::ssize(outer_dims); ++position) {
    const int64_t dim = std::ranges::find(dims, outer_dims[position]) - dims.begin();
    if (dim == value.rank()) continue;
    kept.push_back(dim);
    positions.push_back(position);
    limits[dim] = value.size(dim);
  }
  const Value part = transpose(slice(value, Ints(value.rank(), 0), limits),
                               concat(kept, other_dims(value.rank(), kept)));
  return broadcast_in_dim(reshape(part, pick(value.shape(), kept)), shape, positions);
}

std::optional<Affine> affine_form(const Embedded& integers, int64_t rank) {
  return form_of(integers, rank, 0);
}

}  // namespace podling::hlo
