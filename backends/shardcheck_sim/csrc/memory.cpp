// Device and pinned memory: host memory that starts as NaN, with statistics.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "sim.h"

namespace sim {
namespace {

c10::CachingAllocator::Stat bytes;
std::map<const char*, size_t> pinned_blocks;

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  finish_collectives(block.get());
  Lock lock(mutex);
  if (block->pinned) {
    pinned_blocks.erase(block->data);
  } else {
    bytes.decrease(block->size);
    hand_over(*block);
  }
  c10::free_cpu(block->data);
}

c10::DataPtr acquire(size_t size, bool pinned) {
  c10::Device device = pinned ? c10::Device(c10::kCPU) : c10::Device(kDevice, current_device);
  if (size == 0) return {nullptr, device};
  auto* block = new Block{static_cast<char*>(c10::alloc_cpu(size)), size, pinned, current_stream};
  std::memset(block->data, 0xFF, size);  // NaN in every floating-point type.
  Lock lock(mutex);
  if (pinned) {
    pinned_blocks[block->data] = size;
  } else {
    bytes.increase(size);
    inherit(*block);
  }
  return {block->data, block, release, device};
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return acquire(size, true); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
};

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9
using AllocatorBase = c10::Allocator;  // `torch.accelerator` has no memory statistics yet.
#else
using AllocatorBase = c10::DeviceAllocator;
#endif

struct DeviceAllocator final : AllocatorBase {
  c10::DataPtr allocate(size_t size) override { return acquire(size, false); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
  bool initialized() { return true; }
  void emptyCache(std::pair<unsigned long long, unsigned long long>) {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) {
    Lock lock(mutex);
    if (auto* block = data.cast_context<Block>(release)) block->recorded.insert(stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) {
    Lock lock(mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) { bytes.reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex) { bytes.reset_peak(); }
};

DeviceAllocator& allocator = *new DeviceAllocator;

void record_stream(at::Tensor& tensor, c10::Stream stream) {
  allocator.recordStream(tensor.storage().data_ptr(), stream);
}

}  // namespace

c10::Allocator* device_allocator() { return &allocator; }

c10::Allocator* pinned_allocator() {
  static auto* pinned = new PinnedAllocator;
  return pinned;
}

Block* block_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().data_ptr().cast_context<Block>(release) : nullptr;
}

bool is_pinned(const void* data) {
  Lock lock(mutex);
  auto after = pinned_blocks.upper_bound(static_cast<const char*>(data));
  return after != pinned_blocks.begin() && (--after, data < after->first + after->second);
}

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr fresh = acquire(size, false);
  fresh.unsafe_set_device(storage.device());
  if (size_t kept = std::min(size, storage.nbytes())) {
    finish_collectives(storage.data_ptr().cast_context<Block>(release));
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

SIM_API int64_t sim_memory(bool peak) { return peak ? bytes.peak : bytes.current; }
SIM_API void sim_reset_peak_memory() { bytes.reset_peak(); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kDevice, &allocator);
  library.impl("record_stream", record_stream);
}

}  // namespace sim
