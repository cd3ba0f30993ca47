// Device and pinned memory: host memory that starts as NaN, with statistics.
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <sys/mman.h>

#include <cstring>

#include "sim.h"

namespace sim {
namespace {

c10::CachingAllocator::Stat bytes;
auto& blocks = *new std::map<const char*, Block*>;

// A row of a dry run's log, as dry_run.py reads it. Times count allocations and releases.
struct Allocation {
  int64_t size, stream, line, allocated, released = INT64_MAX, is_refill = false;
};
auto& allocations = *new std::vector<Allocation>;
int64_t events = 0;

bool is_mapped(size_t size) { return is_dry && size > (1 << 17); }

char* take_memory(size_t size) {
  if (!is_mapped(size))  // 0xFF is NaN in every floating-point type.
    return static_cast<char*>(std::memset(c10::alloc_cpu(size), is_dry ? 0 : 0xFF, size));
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_NOT_IMPLEMENTED(data != MAP_FAILED, "a dry run cannot map ", size, " bytes of address space");
  return static_cast<char*>(data);
}

// Finding a line is slow, so only an allocation that a report may name gets one.
int64_t line_for(int64_t size) {
  bool overflows = bytes.current <= device_capacity && bytes.current + size > device_capacity;
  return overflows || size * 2000 >= bytes.current ? call_python("sim::line", {}).toInt() : 0;
}

void release(void* context) {
  std::unique_ptr<Block> block(static_cast<Block*>(context));
  finish_collectives(block.get());
  Lock lock(mutex);
  blocks.erase(block->data);
  if (block->place == kOnDevice) bytes.decrease(block->size), hand_over(*block);
  if (block->entry >= 0) allocations[block->entry].released = events++;
  block->is_mapped ? void(munmap(block->data, block->size)) : c10::free_cpu(block->data);
}

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { return acquire(size, kPinned); }
  void copy_data(void* to, const void* from, size_t n) const override { std::memcpy(to, from, n); }
};

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 9
using AllocatorBase = c10::Allocator;  // `torch.accelerator` has no memory statistics yet.
#else
using AllocatorBase = c10::DeviceAllocator;
#endif

struct DeviceAllocator final : AllocatorBase {
  c10::DataPtr allocate(size_t size) override { return acquire(size, kOnDevice); }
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

c10::DataPtr acquire(size_t size, Place place) {
  c10::Device device = place == kOnDevice ? c10::Device(kDevice, current_device) : c10::Device(c10::kCPU);
  if (size == 0) return {nullptr, device};
  int64_t line = is_dry && place == kOnDevice ? line_for(size) : 0;
  auto* block = new Block{take_memory(size), size, place, current_stream};
  block->is_mapped = is_mapped(size);
  Lock lock(mutex);
  blocks[block->data] = block;
  if (place == kOnDevice) bytes.increase(size), inherit(*block);
  if (place == kOnDevice && is_dry) {
    block->entry = allocations.size();
    allocations.push_back({int64_t(size), current_stream, line, events++});
  }
  return {block->data, block, release, device};
}

c10::Allocator* device_allocator() { return &allocator; }

c10::Allocator* pinned_allocator() {
  static auto* pinned = new PinnedAllocator;
  return pinned;
}

Block* block_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().data_ptr().cast_context<Block>(release) : nullptr;
}

Block* block_at(const void* data) {
  Lock lock(mutex);
  auto after = blocks.upper_bound(static_cast<const char*>(data));
  return after != blocks.begin() && (--after, data < after->first + after->second->size) ? after->second : nullptr;
}

bool is_pinned(const void* data) {
  Block* block = block_at(data);
  return block && block->place == kPinned;
}

void resize_storage(const c10::Storage& storage, size_t size) {
  c10::DataPtr fresh = acquire(size, kOnDevice);
  fresh.unsafe_set_device(storage.device());
  Block *old = storage.data_ptr().cast_context<Block>(release), *block = fresh.cast_context<Block>(release);
  if (old && block) {
    finish_collectives(old);
    if ((block->values = old->values) != kNone) std::memcpy(block->data, old->data, std::min(size, old->size));
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

SIM_API int64_t sim_memory(bool peak) { return peak ? bytes.peak : bytes.current; }
SIM_API void sim_reset_peak_memory() { bytes.reset_peak(); }
SIM_API int64_t sim_memory_events() { return events; }

SIM_API int64_t sim_allocation_at(const void* data) {
  Block* block = block_at(data);
  return block ? block->entry : -1;
}

// Copies at most `most` rows, and returns how many there are.
SIM_API int64_t sim_allocations(Allocation* into, int64_t most) {
  Lock lock(mutex);
  std::copy_n(allocations.begin(), std::min<int64_t>(most, allocations.size()), into);
  return allocations.size();
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::SetAllocator(kDevice, &allocator);
  library.impl("record_stream", record_stream);
}

}  // namespace sim
