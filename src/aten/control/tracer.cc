#include "aten/control/tracer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/function.h>

#include "aten/tensor/bucket.h"
#include "aten/tensor/dtype.h"
#include "hlo/ops/ops.h"

namespace podling::aten {
namespace {

using graph::Ref;
using torch::autograd::Edge;

const hlo::Type kRandomState{hlo::kU32, {3}};
constexpr uint64_t kMostDraws = INT32_MAX;

[[noreturn]] void refuse_generator() {
  Tracer::refuse("it seeds the generator, or draws from one of its own. Use the default one");
}

}  // namespace

Tracer::Tracer(c10::Device device)
    : device_(device),
      first_node_(at::sequence_number::peek()),
      first_draw_(reserve_draws(std::nullopt, device.index(), 0)),
      generator_offset_(default_generator(device.index()).get_offset()) {}

Tracer::~Tracer() {
  if (!is_closed_) close();
}

Tracer* Tracer::active() {
  Tracer* tracer = innermost();
  return tracer != nullptr && &tracer->scratch_ == ScratchTape::innermost() ? tracer : nullptr;
}

void Tracer::refuse(const std::string& reason) {
  hlo::fail("the body of a loop or branch cannot be traced: {}.", reason);
}

Tracer::Traced Tracer::trace(c10::Device device, const std::function<void(Tracer&)>& body) {
  std::map<Ref, graph::ValuePtr> captured;
  graph::Step step;
  {
    Tracer tracer(device);
    body(tracer);
    graph::Tape& tape = tracer.scratch_.tape;
    const Ref past_last = tape.input({});
    for (Ref ref = ~0; ref > past_last; --ref) captured[ref] = tape.hold(ref);
    for (const graph::ValuePtr& value : tracer.placeholders_) {
      if (value->epoch == tape.epoch()) captured.erase(value->ref);
    }
    for (const auto& [storage, before, placeholder] : tracer.outside_) {
      if (!placeholder || placeholder->epoch != tape.epoch()) continue;
      TORCH_CHECK(storage.device() == device, "the body of a loop or branch on ", device,
                  " uses a tensor on ", storage.device());
      captured[placeholder->ref] = before.value;
    }
    step = tracer.close();
  }
  std::map<Ref, Operand> operands;
  for (const auto& [ref, value] : captured) {
    const graph::Step::Input& input = step.inputs[~ref];
    operands[ref] = value
                        ? tensor_of(value, input.type().shape, to_scalar_type(value->dtype), device)
                        : Operand(input.scalar);
  }
  return {Body(std::move(step)), std::move(operands)};
}

graph::Step Tracer::close() {
  is_closed_ = true;
  for (const auto& restore : edge_restorers_) restore();
  for (const Outside& it : outside_) cell_of(*it.storage.unsafeGetStorageImpl()) = it.before;
  at::Generator generator = default_generator(device_.index());
  generator.set_offset(generator_offset_);

  static const graph::FailurePtr& escaped =
      graph::immortal<graph::FailurePtr>(std::make_shared<const graph::Failure>(
          graph::Failure::kRuntimeError,
          "it was made in the body of a loop or branch, and can leave that only as a result"));
  graph::Step step = scratch_.tape.take();
  for (const graph::Step::Output& output : step.outputs) output.data->fail(escaped);
  for (const graph::ValuePtr& value : placeholders_) value->data->fail(escaped);
  return step;
}

graph::ValuePtr Tracer::placeholder(const hlo::Type& type) {
  return placeholders_.emplace_back(ScratchTape::placeholder(type));
}

void Tracer::note_use(const c10::Storage& storage, Cell& cell) {
  if (!known_.insert(storage.unsafeGetStorageImpl()).second) return;
  if (outer_ != nullptr) static_cast<Tracer*>(outer_)->note_use(storage, cell);
  Outside& outside = outside_.emplace_back(Outside{storage, cell, nullptr});
  if (!cell.value) return;
  hlo::Ints shape(cell.sizes.begin(), cell.sizes.end());
  if (cell.bucket) shape[cell.bucket->dim] = cell.bucket->capacity;
  cell.value = outside.placeholder = placeholder({cell.value->dtype, shape});
}

std::pair<at::Tensor, Ref> Tracer::argument(const hlo::Ints& shape, c10::ScalarType dtype) {
  const graph::ValuePtr value = placeholder({held_dtype(dtype, shape.size()), shape});
  return {tensor_of(value, shape, dtype, device_), scratch_.tape.use(value)};
}

Ref Tracer::result(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.device() == device_, "the body of a loop or branch on ", device_,
              " returns a tensor on ", tensor.device());
  if (tensor.numel() > 0) return read(scratch_.tape, tensor);
  return empty_array(scratch_.tape,
                     {held_dtype(tensor.scalar_type(), tensor.dim()), tensor.sizes().vec()});
}

std::vector<std::tuple<at::Tensor, Ref, Ref>> Tracer::writes() {
  std::vector<std::tuple<at::Tensor, Ref, Ref>> writes;
  for (const auto& [storage, before, placeholder] : outside_) {
    const Cell& now = cell_of(*storage.unsafeGetStorageImpl());
    if (now.value == placeholder) continue;
    if (!placeholder) refuse("it writes to an uninitialised tensor from outside. Use torch.zeros");
    if (before.bucket || now.dtype != before.dtype || now.sizes != before.sizes ||
        now.strides != before.strides) {
      refuse("it changes the shape or the dtype of a tensor from outside");
    }
    writes.emplace_back(make_view(storage, now.sizes, now.strides, 0, now.dtype),
                        scratch_.tape.use(placeholder), scratch_.tape.use(now.value));
  }
  return writes;
}

int Tracer::draws_until(Draw draw) const {
  const uint64_t count = draw.offset - first_draw_.offset;
  if (count > kMostDraws) refuse_generator();
  return static_cast<int>(count);
}

// A draw goes by the real generator's position, so a checkpoint that rewinds it repeats the draw.
std::array<Ref, 3> Tracer::random_state(Draw draw) {
  const int earlier = draws_until(draw);
  if (!random_state_) random_state_ = placeholder(kRandomState);
  const auto words = [&](const hlo::Values& state) {
    const auto word = [&](int64_t i) { return reshape(slice_in_dim(state[0], 0, i, i + 1), {}); };
    return hlo::Values{word(0), word(1), word(2) + earlier};
  };
  const Ref first =
      scratch_.tape.append(graph::intern(hlo::write_fragment({kRandomState}, words), "view"),
                           std::array{scratch_.tape.use(random_state_)});
  return {first, first + 1, first + 2};
}

std::optional<std::tuple<int, Ref, Ref>> Tracer::draws() {
  if (!random_state_) return std::nullopt;
  const int count = draws_until(reserve_draws(std::nullopt, device_.index(), 0));
  const graph::OpPtr advance = graph::make_op({kRandomState}, [&](const hlo::Values& state) {
    return state[0] + hlo::literal(hlo::Ints{0, 0, count}, hlo::kU32);
  });
  const Ref before = scratch_.tape.use(random_state_);
  return std::tuple(count, before, scratch_.tape.append(advance, std::array{before}));
}

std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>> Tracer::cut_edges(
    const std::vector<at::Tensor>& results, const std::vector<at::Tensor>& arguments) {
  namespace impl = torch::autograd::impl;
  const uint64_t last_node = at::sequence_number::peek();
  std::unordered_set<const torch::autograd::Node*> seen;
  for (const at::Tensor& leaf : arguments) seen.insert(impl::try_get_grad_accumulator(leaf).get());
  std::vector<Edge> pending;
  pending.reserve(results.size());
  for (const at::Tensor& result : results) pending.push_back(impl::gradient_edge(result));

  std::vector<at::Tensor> leaves;
  std::vector<at::Tensor> sources;
  std::unordered_map<Edge, Edge> replaced;
  while (!pending.empty()) {
    const Edge from = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(from.function.get()).second) continue;
    for (size_t i = 0; i < from.function->num_outputs(); ++i) {
      Edge& to = from.function->next_edges()[i];
      if (!to.is_valid() || seen.contains(to.function.get())) continue;
      if (const uint64_t node = to.function->sequence_nr();
          node >= first_node_ && node < last_node) {
        pending.push_back(to);
        continue;
      }
      if (!replaced.contains(to)) {
        const auto& like = to.function->input_metadata(to.input_nr);
        const auto empty = [&] {
          return at::empty_symint(like.shape_as_dim_vector(), like.options());
        };
        replaced[to] = impl::gradient_edge(leaves.emplace_back(empty().requires_grad_()));
        impl::set_gradient_edge(sources.emplace_back(empty()), to);
      }
      edge_restorers_.emplace_back([from, i, to] { from.function->next_edges()[i] = to; });
      to = replaced[to];
    }
  }
  return {leaves, sources};
}

Draws::Draws(const std::optional<at::Generator>& generator, c10::Device device, int count)
    : count_(count) {
  const bool is_traced = Tracer::active() != nullptr;
  if (is_traced && generator && generator->defined() &&
      *generator != default_generator(device.index())) {
    refuse_generator();
  }
  if (is_traced || ScratchTape::innermost() == nullptr) {
    first_ = reserve_draws(generator, device.index(), count);
  }
}

std::array<Ref, 3> Draws::state(graph::Tape& tape) const {
  if (Tracer* tracer = Tracer::active()) return tracer->random_state(first_);
  if (ScratchTape* scratch = ScratchTape::innermost()) return scratch->draw(count_);
  return tape.random_state(first_.seed, first_.offset);
}

Ref empty_array(graph::Tape& tape, const hlo::Type& type) {
  return tape.append(
      graph::make_op({}, [&](const hlo::Values&) { return hlo::full(type.shape, 0, type.dtype); }),
      {});
}

}  // namespace podling::aten
