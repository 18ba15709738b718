// Runs the calls of kernels.h. The work is shared out among XLA's threads, and each runs
// PyTorch on one: OpenMP's own threads would spin between the calls, on the cores that XLA needs.
#include "backends/cpu/kernels.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <dlfcn.h>

#include <utility>

#include "backends/cpu/convolution.h"
#include "backends/cpu/host_calls.h"
#include "backends/cpu/row_product.h"

namespace podling::cpu {
namespace {

// In multiplications: less is not worth waking a thread for.
constexpr int64_t kSmallestPiece = 1 << 18;
constexpr int64_t kSmallestRows = 1 << 17;  // of one row's product, which waits for memory

// at::set_num_threads would change the user's threads too.
void keep_to_this_thread() {
  thread_local bool is_kept = false;
  if (std::exchange(is_kept, true)) return;
  at::internal::lazy_init_num_threads();
  void* torch = dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD);
  for (const char* name : {"omp_set_num_threads", "MKL_Set_Num_Threads_Local"}) {
    if (void* set = dlsym(torch, name)) reinterpret_cast<void (*)(int)>(set)(1);
  }
}

// Calls work(piece, start, length) for pieces of [0, size), each a multiple of `unit` but the last.
template <typename Work>
HostWork share_out(int64_t most_pieces, int64_t size, int64_t unit, Work work) {
  const int64_t length = (size + most_pieces * unit - 1) / (most_pieces * unit) * unit;
  return {(size + length - 1) / length, [=](int64_t piece) {
            keep_to_this_thread();
            const at::AutoDispatchBelowADInplaceOrView no_autograd;
            work(piece, piece * length, std::min(length, size - piece * length));
          }};
}

at::Tensor wrap(const HostCall::Array& array) {
  return at::from_blob(array.data, {array.shape.data(), array.shape.size()}, at::kFloat);
}

// One row times a transposed matrix. Nothing is packed, so small pieces cost no more than large.
HostWork multiply_one_row(const HostCall& call) {
  const auto* matrix = static_cast<const float*>(call.operands[1].data);
  const int64_t rows = call.operands[1].shape[0];
  const int64_t columns = call.operands[1].shape[1];
  const std::span x(static_cast<const float*>(call.operands[0].data), columns);
  const std::span result(static_cast<float*>(call.result.data), rows);
  const auto pieces = std::clamp<int64_t>(rows * columns / kSmallestRows, 1, 8 * call.threads);
  return share_out(pieces, rows, 16, [=](int64_t /*piece*/, int64_t start, int64_t length) {
    multiply_rows(matrix + start * columns, x, result.subspan(start, length));
  });
}

HostWork multiply(const HostCall& call) {
  if (call.result.shape[0] == 1 && call.numbers[2] != 0) return multiply_one_row(call);
  const auto operand = [&](size_t i) {
    return call.numbers[1 + i] != 0 ? wrap(call.operands[i]).t() : wrap(call.operands[i]);
  };
  const at::Tensor a = operand(0);
  const at::Tensor b = operand(1);
  const at::Tensor result = wrap(call.result);
  const int64_t dim = result.size(0) > result.size(1) ? 0 : 1;
  const auto pieces = std::clamp<int64_t>(a.numel() * b.size(1) / kSmallestPiece, 1, call.threads);
  return share_out(pieces, result.size(dim), 16,
                   [=](int64_t /*piece*/, int64_t start, int64_t length) {
                     at::Tensor part = result.narrow(dim, start, length);
                     at::mm_out(part, dim == 0 ? a.narrow(0, start, length) : a,
                                dim == 1 ? b.narrow(1, start, length) : b);
                   });
}

HostWork convolve(const HostCall& call) {
  const auto kernel = static_cast<Kernel>(call.numbers[0]);
  const auto pair = [&](size_t at) { return std::array{call.numbers[at], call.numbers[at + 1]}; };
  const at::Tensor a = wrap(call.operands[0]);
  const at::Tensor b = wrap(call.operands[1]);
  const at::Tensor result = wrap(call.result);
  const Convolution whole{.kernel = kernel,
                          .x = kernel == kInputGradient ? result : a,
                          .weight = kernel == kWeightGradient ? result : b,
                          .y = kernel == kConvolution ? result : (kernel == kInputGradient ? a : b),
                          .stride = pair(2),
                          .padding = pair(4),
                          .dilation = pair(6),
                          .groups = call.numbers[1]};

  // Each piece reads and repacks whatever is not split, so that should be the smaller.
  if (whole.groups == 1 && whole.weight.numel() > std::max(whole.x.numel(), whole.y.numel())) {
    return share_out(call.threads, result.size(kernel == kWeightGradient ? 0 : 1), 16,
                     [=](int64_t /*piece*/, int64_t start, int64_t length) {
                       whole.of_channels(start, length).run();
                     });
  }
  const auto sums = std::make_shared<std::vector<at::Tensor>>(call.threads);
  HostWork work =
      share_out(call.threads, a.size(0), 1, [=](int64_t piece, int64_t start, int64_t length) {
        Convolution part = whole.of_images(start, length);
        if (kernel == kWeightGradient && piece > 0) {
          part.weight = (*sums)[piece] = at::empty_like(result);
        }
        part.run();
      });
  // In a fixed order, so that the rounding is the same each time.
  work.finish = [sums, result] {
    for (const at::Tensor& sum : *sums) {
      if (sum.defined()) result.add_(sum);
    }
  };
  return work;
}

}  // namespace

HostWork work_of(const HostCall& call) {
  return call.numbers[0] == kProduct ? multiply(call) : convolve(call);
}

}  // namespace podling::cpu
