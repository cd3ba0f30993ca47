// Collectives run over gloo on host aliases, and are ordered on streams as NCCL's are.
#include <ATen/ops/cat.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <deque>
#include <numeric>

#include "sim.h"

namespace sim {
namespace {

bool waits_return_at_once = false;
struct Collective;
auto& in_flight = *new std::vector<c10::intrusive_ptr<Collective>>;

struct Collective final : c10d::Work {
  c10::intrusive_ptr<c10d::Work> gloo;  // None between a rank and itself.
  std::vector<at::Tensor> held, outputs;  // Kept from reuse until someone waits, as NCCL does.
  std::set<const Block*> blocks;
  std::shared_ptr<Operation> operation;
  Clock done;
  bool pairwise = false, moved = false, has_future = false, is_awaited = false;
  std::function<void()> unpack = [] {};
  std::exception_ptr error;
  std::mutex moving;

  void move_data(std::chrono::milliseconds timeout = kNoTimeout) {
    WithoutGil released;
    {
      std::lock_guard<std::mutex> only(moving);
      try {
        if (!std::exchange(moved, true) && gloo) gloo->wait(timeout), unpack();
      } catch (...) {
        error = std::current_exception();
      }
    }
    {
      Lock lock(mutex);
      blocks.clear();
    }
    if (has_future) let_go();  // Nobody may wait for it. NCCL's watchdog lets go once it has ended.
  }

  void let_go() {
    std::vector<at::Tensor> tensors;  // Released after the lock is.
    Lock lock(mutex);
    tensors.swap(held);
    auto is_this = [&](const auto& other) { return other.get() == this; };
    in_flight.erase(std::remove_if(in_flight.begin(), in_flight.end(), is_this), in_flight.end());
  }

  bool wait(std::chrono::milliseconds timeout = kNoTimeout) override {
    bool is_barrier = operation->name == "c10d::barrier";
    if (waits_return_at_once && timeout == kNoTimeout && !is_barrier && !moved) {
      is_awaited = true;
      stream_waits(current_stream, done);
      return true;
    }
    move_data(timeout);
    stream_waits(current_stream, done);
    if (is_barrier) host_waits(done);
    let_go();
    if (error) std::rethrow_exception(error);
    return true;
  }
  bool isCompleted() override {  // As polling an event does, it orders the host after the work.
    if (pairwise && !moved) return false;
    move_data();
    return host_waits(done), true;
  }
  int sourceRank() const override { return gloo ? gloo->sourceRank() : rank_; }
  std::vector<at::Tensor> result() override { return outputs; }
  // As NCCL's, it is complete at once, and orders only those who wait for it or are called back.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    {
      Lock lock(mutex);
      has_future = true;
      for (const auto& tensor : held)
        if (Block* block = block_of(tensor)) block->recorded.insert(operation->stream);
    }
    std::set<c10::DeviceIndex> indices;
    for (const auto& tensor : outputs) indices.insert(tensor.device().index());
    std::vector<c10::Device> devices;
    for (auto index : indices) devices.emplace_back(kDevice, index);
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    StreamId outer = std::exchange(current_stream, new_stream());
    stream_waits(current_stream, done);
    future->markCompleted(c10::IValue(outputs));
    current_stream = outer;
    return future;
  }
};

void refuse_what_nccl_does(const std::string& name, const c10::IValue* reduce_op) {
  TORCH_CHECK(name != "c10d::recv_any_source_",
              "NCCL refuses to receive from any source, and so does sim; name the sender");
  if (reduce_op == nullptr) return;
  auto op = reduce_op->toCustomClass<c10d::ReduceOp>()->op_;
  TORCH_CHECK(op != c10d::ReduceOp::BAND && op != c10d::ReduceOp::BOR && op != c10d::ReduceOp::BXOR,
              "NCCL refuses bitwise reductions, and so does sim");
}

// The user's group has no library for host tensors, as NCCL's has none. This twin of it does.
c10::intrusive_ptr<c10d::ProcessGroup> host_twin(c10d::ProcessGroup& group) {
  auto twin = c10::make_intrusive<c10d::ProcessGroup>(group.getRank(), group.getSize());
  twin->setBackend(c10::kCPU, c10d::ProcessGroup::GLOO, group.getBackend(kDevice));
  return twin;
}

// gloo has no PREMUL_SUM: multiply the contribution, and sum.
// Before torch 2.9 its reduce-scatter sums when asked for AVG, so that goes the same way.
void premultiply(c10::IValue& reduce_op, c10::IValue& contribution, bool in_place, int ranks) {
  auto op = reduce_op.toCustomClass<c10d::ReduceOp>();
  constexpr bool averages = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9;
  double value = 1.0 / ranks;
  if (op->op_ == c10d::ReduceOp::PREMUL_SUM) {
    auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(op->supplement_.get());
    value = factor->tensor_factor.defined() ? factor->tensor_factor.item<double>()
                                            : factor->double_factor;
  } else if (op->op_ != c10d::ReduceOp::AVG || averages) {
    return;
  }
  contribution = map_tensors(contribution, [&](const at::Tensor& tensor) {
    return in_place ? tensor.mul_(value) : tensor.mul(value);
  });
  reduce_op = c10::make_intrusive<c10d::ReduceOp>(c10d::ReduceOp::SUM);
}

// NCCL lets a rank send to itself, and gloo has no connection for that.
void pass_to_self(const std::string& group, bool sends, const at::Tensor& tensor) {
  static auto& unmatched = *new std::map<std::string, std::array<std::deque<at::Tensor>, 2>>;
  auto& [sent, receivers] = unmatched[group];
  sends ? sent.push_back(on_host(tensor, "send").flatten().clone()) : receivers.push_back(tensor);
  if (sent.empty() || receivers.empty()) return;
  on_host(receivers.front(), "recv").view(-1).copy_(sent.front());
  sent.pop_front(), receivers.pop_front();
}

// NCCL exchanges lists of unequal tensors, and gloo only unequal parts of one.
void exchange_lists(c10d::ProcessGroup& group, std::vector<at::Tensor> outputs,
                    const std::vector<at::Tensor>& inputs, Collective& work) {
  std::vector<int64_t> sends, receives;
  std::vector<at::Tensor> parts;
  for (const auto& input : inputs) parts.push_back(input.flatten()), sends.push_back(input.nbytes());
  for (const auto& output : outputs) receives.push_back(output.nbytes());
  at::Tensor sent = at::cat(parts).view(at::kByte);
  at::Tensor received = sent.new_empty(std::accumulate(receives.begin(), receives.end(), int64_t(0)));
  work.unpack = [=] {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::python_ks);
    auto pieces = received.split_with_sizes(receives);
    for (size_t i = 0; i < outputs.size(); ++i)
      if (receives[i]) outputs[i].copy_(pieces[i].view(outputs[i].scalar_type()).view_as(outputs[i]));
  };
  work.gloo = group.getBackend(kDevice)->alltoall_base(received, sent, receives, sends);
}

void communicate(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  WithoutGil released;
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  size_t first = stack->size() - schema.arguments().size();
  auto argument = [&](const char* called) -> c10::IValue* {
    auto index = schema.argumentIndexWithName(called);
    return index ? &(*stack)[first + *index] : nullptr;
  };
  auto group = argument("process_group")->toCustomClass<c10d::ProcessGroup>();
  refuse_what_nccl_does(name, argument("reduce_op"));
  if (c10::IValue* tag = argument("tag")) *tag = 0;  // NCCL ignores tags, and matches in order.
  if (!is_dry) *argument("process_group") = host_twin(*group);  // A dry run has its own host kernels.

  auto work = c10::make_intrusive<Collective>();
  work->pairwise = argument("tag") != nullptr;
  StreamId stream = current_stream;
  if (work->pairwise || !argument("async_op") || argument("async_op")->toBool()) {
    static std::map<std::string, StreamId> streams_of_groups;
    Lock lock(mutex);
    stream = work->pairwise ? new_stream()
                            : streams_of_groups.try_emplace(group->getGroupName(), new_stream()).first->second;
    stream_waits(stream, clock_of(current_stream));
  }
  work->operation = launch(name, stream);

  // The first argument is the output, and a second one that holds tensors is the input.
  bool only_reads = name == "c10d::send" || name == "c10d::barrier" ||
                    (name == "c10d::broadcast_" && argument("root_rank")->toInt() == group->getRank());
  // NCCL only counts their elements, and gloo cuts them along the first dimension.
  bool takes_any_shape = name == "c10d::_allgather_base_" || name == "c10d::_reduce_scatter_base_" ||
                         name.ends_with("_tensor_coalesced_");
  c10::IValue output = (*stack)[first];
  size_t tensor_arguments = *schema.argumentIndexWithName("process_group");
  for (size_t i = 0; i < tensor_arguments; ++i)
    (*stack)[first + i] = map_tensors((*stack)[first + i], [&](const at::Tensor& tensor) {
      TORCH_CHECK(is_ours(tensor), "Expected all tensors to be on the same device, but ", name,
                  " got one on ", tensor.device(), " beside those on sim");
      at::Tensor alias = on_host(tensor, name);
      touch(work->operation, tensor, i == 0 && !only_reads);
      work->held.push_back(tensor);
      work->blocks.insert(block_of(tensor));
      if (i == 0) work->outputs.push_back(tensor);
      if (at::isFloat8Type(alias.scalar_type()) && !argument("reduce_op"))  // gloo has none.
        alias = alias.view(at::kByte);
      return takes_any_shape && alias.is_contiguous() ? alias.view(-1) : alias;
    });
  if (c10::IValue* reduce_op = argument("reduce_op"); reduce_op && !is_dry)
    premultiply(*reduce_op, (*stack)[first + tensor_arguments - 1], tensor_arguments == 1,
                group->getSize());

  c10::IValue* peer = work->pairwise ? argument(name == "c10d::send" ? "dst" : "src") : nullptr;
  if (!is_dry && peer && peer->toInt() == group->getRank()) {
    pass_to_self(group->getGroupName(), only_reads, work->held.front());
    stack->resize(first + 1);
  } else if (!is_dry && name == "c10d::alltoall_" && work->held.size() == 2 * size_t(group->getSize()) &&
             work->outputs.size() == size_t(group->getSize())) {
    exchange_lists(*group, (*stack)[first].toTensorVector(), (*stack)[first + 1].toTensorVector(), *work);
    stack->resize(first + 2);
  } else {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    if (schema.returns().empty()) return;
    work->gloo = stack->back().toCustomClass<c10d::Work>();
  }
  work->done = clock_of(stream);
  if (schema.returns().size() == 2) (*stack)[first] = output;
  stack->back() = c10::intrusive_ptr<c10d::Work>(work);
  Lock lock(mutex);
  in_flight.push_back(work);
}

void finish(const std::function<bool(const Collective&)>& is_due, bool lets_go) {
  std::vector<c10::intrusive_ptr<Collective>> due;
  {
    Lock lock(mutex);
    for (const auto& work : in_flight)
      if (is_due(*work)) due.push_back(work);
  }
  for (const auto& work : due) {
    work->move_data();
    if (lets_go || work->is_awaited) work->let_go();
    if (work->is_awaited && work->error) std::rethrow_exception(work->error);
  }
}

}  // namespace

void finish_collectives(const Block* block) {
  // A receive may wait for a send that comes much later.
  auto is_due = [&](const Collective& work) {
    return block ? work.blocks.count(block) > 0 : !work.pairwise || work.is_awaited;
  };
  finish(is_due, block == nullptr);
}

void finish_awaited_collectives(const Clock& clock) {
  if (!waits_return_at_once) return;
  finish([&](const Collective& work) { return work.is_awaited && has_run(*work.operation, clock); }, true);
}

SIM_API void sim_return_at_once() { waits_return_at_once = true; }

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}  // That these replace torch's own kernels.
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "c10d" && op->schema().argumentIndexWithName("process_group"))
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&communicate>());
  }
}

}  // namespace sim
