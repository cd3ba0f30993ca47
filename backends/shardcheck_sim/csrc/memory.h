// Device and pinned memory. Both are the host's memory, with statistics and a record of accesses.
#pragma once

#include <functional>
#include <set>

#include "order.h"

namespace sim {

enum Place { kOnDevice, kPinned, kOnHost };

// In a dry run, what is made from a tensor with no values gets assumed ones if it is small.
enum Values { kComputed, kAssumed, kNone };

// Data that a collective has yet to write. It is waited for when something uses that memory.
struct Arrival {
  Span span;
  const void* collective;
  std::function<void()> wait;
};

// One allocation.
struct Block {
  size_t size;
  Place place;
  StreamId stream;
  char* data = nullptr;
  std::vector<Access> accesses{};
  std::vector<Arrival> arrivals{};
  std::set<StreamId> recorded{};  // The streams that `record_stream` has named.
  // These belong to a dry run.
  Values values = kComputed;
  bool is_mapped = false;
  int64_t row = -1;
};

c10::DataPtr acquire(size_t size, Place place);
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
int64_t bytes_in_use();

Block* block_of(const at::Tensor& tensor);
Block* block_at(const void* data);
bool is_pinned(const void* data);

void await_arrivals(const at::Tensor& tensor);
void record_stream(const c10::DataPtr& data, StreamId stream);
void resize_storage(const c10::Storage& storage, size_t size);

}  // namespace sim
