// Works out a Replay from the storages that a call has touched, and the ops that it has appended.
#include <algorithm>

#include "aten/replay/replay.h"
#include "aten/tensor/access.h"
#include "aten/tensor/device.h"
#include "aten/tensor/dtype.h"

namespace podling::aten {
namespace {

thread_local Recorder* recorder = nullptr;

void require(bool holds, const char* otherwise) {
  if (!holds) throw NotReplayable(otherwise);
}

constexpr const char* kReads =
    "reads a tensor's value, syncs, or has an op that falls back to the CPU";
constexpr const char* kUntraced = "uses a tensor that another thread or step has made";

}  // namespace

Recorder* Recorder::of_this_thread() { return recorder; }

Recorder::Recorder(TensorList inputs, bool with_gradients) : given_inputs_(inputs.size()) {
  TORCH_CHECK(recorder == nullptr, "this thread is being recorded already");
  refresh_narrowing();
  replay_.device_ = resolve(std::nullopt).index();
  replay_.settings_ = Replay::current_settings();
  replay_.with_gradients_ = with_gradients;
  replay_.add_gradients(inputs);
  for (const at::Tensor* input : inputs) {
    inputs_.push_back(*input);
    versions_.push_back(version_of(*input));
    Replay::Place& place = replay_.inputs_.emplace_back(Replay::Form::of(*input));
    if (!input->defined() || !input->is_xla() || !input->has_storage()) continue;
    note_use(input->storage(), cell_of(*input));
    place.storage = static_cast<int>(positions_.at(input->storage().unsafeGetStorageImpl()));
  }
  input_storages_ = seen_.size();
  first_draw_ = reserve_draws(std::nullopt, replay_.device_, 0);

  const auto recording = begin_op({c10::kXLA, replay_.device_});
  recording.tape.begin_segment();
  epoch_ = recording.tape.epoch();
  recorder = this;
  is_active_ = true;
  ++count_;
}

void Recorder::stop() {
  if (!std::exchange(is_active_, false)) return;
  --count_;
  recorder = nullptr;
  segment_ = graph::device(replay_.device_).lock().tape.end_segment();
}

void Recorder::note_use(const c10::Storage& storage, const Cell& cell) {
  if (!positions_.try_emplace(storage.unsafeGetStorageImpl(), seen_.size()).second) return;
  seen_.push_back({storage.getWeakStorageImpl(), false,
                   Replay::Contents::of(cell, storage.nbytes()), cell.value});
}

void Recorder::note_new(const c10::Storage& storage) {
  positions_.emplace(storage.unsafeGetStorageImpl(), seen_.size());
  seen_.push_back({storage.getWeakStorageImpl(), true, {}, {}});
}

void Recorder::note_upload(const graph::ValuePtr& value) { uploads_.emplace_back(value); }

// One attempt at finish(), which leaves the recorder as it is.
class Recorder::Finisher {
 public:
  Finisher(const Recorder& call, const graph::TapeSegment& segment)
      : call_(call), replay_(call.replay_), numbers_(call.seen_.size(), -1) {
    replay_.segment_ = segment;
  }

  Replay finish(const TensorList& results) && {
    number_old_storages();
    check_inputs();
    number_constants();
    describe_operands();
    for (size_t i = 0; i < call_.seen_.size(); ++i) {
      if (numbers_[i] >= 0) describe_write(i);
    }
    for (const at::Tensor* result : results) replay_.results_.push_back(place_of(*result));
    for (size_t i = 0; i < call_.seen_.size(); ++i) {
      require(numbers_[i] >= 0 || call_.seen_[i].storage.expired(),
              "keeps a new tensor that it does not return");
    }
    return std::move(replay_);
  }

 private:
  using Source = Replay::Source;

  void number_old_storages() {
    for (size_t i = 0; i < call_.seen_.size(); ++i) {
      const Seen& seen = call_.seen_[i];
      const bool is_gone = seen.storage.expired();
      require(is_gone || seen.storage._unsafe_get_target()->device().index() == replay_.device_,
              "uses a tensor on another xla device");
      if (seen.is_new || (is_gone && !seen.contents.held)) continue;
      require(!is_gone, "drops a tensor that an earlier call has kept");
      if (i >= call_.input_storages_) replay_.hidden_.push_back(seen.storage);
      size_t first = numbers_[i] = next_number_++;
      if (const graph::ValuePtr value = seen.value.lock()) {
        first =
            sources_.try_emplace(value.get(), Source{Source::kStorage, first}).first->second.index;
      }
      replay_.before_.push_back({seen.contents, first});
    }
  }

  void check_inputs() const {
    for (size_t i = 0; i < call_.inputs_.size(); ++i) {
      const at::Tensor& input = call_.inputs_[i];
      const auto& [form, storage, unused] = replay_.inputs_[i];
      require(form.describes(input) || input.is_xla(),
              "writes to a CPU tensor, as an optimizer that counts its steps there does");
      require(form.describes(input) && (storage < 0 || std::cmp_equal(storage, position(input))),
              "changes the shape, memory or requires_grad of a tensor");
    }
  }

  void number_constants() {
    for (const auto& upload : call_.uploads_) {
      graph::ValuePtr value = upload.lock();
      if (!value) continue;
      runtime::HostArray array = value->data->host();
      require(array.bytes != nullptr, kReads);
      sources_[value.get()] = {Source::kConstant, replay_.constants_.size()};
      replay_.constants_.push_back({std::move(value), std::move(array)});
    }
  }

  void describe_operands() {
    const Draw start = call_.first_draw_;
    const uint64_t draws = reserve_draws(std::nullopt, replay_.device_, 0).offset - start.offset;
    constexpr const char* kSeeds = "seeds or rewinds a generator, or has one of its own";
    require(draws <= INT32_MAX, kSeeds);
    replay_.draws_ = static_cast<int>(draws);

    int words_to_come = 0;
    for (const graph::TapeSegment::Outside& outside : replay_.segment_.outside) {
      Source source{.kind = Source::kScalar, .scalar = outside.scalar};
      if (words_to_come > 0) {
        --words_to_come;
        source = {Source::kRestOfDraw};
      } else if (outside.draw) {
        words_to_come = 2;
        source = {Source::kDraw, outside.draw->second - start.offset};
        require(outside.draw->first == start.seed && source.index < draws, kSeeds);
      } else if (outside.value != nullptr) {
        require(sources_.contains(outside.value), kUntraced);
        source = by_ref_[outside.ref] = sources_.at(outside.value);
      }
      replay_.outside_.push_back(source);
    }
  }

  Source source_of(const graph::ValuePtr& value) const {
    if (!value) return {};
    if (const auto known = sources_.find(value.get()); known != sources_.end())
      return known->second;
    const graph::Ref slot = value->ref - replay_.segment_.first_slot;
    require(!value->data && value->epoch == call_.epoch_ && slot >= 0, kUntraced);
    return {Source::kSlot, static_cast<uint64_t>(slot)};
  }

  void describe_write(size_t position) {
    const Seen& seen = call_.seen_[position];
    c10::StorageImpl& storage = *seen.storage._unsafe_get_target();
    const Cell& cell = cell_of(storage);
    if (!seen.is_new) {
      require(storage.nbytes() == seen.contents.bytes, "resizes a tensor");
      if (cell.value == seen.value.lock() && seen.contents.describes(cell, storage.nbytes()))
        return;
      for (size_t i = 0; i < replay_.inputs_.size(); ++i) {
        // A mark changes no element, so autograd may still use what it has saved.
        const bool is_marked = cell.sharding != seen.contents.sharding &&
                               version_of(call_.inputs_[i]) == call_.versions_[i];
        if (std::cmp_equal(replay_.inputs_[i].storage, position) && !is_marked) {
          replay_.written_inputs_.push_back(i);
        }
      }
    }
    Replay::Write write{static_cast<size_t>(numbers_[position]),
                        Replay::Contents::of(cell, storage.nbytes()), source_of(cell.value)};
    if (write.value.kind == Source::kSlot && cell.value->replaces >= 0) {
      const auto replaced = by_ref_.find(~cell.value->replaces);
      if (replaced != by_ref_.end()) write.replaces = replaced->second;
    }
    replay_.writes_.push_back(std::move(write));
  }

  size_t position(const at::Tensor& tensor) const {
    const auto found = call_.positions_.find(tensor.storage().unsafeGetStorageImpl());
    return found == call_.positions_.end() ? SIZE_MAX : found->second;
  }

  Replay::Place place_of(const at::Tensor& result) {
    if (!result.defined()) return {};
    const auto& inputs = call_.inputs_;
    const auto input =
        std::ranges::find(inputs, result.unsafeGetTensorImpl(), &at::Tensor::unsafeGetTensorImpl);
    if (input != inputs.end()) return {.input = static_cast<int>(input - inputs.begin())};
    require(result.is_xla() && !result.key_set().has(c10::DispatchKey::Python),
            "returns a tensor that is not a plain xla tensor");
    const size_t at = position(result);
    require(at != SIZE_MAX, "returns a tensor that it was not given and did not make");
    if (numbers_[at] < 0) {
      numbers_[at] = next_number_++;
      describe_write(at);
    }
    return {Replay::Form::of(result), numbers_[at]};
  }

  const Recorder& call_;
  Replay replay_;
  std::vector<int> numbers_;  // for each storage seen
  int next_number_ = 0;
  std::unordered_map<const graph::Value*, Source> sources_;
  std::unordered_map<graph::Ref, Source> by_ref_;
};

Replay Recorder::finish(TensorList results) {
  const uint64_t epoch = graph::device(replay_.device_).lock().tape.epoch();
  require(!has_read_ && epoch == epoch_, kReads);
  if (!segment_) throw NotReplayable(kUntraced);
  TensorList given;
  for (size_t i = 0; i < given_inputs_; ++i) given.push_back(&inputs_[i]);
  replay_.add_gradients(given);
  results.insert(results.end(), given.begin() + static_cast<ptrdiff_t>(given_inputs_), given.end());
  return Finisher(*this, *segment_).finish(results);
}

}  // namespace podling::aten
