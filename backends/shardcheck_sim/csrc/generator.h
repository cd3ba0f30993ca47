// A generator with CUDA's state, a seed and an offset, which is what DTensor expects.
#pragma once

#include <ATen/core/Generator.h>

#include <functional>

namespace sim {

const at::Generator& default_generator();
at::Generator new_generator(c10::DeviceIndex index);
// Runs a host kernel with the random numbers of a generator of the device's.
void draw(std::optional<at::Generator> generator, const std::function<void()>& kernel);

}  // namespace sim
