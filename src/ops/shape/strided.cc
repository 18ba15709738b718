#include "ops/shape/strided.h"

#include <algorithm>
#include <numeric>

namespace podling::ops {

using namespace hlo;  // NOLINT(google-build-using-namespace)

namespace {

// Dimensions from the largest stride to the smallest.
Ints by_stride(Ints dims, const Ints& strides) {
  std::ranges::stable_sort(dims, [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return dims;
}

Ints storage_order(const Stored& stored) {
  // A dimension of size 1 has no meaningful stride: leaving it in place avoids a transpose.
  Ints order = all_dims(stored.value);
  Ints long_dims = order;
  std::erase_if(long_dims, [&](int64_t dim) { return stored.value.size(dim) == 1; });
  const Ints sorted = by_stride(long_dims, stored.strides);
  for (size_t i = 0; i < sorted.size(); ++i) order[long_dims[i]] = sorted[i];
  return order;
}

Value in_memory(const Stored& stored) { return transpose(stored.value, storage_order(stored)); }

Value flat(const Stored& stored) { return reshape(in_memory(stored), {stored.value.numel()}); }

Stored row_major(const Value& value) {
  return {value, Geometry::contiguous(value.shape()).strides};
}

// The dimensions of a view that move through memory, largest stride first.
Ints moving_dims(const Geometry& view) {
  Ints dims = range(std::ssize(view.sizes));
  std::erase_if(dims, [&](int64_t dim) { return view.sizes[dim] == 1 || view.strides[dim] == 0; });
  return by_stride(dims, view.strides);
}

Geometry merge_adjacent(const Geometry& view) {
  Geometry merged{.offset = view.offset};
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (i > 0 && merged.strides.back() == view.sizes[i] * view.strides[i]) {
      merged.sizes.back() *= view.sizes[i];
      merged.strides.back() = view.strides[i];
    } else {
      merged.sizes.push_back(view.sizes[i]);
      merged.strides.push_back(view.strides[i]);
    }
  }
  return merged;
}

// A view as a strided slice of the storage reshaped to `axes`.
struct Slicing {
  Ints axes, starts, sizes, steps;

  Ints limits() const {
    Ints result;
    for (size_t i = 0; i < axes.size(); ++i) {
      result.push_back(starts[i] + (sizes[i] - 1) * steps[i] + 1);
    }
    return result;
  }
};

// Splits the storage's index into digits, at most one of which each dimension of `view` runs over.
// The storage's own dimensions stay digits wherever they can, so that their sharding survives.
std::optional<Slicing> find_slicing(const Ints& memory_shape, const Geometry& view) {
  const Ints boundaries = Geometry::contiguous(memory_shape).strides;
  Slicing slicing;
  int64_t span = product(memory_shape);  // of the digits not yet split off
  const auto split = [&](int64_t unit, int64_t size, int64_t step) {
    slicing.axes.push_back(span / unit);
    slicing.starts.push_back(view.offset % span / unit);
    slicing.sizes.push_back(size);
    slicing.steps.push_back(step);
    span = unit;
  };
  const auto split_fixed_digits = [&](int64_t unit, int64_t reach) {
    for (const int64_t boundary : boundaries) {
      if (boundary < span && boundary > unit && span % boundary == 0 && boundary % unit == 0 &&
          view.offset % boundary + reach < boundary) {
        split(boundary, 1, 1);
      }
    }
  };
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    const int64_t reach = (view.sizes[i] - 1) * view.strides[i];
    const int64_t unit = std::gcd(span, view.strides[i]);
    split_fixed_digits(unit, reach);
    if (view.offset % span + reach >= span) return std::nullopt;
    split(unit, view.sizes[i], view.strides[i] / unit);
  }
  split_fixed_digits(1, 0);
  if (span > 1) split(1, 1, 1);
  return slicing;
}

std::optional<Slicing> slicing_of(const Value& memory, const Geometry& moving,
                                  const std::optional<Shift>& shift) {
  const Geometry merged = merge_adjacent(moving);
  if (shift && !shift->aligned) {
    if (merged.sizes.size() > 1) return std::nullopt;
    if (merged.sizes.empty()) return Slicing{{memory.numel()}, {0}, {1}, {1}};
    return Slicing{{memory.numel()}, {0}, merged.sizes, merged.strides};
  }
  if (auto slicing = find_slicing(memory.shape(), moving)) return slicing;
  return find_slicing(memory.shape(), merged);
}

// A view that is no slice, such as overlapping windows, within a box of the storage. No dimension
// of the view crosses from one axis of the box to another, so the others keep their sharding.
struct Windows {
  Slicing box;
  std::vector<Geometry> along;  // for each axis
};

std::optional<Windows> find_windows(const Value& memory, const Geometry& view) {
  Ints units = concat(Geometry::contiguous(memory.shape()).strides, view.strides);
  std::ranges::sort(units, std::greater());
  Windows windows;
  int64_t span = memory.numel();  // of the axes not yet split off
  size_t first = 0;               // of the view's dimensions that lie in those
  for (const int64_t unit : units) {
    Geometry outer;
    Geometry inner{.offset = view.offset % unit};
    for (size_t i = first; i < view.sizes.size(); ++i) {
      const bool is_outer = view.strides[i] % unit == 0;
      (is_outer ? outer : inner).sizes.push_back(view.sizes[i]);
      (is_outer ? outer : inner).strides.push_back(view.strides[i] / (is_outer ? unit : 1));
    }
    if (unit >= span || span % unit != 0 || inner.end() > unit) continue;
    windows.box.axes.push_back(span / unit);
    windows.box.starts.push_back(view.offset % span / unit);
    windows.box.sizes.push_back(outer.end());
    windows.box.steps.push_back(1);
    first += outer.sizes.size();
    windows.along.push_back(merge_adjacent(outer));
    span = unit;
  }
  if (windows.along.size() < 2) return std::nullopt;
  return windows;
}

// Where a slicing that starts at 0 starts once it is shifted: the digits of the offset.
Values shifted_starts(const Slicing& slicing, const Value& offset) {
  const Ints units = Geometry::contiguous(slicing.axes).strides;
  const Ints extents = slicing.limits();
  Values starts;
  for (size_t i = 0; i < units.size(); ++i) {
    starts.push_back(extents[i] == slicing.axes[i] ? scalar(0, offset.dtype())
                                                   : offset / units[i] % slicing.axes[i]);
  }
  return starts;
}

Value positions(const Geometry& view, const std::optional<Shift>& shift) {
  const Value first =
      shift ? shift->offset : scalar(view.offset, view.end() > INT32_MAX ? kI64 : kI32);
  const DType dtype = first.dtype();
  Value index = broadcast(first, view.sizes);
  for (int64_t dim = 0; dim < std::ssize(view.sizes); ++dim) {
    index = index + iota(view.sizes, dim, dtype) * view.strides[dim];
  }
  return index;
}

Value read_slicing(const Value& memory, const Slicing& slicing, const std::optional<Shift>& shift) {
  Value x = reshape(memory, slicing.axes);
  if (shift) x = dynamic_slice(x, shifted_starts(slicing, shift->offset), slicing.limits());
  return slice(x, slicing.starts, slicing.limits(), slicing.steps);
}

Value read_windows(Value box, const std::vector<Geometry>& along) {
  for (const int64_t axis : all_dims(box)) {
    const Geometry& view = along[axis];
    if (view.sizes.size() == 1) {
      box = slice_in_dim(box, axis, 0, box.size(axis), view.strides[0]);
    } else if (!view.sizes.empty()) {
      const Value index = reshape(positions(view, std::nullopt), {product(view.sizes)});
      box = move_dim(gather(box, {axis}, {index}), 0, axis);
    }
  }
  return box;
}

Value overwrite(const Value& target, const Slicing& slicing, const Value& elements) {
  if (product(slicing.steps) == 1) return update_slice(target, elements, slicing.starts);
  Ints high = slicing.limits();
  Ints gaps = slicing.steps;
  for (size_t i = 0; i < high.size(); ++i) {
    high[i] = target.size(static_cast<int64_t>(i)) - high[i];
    gaps[i] -= 1;
  }
  const auto spread = [&](const Value& x) { return pad(x, 0, slicing.starts, high, gaps); };
  return select(spread(full(slicing.sizes, true, kBool)), spread(elements), target);
}

}  // namespace

Geometry Geometry::contiguous(const Ints& sizes) {
  Ints strides(sizes.size(), 1);
  for (size_t i = sizes.size(); i > 1; --i) {
    strides[i - 2] = strides[i - 1] * std::max<int64_t>(sizes[i - 1], 1);
  }
  return {sizes, strides};
}

int64_t Geometry::end() const {
  int64_t last = offset;
  for (size_t i = 0; i < sizes.size(); ++i) last += (sizes[i] - 1) * strides[i];
  return last + 1;
}

Stored reinterpret(const Stored& stored, DType dtype) {
  const DType from = stored.value.dtype();
  if (from == dtype) return stored;
  if (is_complex(from)) {
    const Value pairs = unsqueeze(in_memory(stored), stored.value.rank());
    return reinterpret(row_major(concatenate({real(pairs), imag(pairs)}, pairs.rank() - 1)), dtype);
  }
  const auto rows_of = [](const Stored& items, int64_t width) {
    Value memory = in_memory(items);
    if (memory.rank() > 0 && memory.size(-1) == width) return memory;
    const int64_t rows = (memory.numel() + width - 1) / width;
    return reshape(flat(extend(items, rows * width)), {rows, width});
  };
  if (is_complex(dtype)) {
    const Value pairs = rows_of(reinterpret(stored, real_dtype(dtype)), 2);
    const int64_t last = pairs.rank() - 1;
    const Value joined = complex(slice_in_dim(pairs, last, 0, 1), slice_in_dim(pairs, last, 1, 2));
    return row_major(squeeze(joined, last));
  }
  const int64_t width = byte_size(dtype) / byte_size(from);
  return row_major(bitcast(width > 1 ? rows_of(stored, width) : in_memory(stored), dtype));
}

Stored extend(const Stored& stored, int64_t count) {
  if (stored.value.numel() >= count) return stored;
  return row_major(pad(flat(stored), 0, {0}, {count - stored.value.numel()}));
}

std::function<bool(int64_t)> alignment_test(const Stored& stored, const Geometry& view) {
  const Ints dims = moving_dims(view);
  const Geometry moving{pick(view.sizes, dims), pick(view.strides, dims)};
  const Value memory = in_memory(stored);
  std::optional<Slicing> slicing = slicing_of(memory, moving, std::nullopt);
  if (const auto windows = slicing ? std::nullopt : find_windows(memory, moving)) {
    slicing = windows->box;
  }
  if (!slicing) return [](int64_t /*offset*/) { return false; };
  return [axes = slicing->axes, extents = slicing->limits()](int64_t offset) {
    for (size_t i = axes.size(); i-- > 0; offset /= axes[i]) {
      if (offset % axes[i] + extents[i] > axes[i]) return false;
    }
    return true;
  };
}

Value read_view(const Stored& stored, const Geometry& view, const std::optional<Shift>& shift) {
  const Ints dims = moving_dims(view);
  const Geometry moving{pick(view.sizes, dims), pick(view.strides, dims), view.offset};
  const Value memory = in_memory(stored);
  Value elements;
  if (const auto slicing = slicing_of(memory, moving, shift)) {
    elements = read_slicing(memory, *slicing, shift);
  } else if (const auto windows =
                 shift && !shift->aligned ? std::nullopt : find_windows(memory, moving)) {
    elements = read_windows(read_slicing(memory, windows->box, shift), windows->along);
  } else {
    elements = gather(flat(stored), {0}, {positions(moving, shift)});
  }

  Ints order = range(std::ssize(dims));
  std::ranges::sort(order, {}, [&](int64_t i) { return dims[i]; });
  elements = transpose(reshape(elements, moving.sizes), order);
  if (elements.numel() == product(view.sizes)) return reshape(elements, view.sizes);
  return broadcast_in_dim(elements, view.sizes, pick(dims, order));
}

Value write_view(const Stored& stored, const Geometry& view, const Value& elements,
                 const std::optional<Shift>& shift) {
  const Ints dims = moving_dims(view);
  const Geometry moving{pick(view.sizes, dims), pick(view.strides, dims), view.offset};
  const Ints fixed = other_dims(elements.rank(), dims);
  Ints limits = view.sizes;
  for (const int64_t dim : fixed) limits[dim] = 1;
  const Value ordered =
      transpose(slice(elements, Ints(limits.size(), 0), limits), concat(fixed, dims));

  const Value memory = in_memory(stored);
  Value written;
  if (const auto slicing = slicing_of(memory, moving, shift)) {
    const Value target = reshape(memory, slicing->axes);
    const Value update = reshape(ordered, slicing->sizes);
    if (shift) {
      const Values starts = shifted_starts(*slicing, shift->offset);
      const Value window = dynamic_slice(target, starts, slicing->limits());
      written = update_slice(target, overwrite(window, *slicing, update), starts);
    } else {
      written = overwrite(target, *slicing, update);
    }
  } else {
    written = scatter(flat(stored), {0}, {positions(moving, shift)}, reshape(ordered, moving.sizes),
                      [](const Value& /*old*/, const Value& update) { return update; });
  }
  return transpose(reshape(written, memory.shape()), inverse_permutation(storage_order(stored)));
}

}  // namespace podling::ops
