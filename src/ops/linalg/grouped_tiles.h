// The portable form of grouped products. A masked product of all rows with each matrix, which is
// what XLA makes of a ragged dot on a GPU, would cost as many times more as there are groups.
//
// One batched product takes each group's even share of the rows. What larger groups have beyond
// that goes through a loop over tiles, which is as long as the groups are uneven.
#pragma once

#include "ops/core/backend.h"

namespace podling::ops {

class GroupedTiles {
 public:
  // For groups of these int32 sizes, among `length` rows.
  GroupedTiles(const Value& sizes, int64_t length, const Backend& backend, Precision precision);

  // As in grouped_product.cc.
  Value product(const Value& rows, const Value& weights, bool is_transposed) const;
  Value outer_product(const Value& a, const Value& b) const;

 private:
  struct Tile {
    Value group, start;
    Value is_first;  // of its group's tiles
    Value is_own;    // [rows, 1]: false for the rows of other groups and tiles
  };

  // [groups, share, columns], with zeros where a group has no more rows.
  Value shares_of(const Value& x) const;
  Values for_each_tile(Values state,
                       const std::function<Values(const Tile&, const Values&)>& body) const;
  Value multiply(const Value& a, const Value& b, const DotDims& dims) const;

  const Backend& backend_;
  Precision precision_;
  int64_t length_, share_, tile_rows_;
  Value sizes_, starts_;
};

}  // namespace podling::ops
