// Records what a function does to xla tensors, to do it again without Python or the dispatcher.
#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "aten/tensor/generator.h"
#include "aten/tensor/storage.h"
#include "graph/recording/tape.h"

namespace podling::aten {

using TensorList = std::vector<const at::Tensor*>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline int64_t version_of(const at::Tensor& tensor) {
  return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
}

// A function's effect. It reaches storages through its inputs, whichever those are at each replay.
class Replay {
 public:
  // Does it again and gives the results; or nothing, if the inputs or settings are not as they
  // were.
  std::optional<std::vector<at::Tensor>> run(TensorList inputs) const;
  // Whether two calls did the same, down to their numbers.
  bool repeats(const Replay& other) const;
  // The inputs whose storages it changes.
  const std::vector<size_t>& written_inputs() const { return written_inputs_; }

 private:
  friend class Recorder;

  // All of a tensor but its storage.
  struct Form {
    static Form of(const at::Tensor& tensor);
    bool describes(const at::Tensor& tensor) const;
    bool operator==(const Form&) const = default;

    c10::DispatchKeySet keys;  // empty if it is undefined
    c10::ScalarType dtype = c10::kByte;
    c10::DimVector sizes;
    c10::DimVector strides;
    int64_t offset = 0;
    bool requires_grad = false;
    // A host tensor's elements become constants, so it must not have been written since.
    const void* host_data = nullptr;
    int64_t host_version = 0;
  };

  // All of a storage but its value.
  struct Contents {
    static Contents of(const Cell& cell, size_t bytes);
    bool describes(const Cell& cell, size_t bytes) const;
    bool operator==(const Contents&) const = default;

    size_t bytes = 0;
    c10::ScalarType dtype = c10::kByte;
    c10::DimVector sizes;
    c10::DimVector strides;
    hlo::ShardingPtr sharding = nullptr;
    std::optional<hlo::DType> held;  // absent with the value
    std::shared_ptr<const Bucket> bucket;
  };

  struct Source {
    enum Kind : uint8_t { kNothing, kStorage, kConstant, kSlot, kScalar, kDraw, kRestOfDraw };
    Kind kind = kNothing;
    uint64_t index = 0;  // for a draw, how many came before it
    graph::Scalar scalar;
    bool operator==(const Source&) const = default;
  };

  // Storages are numbered: those of the inputs, then the hidden ones, then the new ones.
  struct Place {
    Form form;
    int storage = -1;
    int input = -1;  // of a result that is this input itself
    bool operator==(const Place&) const = default;
  };
  struct Before {
    Contents contents;
    size_t shares_value_with;  // the first storage that has its value
  };
  struct Write {
    size_t storage;
    Contents contents;
    Source value;
    Source replaces;
    bool operator==(const Write&) const = default;
  };
  struct Constant {
    graph::ValuePtr value;
    runtime::HostArray array;
  };

  using Settings = std::array<uint64_t, 8>;
  static Settings current_settings();
  void add_gradients(TensorList& inputs) const;
  bool bind(const TensorList& inputs, std::vector<c10::StorageImpl*>& storages) const;
  void append(graph::Tape& tape, Draw draw, std::span<c10::StorageImpl* const> storages) const;

  Settings settings_{};
  c10::DeviceIndex device_ = 0;
  // Then the gradients of the inputs that are leaves follow the inputs, and also the results.
  bool with_gradients_ = false;
  std::vector<Place> inputs_;
  std::vector<WeakStorage> hidden_;  // those that it used, though no input has them
  std::vector<Before> before_;
  std::vector<Constant> constants_;
  graph::TapeSegment segment_;
  std::vector<Source> outside_;
  int draws_ = 0;
  std::vector<Write> writes_;
  std::vector<size_t> written_inputs_;
  std::vector<Place> results_;
};

// Watches one call on this thread. The tape is not cut for its length meanwhile.
class Recorder {
 public:
  Recorder(TensorList inputs, bool with_gradients);
  ~Recorder() { stop(); }
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  // This thread's, or null.
  static Recorder* active() {
    return count_.load(std::memory_order_relaxed) == 0 ? nullptr : of_this_thread();
  }

  void note_use(const c10::Storage& storage, const Cell& cell);
  void note_new(const c10::Storage& storage);
  void note_upload(const graph::ValuePtr& value);
  void note_read() { has_read_ = true; }

  void stop();
  // After stop(), and before the next cut. Raises NotReplayable.
  Replay finish(TensorList results);

 private:
  struct Seen {
    WeakStorage storage;
    bool is_new;
    Replay::Contents contents;
    std::weak_ptr<graph::Value> value;
  };
  class Finisher;

  static Recorder* of_this_thread();
  static inline std::atomic<int> count_ = 0;

  Replay replay_;
  std::vector<at::Tensor> inputs_;
  std::vector<int64_t> versions_;  // of `inputs_`
  size_t given_inputs_;            // without the gradients
  size_t input_storages_;          // the first of `seen_`
  std::vector<Seen> seen_;
  std::unordered_map<const c10::StorageImpl*, size_t> positions_;
  std::vector<std::weak_ptr<graph::Value>> uploads_;
  bool has_read_ = false;
  bool is_active_ = false;
  Draw first_draw_{};
  uint64_t epoch_ = 0;
  std::optional<graph::TapeSegment> segment_;
};

// Its message continues "the function ...".
struct NotReplayable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace podling::aten
