#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/host_array.h"

namespace podling::aten {

// A CPU tensor on the same memory.
at::Tensor as_tensor(const runtime::HostArray& array);
// The same view as `tensor`, of a CPU copy of its storage.
at::Tensor host_view(const at::Tensor& tensor, const c10::Storage& storage);

// The tensor's elements on the CPU. The result may share memory with the engine: do not write to
// it.
at::Tensor download(const at::Tensor& tensor);
// Computes the tensor's storage, and raises what download() would.
void require_value(const at::Tensor& tensor);
// Whether a failed step has left it without a value.
bool has_failed(const at::Tensor& tensor);
// Writes `source`, which is on any device and broadcasts, without checking for overlap.
void assign(const at::Tensor& tensor, const at::Tensor& source);
// A new xla tensor with the elements of `source`, and its strides if those are dense.
at::Tensor upload(const at::Tensor& source, c10::Device device);

}  // namespace podling::aten
