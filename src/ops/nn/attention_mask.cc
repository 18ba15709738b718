#include "ops/nn/attention_mask.h"

#include <array>

#include "hlo/ir/affine.h"

namespace podling::ops {

using namespace hlo;  // NOLINT(google-build-using-namespace)

namespace {

enum ScoreDim : uint8_t { kBatch, kHead, kRow, kKey };

constexpr std::array kParts = {&AttentionMask::query_segments, &AttentionMask::key_segments,
                               &AttentionMask::dense, &AttentionMask::rows, &AttentionMask::bias};

void add_condition(std::optional<Value>& all, const Value& condition) {
  all = all ? *all & condition : condition;
}

bool is_constant(const Embedded& x, int64_t value) {
  const Instruction* instruction = Builder::current().definition(x.source().value);
  const auto* constant = instruction != nullptr ? instruction->detail<int64_t>() : nullptr;
  return constant != nullptr && *constant == value;
}

// The conditions that a mask is the conjunction of.
void collect_terms(const Embedded& given, std::vector<Embedded>& terms) {
  const Embedded x = given.source();
  auto operands = x.operands_of(Primitive::kAnd);
  if (const auto choice = x.operands_of(Primitive::kSelect);
      choice && is_constant((*choice)[2], 0)) {
    operands = {(*choice)[0], (*choice)[1]};  // as tril writes it
  }
  if (!operands) return terms.push_back(x);
  for (const Embedded& operand : *operands) collect_terms(operand, terms);
}

// The term says: sign * (key - row) <= bound.
struct Diagonal {
  int64_t sign, bound;
};

std::optional<Diagonal> as_diagonal(const Embedded& term) {
  using enum Primitive;
  for (const Primitive order : {kLess, kLessEqual, kGreater, kGreaterEqual}) {
    const auto sides = term.operands_of(order);
    if (!sides) continue;
    const size_t smaller = order == kLess || order == kLessEqual ? 0 : 1;
    const auto low = affine_form((*sides)[smaller], 4);
    const auto high = affine_form((*sides)[1 - smaller], 4);
    if (!low || !high) break;
    Ints slopes = low->slopes;
    for (size_t dim = 0; dim < slopes.size(); ++dim) slopes[dim] -= high->slopes[dim];
    const int64_t sign = slopes[kKey];
    if (std::abs(sign) != 1 || slopes != Ints{0, 0, -sign, sign}) break;
    return Diagonal{sign,
                    high->offset - low->offset - (order == kLess || order == kGreater ? 1 : 0)};
  }
  return std::nullopt;
}

// The ids of the queries and of the keys, if the term compares those.
std::optional<Values> as_segments(const Embedded& term, const Ints& scores) {
  const auto sides = term.operands_of(Primitive::kEqual);
  if (!sides || term.varies_along(kHead) || !is_integer((*sides)[0].value.dtype())) {
    return std::nullopt;
  }
  for (const size_t query : {0, 1}) {
    const Embedded rows = (*sides)[query].source();
    const Embedded keys = (*sides)[1 - query].source();
    if (rows.varies_along(kKey) || keys.varies_along(kRow)) continue;
    // Each id becomes the position of the first key that has it, which fits in an int32.
    const Value key_ids = keys.along({kBatch, kKey}, {scores[kBatch], scores[kKey]});
    const auto renumbered = [&](const Value& ids) {
      const Value equal = unsqueeze(ids, 2) == unsqueeze(key_ids, 1);
      return min(select(equal, iota(equal.shape(), 2, kI32), scores[kKey]), {2});
    };
    return Values{renumbered(rows.along({kBatch, kRow}, {scores[kBatch], scores[kRow]})),
                  renumbered(key_ids)};
  }
  return std::nullopt;
}

// Of rank 4, and of size 1 wherever it does not vary.
Value compact(const Embedded& term, const Ints& scores) {
  Embedded own = term;
  Ints shape = scores;
  for (int64_t& dim : own.dims) {
    if (dim != Embedded::kNowhere && !term.varies_along(dim)) dim = Embedded::kNowhere;
  }
  for (const int64_t dim : other_dims(4, own.dims)) shape[dim] = 1;
  return own.along(range(4), shape);
}

}  // namespace

AttentionMask AttentionMask::of(const std::optional<Value>& given, bool is_causal,
                                const Ints& scores) {
  AttentionMask mask{.is_causal = is_causal};
  if (!given) return mask;
  if (given->dtype() != kBool) {
    mask.bias = given;
    return mask;
  }
  std::vector<Embedded> terms;
  collect_terms(Embedded::whole(*given), terms);
  for (const Embedded& term : terms) {
    const auto diagonal = as_diagonal(term);
    mask.is_causal |= diagonal && diagonal->sign == 1 && diagonal->bound == 0;
  }
  std::optional<Value> kept_keys;
  for (const Embedded& term : terms) {
    const auto diagonal = mask.is_causal ? as_diagonal(term) : std::nullopt;
    if (diagonal && diagonal->bound >= 0 && diagonal->sign == 1) continue;
    // With more rows than keys, a window would leave some rows empty.
    if (diagonal && diagonal->bound >= 0 && scores[kRow] <= scores[kKey]) {
      mask.window = std::min(mask.window > 0 ? mask.window : INT64_MAX, diagonal->bound + 1);
    } else if (!term.varies_along(kKey)) {
      add_condition(mask.rows, compact(term, scores));
    } else if (!term.varies_along(kRow) && !term.varies_along(kHead)) {
      add_condition(kept_keys, term.along({kBatch, kKey}, {scores[kBatch], scores[kKey]}));
    } else if (const auto ids = mask.key_segments ? std::nullopt : as_segments(term, scores)) {
      mask.query_segments = (*ids)[0];
      mask.key_segments = (*ids)[1];
    } else {
      add_condition(mask.dense, compact(term, scores));
    }
  }
  if (mask.window >= scores[kRow]) mask.window = 0;
  if (kept_keys) {
    const Value zero = scalar(0, kI32);
    mask.key_segments = select(*kept_keys, mask.key_segments.value_or(zero), -1);
    mask.query_segments =
        broadcast(mask.query_segments.value_or(zero), {scores[kBatch], scores[kRow]});
  }
  return mask;
}

std::optional<Value> AttentionMask::allowed(const Value& first, int64_t count, int64_t keys) const {
  std::optional<Value> all;
  if (is_causal) {
    const Ints shape = {1, 1, count, keys};
    const Value distance = iota(shape, kRow, kI32) + first - iota(shape, kKey, kI32);
    all = window > 0 ? (distance >= 0) & (distance < window) : distance >= 0;
  }
  const auto block = [&](const Value& x) { return block_of_mask(x, first, count, keys); };
  if (query_segments) {
    const int64_t batch = query_segments->size(0);
    add_condition(all, block(reshape(*query_segments, {batch, 1, query_segments->size(1), 1})) ==
                           block(reshape(*key_segments, {batch, 1, 1, key_segments->size(1)})));
  }
  if (dense) add_condition(all, block(*dense));
  if (rows) add_condition(all, block(*rows));
  return all;
}

void AttentionMask::list(Values& values, std::vector<Ints>& factors) const {
  for (const auto part : kParts) {
    const std::optional<Value>& x = this->*part;
    if (!x) continue;
    values.push_back(*x);
    Ints& own = factors.emplace_back(x->rank(), Rule::kWhole);
    if (x->size(kBatch) > 1) own[kBatch] = kBatch;
    if (x->rank() == 4 && x->size(kHead) > 1) own[kHead] = kHead;
  }
}

AttentionMask AttentionMask::with(Values::const_iterator values) const {
  AttentionMask mask = *this;
  for (const auto part : kParts) {
    if (this->*part) mask.*part = *values++;
  }
  return mask;
}

Value block_of_mask(const Value& mask, const Value& first, int64_t count, int64_t keys) {
  const bool is_whole = mask.size(kRow) == 1 || mask.size(kRow) == count;
  const Value part = is_whole ? mask : dynamic_slice_in_dim(mask, kRow, first, count);
  return slice_in_dim(part, kKey, 0, std::min(keys, mask.size(kKey)));
}

}  // namespace podling::ops
