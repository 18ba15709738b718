// Ops that only move elements.
#include <algorithm>

#include "ops/indexing/indices.h"

namespace podling::ops {
namespace {

LOWER("cat")(Values tensors, int64_t dim) {
  // A tensor of shape [0] may stand among tensors of any rank.
  std::erase_if(tensors, [](const Value& x) { return x.shape() == Ints{0}; });
  if (tensors.empty()) return full({0}, 0, result_dtype());
  for (Value& x : tensors) x = convert(x, result_dtype());
  return concatenate(tensors, dim < 0 ? dim + tensors[0].rank() : dim);
};

// A stack of each `count` rows. PyTorch's joins them along their first dimension, which may be
// split.
LOWER("stack_each", kWithoutMeta)(Values rows, int64_t count) {
  require(count > 0 && std::ssize(rows) % count == 0, "expected whole stacks");
  Values stacks;
  for (auto first = rows.begin(); first != rows.end(); first += count) {
    Values own(first, first + count);
    for (Value& row : own) row = unsqueeze(convert(row, first->dtype()), 0);
    stacks.push_back(concatenate(own, 0));
  }
  return stacks;
};

// These rows of each stack. With run-time numbers XLA compiles one kernel for all of a stack's.
LOWER("unstack", kWithoutMeta)(Values stacks, std::vector<Scalar> rows) {
  Values starts;
  for (const Scalar& row : rows) starts.push_back(row.cast(kI32));
  Values results;
  for (const Value& stack : stacks) {
    for (const Value& start : starts) {
      results.push_back(squeeze(dynamic_slice_in_dim(stack, 0, start, 1), 0));
    }
  }
  return results;
};

LOWER("flip")(Value x, std::vector<Dim> dims) {
  return x.rank() == 0 ? x : reverse(x, {dims.begin(), dims.end()});
};

LOWER("repeat", kWithoutMeta)(Value x, Ints repeats) {
  const int64_t added = std::ssize(repeats) - x.rank();
  require(added >= 0, "expected a count for every dimension");
  const Ints sizes = concat(Ints(added, 1), x.shape());
  Ints tiled;  // each dimension, after one that counts its copies
  Ints dims;
  Ints merged;
  for (const int64_t i : range(std::ssize(repeats))) {
    require(repeats[i] >= 0, "a count is negative");
    tiled.insert(tiled.end(), {repeats[i], sizes[i]});
    if (i >= added) dims.push_back(2 * i + 1);
    merged.push_back(repeats[i] * sizes[i]);
  }
  return reshape(broadcast_in_dim(x, tiled, dims), merged);
};

LOWER("narrow_copy", kContiguous)
(Value x, Dim dim, Scalar start, int64_t length) {
  const auto wrap = [size = x.size(dim), length](double given) {
    const auto first = static_cast<int64_t>(given) + (given < 0 ? size : 0);
    require(first >= 0 && first + length <= size,
            "narrow_copy: start ({}) + length ({}) exceeds dimension size ({})", given, length,
            size);
    return first;
  };
  return dynamic_slice_in_dim(x, dim, derive(wrap, start).cast(position_dtype(x.size(dim))),
                              length);
};

LOWER("constant_pad_nd")(Value x, Ints padding, Scalar value) {
  require(padding.size() % 2 == 0 && std::ssize(padding) <= 2 * x.rank(), "bad padding");
  Ints low(x.rank());
  Ints high(x.rank());
  for (size_t i = 0; i < padding.size() / 2; ++i) {
    low[low.size() - 1 - i] = padding[2 * i];
    high[high.size() - 1 - i] = padding[2 * i + 1];
  }
  return pad(x, value.as(x.dtype()), low, high);
};

// Column minus row, for each element of a batch of matrices.
Value diagonal_of(const Value& x) {
  return iota(x.shape(), x.rank() - 1, kI32) - iota(x.shape(), x.rank() - 2, kI32);
}

Value within(const Value& x, const Scalar& diagonal) {
  const auto clamped = [rows = x.size(-2), columns = x.size(-1)](double k) {
    return std::clamp(k, static_cast<double>(-rows), static_cast<double>(columns));
  };
  if (const auto known = diagonal.constant()) return scalar(known->integer, kI32);
  return derive(clamped, diagonal).cast(kI32);
}

// The usual masks stay constants. One that follows a decoding loop does not.
constexpr Traits kTriangle{.constant_if = [](double k) { return k >= -1 && k <= 1; }};

LOWER("tril", kTriangle)(Value x, Scalar k) {
  return select(diagonal_of(x) <= within(x, k), x, 0);
};
LOWER("triu", kTriangle)(Value x, Scalar k) {
  return select(diagonal_of(x) >= within(x, k), x, 0);
};

}  // namespace
}  // namespace podling::ops
