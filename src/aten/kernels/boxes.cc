#include "aten/kernels/boxes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/scalar_tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <set>

#include "aten/dispatch/dispatcher.h"
#include "aten/dispatch/record.h"
#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "aten/tensor/transfer.h"
#include "hlo/ops/ops.h"

namespace podling::aten {
namespace {

constexpr size_t kMostWindows = 1 << 12;

// The boxes of one kind of window. Those of the first tape are taken to be fixed, since a step may
// well write several.
struct History {
  uint64_t first_epoch = 0;
  std::map<hlo::Ints, std::set<int64_t>> fixed;  // the offsets that each size has had
  bool has_changed = false;
};

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_xla() && !tensor.is_conj() && !tensor.is_neg() && !tensor._is_zerotensor();
}

// Takes the old elements, the new ones, and then where the box begins and ends in each dimension.
graph::OpPtr select_in_box(const hlo::Type& type) {
  std::vector<hlo::Type> parameters(2, type);
  parameters.resize(2 + 2 * type.shape.size(), {hlo::kI32, {}});
  return graph::make_op(parameters, [&](const hlo::Values& x) {
    hlo::Value is_inside = hlo::full(type.shape, true, hlo::kBool);
    for (int64_t dim = 0; dim < x[0].rank(); ++dim) {
      const hlo::Value index = hlo::iota(type.shape, dim, hlo::kI32);
      is_inside = is_inside & (index >= x[2 + 2 * dim]) & (index < x[3 + 2 * dim]);
    }
    return select(is_inside, x[1], x[0]);
  });
}

// Such as the colour of an erased box, which is the same for any size.
at::Tensor upload_distinct(const at::Tensor& source, const at::Tensor& like) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  at::Tensor distinct = source;
  for (int64_t dim = 0; dim < source.dim(); ++dim) {
    if (source.stride(dim) == 0) distinct = distinct.narrow(dim, 0, 1);
  }
  return upload(distinct.to(like.scalar_type()), like.device());
}

void record_fill(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, *stack);
  const at::Tensor& self = arguments[0].toTensor();
  const c10::IValue filler = arguments.size() > 1 ? arguments[1] : c10::IValue(0);
  const std::optional<Box> box = Box::of(self);
  if (!box || (filler.isTensor() && filler.toTensor().dim() > 0) || !box->has_changed()) {
    return record(op, stack);
  }
  const at::Tensor source = filler.isTensor()
                                ? filler.toTensor().to(self.device())
                                : at::scalar_tensor(filler.toScalar(), self.options());
  box->write(source.expand(box->window.sizes()));
  torch::jit::drop(*stack, arguments.size() - 1);
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  impl_boxed<record_fill>(library, {"fill_.Scalar", "fill_.Tensor", "zero_"});
}

}  // namespace

std::optional<Box> Box::of(const at::Tensor& view) {
  // A decomposition is recorded once for all calls.
  if (!is_plain(view) || covers_storage(view) || ScratchTape::innermost() != nullptr) return {};
  const int64_t count = storage_numel(view);
  const Cell cell = look_up_cell(view);
  if (count == 0 || cell.bucket) return {};
  // The storage's own dimensions stay, so that its sharding does.
  c10::DimVector strides = cell.strides;
  strides.append(view.strides().begin(), view.strides().end());
  strides.append({count, 1});
  std::ranges::sort(strides, std::greater());
  strides.erase(std::ranges::unique(strides).begin(), strides.end());
  if (strides.front() != count || strides.back() != 1) return {};

  Box box{view};
  c10::DimVector sizes;
  int64_t offset = view.storage_offset();
  int64_t elements = 1;
  for (size_t i = 1; i < strides.size(); ++i) {
    const int64_t size = strides[i - 1] / strides[i];
    if (strides[i - 1] % strides[i] != 0 || size > INT32_MAX) return {};
    int64_t dim = -1;
    for (int64_t it = 0; it < view.dim(); ++it) {
      if (view.stride(it) == strides[i] && (dim < 0 || view.size(it) != 1)) dim = it;
    }
    if (dim < 0 && sizes.empty()) continue;  // one image of a batch leaves the others alone
    const int64_t start = view.storage_offset() / strides[i] % size;
    const int64_t extent = dim < 0 ? 1 : view.size(dim);
    if (start + extent > size && view.numel() > 0) return {};
    sizes.push_back(size);
    box.starts.push_back(start);
    box.extents.push_back(extent);
    box.dims.push_back(dim);
    offset -= start * strides[i];
    elements *= extent;
  }
  if (elements != view.numel() || box.extents == sizes ||
      offset + c10::multiply_integers(sizes) > count) {
    return {};
  }
  box.window = make_view(view.storage(), sizes,
                         c10::IntArrayRef(strides).slice(strides.size() - sizes.size()), offset,
                         view.scalar_type());
  return box;
}

bool Box::has_changed() const {
  static auto& histories =
      graph::immortal<graph::Cache<hlo::Ints, std::shared_ptr<History>>>(kMostWindows);
  hlo::Ints key = {view.device().index(), static_cast<int64_t>(view.scalar_type()),
                   storage_numel(view)};
  key.insert(key.end(), dims.begin(), dims.end());
  key.insert(key.end(), window.sizes().begin(), window.sizes().end());
  const auto recording = graph_device(view).lock();
  std::shared_ptr<History> history = histories.find(key);
  if (view.numel() == 0) return history && history->has_changed;
  if (!history) {
    history = std::make_shared<History>(History{recording.tape.epoch()});
    histories.insert(std::move(key), history);
  }
  const hlo::Ints size(extents.begin(), extents.end());
  if (history->first_epoch == recording.tape.epoch())
    history->fixed[size].insert(view.storage_offset());
  const auto offsets = history->fixed.find(size);
  history->has_changed |= offsets == history->fixed.end();
  // One that only moves is a view with a run-time offset, and touches no other element.
  return history->has_changed &&
         (offsets == history->fixed.end() || !offsets->second.contains(view.storage_offset()));
}

std::optional<at::Tensor> Box::widen(const at::Tensor& source) const {
  if (!is_plain(source) || source.device() != view.device() ||
      (source.is_complex() && !view.is_complex()) ||
      !at::is_expandable_to(source.sizes(), view.sizes())) {
    return {};
  }
  const c10::DimVector given =
      at::inferExpandGeometry_dimvector(source.sizes(), source.strides(), view.sizes()).strides;
  // Where the box is one element thick, the source may be a slice or may be broadcast.
  for (const bool repeats : {false, true}) {
    c10::DimVector strides;
    int64_t first = source.storage_offset();
    int64_t reach = 0;
    for (size_t i = 0; i < dims.size(); ++i) {
      strides.push_back(dims[i] < 0 || (repeats && extents[i] <= 1) ? 0 : given[dims[i]]);
      first -= starts[i] * strides[i];
      reach += (window.sizes()[i] - 1) * strides[i];
    }
    if (first >= 0 && first + reach < storage_numel(source)) {
      return make_view(source.storage(), window.sizes(), strides, first, source.scalar_type());
    }
  }
  return {};
}

void Box::write(const at::Tensor& widened) const {
  graph::Device& device = graph_device(view);
  graph::Role role = role_of({&view}, device);
  role.is_copy = true;
  const auto recording = begin_op(device, role);
  graph::Tape& tape = recording.tape;
  const hlo::Type type{read_dtype(window), window.sizes().vec()};
  c10::SmallVector<graph::Ref> operands = {read(tape, window), read(tape, widened)};
  operands[1] = cast(tape, operands[1], {read_dtype(widened), type.shape},
                     to_dtype(view.scalar_type()), type);
  for (size_t i = 0; i < starts.size(); ++i) {
    for (const int64_t bound : {starts[i], starts[i] + extents[i]}) {
      operands.push_back(tape.input({hlo::kI32, {static_cast<uint64_t>(bound)}}));
    }
  }
  static auto& ops = graph::immortal<graph::Cache<hlo::Ints, graph::OpPtr>>(kMostWindows);
  const graph::OpPtr op =
      ops.find_or_make(hlo::concat({static_cast<int64_t>(type.dtype)}, type.shape),
                       [&] { return select_in_box(type); });
  aten::write(tape, window, tape.hold(tape.append(op, operands)));
}

bool write_changed_box(const at::Tensor& view, const at::Tensor& source) {
  const std::optional<Box> box = Box::of(view);
  if (!box) return false;
  const bool is_broadcast =
      source.is_cpu() && source.has_storage() && storage_numel(source) < view.numel();
  const std::optional<at::Tensor> widened =
      box->widen(is_broadcast && box->has_changed() ? upload_distinct(source, view) : source);
  if (!widened || !box->has_changed()) return false;
  box->write(*widened);
  return true;
}

}  // namespace podling::aten
