#include "allocation_log.h"

#include <deque>

#include "python.h"

namespace sim {
namespace {

constexpr int64_t kNever = INT64_MAX;
// CUDA queues about this many kernels, so the host cannot get further ahead of the device.
constexpr int64_t kMostAhead = 1024;

// Times count allocations and releases. A row with no size is a call of `empty_cache`.
struct Row {
  int64_t size, place, stream, line, allocated;
  int64_t released = kNever, reusable = kNever, purpose = kTensor;
};

auto& rows = *new std::vector<Row>;
auto& held_back = *new std::deque<int64_t>;
int64_t events = 0;
thread_local bool is_muted = false;

// Finding a line is slow, so only an allocation that a report may name gets one.
int64_t line_for(int64_t size) {
  return size * 2000 >= bytes_in_use() ? call_python("sim::line", {}).toInt() : 0;
}

}  // namespace

void log_allocation(Block& block) {
  if (is_muted) return;
  int64_t line = line_for(block.size);
  Lock lock(mutex);
  block.row = rows.size();
  rows.push_back({int64_t(block.size), block.place, block.stream, line, events++});
}

void log_release(const Block& block) {
  Lock lock(mutex);
  if (block.row < 0) return;
  Row& row = rows[block.row];
  row.released = row.reusable = events++;
  if (block.recorded.size() == block.recorded.count(block.stream)) return;
  row.reusable += 2 * kMostAhead;
  held_back.push_back(block.row);
}

void log_purpose(const Block& block, Purpose purpose) {
  Lock lock(mutex);
  if (block.row >= 0) rows[block.row].purpose = purpose;
}

void log_empty_cache() {
  Lock lock(mutex);
  rows.push_back({0, kOnDevice, 0, 0, events, events + 1, events + 1});
  events += 2;
}

void log_synchronization() {
  Lock lock(mutex);
  for (int64_t row : std::exchange(held_back, {}))
    rows[row].reusable = std::min(rows[row].reusable, events - 1);
}

SIM_API int64_t sim_memory_events() { return events; }
SIM_API bool sim_mute_log(bool mutes) { return std::exchange(is_muted, mutes); }

SIM_API int64_t sim_allocation_at(const void* data) {
  Block* block = block_at(data);
  return block ? block->row : -1;
}

// From now on, the row of the first block is that of the second, if that has none.
SIM_API void sim_hand_row_over(const void* from, const void* to) {
  Block *giver = block_at(from), *taker = block_at(to);
  if (giver && taker && taker->row < 0) std::swap(giver->row, taker->row);
}

// Copies at most `most` rows, and returns how many there are.
SIM_API int64_t sim_allocations(void* into, int64_t most) {
  Lock lock(mutex);
  std::copy_n(rows.begin(), std::min<int64_t>(most, rows.size()), static_cast<Row*>(into));
  return rows.size();
}

}  // namespace sim
