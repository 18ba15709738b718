#include "runtime/tiling.h"

#include "runtime/protobuf.h"

namespace podling::runtime {
namespace {

enum Field : uint8_t {
  kType = 1,
  kTileCounts = 3,
  kDevices = 4,
  kElements = 5,
  kLastDimIsReplicated = 6,
  kLastDims = 8,
  kIotaShape = 9,
  kIotaPermutation = 10,
};
enum Kind : uint8_t { kReplicated = 0, kTuple = 2, kTiled = 3 };

// 0, 1, 2... in this shape, transposed and flattened.
hlo::Ints transposed_iota(const hlo::Ints& shape, const hlo::Ints& permutation) {
  hlo::Ints values = {0};
  for (const int64_t dim : permutation) {
    const int64_t stride = hlo::product({shape.begin() + dim + 1, shape.end()});
    hlo::Ints longer;
    for (const int64_t value : values) {
      for (int64_t i = 0; i < shape[dim]; ++i) longer.push_back(value + i * stride);
    }
    values = std::move(longer);
  }
  return values;
}

hlo::Tiling parse_tiling(std::string_view sharding) {
  const int64_t kind = number_in(sharding, kType);
  if (kind == kReplicated) return {};
  hlo::Tiling tiling{numbers_in(sharding, kTileCounts), numbers_in(sharding, kDevices)};
  const size_t extra_dims =
      number_in(sharding, kLastDimIsReplicated) + numbers_in(sharding, kLastDims).size();
  hlo::require(kind == kTiled && extra_dims <= tiling.counts.size(),
               "XLA placed a result in a way that Podling does not know (kind {})", kind);
  tiling.counts.resize(tiling.counts.size() - extra_dims);
  if (tiling.partitions.empty()) {
    tiling.partitions =
        transposed_iota(numbers_in(sharding, kIotaShape), numbers_in(sharding, kIotaPermutation));
  }
  return tiling;
}

}  // namespace

std::vector<std::string_view> element_shardings(std::string_view op_sharding) {
  if (number_in(op_sharding, kType) != kTuple) return {op_sharding};
  return messages_in(op_sharding, kElements);
}

std::vector<hlo::Tiling> parse_tilings(std::string_view op_sharding) {
  std::vector<hlo::Tiling> tilings;
  for (const std::string_view element : element_shardings(op_sharding)) {
    tilings.push_back(parse_tiling(element));
  }
  return tilings;
}

}  // namespace podling::runtime
