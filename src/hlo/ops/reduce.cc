#include <algorithm>

#include "hlo/ir/text.h"
#include "hlo/ops/ops.h"

namespace podling::hlo {
namespace {

CombineAll on_tuples(const Combine& combine) {
  return [combine](const Values& a, const Values& b) { return Values{combine(a[0], b[0])}; };
}

Region tuple_combiner(const Values& like, const CombineAll& combine) {
  Region region;
  for (size_t i = 0; i < 2 * like.size(); ++i) {
    region.parameters.push_back({like[i % like.size()].dtype(), {}});
  }
  region.body = [combine](const Values& both) {
    const auto middle = both.begin() + std::ssize(both) / 2;
    return combine({both.begin(), middle}, {middle, both.end()});
  };
  return region;
}

Values emit_reduction(Operation operation, const Values& xs, const Values& initial,
                      const Ints& shape, const CombineAll& combine) {
  Values operands = xs;
  std::vector<Type> results;
  for (size_t i = 0; i < xs.size(); ++i) {
    require(xs[i].shape() == xs[0].shape(), "{}: the operands differ in shape", operation.name);
    operands.push_back(Operand(initial.at(i)).as(xs[i].dtype()));
    results.push_back({xs[i].dtype(), shape});
  }
  return Builder::current().emit(std::move(operation), operands, results,
                                 {tuple_combiner(xs, combine)});
}

// Of `count` arrays like x, which their initial values follow.
Operation reduction(Form form, const Value& x, size_t count, const Ints& dims) {
  const Ints kept = other_dims(x.rank(), dims);
  require(kept.size() + dims.size() == x.shape().size(), "cannot reduce {} over {}",
          to_string(x.shape()), to_string(dims));
  Rule rule{std::vector(count, all_dims(x)), std::vector(count, kept)};
  rule.operands.resize(2 * count);
  return {"stablehlo.reduce", "dimensions = " + array_attribute(other_dims(x.rank(), kept)), form,
          rule};
}

Ints reduced_shape(const Value& x, const Ints& dims, bool keep_dims = false) {
  if (!keep_dims) return pick(x.shape(), other_dims(x.rank(), dims));
  Ints shape = x.shape();
  for (const int64_t dim : dims) shape.at(dim) = 1;
  return shape;
}

}  // namespace

Region combiner(const Value& like, const Combine& combine) {
  return tuple_combiner({like}, on_tuples(combine));
}

Values reduce(const Values& xs, const Values& initial, const Ints& dims,
              const CombineAll& combine) {
  if (dims.empty()) return xs;
  return emit_reduction(reduction(Form::kReduce, xs.at(0), xs.size(), dims), xs, initial,
                        reduced_shape(xs.at(0), dims), combine);
}

Values reduce_like(const Instruction& original, const Values& operands, const Ints& dims) {
  std::vector<Type> results = types_of(original.results);
  for (Type& type : results) type.shape = reduced_shape(operands[0], dims);
  Instruction changed = original;
  changed.operation = std::make_shared<const Operation>(
      reduction(original.form(), operands[0], results.size(), dims));
  return Builder::current().copy(changed, operands, results);
}

Value reduce(const Value& x, const Value& initial, const Ints& dims, bool keep_dims,
             const Combine& combine) {
  const Value result = reduce(Values{x}, {initial}, dims, on_tuples(combine))[0];
  return reshape(result, reduced_shape(x, dims, keep_dims));
}

Value narrow_sum(const Value& x, const Ints& dims) {
  if (dims.empty()) return x;
  return emit_reduction(reduction(Form::kSum, x, 1, dims), {x}, {scalar(0, x.dtype())},
                        reduced_shape(x, dims), on_tuples(std::plus<>()))[0];
}

Value sum(const Value& x, const Ints& dims, bool keep_dims) {
  const Value total = narrow_sum(convert(x, math_dtype(x.dtype())), dims);
  return convert(reshape(total, reduced_shape(x, dims, keep_dims)), x.dtype());
}

Value mean(const Value& x, const Ints& dims, bool keep_dims) {
  const Value total = sum(convert(x, math_dtype(x.dtype())), dims, keep_dims);
  return convert(total / product(pick(x.shape(), dims)), x.dtype());
}

Value prod(const Value& x, const Ints& dims, bool keep_dims) {
  const Value wide = convert(x, math_dtype(x.dtype()));
  return convert(reduce(wide, scalar(1, wide.dtype()), dims, keep_dims, std::multiplies<>()),
                 x.dtype());
}

Value max(const Value& x, const Ints& dims, bool keep_dims) {
  return reduce(x, lowest(x.dtype()), dims, keep_dims, maximum);
}

Value min(const Value& x, const Ints& dims, bool keep_dims) {
  return reduce(x, highest(x.dtype()), dims, keep_dims, minimum);
}

Window Window::completed() const {
  const auto fill = [&](const Ints& list, int64_t neutral) {
    require(list.empty() || list.size() == sizes.size(), "a window's lists differ in length");
    return list.empty() ? Ints(sizes.size(), neutral) : list;
  };
  return {sizes,         fill(strides, 1),  fill(low, 0),
          fill(high, 0), fill(dilation, 1), fill(base_dilation, 1)};
}

Ints Window::positions(const Ints& input) const {
  require(input.size() == sizes.size(), "a window of {} does not suit {}", to_string(sizes),
          to_string(input));
  const Window w = completed();
  Ints result;
  for (size_t i = 0; i < input.size(); ++i) {
    require(std::min({sizes[i], w.strides[i], w.dilation[i], w.base_dilation[i]}) > 0,
            "a window's sizes, strides and dilations must be positive");
    const int64_t dilated = input[i] == 0 ? 0 : (input[i] - 1) * w.base_dilation[i] + 1;
    const int64_t room = w.low[i] + dilated + w.high[i] - ((sizes[i] - 1) * w.dilation[i] + 1);
    result.push_back(room < 0 ? 0 : room / w.strides[i] + 1);
  }
  return result;
}

std::string Window::padding_attribute() const {
  const Window w = completed();
  const std::string pairs = join(range(std::ssize(sizes)),
                                 [&](int64_t i) { return to_string(Ints{w.low[i], w.high[i]}); });
  return format("padding = dense<[{}]> : tensor<{}x2xi64>", pairs, sizes.size());
}

Values reduce_window(const Values& xs, const Values& initial, const Window& window,
                     const CombineAll& combine) {
  const Window w = window.completed();
  const std::string attributes = format(
      "window_dimensions = {}, window_strides = {}, base_dilations = {}, window_dilations = {}, {}",
      array_attribute(w.sizes), array_attribute(w.strides), array_attribute(w.base_dilation),
      array_attribute(w.dilation), w.padding_attribute());
  return emit_reduction({"stablehlo.reduce_window", attributes, Form::kPadded}, xs, initial,
                        w.positions(xs.at(0).shape()), combine);
}

Value reduce_window(const Value& x, const Value& initial, const Window& window,
                    const Combine& combine) {
  return reduce_window(Values{x}, {initial}, window, on_tuples(combine))[0];
}

Value scan(const Value& x, const Value& initial, int64_t dim, const Combine& combine) {
  if (x.numel() <= 1) return x;
  // XLA recognises this window and rewrites it into a tree of partial results.
  Window window{.sizes = Ints(x.rank(), 1), .low = Ints(x.rank(), 0)};
  window.sizes.at(dim) = x.size(dim);
  window.low[dim] = x.size(dim) - 1;
  return reduce_window(x, initial, window, combine);
}

}  // namespace podling::hlo
