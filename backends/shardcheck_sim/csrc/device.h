// The device's identity, and the state that all of its parts share.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/version.h>

#include <mutex>

// Marks a function that Python calls through ctypes.
#define SIM_API extern "C" __attribute__((visibility("default")))
#define SIM_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

// Raises the error that CUDA or NCCL raises. It is remembered, so that a verdict can tell the
// program's own fault from something that sim lacks.
#define SIM_REQUIRE(ErrorType, condition, ...) \
  if (!(condition)) C10_THROW_ERROR(ErrorType, sim::remember_refusal(c10::str(__VA_ARGS__)))

namespace sim {

constexpr auto kDevice = c10::DeviceType::PrivateUse1;
constexpr int kDeviceCount = 16;

// Guards all of the device's state. Never take the GIL or wait for a collective under it.
inline std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;

inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local c10::StreamId current_stream = 0;

inline bool is_ours(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kDevice;
}

std::string remember_refusal(std::string message);

}  // namespace sim
