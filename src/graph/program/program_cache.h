#pragma once

#include "graph/cache.h"
#include "graph/program/program.h"

namespace podling::graph {

class Offsets;

// The loaded programs of one device. All devices share the process, so where that runs short, those
// that any device has not used for longest are unloaded.
class ProgramCache {
 public:
  ProgramCache();
  // Null too while the sharding of an input is unknown.
  ProgramPtr find(const Step& step);
  void insert(const Step& step, std::shared_ptr<const Offsets> offsets, ProgramPtr program);

  struct Loaded;

 private:
  struct Variant {
    std::shared_ptr<const Offsets> offsets;
    std::weak_ptr<Loaded> loaded;
  };

  Cache<std::vector<int32_t>, std::vector<Variant>> variants_;
};

}  // namespace podling::graph
