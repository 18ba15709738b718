// Splits that do not divide. All shards have one size, as in XLA, so the last end in padding.
#pragma once

#include "hlo/ops/sharding.h"

namespace podling::hlo {

// That of all shards together.
Ints padded_shape(ShardingPtr sharding, const Ints& shape);
inline bool is_even(ShardingPtr sharding, const Ints& shape) {
  return padded_shape(sharding, shape) == shape;
}
// That of a partition's shard without its padding. It may be empty.
Ints shard_extent(ShardingPtr sharding, const Ints& shape, int64_t partition);
// Each dimension keeps its axes up to the first that does not divide it.
Sharding even_part(Sharding sharding, const Ints& shape);

}  // namespace podling::hlo
