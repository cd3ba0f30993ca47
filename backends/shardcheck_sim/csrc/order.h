// What is ordered before what, by vector clocks, and the races that follow.
// Kernels run at once. Only the order that real streams would guarantee is tracked.
#pragma once

#include <map>
#include <memory>

#include "device.h"

namespace sim {

using StreamId = c10::StreamId;
using Tick = uint64_t;
// For each stream, the newest of its operations that is known to come first.
using Clock = std::map<StreamId, Tick>;

// Bytes [begin, end), of which only the first `width` of every `period` are touched.
struct Span {
  int64_t begin = 0, end = INT64_MAX, period = 0, width = 0;
};

// A kernel, a copy or a collective, with the line of Python that launched it.
struct Operation {
  std::string name, line;
  StreamId stream;
  Tick tick;
};

struct Access {
  std::shared_ptr<Operation> operation;
  Span span;
  bool writes;
  bool freed = false;  // It was made to memory that has since been freed and handed out again.
};

// Hands out its streams in turn, as CUDA's pools do. Clocks would otherwise grow without end.
class StreamPool {
 public:
  explicit StreamPool(size_t size) : size_(size) {}
  StreamId next();

 private:
  size_t size_, taken_ = 0;
  std::vector<StreamId> streams_;
};

struct Block;

Span span_of(const at::Tensor& tensor);
bool overlap(const Span& a, const Span& b);

StreamId new_stream();
Clock clock_of(StreamId stream);
void set_clock(StreamId stream, Clock clock);
void stream_waits(StreamId stream, const Clock& clock);
void host_waits(const Clock& clock);
void host_waits_for_all();
bool has_run(const Operation& operation, const Clock& clock);

std::shared_ptr<Operation> launch(std::string name, StreamId stream);
// Records the access, and reports each earlier one that conflicts and is not ordered before it.
void touch(const std::shared_ptr<Operation>& operation, const at::Tensor& tensor, bool writes);
std::string describe(const Operation& operation);
void report_race(const std::string& text);

// Freeing is no race. A caching allocator gives the memory to its own stream's next allocation,
// so that is what inherits the other streams' accesses.
void hand_over(Block& freed);
void inherit(Block& fresh);

}  // namespace sim
