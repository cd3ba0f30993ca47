#include "order.h"

#include "collectives.h"
#include "executor.h"
#include "python.h"
#include "transfers.h"

namespace sim {
namespace {

// Forgetting a block's oldest accesses can only hide a race, and keeps the cost of each one flat.
constexpr size_t kMostAccesses = 512;

Tick now = 0, settled = 0;  // Every operation up to `settled` has run.
StreamId last_stream = 0;
Clock host;
std::map<StreamId, Clock> streams;
std::map<StreamId, std::vector<Access>> freed_by_stream;
std::vector<std::string> races;
std::optional<std::string> timeline;

void merge(Clock& into, const Clock& other) {
  for (auto [stream, tick] : other)
    if (tick > settled) into[stream] = std::max(into[stream], tick);
}

bool covers(const Span& a, const Span& b) {
  if (a.period == 0) return a.begin <= b.begin && b.end <= a.end;
  return a.begin == b.begin && a.end == b.end && a.period == b.period && a.width == b.width;
}

const char* verb(bool writes) { return writes ? "writes" : "reads"; }

}  // namespace

Span span_of(const at::Tensor& tensor) {
  int64_t item = tensor.element_size(), last = 0, period = 0, rows = 1;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += (tensor.size(dim) - 1) * tensor.stride(dim);
    if (tensor.size(dim) > 1 && tensor.stride(dim) > period) {
      period = tensor.stride(dim);
      rows = tensor.size(dim);
    }
  }
  int64_t begin = tensor.storage_offset() * item, width = last + 1 - (rows - 1) * period;
  bool has_gaps = !tensor.is_non_overlapping_and_dense() && period > 0;
  return {begin, begin + (last + 1) * item, has_gaps ? period * item : 0, width * item};
}

bool overlap(const Span& a, const Span& b) {
  if (a.end <= b.begin || b.end <= a.begin) return false;
  if (a.period == 0 || a.period != b.period) return true;
  int64_t shift = ((b.begin - a.begin) % a.period + a.period) % a.period;
  return shift < a.width || shift + b.width > a.period;  // Else they are different columns.
}

StreamId StreamPool::next() {
  Lock lock(mutex);
  if (streams_.size() < size_) streams_.push_back(new_stream());
  return streams_[taken_++ % size_];
}

StreamId new_stream() {
  Lock lock(mutex);
  return ++last_stream;
}

Clock clock_of(StreamId stream) {
  Lock lock(mutex);
  merge(streams[stream], host);  // Whatever the host has seen finish precedes all later work.
  return streams[stream];
}

void set_clock(StreamId stream, Clock clock) {
  Lock lock(mutex);
  streams[stream] = std::move(clock);
}

void stream_waits(StreamId stream, const Clock& clock) {
  Lock lock(mutex);
  merge(streams[stream], clock);
}

void host_waits(const Clock& clock) {
  finish_awaited_collectives(clock);
  Lock lock(mutex);
  merge(host, clock);
  executor->host_has_waited();
  deliver_transfers(host);
}

void host_waits_for_all() {
  finish_collectives();
  Lock lock(mutex);
  settled = now;
  executor->host_has_waited();
  host.clear();
  streams.clear();
  freed_by_stream.clear();
  deliver_transfers(host);
}

bool has_run(const Operation& operation, const Clock& clock) {
  auto found = clock.find(operation.stream);
  return operation.tick <= settled || (found != clock.end() && operation.tick <= found->second);
}

std::shared_ptr<Operation> launch(std::string name, StreamId stream) {
  std::string line = python_line();
  Lock lock(mutex);
  Clock& clock = streams[stream];
  merge(clock, host);
  clock[stream] = ++now;
  if (timeline) {
    *timeline += c10::str(name, " ", stream, " ", settled);
    for (auto [other, tick] : clock) *timeline += c10::str(" ", other, ":", tick);
    *timeline += "\n";
  }
  return std::make_shared<Operation>(Operation{std::move(name), std::move(line), stream, now});
}

std::string describe(const Operation& operation) {
  auto where = operation.line.empty() ? " (in backward)" : ", at " + operation.line;
  return c10::str(operation.name, " on stream ", operation.stream, where);
}

void report_race(const std::string& text) {
  Lock lock(mutex);
  if (races.size() < 5 && std::find(races.begin(), races.end(), text) == races.end())
    races.push_back(text);
}

void touch(const std::shared_ptr<Operation>& operation, const at::Tensor& tensor, bool writes) {
  Block* block = block_of(tensor);
  if (block == nullptr || tensor.numel() == 0) return;
  Lock lock(mutex);
  Access access{operation, span_of(tensor), writes};
  const Clock& clock = streams[operation->stream];
  std::vector<Access> kept;
  for (Access& old : block->accesses) {
    bool ordered = has_run(*old.operation, clock);
    if (!ordered && (writes || old.writes) && overlap(old.span, access.span))
      report_race(c10::str(
          old.freed ? "a freed block was reused while another stream may still use it"
                    : "nothing orders two accesses to the same memory",
          ":\n  ", verb(old.writes), ": ", describe(*old.operation), "\n  ", verb(writes), ": ",
          describe(*operation),
          old.freed
              ? "\nHint: call record_stream on it, or keep it until that stream is waited for."
              : ""));
    bool superseded = ordered && (writes || !old.writes) && covers(access.span, old.span);
    if (!superseded && !has_run(*old.operation, host)) kept.push_back(std::move(old));
  }
  if (kept.size() >= kMostAccesses) kept.erase(kept.begin(), kept.begin() + kMostAccesses / 2);
  kept.push_back(std::move(access));
  block->accesses = std::move(kept);
}

void hand_over(Block& freed) {
  Clock owner = clock_of(freed.stream);
  for (Access& access : freed.accesses)
    if (!freed.recorded.count(access.operation->stream) && !has_run(*access.operation, owner))
      freed_by_stream[freed.stream].push_back({access.operation, Span{}, access.writes, true});
}

void inherit(Block& fresh) {
  auto& accesses = freed_by_stream[fresh.stream];
  if (accesses.empty()) return;
  Clock owner = clock_of(fresh.stream);
  std::map<StreamId, Access> newest;  // Waiting for a stream's newest access waits for them all.
  for (Access& access : accesses) {
    if (has_run(*access.operation, owner)) continue;
    auto [entry, added] = newest.try_emplace(access.operation->stream, access);
    if (entry->second.operation->tick < access.operation->tick) entry->second = access;
  }
  accesses.clear();
  for (auto& [stream, access] : newest) accesses.push_back(access);
  fresh.accesses = accesses;
}

SIM_API const char* sim_take_races() {
  Lock lock(mutex);
  static std::string text;
  text = c10::Join("\n\n", races);
  races.clear();
  return text.c_str();
}

// Starts or stops recording operations. Returns a line for each that was recorded.
SIM_API const char* sim_timeline(bool on) {
  Lock lock(mutex);
  static std::string text;
  text = timeline.value_or("");
  timeline = on ? std::optional<std::string>("") : std::nullopt;
  return text.c_str();
}

}  // namespace sim
