// Runs the body of a loop or a branch once, on tensors that have no values.
#pragma once

#include <map>
#include <unordered_set>

#include "aten/control/body.h"
#include "aten/tensor/access.h"
#include "aten/tensor/generator.h"

namespace podling::aten {

// While one lives, a tensor from outside holds a placeholder from its first use on. So what a body
// closes over and its Python numbers are operands like any other, and its writes can be told.
class Tracer : public hlo::Scoped<Tracer> {
 public:
  // For each input that is no argument and no random state, what it stands for.
  using Traced = std::pair<Body, std::map<graph::Ref, Operand>>;
  static Traced trace(c10::Device device, const std::function<void(Tracer&)>& body);

  // Null unless it is its tape that this thread records on, rather than a decomposition's.
  static Tracer* active();
  [[noreturn]] static void refuse(const std::string& reason);

  std::pair<at::Tensor, graph::Ref> argument(const hlo::Ints& shape, c10::ScalarType dtype);
  graph::Ref result(const at::Tensor& tensor);
  size_t size() const { return scratch_.tape.size(); }

  // So far: all of each storage from outside that it has written, with its value before and after.
  std::vector<std::tuple<at::Tensor, graph::Ref, graph::Ref>> writes();
  // If it has drawn: how often, and the random state before and after.
  std::optional<std::tuple<int, graph::Ref, graph::Ref>> draws();

  // For the rest of the trace, autograd's edges from the body to what it closes over end in new
  // leaves. Returns those, and for each an empty tensor that has the true edge.
  std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>> cut_edges(
      const std::vector<at::Tensor>& results, const std::vector<at::Tensor>& arguments);

  void note_new(const c10::Storage& storage) { known_.insert(storage.unsafeGetStorageImpl()); }
  void note_use(const c10::Storage& storage, Cell& cell);
  std::array<graph::Ref, 3> random_state(Draw draw);

  ~Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

 private:
  struct Outside {
    c10::Storage storage;
    Cell before;
    graph::ValuePtr placeholder;
  };

  explicit Tracer(c10::Device device);
  graph::ValuePtr placeholder(const hlo::Type& type);
  int draws_until(Draw draw) const;
  // Puts all back as it was. What is left of the body's tensors raises when it is used.
  graph::Step close();

  c10::Device device_;
  ScratchTape scratch_;
  uint64_t first_node_;
  Draw first_draw_;
  uint64_t generator_offset_;
  graph::ValuePtr random_state_;
  std::unordered_set<const c10::StorageImpl*> known_;
  std::vector<Outside> outside_;
  std::vector<graph::ValuePtr> placeholders_;
  std::vector<std::function<void()>> edge_restorers_;
  bool is_closed_ = false;
};

// An op's draws, from whatever stands for the generator on this thread.
class Draws {
 public:
  Draws(const std::optional<at::Generator>& generator, c10::Device device, int count);
  std::array<graph::Ref, 3> state(graph::Tape& tape) const;

 private:
  int count_;
  Draw first_{};
};

// What stands for a tensor without elements, which has no value.
graph::Ref empty_array(graph::Tape& tape, const hlo::Type& type);

}  // namespace podling::aten
