#include <algorithm>

#include "hlo/ops.h"

namespace podling::hlo {
namespace {

CombineAll on_tuples(const Combine& combine) {
  return [combine](const Values& a, const Values& b) { return Values{combine(a[0], b[0])}; };
}

Values emit_reduction(std::string_view op, const Values& xs, const Values& initial,
                      const Ints& shape, const std::string& attributes, const CombineAll& combine) {
  Values operands = xs;
  std::vector<Type> results;
  for (size_t i = 0; i < xs.size(); ++i) {
    require(xs[i].shape() == xs[0].shape(), "{}: the operands differ in shape", op);
    operands.push_back(Operand(initial.at(i)).as(xs[i].dtype()));
    results.push_back({xs[i].dtype(), shape});
  }
  return Builder::current().emit(op, operands, results, attributes, {combiner(xs, combine)});
}

Value accumulate(const Value& x, int identity, const Ints& dims, bool keep_dims,
                 const Combine& combine) {
  const Value wide = convert(x, math_dtype(x.dtype()));
  return convert(reduce(wide, scalar(identity, wide.dtype()), dims, keep_dims, combine), x.dtype());
}

}  // namespace

Region combiner(const Values& like, const CombineAll& combine) {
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

Values reduce(const Values& xs, const Values& initial, const Ints& dims,
              const CombineAll& combine) {
  if (dims.empty()) return xs;
  const Ints kept = other_dims(xs.at(0).rank(), dims);
  require(kept.size() + dims.size() == xs[0].shape().size(), "cannot reduce {} over {}",
          to_string(xs[0].shape()), to_string(dims));
  return emit_reduction("stablehlo.reduce", xs, initial, pick(xs[0].shape(), kept),
                        "dimensions = " + array_attribute(other_dims(xs[0].rank(), kept)), combine);
}

Value reduce(const Value& x, const Value& initial, const Ints& dims, bool keep_dims,
             const Combine& combine) {
  Value result = reduce(Values{x}, {initial}, dims, on_tuples(combine))[0];
  if (!keep_dims) return result;
  Ints shape = x.shape();
  for (const int64_t dim : dims) shape[dim] = 1;
  return reshape(result, shape);
}

Value sum(const Value& x, const Ints& dims, bool keep_dims) {
  return accumulate(x, 0, dims, keep_dims, std::plus<>());
}

Value mean(const Value& x, const Ints& dims, bool keep_dims) {
  const Value total = sum(convert(x, math_dtype(x.dtype())), dims, keep_dims);
  return convert(total / product(pick(x.shape(), dims)), x.dtype());
}

Value prod(const Value& x, const Ints& dims, bool keep_dims) {
  return accumulate(x, 1, dims, keep_dims, std::multiplies<>());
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
  std::string pairs;
  for (size_t i = 0; i < sizes.size(); ++i) {
    pairs += (i > 0 ? ", " : "") + to_string(Ints{w.low[i], w.high[i]});
  }
  return format("padding = dense<[{}]> : tensor<{}x2xi64>", pairs, sizes.size());
}

Values reduce_window(const Values& xs, const Values& initial, const Window& window,
                     const CombineAll& combine) {
  const Window w = window.completed();
  const std::string attributes = format(
      "window_dimensions = {}, window_strides = {}, base_dilations = {}, window_dilations = {}, {}",
      array_attribute(w.sizes), array_attribute(w.strides), array_attribute(w.base_dilation),
      array_attribute(w.dilation), w.padding_attribute());
  return emit_reduction("stablehlo.reduce_window", xs, initial, w.positions(xs.at(0).shape()),
                        attributes, combine);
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
