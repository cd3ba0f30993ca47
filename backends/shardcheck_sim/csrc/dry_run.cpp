// A dry run: large tensors are mapped and never touched, and an op on one only makes its results.
#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "aliases.h"
#include "allocation_log.h"
#include "executor.h"
#include "kernels.h"
#include "python.h"
#include "shapes.h"
#include "special_cases.h"

namespace sim {
namespace {

// In elements. Token ids and masks decide shapes, and pickled objects travel as bytes.
constexpr int64_t kMostFloats = 1 << 16, kMostIntegers = 1 << 21, kMostBytes = 1 << 27;
// The host prepares data, so it computes more.
constexpr int64_t kMostFloatsOnHost = 1 << 22;

// As aten/src/ATen/cuda/CublasHandlePool.cpp has it for Hopper.
constexpr size_t kCublasWorkspace = 32 << 20;

std::atomic<int64_t> flops;

int64_t extent(const at::Tensor& tensor) {
  return std::max<int64_t>(tensor.numel(), tensor.storage().nbytes() / tensor.itemsize());
}

bool is_real(const at::Tensor& tensor) { return tensor.is_floating_point() || tensor.is_complex(); }

bool is_too_large_to_assume(const at::Tensor& tensor) {
  return extent(tensor) > (is_real(tensor) ? kMostFloats : kMostIntegers);
}

Values values_in(const at::Tensor& tensor, const Block* block) {
  if (block && block->values == kNone) return kNone;
  bool is_large = !block || block->place != kOnDevice
                      ? is_real(tensor) && tensor.numel() > kMostFloatsOnHost
                  : tensor.scalar_type() == at::kByte ? extent(tensor) > kMostBytes
                                                      : is_too_large_to_assume(tensor);
  return is_large ? kNone : block ? block->values : kComputed;
}

Values values_of(const at::Tensor& tensor) {
  if (tensor.is_sparse()) return values_of(tensor._values());
  if (!tensor.has_storage()) return kComputed;
  Block* block = block_of(tensor);
  if (block && is_ours(tensor)) await_arrivals(tensor);
  return values_in(tensor, block);
}

void report_read() { call_python("sim::read", {}); }

// Only device memory remembers that its values are assumed, so on the host they count as read.
void assume(Block* block) {
  if (block && block->place == kOnDevice)
    block->values = std::max(block->values, kAssumed);
  else
    report_read();
}

void free_on_host(const at::Tensor& tensor) {
  tensor.storage().set_data_ptr_noswap(acquire(tensor.storage().nbytes(), kOnHost));
  block_of(tensor)->values = kNone;
}

// For what an op would have written. Returns whether it still has memory behind it.
bool drop_values(const at::Tensor& tensor, Block* block) {
  if (block && (block->values == kNone || is_too_large_to_assume(tensor))) {
    block->values = kNone;
    return false;
  }
  if (!is_too_large_to_assume(tensor)) {
    assume(block);
    return true;
  }
  if (tensor.storage().resizable())
    free_on_host(tensor);  // Not a file's, numpy's or shared memory.
  return false;
}

void give_answers(const std::string& op, const std::vector<at::Tensor>& results,
                  c10::IntArrayRef input) {
  std::vector<at::Tensor> aliases;
  for (const at::Tensor& result : results) aliases.push_back(on_host(result, op));
  if (!aliases.empty()) call_python("sim::answer", {op, aliases, input});
}

c10::DataPtr acquire_for(Purpose purpose, size_t size) {
  c10::DataPtr data = acquire(size, kOnDevice);
  log_purpose(*block_at(data.get()), purpose);
  return data;
}

// torch takes it from its own allocator, and never gives it back.
void reserve_workspace() {
  static thread_local std::set<StreamId> served;
  if (served.count(current_stream)) return;
  served.insert(current_stream);
  bool was_muted = sim_mute_log(false);
  acquire_for(kWorkspace, kCublasWorkspace).release_context();
  sim_mute_log(was_muted);
}

void make_results(const Call& call, const Shapes& shapes, bool on_device,
                  torch::jit::Stack* stack) {
  auto operation = on_device ? launch_only(call.op, call.values) : nullptr;
  at::AutoDispatchBelowADInplaceOrView plain;
  c10::OptionalDeviceGuard guard;
  for (const at::Tensor& tensor : call.tensors)
    if (is_ours(tensor)) guard.reset_device(tensor.device());
  std::vector<at::Tensor> unanswered;
  for (size_t i : call.written) {
    const at::Tensor& tensor = call.tensors[i];
    bool grows = !tensor.is_same_size(shapes.arguments[i]);
    if (grows) tensor.resize_(shapes.arguments[i].sizes());
    bool is_out = call.op.schema().arguments().back().is_out();
    if (tensor.numel() && drop_values(tensor, block_of(tensor)) && (grows || is_out))
      unanswered.push_back(tensor);
  }
  stack->resize(stack->size() - call.values.size());
  for (const c10::IValue& value : shapes.results)
    stack->push_back(map_tensors(value, [&](const at::Tensor& result) {
      for (size_t i = 0; i < call.tensors.size(); ++i)
        if (result.is_same(shapes.arguments[i]) && call.op.schema().is_mutable())
          return call.tensors[i];
      c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                           on_device ? device_allocator() : c10::GetAllocator(c10::kCPU), true);
      at::Tensor made = view_like(result, std::move(storage), on_device ? kOurKeys : kHostKeys);
      // A condition on each of many floats has no values either, so that `all` of it is true.
      bool is_condition = made.scalar_type() == at::kBool && made.numel() > kMostFloats;
      if (on_device && is_condition) block_of(made)->values = kNone;
      if (made.numel() && drop_values(made, block_of(made))) unanswered.push_back(made);
      if (on_device) touch(operation, made, true);
      return made;
    }));
  std::vector<c10::DataPtr> temporaries;
  for (int64_t size : on_device ? shapes.temporaries : std::vector<int64_t>())
    temporaries.push_back(acquire_for(kTemporary, size));
  give_answers(call.op.schema().name(), unanswered,
               call.tensors.empty() ? c10::IntArrayRef() : call.tensors[0].sizes());
}

// `item` and `equal`, which return no tensor.
void read_values(const Call& call, Values values, torch::jit::Stack* stack,
                 const std::function<void()>& kernel) {
  if (values != kComputed) report_read();
  if (values != kNone) return kernel();
  if (is_ours(call.tensors[0])) {
    launch_only(call.op, call.values);
    host_waits(clock_of(current_stream));
  }
  stack->resize(stack->size() - call.values.size());
  if (call.op.schema().name() != "aten::_local_scalar_dense") return stack->push_back(true);
  at::Tensor answer = at::detail::empty_cpu({}, call.tensors[0].scalar_type());
  give_answers("", {answer}, {});
  stack->emplace_back(answer.item());
}

void mark_as_assumed(const Call& call, const torch::jit::Stack& stack) {
  at::AutoDispatchBelowADInplaceOrView plain;
  auto results = tensors_in(torch::jit::last(stack, call.op.schema().returns().size()));
  for (size_t i : call.written) results.push_back(call.tensors[i]);
  for (const at::Tensor& result : results) {
    if (!block_of(result)) continue;
    assume(block_of(result));
    // Assumed values are all alike, so a script's check for NaN would trip on 0 / 0.
    if (result.is_floating_point() && result.itemsize() > 1)
      on_host(result, "").nan_to_num_(1, 1, -1);
  }
}

bool copies_no_values(const at::Tensor& from, const at::Tensor& to) {
  Values values = values_of(from);
  Block* block = block_of(to);
  if (values != kNone && values_of(to) != kNone) {
    if (values == kAssumed)
      assume(block);
    else if (block && to.nbytes() == block->size)
      block->values = kComputed;
    return false;
  }
  if (drop_values(to, block)) give_answers("aten::copy_", {to}, {});
  return true;
}

void run_dry(const c10::OperatorHandle& op, torch::jit::Stack* stack, bool on_device,
             const std::function<void()>& kernel) {
  Call call(op, *stack, values_of);
  const std::string& name = op.schema().name();
  Values values = kComputed;
  for (const at::Tensor& tensor : call.tensors) values = std::max(values, values_of(tensor));
  if (op.hasTag(at::Tag::data_dependent_output)) return read_values(call, values, stack, kernel);
  if (call.is_dynamic && values == kComputed) return kernel();
  if (std::any_of(call.tensors.begin(), call.tensors.end(),
                  [](auto& t) { return t.is_sparse(); })) {
    TORCH_CHECK_NOT_IMPLEMENTED(values != kNone, "a dry run cannot run ", name,
                                " beside a sparse tensor, whose size depends on values");
    return kernel();
  }

  bool computes =
      values != kNone && !call.is_bounded && name.find("attention") == std::string::npos;
  std::shared_ptr<const Shapes> shapes;
  try {
    if (op.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta)) shapes = shapes_of(call);
  } catch (const std::exception&) {
    if (!computes && !call.is_bounded) throw;
  }
  if (shapes) {
    flops += on_device ? shapes->flops : 0;
    for (const at::Tensor& result : tensors_in(shapes->results))
      computes &= !is_too_large_to_assume(result);
  }
  if (computes) {
    size_t first = stack->size() - call.values.size();
    try {
      kernel();
      return values == kAssumed ? mark_as_assumed(call, *stack) : void();
    } catch (const c10::Error&) {
      if (values == kComputed || !shapes) throw;  // Otherwise an assumed index may be the cause.
      stack->resize(first);
      stack->insert(stack->end(), call.values.begin(), call.values.end());
    }
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      shapes, "a dry run cannot find the shape of ", name, "'s result",
      call.is_bounded ? ", which depends on values" : ", as it has no Meta kernel");
  if (call.is_bounded) call_python("sim::bounded", {name});
  make_results(call, *shapes, on_device, stack);
  if (call.is_dynamic && on_device) host_waits(clock_of(current_stream));
}

void intercept_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  auto kernel = [&] { op.redispatchBoxed(keys, stack); };
  auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  bool is_on_host = keys.highestPriorityTypeId() == c10::DispatchKey::CPU;
  auto tensors = is_on_host ? tensors_in(arguments) : std::vector<at::Tensor>();
  if (std::none_of(tensors.begin(), tensors.end(), [](auto& t) { return values_of(t) == kNone; }))
    return kernel();
  if (op.schema().name() != "aten::copy_") return run_dry(op, stack, false, kernel);
  copies_no_values(tensors[1], tensors[0]);
  stack->resize(stack->size() - 2);
}

// A collective whose values Python fills in once it is waited for.
struct Deferred final : c10d::Work {
  int64_t number = 0;
  std::vector<at::Tensor> outputs;
  bool is_done = false;

  bool wait(std::chrono::milliseconds = kNoTimeout) override {
    if (!std::exchange(is_done, true)) call_python("sim::finish", {number});
    return true;
  }
  bool isCompleted() override { return wait(); }
  std::vector<at::Tensor> result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    wait();
    future->markCompleted(c10::IValue(outputs));
    return future;
  }
};

class DryExecutor final : public Executor {
 public:
  void run(const c10::OperatorHandle& op, torch::jit::Stack* stack) override {
    run_dry(op, stack, true, [&] { compute(op, stack); });
    if (special_case(op.schema().name()).uses_cublas) reserve_workspace();
  }
  bool skips_copy(const at::Tensor& from, const at::Tensor& to) override {
    return copies_no_values(from, to);
  }
  bool has_own_collectives() const override { return true; }

  void allocate(Block& block) override {
    void* data = is_mapped(block) ? mmap(nullptr, block.size, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)
                                  : std::memset(c10::alloc_cpu(block.size), 0, block.size);
    TORCH_CHECK_NOT_IMPLEMENTED(data != MAP_FAILED, "a dry run cannot map ", block.size,
                                " bytes of address space");
    block.data = static_cast<char*>(data);
    block.is_mapped = is_mapped(block);
    log_allocation(block);
  }
  void release(Block& block) override {
    log_release(block);
    block.is_mapped ? void(munmap(block.data, block.size)) : c10::free_cpu(block.data);
  }
  void refilled(Block& block) override { log_purpose(block, kRefill); }
  void empty_cache() override { log_empty_cache(); }
  void host_has_waited() override { log_synchronization(); }

 private:
  static bool is_mapped(const Block& block) { return block.size > (1 << 17); }
};

}  // namespace

SIM_API int64_t sim_flops() { return flops; }

// A model is often built or loaded on the host, so its ops are seen too, just above their kernels.
SIM_API void sim_start_dry_run() {
  executor = new DryExecutor;
  auto& on_host = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect,
                                      __FILE__, __LINE__);
  auto& on_device = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                        __FILE__, __LINE__);
  for_each_operator("aten", [&](const c10::OperatorHandle& op) {
    const c10::OperatorName& name = op.operator_name();
    auto has = [&](c10::DispatchKey key) { return op.hasKernelForDispatchKey(key); };
    const auto& returns = op.schema().returns();
    bool is_view =
        !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    bool touches_no_data =
        is_view || op.hasTag(at::Tag::inplace_view) || name.name == "aten::is_set_to";
    bool computes = has(c10::DispatchKey::CPU) || name.name == "aten::convolution" ||
                    name == c10::OperatorName("aten::copy_", "");
    if (computes && !touches_no_data && !has(c10::DispatchKey::BackendSelect))
      on_host.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&intercept_on_host>());
    // CUDA has one kernel for it, where the host loops over the values of its offsets.
    if (name.name == "aten::_grouped_mm" && !has(c10::DispatchKey::PrivateUse1))
      on_device.impl(c10::toString(name).c_str(),
                     torch::CppFunction::makeFromBoxedFunction<&run_operator>());
  });
}

// These take a host alias of a device's tensor too.
TORCH_LIBRARY_FRAGMENT(sim, library) {
  library.def("values(Tensor tensor) -> int", [](const at::Tensor& tensor) -> int64_t {
    return values_in(tensor, block_at(tensor.storage().data()));
  });
  library.def("assume_values(Tensor tensor) -> ()", [](const at::Tensor& tensor) {
    if (tensor.numel()) assume(block_at(tensor.storage().data()));
  });
  library.def("drop_values(Tensor tensor) -> ()", [](const at::Tensor& tensor) {
    if (tensor.numel() && drop_values(tensor, block_at(tensor.storage().data())))
      give_answers("", {tensor}, {});
  });
  library.def("free_on_host(Tensor tensor) -> ()", [](const at::Tensor& tensor) {
    bool owns_storage = tensor.nbytes() == tensor.storage().nbytes();
    if (owns_storage && is_too_large_to_assume(tensor) && !block_of(tensor)) free_on_host(tensor);
  });
  library.def("defer(int number, Tensor[] outputs) -> __torch__.torch.classes.c10d.Work",
              [](int64_t number, at::TensorList outputs) -> c10::intrusive_ptr<c10d::Work> {
                auto work = c10::make_intrusive<Deferred>();
                work->number = number;
                work->outputs = outputs.vec();
                return work;
              });
}

}  // namespace sim
