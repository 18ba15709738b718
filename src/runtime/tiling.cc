#include "runtime/tiling.h"

#include <algorithm>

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
  kNamed = 14,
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

// Of an xla.MeshProto, in row-major order.
hlo::Ints devices_of(std::string_view mesh, const hlo::Ints& shape) {
  if (const auto iota = messages_in(mesh, /*iota_transform*/ 3); !iota.empty()) {
    return transposed_iota(numbers_in(iota[0], /*reshape_dims*/ 1),
                           numbers_in(iota[0], /*transpose_perm*/ 2));
  }
  const hlo::Ints listed = numbers_in(mesh, /*device_ids*/ 2);
  return listed.empty() ? hlo::range(hlo::product(shape)) : listed;
}

// An xla.NamedShardingProto, which libtpu gives. The fields around it then say "replicated".
hlo::Tiling parse_named(std::string_view named) {
  const auto meshes = messages_in(named, /*mesh*/ 2);
  const std::string_view mesh = meshes.empty() ? std::string_view() : meshes[0];
  hlo::Ints shape;
  for (const std::string_view axis : messages_in(mesh, /*axes*/ 1)) {
    shape.push_back(number_in(axis, /*size*/ 2));
  }
  const hlo::Ints devices = devices_of(mesh, shape);
  hlo::require(std::ssize(devices) == hlo::product(shape) &&
                   (!shape.empty() || messages_in(mesh, /*device_ids*/ 2).empty()) &&
                   messages_in(named, /*unreduced_axes*/ 5).empty() &&
                   messages_in(named, /*manual_axes*/ 7).empty(),
               "XLA placed a result in a way that Podling does not know");

  hlo::Tiling tiling;
  hlo::Ints tile_at(devices.size());
  for (const std::string_view dim : messages_in(named, /*dim_shardings*/ 3)) {
    int64_t& count = tiling.counts.emplace_back(1);
    for (const std::string_view ref : messages_in(dim, /*axes*/ 1)) {
      const int64_t axis = number_in(ref, /*mesh_axis_index*/ 1);
      // A part of an axis is its factor `size`, which comes after the factor `outer`.
      const auto part = messages_in(ref, /*sub_axis_info*/ 2);
      const int64_t size = part.empty() ? shape.at(axis) : number_in(part[0], /*size*/ 2);
      const int64_t outer = part.empty() ? 1 : number_in(part[0], /*pre_size*/ 1);
      const int64_t stride = hlo::product({shape.begin() + axis, shape.end()}) / (outer * size);
      for (int64_t at = 0; at < std::ssize(tile_at); ++at) {
        tile_at[at] = tile_at[at] * size + at / stride % size;
      }
      count *= size;
    }
  }
  if (hlo::product(tiling.counts) == 1) return {};
  hlo::Ints order = hlo::range(std::ssize(devices));
  std::ranges::stable_sort(order, {}, [&](int64_t at) { return tile_at[at]; });
  tiling.partitions = hlo::pick(devices, order);
  return tiling;
}

hlo::Tiling parse_tiling(std::string_view sharding) {
  if (const auto named = messages_in(sharding, kNamed); !named.empty())
    return parse_named(named[0]);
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
