#include "hlo/ops/uneven.h"

#include <algorithm>

namespace podling::hlo {

Ints padded_shape(ShardingPtr sharding, const Ints& shape) {
  if (sharding == nullptr) return shape;
  Ints sizes = shard_shape(sharding, shape);
  std::ranges::transform(sizes, sharding->tile_counts(), sizes.begin(), std::multiplies());
  return sizes;
}

Ints shard_extent(ShardingPtr sharding, const Ints& shape, int64_t partition) {
  const Ints start = shard_start(sharding, shape, partition);
  Ints sizes = shard_shape(sharding, shape);
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    sizes[dim] = std::clamp<int64_t>(shape[dim] - start[dim], 0, sizes[dim]);
  }
  return sizes;
}

Sharding even_part(Sharding sharding, const Ints& shape) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    Ints& axes = sharding.axes.at(dim);
    while (shape[dim] % product(pick(sharding.mesh.shape, axes)) != 0) axes.pop_back();
  }
  return sharding;
}

}  // namespace podling::hlo
