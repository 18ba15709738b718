#include "passes/unflatten.h"

#include <algorithm>
#include <map>

#include "hlo/ops/ops.h"
#include "passes/rewriter.h"

namespace podling::passes {
namespace {

// A value whose dimension `dim` stands as several, of these sizes.
struct Apart {
  Value value;
  int64_t dim = 0;
  Ints sizes;
};

int64_t position_of(const Ints& list, int64_t item) {
  const auto found = std::ranges::find(list, item);
  return found == list.end() ? -1 : found - list.begin();
}

Ints positions_of(const Ints& list, const Ints& items) {
  Ints positions;
  for (const int64_t item : items) positions.push_back(position_of(list, item));
  return positions;
}

// The leading sizes of x that the first long dimension of `shape` merges, if there are several.
std::optional<Apart> merged_by_reshape(const Value& x, const Ints& shape) {
  const auto first = std::ranges::find_if(shape, [](int64_t size) { return size != 1; });
  if (first == shape.end()) return std::nullopt;
  Ints sizes;
  for (const int64_t size : x.shape()) {
    if (size != 1 && product(sizes) < *first) sizes.push_back(size);
  }
  if (sizes.size() < 2 || product(sizes) != *first) return std::nullopt;
  const int64_t dim = first - shape.begin();
  return Apart{reshape(x, spliced(shape, dim, sizes)), dim, sizes};
}

DotDims dot_dims(const Rule& rule) {
  const Ints& b = rule.operands[1];
  DotDims dims;
  // In the result's order, which the batch dimensions decide.
  for (const int64_t factor : rule.results[0]) {
    if (position_of(rule.operands[0], factor) < 0 || position_of(b, factor) < 0) continue;
    dims.batch_a.push_back(position_of(rule.operands[0], factor));
    dims.batch_b.push_back(position_of(b, factor));
  }
  for (const int64_t factor : rule.operands[0]) {
    if (position_of(rule.results[0], factor) >= 0) continue;
    dims.contract_a.push_back(position_of(rule.operands[0], factor));
    dims.contract_b.push_back(position_of(b, factor));
  }
  return dims;
}

// The same op under a rule with more factors.
Values restated(const Instruction& it, const Rule& rule, const Values& operands,
                const std::vector<Type>& results) {
  switch (it.form()) {
    case Form::kTranspose:
      return {transpose(operands[0], positions_of(rule.operands[0], rule.results[0]))};
    case Form::kBroadcast: {
      Ints factors = rule.operands[0];
      std::erase(factors, Rule::kWhole);
      const Ints dims = positions_of(rule.results[0], factors);
      return {broadcast_in_dim(reshape(operands[0], pick(results[0].shape, dims)), results[0].shape,
                               dims)};
    }
    case Form::kReduce:
    case Form::kSum:
      return reduce_like(
          it, operands,
          other_dims(operands[0].rank(), positions_of(rule.operands[0], rule.results[0])));
    case Form::kDot:
      return {
          dot(operands[0], operands[1], dot_dims(rule), *it.detail<Precision>(), results[0].dtype)};
    default:
      return Builder::current().copy(it, operands, results);
  }
}

bool can_restate(const Instruction& it) {
  constexpr std::array kForms = {Form::kElementwise, Form::kTranspose, Form::kBroadcast,
                                 Form::kReduce,      Form::kSum,       Form::kDot};
  return it.captured == 0 && std::ranges::count(kForms, it.form()) > 0;
}

class Unflattener {
 public:
  explicit Unflattener(const Fragment& fragment) : graph_(fragment), rewriter_(fragment) {
    for (const Instruction& it : fragment.instructions) {
      const Values operands = rewriter_.begin(it);
      if (it.form() == Form::kReshape) {
        visit_reshape(it, operands[0]);
      } else if (!can_restate(it) || !visit(it, operands)) {
        rewriter_.keep(it, operands);
      }
    }
  }

  Fragment finish() { return rewriter_.finish(); }

 private:
  // The merged form is written too, and is dropped unless some op needs it.
  void define(const Value& old, const Apart& apart) {
    apart_[old.id] = apart;
    rewriter_[old] = reshape(apart.value, old.shape());
  }

  void visit_reshape(const Instruction& it, const Value& operand) {
    const auto known = apart_.find(it.operands[0].id);
    const Value x = known != apart_.end() ? known->second.value : operand;
    if (const auto apart = merged_by_reshape(x, it.results[0].shape())) {
      define(it.results[0], *apart);
    } else {
      rewriter_[it.results[0]] = reshape(x, it.results[0].shape());
    }
  }

  // A constant or an iota is made anew, so that later passes can still tell what it is.
  Value taken_apart(const Value& old, int64_t dim, const Ints& sizes) {
    const Ints shape = spliced(old.shape(), dim, sizes);
    if (const auto known = apart_.find(old.id); known != apart_.end()) {
      return reshape(known->second.value, shape);
    }
    const Instruction* from = graph_.definition[old.id];
    if (from != nullptr && from->form() == Form::kIota) {
      const int64_t counted = position_of(from->operation->rule.results[0], Rule::kWhole);
      if (counted != dim)
        return iota(shape, counted + (counted > dim ? std::ssize(sizes) - 1 : 0), old.dtype());
    }
    const auto broadcasts = [](const Instruction& it) { return it.form() == Form::kBroadcast; };
    const Value source = graph_.before(old, broadcasts);
    return source.rank() == 0 ? broadcast(rewriter_[source], shape)
                              : reshape(rewriter_[old], shape);
  }

  bool visit(const Instruction& it, Values operands) {
    const auto first = std::ranges::find_if(
        it.operands, [&](const Value& operand) { return apart_.contains(operand.id); });
    if (first == it.operands.end()) return false;
    Rule rule = rule_of(it);
    const Ints sizes = apart_[first->id].sizes;
    const int64_t factor = rule.operands[first - it.operands.begin()][apart_[first->id].dim];
    Ints factors = range(std::ssize(sizes));
    for (int64_t& own : factors) own = -2 - own;  // which no rule has

    for (size_t i = 0; i < operands.size(); ++i) {
      const int64_t dim = position_of(rule.operands[i], factor);
      if (dim < 0) continue;
      operands[i] = taken_apart(it.operands[i], dim, sizes);
      rule.operands[i] = spliced(rule.operands[i], dim, factors);
    }
    const int64_t dim = position_of(rule.results[0], factor);
    std::vector<Type> types = types_of(it.results);
    for (size_t i = 0; i < types.size() && dim >= 0; ++i) {
      types[i].shape = spliced(types[i].shape, dim, sizes);
      rule.results[i] = spliced(rule.results[i], dim, factors);
    }
    const Values results = restated(it, rule, operands, types);
    rewriter_.replace(it, results);
    for (size_t i = 0; i < results.size() && dim >= 0; ++i) {
      define(it.results[i], {results[i], dim, sizes});
    }
    return true;
  }

  DefUse graph_;
  Rewriter rewriter_;
  std::map<int32_t, Apart> apart_;
};

}  // namespace

Fragment unflatten(const Fragment& fragment) { return Unflattener(fragment).finish(); }

}  // namespace podling::passes
