#include "aten/dispatch/fallback.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>
#include <set>

#include "aten/control/tracer.h"
#include "aten/dispatch/hooks.h"
#include "aten/dispatch/inference.h"
#include "aten/kernels/layouts.h"
#include "aten/tensor/access.h"
#include "aten/tensor/generator.h"
#include "aten/tensor/transfer.h"
#include "graph/metrics.h"

namespace podling::aten {
namespace {

at::Tensor all_of_storage(const at::Tensor& tensor) {
  return make_view(tensor.storage(), {storage_numel(tensor)}, {1}, 0, tensor.scalar_type());
}

// CPU twins of a call's xla tensors. Storages that the op writes are copied whole, so that the CPU
// sees the same strides and overlaps, and raises where it would for its own tensors.
class Twins {
 public:
  Twins(const Route& route, const Signature& signature) {
    for (size_t i = 0; i < signature.tensors.size(); ++i) {
      if (route.arguments[signature.tensor_arguments[i]].written) {
        written_.emplace(signature.tensors[i]->storage().unsafeGetStorageImpl(), at::Tensor());
      }
    }
  }

  at::Tensor of(const at::Tensor& tensor) {
    if (!tensor.is_xla()) return tensor;
    at::Tensor& twin = twins_[tensor.unsafeGetTensorImpl()];
    if (twin.defined()) return twin;
    const auto written = written_.find(tensor.storage().unsafeGetStorageImpl());
    if (written == written_.end()) return twin = tensor.cpu();
    if (!written->second.defined()) written->second = all_of_storage(tensor).cpu();
    return twin = host_view(tensor, written->second.storage());
  }

  void write_back(const at::Tensor& tensor) {
    const at::Tensor twin = of(tensor);
    if (twin.sizes() != tensor.sizes() || twin.strides() != tensor.strides()) {
      tensor.set_(tensor.storage(), tensor.storage_offset(), twin.sizes(), twin.strides());
    }
    assign(tensor, twin);
  }

 private:
  std::map<const c10::StorageImpl*, at::Tensor> written_;
  std::map<const c10::TensorImpl*, at::Tensor> twins_;
};

// The device's generator decides the numbers, so that seeding and restoring it still work.
at::Generator seeded_from_device(const Signature& signature) {
  const Draw draw = reserve_draws(signature.generator, signature.device.index(), 1);
  const uint64_t mixed = graph::HashWords()(std::array{draw.seed, draw.offset, draw.seed});
  return at::detail::createCPUGenerator(mixed);
}

void report(const Route& route, const std::string& reason) {
  static auto& mutex = graph::immortal<std::mutex>();
  static auto& warned = graph::immortal<std::set<std::string>>();
  const std::string& name = route.op.schema().name();
  graph::count(name);
  std::unique_lock lock(mutex);
  const bool first = warned.insert(name).second;
  lock.unlock();
  if (first) python_hooks.warn_of_fallback(name, reason);
}

}  // namespace

void run_on_cpu(const Route& route, const Signature& signature, const std::string& reason,
                torch::jit::Stack& stack, bool is_bug) {
  const c10::FunctionSchema& schema = route.op.schema();
  if (Tracer::active() != nullptr && !is_own(route.op)) {
    Tracer::refuse(hlo::format("{} would run on the CPU, as {}", schema.name(), reason));
  }
  hlo::require(ScratchTape::innermost() == nullptr && !is_own(route.op), "{}: {}", schema.name(),
               reason);
  TORCH_CHECK_NOT_IMPLEMENTED(
      std::ranges::none_of(schema.returns(),
                           [](const c10::Argument& result) {
                             return result.alias_info() && !result.alias_info()->isWrite();
                           }),
      schema.name(), " returns a view, and has no implementation for xla tensors");

  const graph::Span span("fallback", schema.name());
  const PlainDispatch plain;
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, route.arguments.size());
  Twins twins(route, signature);
  torch::jit::Stack on_cpu;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (*schema.arguments()[i].type() == *c10::OptionalType::create(c10::GeneratorType::get())) {
      on_cpu.emplace_back(seeded_from_device(signature));
    } else if (arguments[i].isDevice() && arguments[i].toDevice().is_xla()) {
      on_cpu.emplace_back(c10::Device(c10::kCPU));
    } else {
      on_cpu.push_back(map_tensors(arguments[i], [&](const at::Tensor& t) { return twins.of(t); }));
    }
  }
  route.op.callBoxed(on_cpu);
  hlo::require(!is_bug,
               "{}: the lowering has failed on a call that PyTorch accepts: {}. This is a bug in "
               "Podling. Until it is mended, make this call with CPU tensors.",
               schema.name(), reason);

  std::map<const c10::TensorImpl*, at::Tensor> originals;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!route.arguments[i].written) continue;
    map_tensors(arguments[i], [&](const at::Tensor& tensor) {
      twins.write_back(tensor);
      return originals[twins.of(tensor).unsafeGetTensorImpl()] = tensor;
    });
  }
  for (c10::IValue& result : on_cpu) {
    result = map_tensors(result, [&](const at::Tensor& tensor) {
      const auto original = originals.find(tensor.unsafeGetTensorImpl());
      if (original != originals.end()) return original->second;
      require_dense(schema.name(), tensor.key_set());
      return upload(tensor, signature.device);
    });
  }
  torch::jit::drop(stack, arguments.size());
  std::ranges::move(on_cpu, std::back_inserter(stack));
  report(route, reason);
}

}  // namespace podling::aten
