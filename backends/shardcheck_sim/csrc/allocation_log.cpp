#include "allocation_log.h"

#include "python.h"

namespace sim {
namespace {

// Times count allocations and releases.
struct Row {
  int64_t size, stream, line, allocated, released = INT64_MAX, is_refill = false;
};

auto& rows = *new std::vector<Row>;
int64_t events = 0, capacity = INT64_MAX;

// Finding a line is slow, so only an allocation that a report may name gets one.
int64_t line_for(int64_t size) {
  int64_t used = bytes_in_use();
  bool overflows = used <= capacity && used + size > capacity;
  return overflows || size * 2000 >= used ? call_python("sim::line", {}).toInt() : 0;
}

}  // namespace

void log_allocation(Block& block) {
  int64_t line = line_for(block.size);
  Lock lock(mutex);
  block.row = rows.size();
  rows.push_back({int64_t(block.size), block.stream, line, events++});
}

void log_release(const Block& block) {
  Lock lock(mutex);
  if (block.row >= 0) rows[block.row].released = events++;
}

void log_refill(const Block& block) {
  Lock lock(mutex);
  if (block.row >= 0) rows[block.row].is_refill = true;
}

SIM_API void sim_set_capacity(int64_t bytes) { capacity = bytes; }
SIM_API int64_t sim_memory_events() { return events; }

SIM_API int64_t sim_allocation_at(const void* data) {
  Block* block = block_at(data);
  return block ? block->row : -1;
}

// Copies at most `most` rows, and returns how many there are.
SIM_API int64_t sim_allocations(void* into, int64_t most) {
  Lock lock(mutex);
  std::copy_n(rows.begin(), std::min<int64_t>(most, rows.size()), static_cast<Row*>(into));
  return rows.size();
}

}  // namespace sim
