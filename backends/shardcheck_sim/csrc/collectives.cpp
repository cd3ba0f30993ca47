#include "collectives.h"

#include <torch/library.h>

#include <future>
#include <list>
#include <thread>

#include "executor.h"
#include "kernels.h"
#include "python.h"
#include "transport.h"

namespace sim {
namespace {

bool waits_return_at_once = false;

class Collective;
// Holds a collective, and so its tensors, until it is waited for, as NCCL's group does.
auto& in_flight = *new std::list<c10::intrusive_ptr<Collective>>;

class Collective final : public c10d::Work {
 public:
  Collective(const Request& request, std::shared_ptr<Operation> operation, Transport transport,
             bool is_ours)
      : is_pairwise(request.is_pairwise()),
        operation(std::move(operation)),
        transport_(std::move(transport)),
        is_ours_(is_ours),
        is_barrier_(request.is(Pattern::kBarrier)),
        is_send_(request.is(Pattern::kSend)),
        done_(clock_of(this->operation->stream)),
        outputs_(request.outputs) {}

  ~Collective() override {
    if (is_ours_ && is_send_ && !has_moved_ && !polled_.valid() && transport_.work)
      abandon(std::move(transport_.work));
  }

  // NCCL keeps a send's tensor from reuse by `record_stream`, and all others by holding them.
  void start(const Request& request, c10::DataPtr staging) {
    Lock lock(mutex);
    if (is_send_) return record_stream(request.inputs[0].storage().data_ptr(), operation->stream);
    staging_ = std::move(staging);
    held_ = request.inputs;
    held_.insert(held_.end(), outputs_.begin(), outputs_.end());
    auto wait = [weak = c10::weak_intrusive_ptr<Collective>(self())] {
      if (auto collective = weak.lock()) collective->move_data();
    };
    for (const at::Tensor& output : outputs_)
      if (Block* block = block_of(output); block && output.numel()) {
        block->arrivals.push_back({span_of(output), this, wait});
        awaiting_.push_back(block);
      }
    place_ = in_flight.insert(in_flight.end(), self());
  }

  void move_data(std::chrono::milliseconds timeout = kNoTimeout) {
    WithoutGil released;
    {
      std::lock_guard<std::mutex> only(moving_);
      try {
        if (!has_moved_ && transport_.work) {
          polled_.valid() ? polled_.get() : void(transport_.work->wait(timeout));
          transport_.unpack();
        }
      } catch (...) {
        error = std::current_exception();
      }
      has_moved_ = true;
      transport_.unpack = nullptr;
    }
    {
      Lock lock(mutex);
      for (Block* block : std::exchange(awaiting_, {}))
        std::erase_if(block->arrivals,
                      [&](const Arrival& each) { return each.collective == this; });
    }
    if (has_future_)
      let_go();  // Nobody may wait for it. NCCL's watchdog lets go once it has ended.
  }

  void let_go() {
    auto kept = self();  // These are released after the lock is.
    std::vector<at::Tensor> tensors;
    c10::DataPtr staging;
    Lock lock(mutex);
    tensors.swap(held_);
    staging = std::move(staging_);
    if (auto place = std::exchange(place_, {})) in_flight.erase(*place);
  }

  // Nobody can wait for it any more, and it has ended.
  bool is_left_over() const {
    return is_ours_ && !is_pairwise && !is_awaited && transport_.work->isCompleted();
  }

  void keep_memory_from_reuse() {
    Lock lock(mutex);
    for (const auto& tensor : held_) record_stream(tensor.storage().data_ptr(), operation->stream);
  }

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    if (waits_return_at_once && timeout == kNoTimeout && !is_barrier_ && !has_moved_) {
      Lock lock(mutex);
      is_awaited = true;
      if (!place_) place_ = in_flight.insert(in_flight.end(), self());
      stream_waits(current_stream, done_);
      return true;
    }
    move_data(timeout);
    stream_waits(current_stream, done_);
    if (is_barrier_) host_waits(done_);
    let_go();
    if (error) std::rethrow_exception(error);
    return true;
  }

  // As polling an event does, it orders the host after the work.
  bool isCompleted() override {
    if (!has_moved_ && transport_.work && !has_arrived()) return false;
    move_data();
    host_waits(done_);
    return true;
  }

  int sourceRank() const override {
    return transport_.work ? transport_.work->sourceRank() : rank_;
  }
  std::vector<at::Tensor> result() override { return outputs_; }

  // As NCCL's, it is complete at once, and orders only those who wait for it or are called back.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    has_future_ = true;
    keep_memory_from_reuse();
    std::set<c10::DeviceIndex> indices;
    for (const auto& tensor : outputs_) indices.insert(tensor.device().index());
    std::vector<c10::Device> devices;
    for (auto index : indices) devices.emplace_back(kDevice, index);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    static thread_local StreamId scratch = new_stream();  // The future records its event there.
    set_clock(scratch, done_);
    StreamId outer = std::exchange(current_stream, scratch);
    future->markCompleted(c10::IValue(outputs_));
    current_stream = outer;
    return future;
  }

  const bool is_pairwise;
  const std::shared_ptr<Operation> operation;
  std::atomic<bool> is_awaited = false;
  std::exception_ptr error;

 private:
  c10::intrusive_ptr<Collective> self() {
    return c10::intrusive_ptr<Collective>::reclaim_copy(this);
  }

  // gloo's send and receive end only in a wait, so a thread waits for those that are polled.
  bool has_arrived() {
    WithoutGil released;
    if (!is_ours_ || !is_pairwise) return transport_.work->isCompleted();
    std::lock_guard<std::mutex> only(moving_);
    if (polled_.valid() || has_moved_)
      return has_moved_ || polled_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    std::packaged_task<void()> waiting([work = transport_.work] { work->wait(); });
    polled_ = waiting.get_future().share();
    std::thread(std::move(waiting)).detach();
    return polled_.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready;
  }

  Transport transport_;
  const bool is_ours_, is_barrier_, is_send_;
  const Clock done_;
  std::vector<at::Tensor> outputs_, held_;
  c10::DataPtr staging_;
  std::vector<Block*> awaiting_;
  std::optional<std::list<c10::intrusive_ptr<Collective>>::iterator> place_;
  std::atomic<bool> has_moved_ = false, has_future_ = false;
  std::shared_future<void> polled_;
  std::mutex moving_;
};

void finish(const std::function<bool(const c10::intrusive_ptr<Collective>&)>& is_due,
            bool is_unwaited = false) {
  std::vector<c10::intrusive_ptr<Collective>> due;
  {
    Lock lock(mutex);
    std::copy_if(in_flight.begin(), in_flight.end(), std::back_inserter(due), is_due);
  }
  for (const auto& work : due) {
    if (is_unwaited) work->keep_memory_from_reuse();
    work->move_data();
    work->let_go();
    if (work->is_awaited && work->error) std::rethrow_exception(work->error);
  }
}

// NCCL's watchdog lets go of what has ended. Looking only as the list doubles keeps the cost flat.
void finish_left_over() {
  static std::atomic<size_t> threshold = 16;
  if (Lock lock(mutex); in_flight.size() < threshold) return;
  finish([](const auto& work) { return work.use_count() == 1 && work->is_left_over(); }, true);
  Lock lock(mutex);
  threshold = 2 * in_flight.size() + 16;
}

// An asynchronous collective runs on its group's stream. Sends and receives have one for each peer.
StreamId stream_for(const Request& request, const Arguments& arguments) {
  c10::IValue* is_async = arguments.find("async_op");
  if (is_async && !is_async->toBool()) return current_stream;
  static auto& streams = *new std::map<std::pair<std::string, int64_t>, StreamId>;
  Lock lock(mutex);
  auto [entry, is_new] = streams.try_emplace(
      {request.group->getGroupName(), request.is_pairwise() ? request.peer : -1});
  if (is_new) entry->second = new_stream();
  stream_waits(entry->second, clock_of(current_stream));
  return entry->second;
}

// For a library other than gloo, or an executor that has its own. Either takes host tensors.
Transport run_on_the_host(const c10::OperatorHandle& op, const Request& request,
                          torch::jit::Stack stack) {
  Arguments arguments(op.schema(), stack);
  for (size_t i = 0; !arguments[i].isCustomClass(); ++i)
    arguments[i] = map_tensors(arguments[i], [&](auto& t) { return on_host(t, request.name); });
  if (c10::IValue* tag = arguments.find("tag")) *tag = 0;
  if (!executor->has_own_collectives()) {  // The group may have no library for host tensors.
    auto twin = c10::make_intrusive<c10d::ProcessGroup>(request.rank, request.size);
    twin->setBackend(c10::kCPU, c10d::ProcessGroup::CUSTOM, request.backend);
    *arguments.find("process_group") = twin;
  }
  op.redispatchBoxed(kHostKeys, &stack);
  return {op.schema().returns().empty() ? nullptr : stack.back().toCustomClass<c10d::Work>()};
}

void communicate(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  WithoutGil released;
  Arguments arguments(op.schema(), *stack);
  Request request(arguments);
  bool is_nccl = request.stands_for_nccl();
  if (is_nccl) request.refuse_what_nccl_does();
  finish_left_over();

  c10::DataPtr staging = acquire(is_nccl ? request.staging_bytes() : 0, kOnDevice);
  auto operation = launch(request.name, stream_for(request, arguments));
  for (const at::Tensor& input : request.inputs) touch(operation, input, false);
  for (const at::Tensor& output : request.outputs) touch(operation, output, !request.only_reads());

  size_t results = op.schema().returns().size();
  bool is_ours =
      results && !executor->has_own_collectives() && request.backend->getBackendName() == "gloo";
  Transport transport = is_ours ? start_transport(request) : run_on_the_host(op, request, *stack);
  auto work = c10::make_intrusive<Collective>(request, operation, std::move(transport), is_ours);
  work->start(request, std::move(staging));
  stack->resize(arguments.first + (results == 2));  // Some return their first argument too.
  results ? stack->push_back(c10::intrusive_ptr<c10d::Work>(work)) : void(work->wait());
}

}  // namespace

// A receive may wait for a send that comes much later.
void finish_collectives() {
  finish([](const auto& work) { return !work->is_pairwise || work->is_awaited; });
}

void finish_awaited_collectives(const Clock& clock) {
  if (!waits_return_at_once) return;
  finish([&](const auto& work) { return work->is_awaited && has_run(*work->operation, clock); });
}

SIM_API void sim_return_at_once() { waits_return_at_once = true; }

void register_collectives(torch::Library& library) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // That these replace torch's own kernels.
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  for_each_operator("c10d", [&](const c10::OperatorHandle& op) {
    if (op.schema().argumentIndexWithName("process_group"))
      library.impl(c10::toString(op.operator_name()).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&communicate>());
  });
}

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) { register_collectives(library); }
TORCH_LIBRARY_IMPL(c10d, SparsePrivateUse1, library) { register_collectives(library); }

}  // namespace sim
