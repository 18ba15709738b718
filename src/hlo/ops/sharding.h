// How a tensor is split over the devices of an SPMD program, which are called partitions.
#pragma once

#include <compare>
#include <span>

#include "hlo/ir/builder.h"

namespace podling::hlo {

struct Mesh {
  Ints shape;
  Ints partitions;  // row-major
  // For reports only: users' text never reaches a program.
  std::vector<std::string> names;

  auto operator<=>(const Mesh&) const = default;
};

struct Sharding {
  Mesh mesh;
  // For each dimension of the tensor, the mesh axes that split it, outermost first.
  std::vector<Ints> axes;

  Ints tile_counts() const;
  // Which tile of each dimension the partition holds.
  Ints tile_of(int64_t partition) const;

  auto operator<=>(const Sharding&) const = default;
};

// Equal shardings have one address, for the life of the process. Null means replicated.
using ShardingPtr = const Sharding*;
ShardingPtr intern(Sharding sharding);

// How a tensor of this shape is stored between programs: without the axes that shrink no shard.
ShardingPtr at_boundary(ShardingPtr sharding, const Ints& shape);
// Both count the padding of an uneven split; see uneven.h.
Ints shard_shape(ShardingPtr sharding, const Ints& shape);
Ints shard_start(ShardingPtr sharding, const Ints& shape, int64_t partition);

// A sharding as the compiler reports it. With no partitions, the tensor is replicated.
struct Tiling {
  Ints counts;
  // Row-major by tile; the holders of one tile are adjacent.
  Ints partitions;
};
// In terms of the first of `meshes` that can express it, or else of a mesh of its own.
ShardingPtr express(const Tiling& tiling, std::span<const Mesh> meshes);

// The compiler may split the `open` dimensions further.
Value constrain(const Value& x, const Sharding& sharding, const Ints& open = {});

// Has each partition apply `body` to its own part of the operands. Every mesh axis is manual.
Values manual_computation(const Values& operands, const std::vector<Sharding>& in,
                          const std::vector<Sharding>& out,
                          const std::function<Values(const Values&)>& body);
// Each partition's own part, which from here on counts as replicated; and the inverse.
Value to_local(const Value& x, const Sharding& sharding);
Value to_global(const Value& x, const Sharding& sharding);

// The declaration of the mesh, and the attribute that refers to it. Replication needs Mesh{}.
std::string mesh_declaration(const Mesh& mesh);
std::string sharding_attribute(ShardingPtr sharding, size_t rank);

}  // namespace podling::hlo
