#include "hlo/ops/sharding.h"

#include <algorithm>
#include <mutex>
#include <ranges>
#include <set>

#include "hlo/ir/text.h"
#include "hlo/ops/uneven.h"

namespace podling::hlo {
namespace {

Ints unravel(int64_t position, const Ints& shape) {
  Ints coordinates(shape.size());
  for (size_t i = shape.size(); i > 0; --i) {
    coordinates[i - 1] = position % shape[i - 1];
    position /= shape[i - 1];
  }
  return coordinates;
}

// The same in every process, so that their programs are.
std::string symbol(const Mesh& mesh) {
  const size_t order = std::hash<std::string>()(to_string(mesh.shape) + to_string(mesh.partitions));
  return format("@mesh_{:x}", order);
}

std::optional<Sharding> express_on(const Mesh& mesh, const std::vector<Ints>& tiles) {
  if (mesh.partitions.size() != tiles.size()) return std::nullopt;
  // One step along an axis that splits a dimension moves by the size of the axes inside it.
  Sharding sharding{mesh, std::vector<Ints>(tiles[0].size())};
  Ints moves(mesh.shape.size());
  int64_t stride = product(mesh.shape);
  for (int64_t axis = 0; axis < std::ssize(mesh.shape); ++axis) {
    stride /= mesh.shape[axis];
    if (mesh.shape[axis] == 1) continue;
    const Ints& next = tiles[mesh.partitions[stride]];
    const auto moved = std::ranges::find_if(next, [](int64_t tile) { return tile != 0; });
    if (moved == next.end()) continue;
    moves[axis] = *moved;
    sharding.axes[moved - next.begin()].push_back(axis);
  }
  for (Ints& axes : sharding.axes) {
    std::ranges::sort(axes, std::greater(), [&](int64_t axis) { return moves[axis]; });
  }
  for (int64_t partition = 0; partition < std::ssize(tiles); ++partition) {
    if (sharding.tile_of(partition) != tiles[partition]) return std::nullopt;
  }
  return sharding;
}

std::string print_axes(const Ints& axes) {
  return join(axes, [](int64_t axis) { return format("\"a{}\"", axis); });
}

std::string print(const Sharding& sharding, const Ints& open = {}) {
  const Ints dims = range(std::ssize(sharding.axes));
  return format("<{}, [{}]>", symbol(sharding.mesh), join(dims, [&](int64_t dim) {
                  const Ints& axes = sharding.axes[dim];
                  const bool is_open = std::ranges::count(open, dim) > 0;
                  return "{" + print_axes(axes) + (!is_open ? "}" : axes.empty() ? "?}" : ", ?}");
                }));
}

Sharding replicated(const Sharding& like) {
  return {like.mesh, std::vector<Ints>(like.axes.size())};
}

Values manual(Operation operation, const Values& operands, const std::vector<Sharding>& in,
              const std::vector<Sharding>& out, const std::function<Values(const Values&)>& body) {
  std::vector<Type> types = types_of(operands);
  for (size_t i = 0; i < types.size(); ++i) types[i].shape = shard_shape(&in.at(i), types[i].shape);
  const Fragment local = write_fragment(types, body);
  const auto print_all = [](const std::vector<Sharding>& all) {
    return format("#sdy.sharding_per_value<[{}]>",
                  join(all, [](const Sharding& it) { return print(it); }));
  };
  operation.name = "sdy.manual_computation";
  operation.attributes =
      format("in_shardings = {}, out_shardings = {}, manual_axes = #sdy<manual_axes{{{}}}>",
             print_all(in), print_all(out), print_axes(range(std::ssize(out.at(0).mesh.shape))));
  std::vector<Type> results;
  for (const Sharding& sharding : out) {
    Ints& shape = results.emplace_back(local.results.at(results.size())).shape;
    const Ints counts = sharding.tile_counts();
    for (size_t dim = 0; dim < counts.size(); ++dim) shape.at(dim) *= counts[dim];
  }
  const auto paste = [&](const Values& parts) { return Builder::current().paste(local, parts); };
  return Builder::current().emit(std::move(operation), operands, results,
                                 {{types, paste, "sdy.return"}});
}

}  // namespace

Ints Sharding::tile_counts() const {
  Ints counts;
  for (const Ints& splitting : axes) counts.push_back(product(pick(mesh.shape, splitting)));
  return counts;
}

Ints Sharding::tile_of(int64_t partition) const {
  const Ints coordinates =
      unravel(std::ranges::find(mesh.partitions, partition) - mesh.partitions.begin(), mesh.shape);
  Ints tile;
  for (const Ints& splitting : axes) {
    int64_t& index = tile.emplace_back();
    for (const int64_t axis : splitting) index = index * mesh.shape[axis] + coordinates[axis];
  }
  return tile;
}

ShardingPtr intern(Sharding sharding) {
  const Mesh& mesh = sharding.mesh;
  Ints sorted = mesh.partitions;
  std::ranges::sort(sorted);
  require(sorted == range(product(mesh.shape)), "a mesh must hold each partition once");
  std::set<int64_t> used;
  for (const int64_t axis : sharding.axes | std::views::join) {
    require(axis >= 0 && axis < std::ssize(mesh.shape) && used.insert(axis).second,
            "the mesh axis {} is out of range or used twice", axis);
  }
  static auto* mutex = new std::mutex();
  static auto* known = new std::set<Sharding>();
  const std::scoped_lock lock(*mutex);
  return &*known->insert(std::move(sharding)).first;
}

ShardingPtr at_boundary(ShardingPtr sharding, const Ints& shape) {
  if (sharding == nullptr) return nullptr;
  std::vector<Ints> axes(shape.size());
  bool splits = false;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    int64_t size = shape[dim];
    for (const int64_t axis : sharding->axes.at(dim)) {
      const int64_t count = sharding->mesh.shape[axis];
      if (count == 1 || size == 1) continue;
      size = (size + count - 1) / count;
      axes[dim].push_back(axis);
      splits = true;
    }
  }
  if (!splits) return nullptr;
  return axes == sharding->axes ? sharding : intern({sharding->mesh, axes});
}

Ints shard_shape(ShardingPtr sharding, const Ints& shape) {
  if (sharding == nullptr) return shape;
  Ints sizes = sharding->tile_counts();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    sizes[dim] = (shape.at(dim) + sizes[dim] - 1) / sizes[dim];
  }
  return sizes;
}

Ints shard_start(ShardingPtr sharding, const Ints& shape, int64_t partition) {
  if (sharding == nullptr) return Ints(shape.size());
  const Ints sizes = shard_shape(sharding, shape);
  Ints start = sharding->tile_of(partition);
  for (size_t dim = 0; dim < start.size(); ++dim) start[dim] *= sizes[dim];
  return start;
}

ShardingPtr express(const Tiling& tiling, std::span<const Mesh> meshes) {
  const int64_t tile_count = product(tiling.counts);
  if (tiling.partitions.empty() || tile_count == 1) return nullptr;
  const int64_t holders = std::ssize(tiling.partitions) / tile_count;
  std::vector<Ints> tiles(tiling.partitions.size());
  for (int64_t i = 0; i < std::ssize(tiles); ++i) {
    tiles.at(tiling.partitions[i]) = unravel(i / holders, tiling.counts);
  }
  for (const Mesh& mesh : meshes) {
    if (auto sharding = express_on(mesh, tiles)) return intern(std::move(*sharding));
  }
  Sharding own{{concat(tiling.counts, {holders}), tiling.partitions, {}}, {}};
  for (int64_t dim = 0; dim < std::ssize(tiling.counts); ++dim) {
    own.axes.push_back(tiling.counts[dim] == 1 ? Ints{} : Ints{dim});
  }
  return intern(std::move(own));
}

Value constrain(const Value& x, const Sharding& sharding, const Ints& open) {
  require(std::ssize(sharding.axes) == x.rank(), "a sharding of rank {} does not fit {}",
          sharding.axes.size(), to_string(x.shape()));
  return emit({"sdy.sharding_constraint",
               "sharding = #sdy.sharding" + print(sharding, open),
               Form::kConstraint,
               {},
               intern(sharding)},
              {x}, x.type);
}

Values manual_computation(const Values& operands, const std::vector<Sharding>& in,
                          const std::vector<Sharding>& out,
                          const std::function<Values(const Values&)>& body) {
  return manual({}, operands, in, out, body);
}

Value to_local(const Value& x, const Sharding& sharding) {
  require(std::ssize(sharding.axes) == x.rank() && is_even(&sharding, x.shape()),
          "the mesh does not divide the shape {} evenly", to_string(x.shape()));
  return manual({.form = Form::kToLocal, .detail = intern(sharding)}, {x}, {sharding},
                {replicated(sharding)}, std::identity())[0];
}

Value to_global(const Value& x, const Sharding& sharding) {
  require(std::ssize(sharding.axes) == x.rank(), "a sharding of rank {} does not fit {}",
          sharding.axes.size(), to_string(x.shape()));
  return manual({.form = Form::kToGlobal, .detail = intern(sharding)}, {x}, {replicated(sharding)},
                {sharding}, std::identity())[0];
}

std::string mesh_declaration(const Mesh& mesh) {
  const std::string axes = join(range(std::ssize(mesh.shape)), [&](int64_t axis) {
    return format("\"a{}\"={}", axis, mesh.shape[axis]);
  });
  // Shardy refuses a list of devices that only repeats the default order.
  const bool in_order = std::ranges::is_sorted(mesh.partitions);
  return format("sdy.mesh {} = <[{}]{}>\n", symbol(mesh), axes,
                in_order ? "" : ", device_ids=" + to_string(mesh.partitions));
}

std::string sharding_attribute(ShardingPtr sharding, size_t rank) {
  return "#sdy.sharding" +
         print(sharding != nullptr ? *sharding : Sharding{{}, std::vector<Ints>(rank)});
}

}  // namespace podling::hlo
