#include "memory.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/library.h>

#include <cstring>

#include "executor.h"

namespace sim {
namespace {

c10::CachingAllocator::Stat bytes;
auto& blocks = *new std::map<const char*, Block*>;

void await_arrivals(Block& block, const Span& span) {
  std::vector<std::function<void()>> waits;
  {
    Lock lock(mutex);
    for (const Arrival& arrival : block.arrivals)
      if (overlap(arrival.span, span)) waits.push_back(arrival.wait);
  }
  for (const auto& wait : waits) wait();
}

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  await_arrivals(*block, Span{});
  Lock lock(mutex);
  blocks.erase(block->data);
  if (block->place == kOnDevice) {
    bytes.decrease(block->size);
    hand_over(*block);
  }
  executor->release(*block);
}

Block* block_in(const c10::DataPtr& data) { return data.cast_context<Block>(release); }

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return acquire(size, kPinned); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
};

#if SIM_TORCH_AT_LEAST(2, 9)
using AllocatorBase = c10::DeviceAllocator;
#else
using AllocatorBase = c10::Allocator;  // `torch.accelerator` has no memory statistics yet.
#endif

struct DeviceAllocator final : AllocatorBase {
  c10::DataPtr allocate(size_t size) override { return acquire(size, kOnDevice); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
#if SIM_TORCH_AT_LEAST(2, 9)
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override { executor->empty_cache(); }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    record_stream(data, stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    Lock lock(mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override { bytes.reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex) override { bytes.reset_peak(); }
#endif
};

}  // namespace

c10::DataPtr acquire(size_t size, Place place) {
  auto device = place == kOnDevice ? c10::Device(kDevice, current_device) : c10::Device(c10::kCPU);
  if (size == 0) return {nullptr, device};
  auto block = std::make_unique<Block>(Block{size, place, current_stream});
  executor->allocate(*block);
  Lock lock(mutex);
  blocks[block->data] = block.get();
  if (place == kOnDevice) {
    bytes.increase(size);
    inherit(*block);
  }
  void* data = block->data;
  return {data, block.release(), release, device};
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

int64_t bytes_in_use() { return bytes.current; }

Block* block_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? block_in(tensor.storage().data_ptr()) : nullptr;
}

Block* block_at(const void* data) {
  Lock lock(mutex);
  auto after = blocks.upper_bound(static_cast<const char*>(data));
  if (after == blocks.begin()) return nullptr;
  Block* block = std::prev(after)->second;
  return data < block->data + block->size ? block : nullptr;
}

bool is_pinned(const void* data) {
  Block* block = block_at(data);
  return block && block->place == kPinned;
}

void await_arrivals(const at::Tensor& tensor) {
  if (Block* block = block_of(tensor); block && tensor.numel())
    await_arrivals(*block, span_of(tensor));
}

void record_stream(const c10::DataPtr& data, StreamId stream) {
  Lock lock(mutex);
  if (Block* block = block_in(data)) block->recorded.insert(stream);
}

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr fresh = acquire(size, kOnDevice);
  fresh.unsafe_set_device(storage.device());
  Block *old = block_in(storage.data_ptr()), *block = block_in(fresh);
  if (old && block) {
    await_arrivals(*old, Span{});
    block->values = old->values;
    if (old->values != kNone) std::memcpy(block->data, old->data, std::min(size, old->size));
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

SIM_API int64_t sim_memory(bool peak) { return peak ? bytes.peak : bytes.current; }
SIM_API void sim_reset_peak_memory() { bytes.reset_peak(); }
SIM_API void sim_empty_cache() { executor->empty_cache(); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kDevice, device_allocator());
  library.impl("record_stream", [](at::Tensor& tensor, c10::Stream stream) {
    record_stream(tensor.storage().data_ptr(), stream.id());
  });
}

}  // namespace sim
