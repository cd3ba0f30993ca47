// What torch asks of any accelerator: devices, streams and events.
#include "device.h"

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "executor.h"
#include "generator.h"

namespace sim {
namespace {

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

c10::Stream stream_on(c10::Device device, StreamId id) {
  auto index = device.has_index() ? device.index() : current_device;
  return c10::Stream(c10::Stream::UNSAFE, c10::Device(kDevice, index), id);
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  c10::Device getDevice() const override { return {kDevice, current_device}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "there is no device ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device old = getDevice();
    setDevice(device);
    return old;
  }

  c10::Stream getStream(c10::Device device) const noexcept override {
    return stream_on(device, current_stream);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static auto& pool = *new StreamPool(256);  // CUDA has 32, which would hide more races.
    return stream_on(device, pool.next());
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    static auto& pool = *new StreamPool(32);
    return stream_on(device, pool.next());
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    return stream_on(stream.device(), std::exchange(current_stream, stream.id()));
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits(clock_of(stream.id()));
  }
  void synchronizeDevice(const c10::DeviceIndex) const override { host_waits_for_all(); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data, stream.id());
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex,
              const c10::EventFlag) const override {
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = {clock_of(stream.id()), std::chrono::steady_clock::now()};
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) stream_waits(stream.id(), static_cast<Event*>(event)->clock);
  }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits(static_cast<Event*>(event)->clock);
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    auto span = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(span).count();
  }

  // Polling must end, and a host that has been told "done" is ordered after the work.
  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }
  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDeviceCount; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }
  at::Device getDeviceFromPtr(void*) const override { return {kDevice, current_device}; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    bool was_freed = storage.nbytes() == 0;
    resize_storage(storage, size);
    if (Block* block = block_at(storage.data()); was_freed && block) executor->refilled(*block);
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
const struct Registration {
  Registration() { at::RegisterPrivateUse1HooksInterface(new Hooks); }
} registration;

auto& last_refusal = *new std::string;

}  // namespace

std::string remember_refusal(std::string message) {
  Lock lock(mutex);
  return last_refusal = std::move(message);
}

SIM_API void sim_refuse(const char* message) { remember_refusal(message); }
SIM_API const char* sim_last_refusal() { return last_refusal.c_str(); }
SIM_API void sim_synchronize() { host_waits_for_all(); }
SIM_API int sim_device_count() { return kDeviceCount; }

}  // namespace sim
