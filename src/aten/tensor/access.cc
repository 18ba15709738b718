#include "aten/tensor/access.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <utility>

#include "aten/replay/replay.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "aten/tensor/storage.h"
#include "aten/tensor/view.h"

namespace podling::aten {
namespace {

using graph::Ref;
using Key = std::vector<int64_t>;

constexpr size_t kMostViews = 1 << 14;

using MovePtr = std::shared_ptr<const Move>;

enum Kind : uint8_t { kRead, kWrite, kCast };

Key& start_key(Kind kind, std::initializer_list<hlo::DType> dtypes) {
  thread_local Key key;
  key.assign(1, kind);
  for (const hlo::DType dtype : dtypes) key.push_back(static_cast<int64_t>(dtype));
  return key;
}

void append(Key& key, c10::IntArrayRef values) {
  key.push_back(static_cast<int64_t>(values.size()));
  key.insert(key.end(), values.begin(), values.end());
}

template <typename Make>
MovePtr memoised(const Key& key, Make make) {
  static auto& moves = graph::immortal<graph::Cache<Key, MovePtr>>(kMostViews);
  return moves.find_or_make(key, [&] { return std::make_shared<const Move>(make()); });
}

// A decomposition is recorded once for all calls, so its offsets cannot move.
bool offsets_may_move() { return ScratchTape::innermost() == nullptr; }

const Key& view_key(Kind kind, const Cell& cell, const at::TensorBase& tensor, hlo::DType dtype) {
  Key& key = start_key(kind, {read_dtype(tensor), dtype});
  append(key, {static_cast<int64_t>(tensor.scalar_type()),
               offsets_may_move() ? -1 : tensor.storage_offset(), storage_numel(tensor),
               tensor.is_conj() ? 1 : 0, tensor.is_neg() ? 1 : 0});
  append(key, tensor.sizes());
  append(key, tensor.strides());
  append(key, {static_cast<int64_t>(cell.dtype),
               cell.value ? static_cast<int64_t>(cell.value->dtype) : -1});
  append(key, cell.sizes);
  append(key, cell.strides);
  return key;
}

// Appends a read or write of `tensor`, whose operands are the cell's value and the `elements`.
Ref append_move(graph::Tape& tape, const Move& move, const Cell& cell, const at::TensorBase& tensor,
                const graph::ValuePtr& elements) {
  const int64_t offset = tensor.storage_offset();
  if (offset > move.last_offset) require_fits_storage(tensor);
  c10::SmallVector<Ref, 3> operands;
  if (cell.value) operands.push_back(tape.use(cell.value));
  if (elements) operands.push_back(tape.use(elements));
  if (move.op->slide) {
    const hlo::DType dtype = move.op->fragment.parameters.back().dtype;
    operands.push_back(tape.input({dtype, {static_cast<uint64_t>(offset)}}));
  }
  return tape.append(move.op, operands);
}

// torch.load fills a storage with bytes before it says what they are. While they are still on the
// host, the first tensor to read them all gives them its type, which spares every step a bitcast.
Cell& typed_cell(const at::TensorBase& tensor) {
  Cell& cell = cell_of(tensor);
  if (cell.dtype != c10::kByte || tensor.itemsize() == 1 || cell.sizes.size() != 1 || !cell.value ||
      !cell.value->data || cell.bucket || !covers_storage(tensor)) {
    return cell;
  }
  runtime::HostArray array = cell.value->data->host();
  if (!array.bytes || std::cmp_not_equal(array.type.bytes(), tensor.nbytes())) return cell;
  hlo::Ints order = hlo::range(tensor.dim());
  if (!tensor.is_contiguous()) {
    std::ranges::stable_sort(order, std::greater(),
                             [&](int64_t dim) { return tensor.stride(dim); });
  }
  array.type = {to_dtype(tensor.scalar_type()), hlo::pick(tensor.sizes().vec(), order)};
  cell.dtype = tensor.scalar_type();
  cell.sizes = c10::DimVector(array.type.shape);
  cell.strides = c10::contiguous_strides(cell.sizes);
  cell.value = graph::host_value(std::move(array));
  return cell;
}

// The cell's rows, without their bucket's padding.
graph::ValuePtr trimmed(graph::Tape& tape, const Cell& cell, c10::Device device) {
  c10::DimVector sizes = cell.sizes;
  sizes[cell.bucket->dim] = cell.bucket->capacity;
  const c10::DimVector strides = c10::contiguous_strides(sizes);
  const at::TensorBase padded = make_tensor(sizes, strides, cell.dtype, device);
  cell_of(padded).value = cell.value;
  return read_value(tape, make_view(padded.storage(), cell.sizes, strides, 0, cell.dtype));
}

// The same view of a storage without padding. Reading must leave the cell as it is, or a failed
// step would take its value along.
at::TensorBase unpadded(graph::Tape& tape, const at::TensorBase& tensor, const Cell& cell) {
  if (std::optional<PaddedView> padded = padded_view(tensor, cell)) return std::move(padded->view);
  c10::Storage storage = make_storage(tensor.storage().nbytes(), tensor.device());
  cell_of(*storage.unsafeGetStorageImpl()) = {trimmed(tape, cell, tensor.device()), cell.dtype,
                                              cell.sizes, cell.strides};
  return view_like(tensor, std::move(storage), tensor.sizes(), tensor.strides(),
                   tensor.storage_offset());
}

// Says whether it has written the elements. If not, it has taken the padding off the cell.
bool write_into_bucket(graph::Tape& tape, const at::TensorBase& tensor, Cell& cell,
                       const graph::ValuePtr& value) {
  if (cell.value) {
    // What is older than this step keeps its shape, so that a failure can put its elements back.
    const bool is_old = cell.value->data || cell.value->replaces >= 0;
    const std::optional<PaddedView> padded = padded_view(tensor, cell);
    if (padded && cell.sharding == nullptr && (is_old || !covers_storage(tensor))) {
      write(tape, padded->view, value);
      cell.value = read_value(tape, padded->storage);
      return true;
    }
    cell.value = trimmed(tape, cell, tensor.device());
  }
  cell.bucket = nullptr;
  return false;
}

}  // namespace

std::array<Ref, 3> ScratchTape::draw(int count) {
  std::array<Ref, 3> refs{};
  for (size_t word = 0; word < refs.size(); ++word) {
    refs[word] = tape.input({hlo::kU32});
    random_inputs.push_back({refs[word], word, draws});
  }
  draws += count;
  return refs;
}

graph::Device::Recording begin_op(c10::Device device) {
  graph::Device& target = graph::device(device.index());
  return begin_op(target, role_of({}, target));
}

graph::Device::Recording begin_op(graph::Device& device, const graph::Role& role) {
  if (ScratchTape* scratch = ScratchTape::innermost()) return {{}, scratch->tape};
  return raising_as_pytorch([&] { return device.record(role); });
}

Cell look_up_cell(const at::TensorBase& tensor) {
  const auto recording = graph_device(tensor).lock();
  return cell_of(tensor);
}

hlo::DType look_up_dtype(const at::TensorBase& tensor) {
  if (!has_used_bfloat16()) return to_dtype(tensor.scalar_type());
  const auto recording = graph_device(tensor).lock();
  return read_dtype(tensor);
}

hlo::DType read_dtype(const at::TensorBase& tensor) {
  const Cell& cell = cell_of(tensor);
  if (cell.dtype != tensor.scalar_type()) return to_dtype(tensor.scalar_type());
  return cell.value ? cell.value->dtype : held_dtype(cell.dtype, cell.sizes.size());
}

Ref read(graph::Tape& tape, const at::TensorBase& tensor) {
  const Cell& cell = typed_cell(tensor);
  if (cell.matches(tensor)) return tape.use(cell.value);
  if (cell.bucket && cell.value) return read(tape, unpadded(tape, tensor, cell));
  const MovePtr move = memoised(view_key(kRead, cell, tensor, {}), [&] {
    return plan_move(tensor, read_dtype(tensor), std::nullopt, offsets_may_move());
  });
  return append_move(tape, *move, cell, tensor, nullptr);
}

graph::ValuePtr read_value(graph::Tape& tape, const at::TensorBase& tensor) {
  const Cell& cell = typed_cell(tensor);
  return cell.matches(tensor) ? cell.value : tape.hold(read(tape, tensor));
}

bool is_plain_write(const at::TensorBase& tensor) {
  const Cell& cell = cell_of(tensor);
  return covers_storage(tensor) && !tensor.is_conj() && !tensor.is_neg() &&
         (cell.sharding == nullptr || cell.has_layout_of(tensor));
}

graph::ValuePtr constrain(graph::Tape& tape, graph::ValuePtr value, c10::IntArrayRef shape,
                          hlo::ShardingPtr sharding) {
  if (sharding->mesh.partitions.size() == 1) return value;
  const hlo::Type type{value->dtype, shape.vec()};
  // A replay has another value here, which may be placed otherwise.
  if (value->data && Recorder::active() == nullptr) {
    const hlo::ShardingPtr stored = at_boundary(sharding, type.shape);
    if (value->data->sharding() == std::optional(stored)) return value;
    if (runtime::HostArray host = value->data->host(); host.bytes) {
      return graph::host_value(std::move(host), stored);
    }
  }
  return tape.hold(tape.append(graph::constraint(type, sharding), std::array{tape.use(value)}));
}

void write(graph::Tape& tape, const at::TensorBase& tensor, graph::ValuePtr value) {
  Cell& cell = cell_of(tensor);
  if (cell.bucket && write_into_bucket(tape, tensor, cell, value)) return;
  // What is older than this step keeps its layout, so that a failure can put its elements back.
  const bool is_old = cell.value && (cell.value->data || cell.value->replaces >= 0) &&
                      cell.dtype == tensor.scalar_type() &&
                      c10::multiply_integers(cell.sizes) == tensor.numel();
  bool keeps_layout = cell.has_layout_of(tensor);
  if (is_plain_write(tensor) && (keeps_layout || !is_old)) {
    cell.take_layout(tensor);
  } else {
    const MovePtr move = memoised(view_key(kWrite, cell, tensor, value->dtype), [&] {
      return plan_move(tensor, read_dtype(tensor), value->dtype, offsets_may_move());
    });
    value = tape.hold(append_move(tape, *move, cell, tensor, value));
    const hlo::Ints& sizes = move->op->fragment.results[0].shape;
    if (c10::IntArrayRef(cell.sizes) != sizes) cell.sharding = nullptr;  // resized or retyped
    keeps_layout = cell.dtype == move->dtype && c10::IntArrayRef(cell.sizes) == sizes &&
                   c10::IntArrayRef(cell.strides) == move->strides;
    cell.dtype = move->dtype;
    cell.sizes.assign(sizes.begin(), sizes.end());
    cell.strides.assign(move->strides.begin(), move->strides.end());
  }
  if (cell.sharding != nullptr)
    value = constrain(tape, std::move(value), cell.sizes, cell.sharding);
  if (cell.value) tape.replace(*cell.value, *value, keeps_layout);
  cell.value = std::move(value);
}

Ref cast(graph::Tape& tape, Ref ref, const hlo::Type& from, hlo::DType through,
         const hlo::Type& to) {
  Key& key = start_key(kCast, {from.dtype, through, to.dtype});
  append(key, from.shape);
  append(key, to.shape);
  const MovePtr move = memoised(key, [&] {
    return Move{graph::make_op({from}, [&](const hlo::Values& x) {
      return broadcast(convert(convert(x[0], through), to.dtype), to.shape);
    })};
  });
  return tape.append(move->op, std::array{ref});
}

}  // namespace podling::aten
