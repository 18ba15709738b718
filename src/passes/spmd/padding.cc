#include "passes/spmd/padding.h"

#include <algorithm>

#include "hlo/ops/ops.h"
#include "hlo/ops/uneven.h"
#include "passes/rewriter.h"

namespace podling::passes {

void pad_boundary(Module& module) {
  Fragment& main = module.main;
  const Values parameters = parameters_of(main);
  const auto sharding_of_result = [&](size_t i) {
    return module.result_shardings.at(i).value_or(nullptr);
  };
  bool has_padding = false;
  for (const Value& x : parameters) {
    main.parameters[x.id].shape = padded_shape(module.parameters[x.id].sharding, x.shape());
    has_padding |= main.parameters[x.id] != x.type;
  }
  for (size_t i = 0; i < main.results.size(); ++i) {
    has_padding |= !is_even(sharding_of_result(i), main.results[i].shape);
  }
  if (!has_padding) return;

  Rewriter rewriter(main);
  for (const Value& x : parameters) {
    if (rewriter[x].type == x.type) continue;
    rewriter[x] =
        constrain(slice(rewriter[x], Ints(x.rank()), x.shape()), *module.parameters[x.id].sharding);
  }
  for (const Instruction& it : main.instructions) rewriter.keep(it, rewriter.begin(it));
  Values results = rewriter.results();
  for (size_t i = 0; i < main.results.size(); ++i) {
    Value& x = results[i];
    const ShardingPtr sharding = sharding_of_result(i);
    if (is_even(sharding, x.shape())) continue;
    Ints added = padded_shape(sharding, x.shape());
    std::ranges::transform(added, x.shape(), added.begin(), std::minus());
    x = pad(constrain(x, *sharding), 0, Ints(x.rank()), added);
  }
  main = Builder::current().finish(results);
}

}  // namespace podling::passes
