#include "graph/execution/executor.h"

#include <cstdio>
#include <future>

#include "graph/execution/recovery.h"
#include "graph/execution/uploads.h"
#include "graph/hooks.h"
#include "graph/metrics.h"
#include "graph/program/undo.h"
#include "graph/stacks/copies.h"
#include "runtime/process.h"

namespace podling::graph {
namespace {

constexpr size_t kMostScalars = 512;
constexpr int kMostBisections = 32;

FailurePtr failure_of(const std::string& reason) {
  if (!is_out_of_memory(reason)) {
    return std::make_shared<Failure>(Failure::kRuntimeError, "an XLA program failed: " + reason);
  }
  return std::make_shared<Failure>(
      Failure::kOutOfMemory,
      "xla out of memory. Try a smaller batch; `podling fit` shows what a step needs. " + reason);
}

void fail_all(const std::vector<Step::Output>& outputs, const FailurePtr& failure) {
  for (const Step::Output& output : outputs) output.data->fail(failure);
}

std::vector<std::weak_ptr<Data>> outputs_of(const Step& step) {
  std::vector<std::weak_ptr<Data>> outputs;
  outputs.reserve(step.outputs.size());
  for (const Step::Output& output : step.outputs) outputs.emplace_back(output.data);
  return outputs;
}

int64_t donatable_bytes(const Step& step) {
  int64_t bytes = 0;
  for (const Step::Input& input : step.inputs) {
    if (input.donatable) bytes += input.data->type.bytes();
  }
  return bytes;
}

void make_copies(Step& step) {
  try {
    for (DataPtr& copy : step.copies) resident(*std::exchange(copy, nullptr), *step.group);
  } catch (const hlo::Error&) {
    step.copies.clear();  // they keep their parts, and whatever needs one raises this
  }
}

// Later steps are looked up by the shardings of their inputs, before this one has run.
void place_outputs(const Step& step, const Program& program) {
  program.for_each_output(step,
                          [&](size_t i, Data& data) { data.place(program.results[i].sharding); });
}

// As torch_xla's guides ask for it: TF_CPP_VMODULE=xla_graph_executor=5.
bool logs_executions() {
  constexpr std::string_view kModule = "xla_graph_executor=";
  const std::string levels = runtime::variable("TF_CPP_VMODULE").value_or("");
  const size_t at = levels.find(kModule);
  return at != std::string::npos && std::strtol(&levels[at + kModule.size()], nullptr, 10) >= 3;
}

void log_execution(const Program& program, const DeviceGroup& group) {
  std::string platform = group.client().platform();
  for (char& letter : platform) letter = static_cast<char>(std::toupper(letter));
  std::string devices;
  for (const int64_t partition : group.partitions()) {
    devices += hlo::format("{}{}:{}", devices.empty() ? "" : ",", platform, partition);
  }
  const std::string line =
      hlo::format("Executing IR graph hash {:016x} on devices: {}\n", program.hash, devices);
  std::fputs(line.c_str(), stderr);
}

}  // namespace

runtime::Buffers resident(Data& data, const DeviceGroup& group) {
  const std::vector<DataPtr> parts = data.whole().parts();
  if (const auto& [stack, index] = data.row; stack) {
    return parts.empty() ? copy_row(resident(*stack, group), data.type.dtype, index, group)
                         : resident(*parts[index], group);
  }
  if (!parts.empty()) {
    std::vector<runtime::Buffers> rows;
    rows.reserve(parts.size());
    for (const DataPtr& part : parts) rows.push_back(resident(*part, group));
    data.fill(rows.size() == 1 ? rows[0]
                               : with_digests(copy_into_stack(rows, data.type.dtype, group), rows));
  }
  runtime::Buffers buffers = data.buffers();
  // What a failed check has spoiled still has buffers, and other replicas may wait for this step.
  if (buffers.size() == group.devices().size()) return buffers;
  if (const FailurePtr failure = data.failure()) throw hlo::Error(failure->what());
  const Stopwatch stopwatch;
  if (group.partitioned() || !data.hand_over(group.client(), group.devices()[0])) {
    // What one device got before SPMD began goes to all.
    const runtime::HostArray host =
        buffers.empty() ? data.host() : group.download(buffers, data.type, nullptr);
    if (!host.bytes) return data.buffers();  // another thread has just uploaded it
    data.fill(group.upload(host, data.sharding().value_or(nullptr)));
  }
  stopwatch.sample("TransferToDeviceTime", data.type.bytes());
  sample("OutboundData", static_cast<double>(data.type.bytes()));
  return data.buffers();
}

Executor::Executor(int device)
    : device_(device), scalars_(kMostScalars), worker_([this] { work(); }) {}

Executor::~Executor() {
  progress_.wait(progress_.last_step());
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  queued_.notify_one();
  worker_.join();
}

std::vector<Executor::Submitted> Executor::submit(Step step, const char* cause, bool may_split) {
  std::vector<Submitted> submitted;
  ProgramPtr program = programs_.find(step);
  const std::vector<Step::Output> outputs = program ? std::vector<Step::Output>() : step.outputs;
  submit_parts(std::move(step), std::move(program), cause, may_split, submitted);
  const uint64_t last = progress_.last_step();
  // A read hears of a failure in any part, as it would from one program.
  for (const Step::Output& output : outputs) output.data->step = last;
  in_flight_ = {in_flight_[1], last};
  return submitted;
}

void Executor::submit_parts(Step step, ProgramPtr program, const char* cause, bool may_split,
                            std::vector<Submitted>& submitted) {
  std::vector<Step> parts = !program && may_split ? splitter_.split(step) : std::vector<Step>();
  if (parts.empty()) {
    submitted.push_back(enqueue(std::move(step), std::move(program), cause, !submitted.empty()));
    return;
  }
  count("SplitStep");
  parts[0].copies = std::move(step.copies);
  for (Step& part : parts) {
    ProgramPtr its_program = programs_.find(part);
    // The replicas have cut this one alike, and might not do so again.
    const bool may_split_again = !part.communicates;
    submit_parts(std::move(part), std::move(its_program), cause, may_split_again, submitted);
  }
}

Executor::Submitted Executor::enqueue(Step step, ProgramPtr program, const char* cause,
                                      bool is_later_part) {
  const uint64_t id = progress_.begin_step();
  for (const Step::Output& output : step.outputs) output.data->step = id;
  sample("TensorsGraphSize", static_cast<double>(step.ops.size()));
  Job job{.id = id, .step = std::make_shared<Step>(std::move(step)), .program = std::move(program)};
  const auto prepare = [this, cause](Job& it) {
    if (it.program) {
      count("CachedCompile");
      place_outputs(*it.step, *it.program);
    } else {
      it.recipe = std::make_shared<Recipe>(it.offsets->settle(*it.step), device_, cause);
    }
  };

  Submitted submitted{job.program ? in_flight_[0] : id};
  if (job.program) {
    splitter_.note_reuse(job.program->number);
  } else {
    job.offsets = history_.decide(*job.step);
  }
  if (job.program || !is_later_part) {
    prepare(job);
    submitted.recipe = job.recipe;
  } else {
    const auto late_recipe = std::make_shared<std::promise<RecipePtr>>();
    submitted.late_recipe = late_recipe->get_future();
    job.look_up = [this, prepare, late_recipe](Job& it) {
      it.program = programs_.find(*it.step);
      prepare(it);
      late_recipe->set_value(it.recipe);
    };
  }
  if (!job.program) splitter_.note_program(job.recipe ? job.recipe->number : 0);
  job.generation = failures_.add_step(id, job.step);
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  queued_.notify_one();
  return submitted;
}

void Executor::work() {
  while (true) {
    std::unique_lock lock(mutex_);
    queued_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    if (job.look_up) std::exchange(job.look_up, nullptr)(job);
    run(job);
  }
}

void Executor::run(const Job& job) {
  // The step is finished once this function and the program have both let go of this.
  const std::shared_ptr<void> finish(nullptr,
                                     [this, id = job.id](void*) { progress_.finish_step(id); });
  make_copies(*job.step);
  FailurePtr failure;
  if (!job.program) {
    failure = attempt(job);
  } else {
    try {
      const auto ended = job.step->runs_alone ? std::make_shared<std::promise<void>>() : nullptr;
      launch(
          job, job.program, /*donate=*/true,
          [this, finish, ended, id = job.id, outputs = outputs_of(*job.step)](const auto& error) {
            if (ended) ended->set_value();
            if (!error) return;
            const FailurePtr late = failure_of(*error);
            for (const auto& output : outputs) {
              if (const DataPtr data = output.lock()) data->fail(late);
            }
            failures_.add_failure(id, late, 0);
          });
      if (ended) ended->get_future().wait();
    } catch (const std::exception& error) {
      failure = failure_of(error.what());
    }
  }
  if (failure) recover(job, failure);
  // The log keeps the step for a while, and must not keep its memory.
  for (Step::Input& input : job.step->inputs) input.data = nullptr;
  for (Step::Output& output : job.step->outputs) output.data = nullptr;
}

// Compiles and runs to the end. Most programs that fail do so the first time, and knowing it here,
// with the inputs intact, is what lets recover() save the tensors.
FailurePtr Executor::attempt(const Job& job) {
  const Step& step = *job.step;
  try {
    const ProgramPtr program = compile(job.offsets ? job.offsets->settle(step) : step, *job.recipe);
    if (!program->executable) return nullptr;
    place_outputs(step, *program);
    const auto outcome = std::make_shared<std::promise<std::optional<std::string>>>();
    launch(job, program, /*donate=*/job.id != 0 && donatable_bytes(step) > kSpareBytes,
           [outcome](const auto& error) { outcome->set_value(error); });
    if (const auto error = outcome->get_future().get()) throw hlo::Error(*error);
    if (job.id != 0) programs_.insert(step, job.offsets, program);
    return nullptr;
  } catch (const std::exception& error) {
    if (!step.is_peek) status_.clear();
    return failure_of(error.what());
  }
}

void Executor::recover(const Job& job, const FailurePtr& failure) {
  const Step& step = *job.step;
  if (step.is_peek) return fail_all(step.outputs, failure);
  const bool is_out_of_memory = failure->kind == Failure::kOutOfMemory;
  const bool undoes_all = std::exchange(failed_generation_, job.generation) == job.generation;
  Recovery recovery(step, is_out_of_memory, undoes_all);
  failures_.add_failure(job.id, failure, recovery.first_undone);
  for (const auto& [output, input] : recovery.restored) {
    try {
      if (!restore(*output, input, *step.group)) output->fail(failure);
    } catch (const hlo::Error&) {
      output->fail(failure);
    }
  }
  for (const DataPtr& output : recovery.lost) output->fail(failure);
  if (recovery.computed.outputs.empty()) return;

  const auto recipe = std::make_shared<Recipe>(recovery.computed, device_, "recovery");
  const Job rest{0, job.generation, std::make_shared<Step>(std::move(recovery.computed)), nullptr,
                 recipe};
  // All ranks run out of memory together. After another failure, this one would be out of step.
  const bool is_alone = !step.group->depends_on_others(rest.step->communicates);
  if ((is_alone || is_out_of_memory) && !attempt(rest)) return;
  if (is_alone && !is_out_of_memory) return bisect(rest, failure);
  fail_all(rest.step->outputs, failure);
}

// Runs halves of a step's unconnected parts, so that only those at fault lose their results.
void Executor::bisect(const Job& job, const FailurePtr& failure) {
  using Parts = std::span<const std::vector<Step::Output>>;
  int attempts = 0;
  const std::function<void(Parts)> split = [&](Parts parts) {
    if (parts.size() <= 1 || attempts >= kMostBisections) {
      for (const auto& part : parts) fail_all(part, failure);
      return;
    }
    for (const Parts half : {parts.first(parts.size() / 2), parts.subspan(parts.size() / 2)}) {
      std::vector<Step::Output> outputs;
      for (const auto& part : half) outputs.insert(outputs.end(), part.begin(), part.end());
      Job smaller = job;
      smaller.step = std::make_shared<Step>(job.step->ancestors(std::move(outputs)));
      ++attempts;
      if (attempt(smaller)) split(half);
    }
  };
  split(job.step->unconnected_outputs());
}

runtime::Buffers Executor::status_before(const Job& job) {
  const DeviceGroup& group = *job.step->group;
  const bool has_failed = failed_generation_ == job.generation;
  if (!has_failed && status_generation_ == job.generation &&
      status_.size() == group.devices().size()) {
    return status_;
  }
  const uint64_t code = has_failed ? Status::of(Failure::kRuntimeError) : 0;
  return buffers_of({.scalar = {hlo::kI32, {code}}}, group);
}

void Executor::launch(const Job& job, const ProgramPtr& program, bool donate,
                      runtime::OnDone done) {
  const Step& step = *job.step;
  const DeviceGroup& group = *step.group;
  std::vector<runtime::Launch> launches;
  for (const int device : group.devices()) {
    launches.emplace_back(device).arguments.reserve(program->inputs.size());
  }
  std::vector<int64_t> keep;
  for (size_t i = 0; i < program->inputs.size(); ++i) {
    const size_t input = program->inputs[i];
    runtime::Buffers buffers =
        input < step.inputs.size() ? buffers_of(step.inputs[input], group) : status_before(job);
    for (size_t device = 0; device < launches.size(); ++device) {
      launches[device].arguments.push_back(std::move(buffers.at(device)));
    }
    if (program->aliased[i] && !(donate && step.inputs[input].donatable)) {
      keep.push_back(static_cast<int64_t>(i));
    }
  }
  if (program->fingerprint) {
    if (group.partitioned()) note_uploads(step, program->inputs, launches);
    const uint64_t count = progress_.add_launch({*program->fingerprint, program->number});
    if (job.recipe && hooks.admit) hooks.admit(device_, count);
  }
  static const bool logs = logs_executions();
  if (logs) log_execution(*program, group);
  std::vector<runtime::Buffers> results = group.client().execute(
      *program->executable, launches, keep,
      [done = std::move(done), number = static_cast<int64_t>(program->number),
       partitioned = group.partitioned(),
       stopwatch = Stopwatch()](std::optional<std::string> error) {
        stopwatch.sample("ExecuteTime", number);
        if (partitioned) stopwatch.sample("ExecuteReplicatedTime", number);
        done(std::move(error));
      });

  const auto take = [&](size_t i) {
    runtime::Buffers buffers;
    buffers.reserve(results.size());
    for (runtime::Buffers& of_device : results) buffers.push_back(std::move(of_device.at(i)));
    return buffers;
  };
  program->for_each_output(step, [&](size_t i, Data& data) { data.fill(take(i)); });
  if (!program->has_status || job.id == 0) return;
  runtime::Buffers status = take(program->results.size());
  failures_.add_status(job.id, status[0], program);
  if (step.is_peek) return;
  status_ = std::move(status);
  status_generation_ = job.generation;
}

runtime::Buffers Executor::buffers_of(const Step::Input& input, const DeviceGroup& group) {
  if (input.data) return resident(*input.data, group);
  const auto& [dtype, bits] = input.scalar;
  const std::array key = {static_cast<uint64_t>(dtype), bits[0], bits[1], group.devices().size()};
  runtime::Buffers buffers = scalars_.find(key);
  if (buffers.empty()) {
    buffers = group.upload(input.scalar.to_array(), nullptr);
    scalars_.insert(key, buffers);
  }
  return buffers;
}

}  // namespace podling::graph
