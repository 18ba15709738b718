#include <gtest/gtest.h>

#include "hlo/ir/module.h"
#include "hlo/ir/print.h"
#include "hlo/ops/collective.h"

namespace podling::hlo {
namespace {

const Type kVector{kF32, {3}};

TEST(Builder, DropsWhatTheResultsDoNotNeed) {
  Builder builder;
  const Value unused = builder.parameter(kVector);
  const Value x = builder.parameter(kVector);
  exp(unused);
  std::vector<size_t> used;
  const Fragment fragment = builder.finish({-x}, &used);
  EXPECT_EQ(used, std::vector<size_t>{1});
  EXPECT_EQ(print_instructions(fragment),
            "%1 = \"stablehlo.negate\"(%0) : (tensor<3xf32>) -> (tensor<3xf32>)\n");
}

TEST(Builder, PastingGivesWhatWritingDoes) {
  const auto write = [](const std::function<Value(const Value&)>& body) {
    Builder builder;
    return builder.finish({body(builder.parameter(kVector))});
  };
  const Fragment once = write([](const Value& x) { return x * exp(x); });
  const auto paste = [&](const Value& x) { return Builder::current().paste(once, {x})[0]; };
  const Fragment written = write([](const Value& x) {
    const Value y = x * exp(x);
    return y * exp(y);
  });
  EXPECT_EQ(describe(write([&](const Value& x) { return paste(paste(x)); })), describe(written));
}

TEST(Ops, BroadcastAndRefuseWhatDoesNotFit) {
  Builder builder;
  const Value row = builder.parameter(kVector);
  EXPECT_EQ((row + builder.parameter({kF32, {2, 1}})).shape(), (Ints{2, 3}));
  EXPECT_THROW(row + builder.parameter({kF32, {2}}), Error);
  EXPECT_THROW(row + builder.parameter({kI32, {3}}), Error);
  EXPECT_THROW(reshape(row, {2}), Error);
  EXPECT_THROW(reduce_scatter(row, 0, {.members = {{0, 1}}}, std::plus()), Error);
}

TEST(Module, PrintsAliasesAndShardingsButNoNames) {
  Builder builder;
  Module module{.main = builder.finish({-builder.parameter({kF32, {4}})}), .partitioned = true};
  module.parameters = {{0, module.use(intern({{{2}, {1, 0}, {"user\"text"}}, {{0}}}))}};
  module.result_shardings = {std::nullopt};
  const std::string text = module.print();
  EXPECT_NE(text.find("= <[\"a0\"=2], device_ids=[1, 0]>"), std::string::npos) << text;
  EXPECT_NE(text.find("[{\"a0\"}]>, tf.aliasing_output = 0 : i32}"), std::string::npos) << text;
  EXPECT_EQ(text.find("user"), std::string::npos);
}

TEST(Sharding, PadsWhatItsAxesDoNotDivide) {
  const Mesh mesh{{2, 3, 1}, range(6), {}};
  const ShardingPtr all = intern({mesh, {{0, 1}, {2}}});
  EXPECT_EQ(at_boundary(all, {6, 5}), intern({mesh, {{0, 1}, {}}}));
  EXPECT_EQ(at_boundary(all, {2, 5}), intern({mesh, {{0}, {}}}));
  EXPECT_EQ(at_boundary(all, {1, 5}), nullptr);
  EXPECT_EQ(shard_shape(all, {7, 5}), (Ints{2, 5}));
  EXPECT_EQ(shard_start(all, {12, 5}, 4), (Ints{8, 0}));
  EXPECT_THROW(intern({mesh, {{0}, {0}}}), Error);
}

TEST(Sharding, ExpressesATilingOnAKnownMeshIfItCan) {
  const std::vector<Mesh> meshes = {{{2, 2}, range(4), {"x", "y"}}};
  EXPECT_EQ(express({{4}, {0, 2, 1, 3}}, meshes), intern({meshes[0], {{1, 0}}}));
  EXPECT_EQ(express({{1, 2}, {0, 1, 2, 3}}, meshes), intern({meshes[0], {{}, {0}}}));
  const ShardingPtr other = express({{2}, {0, 3, 1, 2}}, meshes);
  EXPECT_EQ(other->tile_of(3), Ints{0});
  EXPECT_EQ(other->tile_of(2), Ints{1});
  EXPECT_EQ(express({}, meshes), nullptr);
}

}  // namespace
}  // namespace podling::hlo
