// A whole program, as the compiler takes it.
#pragma once

#include <set>

#include "hlo/ir/signature.h"
#include "hlo/ops/sharding.h"

namespace podling::hlo {

struct Module {
  struct Parameter {
    int32_t alias = -1;  // the result that may reuse its memory
    ShardingPtr sharding = nullptr;
    bool on_host = false;
  };

  Fragment main;
  std::vector<Parameter> parameters;
  std::set<size_t> results_on_host;
  bool has_status = false;

  // The rest is for a program that is split over partitions.
  bool partitioned = false;
  // Without one, the compiler chooses.
  std::vector<std::optional<ShardingPtr>> result_shardings;
  std::vector<Mesh> meshes;

  // Adds its mesh to `meshes`.
  ShardingPtr use(ShardingPtr sharding);
  Signature signature() const;
  std::string print() const;
};

}  // namespace podling::hlo
