#include "aten/replay/replay.h"

#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstring>

#include "aten/dispatch/precision.h"
#include "aten/tensor/access.h"
#include "aten/tensor/bucket.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"
#include "graph/metrics.h"

namespace podling::aten {
namespace {

// Autograd's keys tell only whether a tensor was made in inference mode.
c10::DispatchKeySet keys_of(const at::Tensor& tensor) {
  return tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
}

}  // namespace

Replay::Form Replay::Form::of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  Form form{.keys = keys_of(tensor), .requires_grad = tensor.requires_grad()};
  if (tensor.is_xla()) {
    form.dtype = tensor.scalar_type();
    form.sizes = tensor.sizes();
    form.strides = tensor.strides();
    form.offset = tensor.storage_offset();
  } else {
    form.host_data = tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
    form.host_version = version_of(tensor);
  }
  return form;
}

bool Replay::Form::describes(const at::Tensor& tensor) const {
  if (!tensor.defined() || !tensor.is_xla()) return *this == of(tensor);
  return keys == keys_of(tensor) && dtype == tensor.scalar_type() &&
         offset == tensor.storage_offset() && tensor.sizes() == c10::IntArrayRef(sizes) &&
         tensor.strides() == c10::IntArrayRef(strides) && requires_grad == tensor.requires_grad();
}

Replay::Contents Replay::Contents::of(const Cell& cell, size_t bytes) {
  return {bytes,        cell.dtype,    cell.sizes,
          cell.strides, cell.sharding, cell.value ? std::optional(cell.value->dtype) : std::nullopt,
          cell.bucket};
}

bool Replay::Contents::describes(const Cell& cell, size_t storage_bytes) const {
  const auto padding = [](const std::shared_ptr<const Bucket>& it) {
    return it ? std::array{it->dim, it->capacity} : std::array<int64_t, 2>{};
  };
  return padding(bucket) == padding(cell.bucket) && bytes == storage_bytes && dtype == cell.dtype &&
         sizes == cell.sizes && strides == cell.strides && sharding == cell.sharding &&
         (cell.value ? held == cell.value->dtype : !held);
}

Replay::Settings Replay::current_settings() {
  const auto keys = c10::impl::tls_local_dispatch_key_set();
  return {keys.included_.raw_repr(),
          keys.excluded_.raw_repr(),
          static_cast<uint64_t>(c10::GradMode::is_enabled()),
          static_cast<uint64_t>(at::autocast::get_autocast_dtype(c10::kXLA)),
          static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()),
          static_cast<uint64_t>(current_narrowing()),
          static_cast<uint64_t>(Precisions::current().code()),
          static_cast<uint64_t>(current_device()) << 8 | static_cast<uint64_t>(graph::mode())};
}

void Replay::add_gradients(TensorList& inputs) const {
  for (size_t i = 0, given = inputs.size(); with_gradients_ && i < given; ++i) {
    if (inputs[i]->requires_grad() && inputs[i]->is_leaf()) inputs.push_back(&inputs[i]->grad());
  }
}

bool Replay::repeats(const Replay& other) const {
  const auto same_bytes = [](const Constant& a, const Constant& b) {
    return a.array.type == b.array.type &&
           std::memcmp(a.array.bytes.get(), b.array.bytes.get(), a.array.type.bytes()) == 0;
  };
  return segment_.body.code == other.segment_.body.code && outside_ == other.outside_ &&
         draws_ == other.draws_ && writes_ == other.writes_ && results_ == other.results_ &&
         hidden_ == other.hidden_ && std::ranges::equal(constants_, other.constants_, same_bytes);
}

// Finds the storages that exist before the call, if all is as it was when it was recorded.
bool Replay::bind(const TensorList& inputs, std::vector<c10::StorageImpl*>& storages) const {
  if (inputs.size() != inputs_.size() || current_settings() != settings_) return false;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Place& place = inputs_[i];
    if (!place.form.describes(*inputs[i])) return false;
    if (place.storage < 0) continue;
    c10::StorageImpl* storage = inputs[i]->storage().unsafeGetStorageImpl();
    if (std::cmp_equal(place.storage, storages.size())) storages.push_back(storage);
    if (storages[place.storage] != storage || storage->device().index() != device_) return false;
  }
  for (const WeakStorage& storage : hidden_) {
    if (storage.expired()) return false;
    storages.push_back(storage._unsafe_get_target());
  }

  static std::atomic<uint64_t> bindings = 0;
  const uint64_t binding = ++bindings;
  for (size_t i = 0; i < storages.size(); ++i) {
    Cell& cell = cell_of(*storages[i]);
    const auto& [contents, first] = before_[i];
    if (std::exchange(cell.binding, binding) == binding ||
        !contents.describes(cell, storages[i]->nbytes()) ||
        (first != i && cell.value != cell_of(*storages[first]).value)) {
      return false;
    }
  }
  return true;
}

void Replay::append(graph::Tape& tape, Draw draw,
                    std::span<c10::StorageImpl* const> storages) const {
  graph::Ref first_slot = 0;
  const auto value_of = [&](const Source& source) -> graph::ValuePtr {
    switch (source.kind) {
      case Source::kStorage:
        return cell_of(*storages[source.index]).value;
      case Source::kConstant:
        return constants_[source.index].value;
      case Source::kSlot:
        return tape.hold(first_slot + static_cast<graph::Ref>(source.index));
      default:
        return nullptr;
    }
  };

  std::vector<graph::Ref> operands;
  operands.reserve(outside_.size());
  for (const Source& source : outside_) {
    if (source.kind == Source::kScalar) {
      operands.push_back(tape.input(source.scalar));
    } else if (source.kind == Source::kDraw) {
      for (const graph::Ref word : tape.new_random_state(draw.seed, draw.offset + source.index)) {
        operands.push_back(word);
      }
    } else if (source.kind != Source::kRestOfDraw) {
      operands.push_back(tape.use(value_of(source)));
    }
  }
  first_slot = tape.append(segment_, operands);

  // All are found before any is written, since one storage may take the old value of another.
  std::vector<graph::ValuePtr> values;
  values.reserve(writes_.size());
  for (const Write& write : writes_) {
    const graph::ValuePtr& value = values.emplace_back(value_of(write.value));
    if (const graph::ValuePtr old = value_of(write.replaces)) tape.replace(*old, *value);
  }
  for (size_t i = 0; i < writes_.size(); ++i) {
    const Contents& contents = writes_[i].contents;
    Cell& cell = cell_of(*storages[writes_[i].storage]);
    if (cell.value && values[i])
      tape.replace(*cell.value, *values[i],
                   cell.sizes == contents.sizes && cell.strides == contents.strides);
    cell.value = std::move(values[i]);
    cell.dtype = contents.dtype;
    cell.sizes = contents.sizes;
    cell.strides = contents.strides;
    cell.sharding = contents.sharding;
    cell.bucket = contents.bucket;
  }
}

std::optional<std::vector<at::Tensor>> Replay::run(TensorList inputs) const {
  const size_t given = inputs.size();
  add_gradients(inputs);
  refresh_narrowing();
  std::vector<c10::StorageImpl*> storages;
  storages.reserve(before_.size() + writes_.size());
  if (!bind(inputs, storages)) return std::nullopt;
  // Draws count on the device in 32 bits, with no carry.
  const auto counter = static_cast<uint32_t>(reserve_draws(std::nullopt, device_, 0).offset);
  if (counter > UINT32_MAX - draws_) return std::nullopt;

  const c10::Device device(c10::kXLA, device_);
  std::vector<c10::Storage> made;
  for (const Write& write : writes_) {
    if (write.storage < before_.size()) continue;
    made.push_back(make_storage(write.contents.bytes, device));
    storages.push_back(made.back().unsafeGetStorageImpl());
  }
  const Draw draw = reserve_draws(std::nullopt, device_, draws_);
  append(begin_op(device).tape, draw, storages);
  graph::count("Replay");

  for (const size_t input : written_inputs_) {
    if (!inputs[input]->is_inference()) inputs[input]->unsafeGetTensorImpl()->bump_version();
  }
  std::vector<at::Tensor> results;
  results.reserve(results_.size());
  for (const auto& [form, storage, input] : results_) {
    if (storage < 0) {
      results.push_back(input < 0 ? at::Tensor() : *inputs[input]);
      continue;
    }
    auto shared = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storages[storage]);
    const at::Tensor& result = results.emplace_back(
        make_view(std::move(shared), form.sizes, form.strides, form.offset, form.dtype));
    if (form.keys.has(c10::DispatchKey::Conjugate)) result._set_conj(true);
    if (form.keys.has(c10::DispatchKey::Negative)) result._set_neg(true);
  }

  const size_t returned = results.size() - (inputs.size() - given);
  for (size_t i = 0, next = returned; next < results.size(); ++i) {
    if (inputs[i]->requires_grad() && inputs[i]->is_leaf()) {
      inputs[i]->mutable_grad() = std::move(results[next++]);
    }
  }
  results.resize(returned);
  return results;
}

}  // namespace podling::aten
