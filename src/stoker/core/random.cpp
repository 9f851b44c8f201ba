#include "stoker/core/random.h"

#include <ATen/Context.h>

namespace stoker {

Stateful global_generators(at::Device device, const std::shared_ptr<Host>& host) {
  const auto each_generator = [device](const auto& use) {
    const auto visit = [&](at::Device owner) {
      at::Generator generator = at::globalContext().defaultGenerator(owner);
      const std::scoped_lock lock(generator.mutex());
      use(c10::DeviceTypeName(owner.type(), /*lower_case=*/true), generator);
    };
    visit(at::kCPU);
    if (!device.is_cpu()) visit(device);
  };
  return {[=] {
            State states = State::Dict{{"host", host->random_state()}};
            each_generator([&](const std::string& name, const at::Generator& generator) {
              states.set(name, generator.get_state());
            });
            return states;
          },
          [=](const State& states) {
            each_generator([&](const std::string& name, at::Generator& generator) {
              if (const State* state = states.find(name)) generator.set_state(state->tensor());
            });
            host->set_random_state(states["host"]);
          }};
}

void run_and_restore(const Stateful& object, c10::function_ref<void()> work) {
  const State before = object.save();
  try {
    work();
  } catch (...) {
    object.load(before);  // Not from a destructor, since the host's code may throw.
    throw;
  }
  object.load(before);
}

/// SplitMix64's output function, twice.
uint64_t derive_seed(uint64_t seed, uint64_t index) {
  for (const uint64_t salt : {uint64_t{0}, index}) {
    seed += (salt + 1) * 0x9e3779b97f4a7c15;
    seed = (seed ^ seed >> 30) * 0xbf58476d1ce4e5b9;
    seed = (seed ^ seed >> 27) * 0x94d049bb133111eb;
    seed ^= seed >> 31;
  }
  return seed;
}

}  // namespace stoker
