// PyTorch's RNNs call their cell once for each step, so a program would grow with the length.
#include <ATen/autocast_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/dropout.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <algorithm>

#include "aten/dispatch/dispatcher.h"
#include "aten/kernels/packing.h"
#include "aten/tensor/transfer.h"
#include "ops/nn/recurrence.h"

namespace podling::aten {
namespace {

using enum ops::RnnCell;
using ops::RnnCell;
using torch::autograd::AutogradContext;
using Tensors = std::vector<at::Tensor>;
using Optional = std::optional<at::Tensor>;

// The tensors of podling::rnn, and then those of its results that the gradient needs.
enum Saved : uint8_t { kGiven, kH, kC, kWeight, kBias, kProjection, kLengths, kOutput };

// podling::rnn in ops that autograd can differentiate any number of times.
Tensors unrolled(const Tensors& x, RnnCell cell, bool reverse) {
  at::Tensor h = x[kH];
  at::Tensor c = x[kC];
  Tensors outputs = x[kGiven].unbind(0);
  const int64_t steps = std::ssize(outputs);
  for (int64_t step = 0; step < steps; ++step) {
    const int64_t time = reverse ? steps - 1 - step : step;
    const auto if_real = [&](const at::Tensor& next, const at::Tensor& otherwise) {
      if (!x[kLengths].defined()) return next;
      return at::where(x[kLengths].gt(time).unsqueeze(1), next, otherwise);
    };
    const at::Tensor recurrent = at::linear(h.to(x[kWeight].dtype()), x[kWeight], x[kBias]);
    at::Tensor next = outputs[time] + recurrent;
    if (cell == kLstm) {
      const Tensors sums = next.chunk(4, 1);
      c = if_real(sums[1].sigmoid() * c + sums[0].sigmoid() * sums[2].tanh(), c);
      next = sums[3].sigmoid() * c.tanh();
      if (x[kProjection].defined()) next = at::linear(next, x[kProjection]);
    } else if (cell == kGru) {
      const Tensors gates = next.sigmoid().chunk(3, 1);
      const at::Tensor fresh =
          (outputs[time].chunk(3, 1)[2] + gates[0] * recurrent.chunk(3, 1)[2]).tanh();
      next = (h - fresh) * gates[1] + fresh;
    } else {
      next = cell == kTanh ? next.tanh() : next.relu();
    }
    outputs[time] = if_real(next, next.new_zeros({}));
    h = if_real(next, h);
  }
  return {at::stack(outputs), h, c};
}

// Gradients that have gradients of their own.
Tensors differentiable_gradients(Tensors x, const Tensors& grads, RnnCell cell, bool reverse) {
  const auto is_wanted = [](const at::Tensor& it) { return it.defined() && it.requires_grad(); };
  // One operand may have been computed from another, and that way must not count twice.
  Tensors inputs;
  for (at::Tensor& it : x) {
    if (is_wanted(it)) inputs.push_back(it = it.alias());
  }
  Tensors outputs;
  Tensors seeds;
  const Tensors results = unrolled(x, cell, reverse);
  for (size_t i = 0; i < results.size(); ++i) {
    if (!is_wanted(results[i])) continue;
    outputs.push_back(results[i]);
    seeds.push_back(grads[i]);
  }
  const Tensors found = torch::autograd::grad(outputs, inputs, seeds, /*retain_graph=*/true,
                                              /*create_graph=*/true, /*allow_unused=*/true);
  auto next = found.begin();
  for (at::Tensor& it : x) it = is_wanted(it) ? *next++ : at::Tensor();
  return x;
}

struct Recurrence : torch::autograd::Function<Recurrence> {
  static Tensors forward(AutogradContext* context, const at::Tensor& given, const at::Tensor& h,
                         const at::Tensor& c, const at::Tensor& weight, const Optional& bias,
                         const Optional& projection, const Optional& lengths, int64_t cell,
                         bool reverse) {
    Tensors results =
        call_own("podling::rnn", {given, h, c, weight, bias, projection, lengths, cell, reverse});
    const at::Tensor none;
    context->save_for_backward({given, h, c, weight, bias.value_or(none), projection.value_or(none),
                                lengths.value_or(none), results[0], results[3], results[4]});
    context->saved_data = {{"cell", cell}, {"reverse", reverse}};
    results.resize(3);
    return results;
  }

  static Tensors backward(AutogradContext* context, Tensors grads) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
    const Tensors x = context->get_saved_variables();
    const int64_t cell = context->saved_data["cell"].toInt();
    const bool reverse = context->saved_data["reverse"].toBool();
    if (c10::GradMode::is_enabled() || !are_plain(grads)) {
      const at::AutoGradMode records(/*enabled=*/true);
      grads = differentiable_gradients({x.begin(), x.begin() + kOutput}, grads,
                                       static_cast<RnnCell>(cell), reverse);
    } else {
      grads = call_own("podling::rnn_backward",
                       {grads[0], grads[1], grads[2], x[kOutput], x[kOutput + 1], x[kOutput + 2],
                        x[kH], x[kC], x[kWeight], x[kProjection], x[kLengths], cell, reverse});
      if (!x[kBias].defined()) grads[kBias].reset();
    }
    grads.resize(kLengths + 3);
    return grads;
  }
};

// The arguments that all of PyTorch's RNN ops have, from `hx` to `bidirectional`.
class Layers {
 public:
  Layers(RnnCell cell, c10::ArrayRef<c10::IValue> arguments)
      : cell_(cell),
        states_(cell == kLstm ? arguments[0].toTensorVector() : Tensors{arguments[0].toTensor()}),
        weights_(arguments[1].toTensorVector()),
        biases_(arguments[2].toBool() ? 2 : 0),
        count_(arguments[3].toInt()),
        dropout_(arguments[4].toDouble()),
        trains_(arguments[5].toBool()),
        directions_(arguments[6].toBool() ? 2 : 1) {}

  // `input` is plain. If they do not suit it, PyTorch's composite serves, or says what is wrong.
  bool suit(const at::Tensor& input, int64_t batch) const {
    if (!are_plain(states_) || !are_plain(weights_) || input.numel() == 0 ||
        !input.is_floating_point() || states_.size() != (cell_ == kLstm ? 2 : 1)) {
      return false;
    }
    const auto is_like_input = [&](const at::Tensor& it) {
      return cast(it.scalar_type()) == cast(input.scalar_type());
    };
    const auto is_state = [&](const at::Tensor& it) {
      return it.dim() == 3 && it.numel() > 0 && it.size(0) == count_ * directions_ &&
             it.size(1) == batch && is_like_input(it);
    };
    if (!std::ranges::all_of(states_, is_state)) return false;

    const int64_t width = states_[0].size(2);
    const int64_t hidden = states_.back().size(2);
    const int64_t gates = std::array{1, 1, 3, 4}[static_cast<size_t>(cell_)] * hidden;
    std::vector<std::vector<int64_t>> shapes;
    for (int64_t i = 0; i < count_ * directions_; ++i) {
      shapes.push_back({gates, i < directions_ ? input.size(-1) : directions_ * width});
      shapes.push_back({gates, width});
      shapes.insert(shapes.end(), biases_, std::vector{gates});
      if (width != hidden) shapes.push_back({width, hidden});
    }
    return std::ranges::equal(weights_, shapes, [&](const at::Tensor& it, const auto& shape) {
      return it.sizes() == shape && is_like_input(it);
    });
  }

  // `x` is [steps, batch, features]. Gives the output and the last states.
  Tensors run(at::Tensor x, const Optional& lengths) const {
    std::vector<Tensors> last(states_.size());
    for (int64_t layer = 0; layer < count_; ++layer) {
      if (layer > 0) x = at::dropout(x, dropout_, trains_);
      Tensors outputs;
      for (int64_t direction = 0; direction < directions_; ++direction) {
        const Tensors results = run_one(x, lengths, layer * directions_ + direction);
        outputs.push_back(results[0]);
        for (size_t i = 0; i < last.size(); ++i) last[i].push_back(results[i + 1]);
      }
      x = at::cat(outputs, 2);
    }
    Tensors results = {x};
    for (const Tensors& states : last) results.push_back(at::stack(states));
    return results;
  }

 private:
  static c10::ScalarType cast(c10::ScalarType dtype) {
    const bool narrows = at::autocast::is_autocast_enabled(c10::kXLA) &&
                         c10::isFloatingType(dtype) && dtype != c10::kDouble;
    return narrows ? at::autocast::get_autocast_dtype(c10::kXLA) : dtype;
  }

  Tensors run_one(const at::Tensor& x, const Optional& lengths, int64_t index) const {
    const size_t each = weights_.size() / (count_ * directions_);
    const auto own = at::TensorList(weights_).slice(index * each, each);
    const at::Tensor given = at::linear(x, own[0], biases_ > 0 ? Optional(own[2]) : std::nullopt);
    const auto narrow = [&](const at::Tensor& it) { return it.to(given.scalar_type()); };
    const auto narrow_if = [&](bool exists, size_t i) {
      return exists ? Optional(narrow(own[i])) : std::nullopt;
    };
    // Under the CPU's autocast only a GRU keeps its state wide.
    const at::Tensor h = cell_ == kGru ? states_[0][index] : narrow(states_[0][index]);
    const at::Tensor c = cell_ == kLstm ? narrow(states_[1][index]) : h.new_empty({h.size(0), 0});
    return Recurrence::apply(given, h, c, narrow(own[1]), narrow_if(biases_ > 0, 3),
                             narrow_if(each % 2 == 1, each - 1), lengths,
                             static_cast<int64_t>(cell_), index % directions_ == 1);
  }

  RnnCell cell_;
  Tensors states_, weights_;
  int64_t biases_, count_;
  double dropout_;
  bool trains_;
  int64_t directions_;
};

// These give nothing for a call that they leave to PyTorch.
Tensors run_padded(RnnCell cell, c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const int64_t time = arguments.back().toBool() ? 1 : 0;
  const Layers layers(cell, arguments.slice(1));
  if (!are_plain(input) || input.dim() != 3 || !layers.suit(input, input.size(1 - time))) return {};
  Tensors results = layers.run(input.transpose(0, time), std::nullopt);
  if (time == 1) results[0] = results[0].transpose(0, 1);
  return results;
}

Tensors run_packed(RnnCell cell, c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& data = arguments[0].toTensor();
  const at::Tensor& batch_sizes = arguments[1].toTensor();
  const Layers layers(cell, arguments.slice(2));
  if (!are_plain(data) || data.dim() != 2 || !Packing::suits(data, batch_sizes) ||
      !layers.suit(data, batch_sizes[0].item<int64_t>())) {
    return {};
  }
  const Packing packing(batch_sizes, Packing::steps_of(data, batch_sizes), data.device());
  Tensors results =
      layers.run(packing.unpack(data), upload(packing.lengths().to(at::kInt), data.device()));
  results[0] = packing.pack(results[0]);
  return results;
}

template <RnnCell kCell>
void rnn(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = arguments_of(op, *stack);
  const bool is_packed = op.schema().overload_name() == "data";
  const Tensors results = (is_packed ? run_packed : run_padded)(kCell, arguments);
  if (results.empty()) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    return;
  }
  torch::jit::drop(*stack, arguments.size());
  stack->insert(stack->end(), results.begin(), results.end());
}

void implement_all(torch::Library& library) {
  impl_boxed<rnn<kTanh>>(library, {"rnn_tanh.input", "rnn_tanh.data"});
  impl_boxed<rnn<kRelu>>(library, {"rnn_relu.input", "rnn_relu.data"});
  impl_boxed<rnn<kGru>>(library, {"gru.input", "gru.data"});
  impl_boxed<rnn<kLstm>>(library, {"lstm.input", "lstm.data"});
}

TORCH_LIBRARY_FRAGMENT(podling, library) {
  library.def(
      "rnn(Tensor given, Tensor h, Tensor c, Tensor weight, Tensor? bias, Tensor? projection, "
      "Tensor? lengths, int cell, bool reverse) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  library.def(
      "rnn_backward(Tensor grad, Tensor grad_h, Tensor grad_c, Tensor output, Tensor cells, "
      "Tensor gates, Tensor h, Tensor c, Tensor weight, Tensor? projection, Tensor? lengths, "
      "int cell, bool reverse) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)");
}

// Above autograd, which differentiates the ops that they call; and below, for inference mode.
TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { implement_all(library); }
TORCH_LIBRARY_IMPL(aten, XLA, library) { implement_all(library); }

}  // namespace
}  // namespace podling::aten
