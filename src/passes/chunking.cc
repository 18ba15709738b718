#include "passes/chunking.h"

#include <algorithm>

#include "hlo/ir/composite.h"
#include "hlo/ops/ops.h"
#include "passes/row_region.h"
#include "passes/spmd/propagation.h"

namespace podling::passes {
namespace {

// A region's work on one device.
class ChunkedLoop {
 public:
  ChunkedLoop(const RowRegion& region, const Values& inputs) : region_(region), inputs_(inputs) {
    const Ints rows = region.rows_of(region.inputs[0]);
    sizes_.resize(std::ranges::max(rows) + 1);
    for (int64_t dim = 0; dim < std::ssize(rows); ++dim) {
      if (rows[dim] != Rule::kWhole) sizes_[rows[dim]] = inputs[0].size(dim);
    }
    chunked_ = std::ranges::max_element(sizes_) - sizes_.begin();
  }

  Values run(int64_t classes, const Target& target) const {
    const int64_t length = sizes_[chunked_];
    const int64_t wanted = 2 + product(sizes_) * classes * 4 / target.large_logits_bytes();
    // An even split spares the program a second copy of the body.
    int64_t count = std::min(wanted, length);
    while (count < 2 * wanted && length % count != 0) ++count;
    if (length % count != 0) count = std::min(wanted, length);
    const int64_t size = length / count;

    Values state;
    for (const Value& output : region_.outputs) {
      const DType dtype = region_.is_total(output) ? math_dtype(output.dtype()) : output.dtype();
      state.push_back(full(resized(output, length).shape, 0, dtype));
    }
    state = counted_loop(length / size, state, [&](const Value& step, const Values& now) {
      return add_chunk(now, step * size, size);
    });
    if (const int64_t rest = length % size; rest > 0) {
      state = add_chunk(state, scalar(length - rest, kI32), rest);
    }
    for (size_t i = 0; i < state.size(); ++i) {
      state[i] = convert(state[i], region_.outputs[i].dtype());
    }
    return state;
  }

 private:
  Type resized(const Value& x, int64_t size) const {
    Type type = x.type;
    const Ints rows = region_.rows_of(x);
    for (size_t dim = 0; dim < rows.size(); ++dim) {
      if (rows[dim] != Rule::kWhole)
        type.shape[dim] = rows[dim] == chunked_ ? size : sizes_[rows[dim]];
    }
    return type;
  }

  // Its rank, if it has none.
  int64_t chunked_dim(const Value& x) const {
    const Ints rows = region_.rows_of(x);
    return std::ranges::find(rows, chunked_) - rows.begin();
  }

  Values add_chunk(Values state, const Value& start, int64_t size) const {
    std::map<int32_t, Value> values;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const int64_t dim = chunked_dim(region_.inputs[i]);
      values[region_.inputs[i].id] =
          dim < inputs_[i].rank() ? dynamic_slice_in_dim(inputs_[i], dim, start, size) : inputs_[i];
    }
    for (const Instruction& it : region_.instructions) {
      Values operands;
      for (const Value& operand : it.operands) operands.push_back(values.at(operand.id));
      std::vector<Type> types;
      for (const Value& result : it.results) types.push_back(resized(result, size));
      // A total is rounded once, at the end.
      if (it.form() == Form::kDot && region_.is_total(it.results[0])) {
        types[0].dtype = math_dtype(types[0].dtype);
      }
      const Values results =
          it.form() == Form::kConstraint ? operands : Builder::current().copy(it, operands, types);
      for (size_t i = 0; i < results.size(); ++i) values[it.results[i].id] = results[i];
    }
    for (size_t i = 0; i < state.size(); ++i) {
      const Value& output = region_.outputs[i];
      const Value& part = values.at(output.id);
      state[i] = region_.is_total(output)
                     ? state[i] + convert(part, state[i].dtype())
                     : update_slice_in_dim(state[i], chunked_dim(output), start, part);
    }
    return state;
  }

  const RowRegion& region_;
  const Values& inputs_;
  Ints sizes_;  // of the row dimensions
  int64_t chunked_;
};

Values as_composite(const RowRegion& region, const Values& inputs, int64_t classes) {
  Rule rule;
  for (const Value& input : region.inputs) rule.operands.push_back(region.rows_of(input));
  for (const Value& output : region.outputs) rule.results.push_back(region.rows_of(output));
  const auto lower = [=](const Values& operands, Site& site) {
    return site.on_each_device(rule, operands, [&](const Values& parts) {
      return ChunkedLoop(region, parts).run(classes, site.target());
    });
  };
  return composite("chunked_loss", "", inputs, types_of(region.outputs), rule, {lower});
}

Fragment with_loop(const Fragment& main, const Instruction& product, const RowRegion& region) {
  Rewriter rewriter(main);
  const auto is_later = [&](const Instruction& it) { return region.is_later[it.results[0].id]; };
  for (const Instruction& it : main.instructions) {
    if (!is_later(it)) rewriter.keep(it, rewriter.begin(it));
  }
  const Instruction whole{
      .operands = region.inputs, .results = region.outputs, .location = product.location};
  rewriter.replace(whole, as_composite(region, rewriter.begin(whole), product.results[0].size(-1)));
  auto member = region.instructions.begin();
  for (const Instruction& it : main.instructions) {
    if (member != region.instructions.end() && member->results[0].id == it.results[0].id) {
      ++member;
    } else if (is_later(it)) {
      rewriter.keep(it, rewriter.begin(it));
    }
  }
  return rewriter.finish();
}

}  // namespace

bool is_large_product(const Instruction& it, const Target& target) {
  return it.form() == Form::kDot && it.operands[1].rank() == 2 &&
         it.results[0].rank() == it.operands[0].rank() &&
         it.results[0].numel() > it.operands[0].numel() &&
         4 * it.results[0].numel() >= target.large_logits_bytes();
}

bool chunk_one_loss(Module& module, const Target& target) {
  const Propagation propagation(module);
  for (const Instruction& it : module.main.instructions) {
    if (!is_large_product(it, target) || propagation.weight_operand(it) < 0) continue;
    // Split classes would have to be gathered, and are already a kind of chunk.
    const Ints local = propagation.local_shape(it.results[0]);
    if (4 * product(local) < target.large_logits_bytes() || local.back() < it.results[0].size(-1)) {
      continue;
    }
    if (const auto region = RowRegion::around(it, module.main, propagation.graph())) {
      module.main = with_loop(module.main, it, *region);
      return true;
    }
  }
  return false;
}

}  // namespace podling::passes
