#include "graph/stacks/copies.h"

#include <future>

#include "graph/cache.h"
#include "graph/stacks/stack_ops.h"
#include "hlo/ir/module.h"
#include "hlo/ops/ops.h"

namespace podling::graph {
namespace {

constexpr size_t kMostPrograms = 1024;

using ExecutablePtr = std::shared_ptr<const runtime::Executable>;
using Outcome = std::future<std::optional<std::string>>;

// Runs an op with one result on one device. With `in_place`, that takes over the first argument.
std::pair<runtime::BufferPtr, Outcome> run(const OpPtr& op, bool in_place, runtime::Client& client,
                                           runtime::Launch launch) {
  static auto& programs = immortal<Cache<std::array<int32_t, 2>, ExecutablePtr>>(kMostPrograms);
  const ExecutablePtr program = programs.find_or_make({op->id, launch.device}, [&] {
    hlo::Module module{op->fragment, std::vector<hlo::Module::Parameter>(launch.arguments.size())};
    if (in_place) module.parameters[0].alias = 0;
    hlo::Signature signature = module.signature();
    signature.only_copies = true;
    return DeviceGroup(client, launch.device, Mode::kIndependent)
        .compile(module.print(), signature, /*communicates=*/false);
  });
  const auto outcome = std::make_shared<std::promise<std::optional<std::string>>>();
  const auto done = [outcome, program](const auto& error) { outcome->set_value(error); };
  return {client.execute(*program, std::span(&launch, 1), {}, done)[0][0], outcome->get_future()};
}

runtime::BufferPtr upload(int64_t row, runtime::Client& client, int device) {
  return client.upload(Scalar{hlo::kI32, {static_cast<uint64_t>(row)}}.to_array(), device);
}

}  // namespace

runtime::Buffers copy_row(const runtime::Buffers& stack, hlo::DType dtype, int64_t row,
                          const DeviceGroup& group) {
  const OpPtr op = row_op({dtype, stack[0]->shape()});
  runtime::Buffers buffers;
  for (const int device : group.devices()) {
    const runtime::Buffers arguments = {stack[buffers.size()], upload(row, group.client(), device)};
    buffers.push_back(run(op, false, group.client(), {device, arguments}).first);
  }
  return buffers;
}

// Row by row, as a join of many takes long to compile.
runtime::Buffers copy_into_stack(const std::vector<runtime::Buffers>& rows, hlo::DType dtype,
                                 const DeviceGroup& group) {
  const hlo::Type row{dtype, rows[0][0]->shape()};
  const hlo::Type whole = stacked(row, std::ssize(rows));
  const OpPtr repeat =
      make_op({row}, [&](const hlo::Values& x) { return broadcast(x[0], whole.shape); });
  const OpPtr insert = make_op({whole, row, {hlo::kI32, {}}}, [](const hlo::Values& x) {
    return update_slice_in_dim(x[0], 0, x[2], unsqueeze(x[1], 0));
  });

  runtime::Client& client = group.client();
  runtime::Buffers stack(group.devices().size());
  std::vector<Outcome> outcomes;
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    for (size_t shard = 0; shard < stack.size(); ++shard) {
      const int device = group.devices()[shard];
      const runtime::BufferPtr& part = rows[i][shard];
      std::tie(stack[shard], outcomes.emplace_back()) =
          i == 0 ? run(repeat, false, client, {device, {part}})
                 : run(insert, true, client,
                       {device, {stack[shard], part, upload(i, client, device)}});
    }
  }
  for (Outcome& outcome : outcomes) {
    if (const std::optional<std::string> error = outcome.get()) throw hlo::Error(*error);
  }
  return stack;
}

}  // namespace podling::graph
