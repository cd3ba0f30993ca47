// What the parts of the simulated device share. They are compiled as one translation unit.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>
#include <torch/version.h>

#include <functional>
#include <map>
#include <mutex>
#include <set>

#define SIM_API extern "C" __attribute__((visibility("default")))

namespace sim {

constexpr auto kDevice = c10::DeviceType::PrivateUse1;
constexpr int kDeviceCount = 16;

using StreamId = c10::StreamId;
using Tick = uint64_t;
// For each stream, the newest of its operations that is known to come first.
using Clock = std::map<StreamId, Tick>;

// Bytes [begin, end), of which only the first `width` of every `period` are touched.
struct Span {
  int64_t begin = 0, end = INT64_MAX, period = 0, width = 0;
};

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

enum Place { kOnDevice, kPinned, kOnHost };  // The last only in a dry run.
// In a dry run, what is made from a tensor with no values gets assumed ones if it is small.
enum Values { kComputed, kAssumed, kNone };

// One allocation.
struct Block {
  char* data;
  size_t size;
  Place place;
  StreamId stream;
  std::vector<Access> accesses;
  std::set<StreamId> recorded;
  Values values = kComputed;
  bool is_mapped = false;
  int64_t entry = -1;  // In a dry run's log of allocations.
};

// An op with its arguments.
struct Call {
  const c10::OperatorHandle& op;
  torch::jit::Stack values;
  std::vector<at::Tensor> tensors;
  std::vector<size_t> written;  // Places in `tensors`.
  bool is_dynamic;              // The shape of its result depends on values,
  bool is_bounded = false;      // and those are not known.

  Call(const c10::OperatorHandle& op, const torch::jit::Stack& stack);
};

// A call's tensors after it has run, and its results, all on the meta device.
struct Shapes {
  std::vector<at::Tensor> arguments;
  torch::jit::Stack results;
  int64_t flops;
};

// Guards all of the device's state. Never take the GIL or wait for a collective under it.
inline std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
inline thread_local c10::DeviceIndex current_device = 0;
inline thread_local StreamId current_stream = 0;
inline bool is_dry = false;
inline int64_t device_capacity = 0;

// order.cpp
StreamId new_stream();
Clock clock_of(StreamId stream);
void stream_waits(StreamId stream, const Clock& clock);
void host_waits(const Clock& clock);
void host_waits_for_all();
bool has_run(const Operation& operation, const Clock& clock);
std::shared_ptr<Operation> launch(std::string name, StreamId stream);
void touch(const std::shared_ptr<Operation>& operation, const at::Tensor& tensor, bool writes);
void report_race(const std::string& text);
std::string describe(const Operation& operation);
void hand_over(Block& freed);
void inherit(Block& fresh);

// lines.cpp
std::string python_line();
// A kernel that Python calls directly holds the GIL, for which gloo's threads may be waiting.
class WithoutGil {
  void* thread_;

 public:
  WithoutGil();
  ~WithoutGil();
};

// memory.cpp
c10::DataPtr acquire(size_t size, Place place);
Block* block_of(const at::Tensor& tensor);
Block* block_at(const void* data);
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);
void resize_storage(const c10::Storage& storage, size_t size);

// transfers.cpp
void deliver_transfers(const Clock& host);

// generator.cpp
const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);
void draw(std::optional<at::Generator> generator, const std::function<void()>& kernel);

// collectives.cpp: moves the data of collectives in flight on this block, or on any if null.
void finish_collectives(const Block* block);
void finish_awaited_collectives(const Clock& clock);

// shapes.cpp
std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);
std::shared_ptr<const Shapes> shapes_of(const Call& call);

// dry_run.cpp
c10::IValue call_python(const char* op, torch::jit::Stack arguments);
Values values_of(const at::Tensor& tensor);
bool skips_copy(const at::Tensor& from, const at::Tensor& to);
void run_dry(const c10::OperatorHandle&, torch::jit::Stack*, bool on_device, const std::function<void()>& kernel);

// kernels.cpp
at::Tensor on_host(const at::Tensor& tensor, const std::string& op);
c10::IValue map_tensors(const c10::IValue&, const std::function<at::Tensor(const at::Tensor&)>&);

inline bool is_ours(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kDevice;
}

}  // namespace sim
