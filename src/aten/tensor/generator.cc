#include "aten/tensor/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <cstring>
#include <map>
#include <utility>

#include "graph/cache.h"

namespace podling::aten {
namespace {

// All generators walk one cycle of 2^64 draws, which a seed enters at seed * kSpread. So whatever
// remains of a stream is the stream of another seed, and one integer can restore it.
constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;
constexpr uint64_t kSeedsPerDraw = 0xF1DE83E19937733D;
static_assert(kSpread * kSeedsPerDraw == 1);

// Saved as these 16 bytes.
struct State {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t seed_of_rest = seed;
};

struct XlaGenerator final : c10::GeneratorImpl {
  explicit XlaGenerator(c10::DeviceIndex index)
      : GeneratorImpl({c10::kXLA, index}, c10::DispatchKeySet(c10::DispatchKey::XLA)) {}

  void set_current_seed(uint64_t seed) override { now = {seed, seed}; }
  uint64_t current_seed() const override { return now.seed; }
  void set_offset(uint64_t offset) override {
    now.seed_of_rest = now.seed + offset * kSeedsPerDraw;
  }
  uint64_t get_offset() const override { return (now.seed_of_rest - now.seed) * kSpread; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return now.seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::Tensor state = at::empty({sizeof now}, at::kByte);
    std::memcpy(state.data_ptr(), &now, sizeof now);
    return state.getIntrusivePtr();
  }

  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof now, "the state of an xla generator has ", sizeof now,
                " bytes, but this one has ", state.numel(), ". Was it saved from another device?");
    std::memcpy(&now, state.data(), sizeof now);
  }

  XlaGenerator* clone_impl() const override {
    auto* clone = new XlaGenerator(device().index());
    clone->now = now;
    return clone;
  }

  State now;
};

struct Defaults {
  std::mutex mutex;
  uint64_t seed = c10::default_rng_seed_val;
  std::map<c10::DeviceIndex, at::Generator> generators;
};
Defaults& defaults = graph::immortal<Defaults>();

}  // namespace

at::Generator make_generator(c10::DeviceIndex index) {
  return at::make_generator<XlaGenerator>(index);
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  const std::scoped_lock lock(defaults.mutex);
  at::Generator& generator = defaults.generators[index];
  if (!generator.defined()) {
    generator = make_generator(index);
    generator.set_current_seed(defaults.seed);
  }
  return generator;
}

void seed_all_generators(uint64_t seed) {
  const std::scoped_lock lock(defaults.mutex);
  defaults.seed = seed;
  for (auto& [index, generator] : defaults.generators) {
    const std::scoped_lock generator_lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

Draw reserve_draws(const std::optional<at::Generator>& generator, c10::DeviceIndex index,
                   int count) {
  const bool is_given = generator && generator->defined();
  at::Generator source = is_given ? *generator : default_generator(index);
  const std::scoped_lock lock(source.mutex());
  // Programs written for torch_xla pass CPU generators, since it has no others.
  if (source.device().is_cpu()) return {source.get<at::CPUGeneratorImpl>()->random64(), 0};
  TORCH_CHECK(source.device().is_xla(), "Expected an 'xla' or 'cpu' generator, but found '",
              source.device(), "'");
  uint64_t& rest = source.get<XlaGenerator>()->now.seed_of_rest;
  return {0, std::exchange(rest, rest + count * kSeedsPerDraw) * kSpread};
}

}  // namespace podling::aten
