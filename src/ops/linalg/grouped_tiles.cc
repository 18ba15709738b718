#include "ops/linalg/grouped_tiles.h"

#include <algorithm>
#include <bit>

#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

// With fewer rows for each group, as in decoding, many have none, and their matrices stay unread.
constexpr int64_t kSmallestShare = 32;
// A tile reads a whole matrix, which takes as long as multiplying about this many rows by it.
constexpr int64_t kLargestTile = 256;

Value element(const Value& x, const Value& index) {
  return reshape(dynamic_slice(x, {index}, {1}), {});
}

}  // namespace

GroupedTiles::GroupedTiles(const Value& sizes, int64_t length, const Backend& backend,
                           Precision precision)
    : backend_(backend),
      precision_(precision),
      length_(length),
      sizes_(sizes),
      starts_(running_sum(sizes) - sizes) {
  const int64_t even = (length + sizes.numel() - 1) / sizes.numel();
  share_ = even >= kSmallestShare ? even : 0;
  const auto rounded = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(even)));
  tile_rows_ = std::min(length, std::clamp<int64_t>(rounded, 8, kLargestTile));
}

Value GroupedTiles::product(const Value& rows, const Value& weights, bool is_transposed) const {
  const int64_t inner = is_transposed ? 2 : 1;
  Value result = full({length_, weights.size(3 - inner)}, 0, rows.dtype());
  if (share_ > 0) {
    const Value shares = multiply(shares_of(rows), weights, {{2}, {inner}, {0}, {0}});
    const Value group = minimum(segment_of_each(starts_ + sizes_, length_), sizes_.numel() - 1);
    const Value place = iota({length_}, 0, kI32) - gather(starts_, {0}, {group});
    const Value is_done = place < minimum(gather(sizes_, {0}, {group}), share_);
    const Value flat = reshape(shares, {sizes_.numel() * share_, result.size(1)});
    result = select(unsqueeze(is_done, 1), gather(flat, {0}, {group * share_ + place}), 0);
  }
  return for_each_tile({result}, [&](const Tile& tile, const Values& now) {
    const Value part =
        multiply(dynamic_slice_in_dim(rows, 0, tile.start, tile_rows_),
                 squeeze(dynamic_slice_in_dim(weights, 0, tile.group, 1), 0), {{1}, {inner - 1}});
    const Value before = dynamic_slice_in_dim(now[0], 0, tile.start, tile_rows_);
    return Values{update_slice_in_dim(now[0], 0, tile.start, select(tile.is_own, part, before))};
  })[0];
}

Value GroupedTiles::outer_product(const Value& a, const Value& b) const {
  const DType math = math_dtype(a.dtype());
  const Value totals = share_ > 0 ? multiply(shares_of(a), shares_of(b), {{1}, {1}, {0}, {0}})
                                  : full({sizes_.numel(), a.size(1), b.size(1)}, 0, a.dtype());
  // A group's tiles are added up without rounding, in the second part of the state.
  const Values initial = {totals, full({1, a.size(1), b.size(1)}, 0, math)};
  return for_each_tile(initial, [&](const Tile& tile, const Values& now) {
    // On both sides, since another group's rows may hold infinities.
    const auto own = [&](const Value& x) {
      return convert(select(tile.is_own, dynamic_slice_in_dim(x, 0, tile.start, tile_rows_), 0),
                     math);
    };
    const Value shared = convert(dynamic_slice_in_dim(now[0], 0, tile.group, 1), math);
    const Value total =
        select(tile.is_first, shared, now[1]) + dot(own(a), own(b), {{0}, {0}}, precision_);
    return Values{update_slice_in_dim(now[0], 0, tile.group, convert(total, a.dtype())), total};
  })[0];
}

Value GroupedTiles::shares_of(const Value& x) const {
  const Value place = iota({sizes_.numel(), share_}, 1, kI32);
  return select(unsqueeze(place < unsqueeze(sizes_, 1), 2),
                gather(x, {0}, {unsqueeze(starts_, 1) + place}), 0);
}

Values GroupedTiles::for_each_tile(
    Values state, const std::function<Values(const Tile&, const Values&)>& body) const {
  const Value counts = (maximum(sizes_ - share_, 0) + (tile_rows_ - 1)) / tile_rows_;
  const Value ends = running_sum(counts);
  // Offsets that fail their check must not make it endless.
  const Value count = minimum(sum(counts, {0}), length_);
  return counted_loop(count, std::move(state), [&](const Value& step, const Values& now) {
    const Value group = sum(convert(ends <= step, kI32), {0});
    const Value earlier = step - element(ends - counts, group);
    const Value first = element(starts_, group) + share_ + earlier * tile_rows_;
    const Value start = minimum(first, length_ - tile_rows_);
    const Value row = iota({tile_rows_, 1}, 0, kI32) + start;
    const Value is_own = (row >= first) & (row < element(starts_ + sizes_, group));
    return body({group, start, earlier == 0, is_own}, now);
  });
}

Value GroupedTiles::multiply(const Value& a, const Value& b, const DotDims& dims) const {
  const auto operand = [&](const Value& x) { return backend_.product_operand(widened(x)); };
  return convert(dot(operand(a), operand(b), dims, precision_), a.dtype());
}

}  // namespace podling::ops
