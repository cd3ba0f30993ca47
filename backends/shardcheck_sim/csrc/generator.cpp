#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "device.h"

namespace sim {
namespace {

struct Generator final : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index)
      : GeneratorImpl({kDevice, index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}
  void set_current_seed(uint64_t seed) override {
    state[0] = seed;
    state[1] = 0;
  }
  uint64_t current_seed() const override { return state[0]; }
  void set_offset(uint64_t offset) override { state[1] = offset; }
  uint64_t get_offset() const override { return state[1]; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state[0];
  }
  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.numel() * bytes.itemsize() == sizeof state, "the state must be 16 bytes");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device().index());
    std::memcpy(copy->state, state, sizeof state);
    return copy;
  }
};

// The host's engine takes 32 bits of seed, so stir all 128 into them.
uint64_t stir(uint64_t seed, uint64_t offset) {
  uint64_t bits = seed * 0x9E3779B97F4A7C15 + offset + 1;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9;
  return bits >> 32;
}

}  // namespace

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(index < 0 ? current_device : index);
}

const at::Generator& default_generator() {
  static auto& generator = *new at::Generator(new_generator(-1));
  return generator;
}

// Some kernels take no generator, so the host's own is lent to the kernel and then put back.
void draw(std::optional<at::Generator> given, const std::function<void()>& kernel) {
  at::Generator ours = given && given->defined() ? *given : default_generator();
  SIM_REQUIRE(Error, ours.device().type() == kDevice,
              "Expected a 'sim' device type for generator but ", "found '", ours.device().type(),
              "'");
  at::Generator host = at::detail::getDefaultCPUGenerator();
  at::Tensor saved = host.get_state();
  auto restore = c10::make_scope_exit([&] { host.set_state(saved); });
  host.set_current_seed(stir(ours.current_seed(), ours.get_offset()));
  ours.set_offset(ours.get_offset() + 4);
  kernel();
}

SIM_API uint64_t* sim_generator_state() {
  return static_cast<Generator*>(default_generator().unsafeGetGeneratorImpl())->state;
}

}  // namespace sim
