// Every op runs the CPU's kernel on host aliases of its arguments.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DeviceGuard.h>

#include <cstring>

#include "sim.h"

namespace sim {
namespace {

const c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU), kOurKeys(c10::DispatchKey::PrivateUse1);

at::Tensor view_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                    model.storage_offset());
  view._set_conj(model.is_conj()), view._set_neg(model.is_neg());
  return view;
}

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator(), kOurKeys,
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kOurKeys,
                                           c10::dtype_or_default(dtype));
}

// Lets `parameter.data = parameter.to(device)` work, as it does for CUDA.
bool has_compatible_type(const at::Tensor& self, const at::Tensor& from) {
  auto plain = [](const at::Tensor& t) { return (t.is_cpu() || is_ours(t)) && !t.is_sparse(); };
  return (plain(self) && plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// For ops that touch no data.
void run_unchanged(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(kHostKeys, stack);
}

struct Argument {
  at::Tensor ours, alias;
  bool written;
};

// A kernel may resize an `out=` argument, and with it the alias's storage.
void carry_back(const Argument& argument) {
  const c10::Storage &ours = argument.ours.storage(), &alias = argument.alias.storage();
  if (alias.data() != ours.data() && alias.nbytes() > 0) {
    resize_storage(ours, alias.nbytes());
    std::memcpy(ours.mutable_data(), alias.data(), alias.nbytes());
  }
  if (!argument.alias.is_same_size(argument.ours) || argument.alias.strides() != argument.ours.strides())
    argument.ours.unsafeGetTensorImpl()->set_sizes_and_strides(argument.alias.sizes(),
                                                               argument.alias.strides());
}

bool reads_back(const c10::OperatorHandle& op) {
  if (op.hasTag(at::Tag::dynamic_output_shape)) return op.schema().name() != "aten::index";
  return op.hasTag(at::Tag::data_dependent_output);
}

// CUDA's batch norm takes half-precision weights beside float32 statistics, or the reverse.
void run_batch_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack, size_t first) {
  std::vector<c10::IValue*> channels;
  std::set<at::ScalarType> dtypes;
  for (size_t i = first; i < stack->size(); ++i)
    if (auto& value = (*stack)[i]; value.isTensor() && value.toTensor().defined() && value.toTensor().dim() == 1)
      channels.push_back(&value), dtypes.insert(value.toTensor().scalar_type());
  std::vector<std::pair<at::Tensor, at::Tensor>> widened;
  for (c10::IValue* value : channels)
    if (at::Tensor own = value->toTensor(); dtypes.count(at::kFloat) && own.itemsize() == 2)
      *value = widened.emplace_back(own, own.to(at::kFloat)).second;
  op.redispatchBoxed(kHostKeys, stack);
  for (auto& [own, wide] : widened) own.copy_(wide);
}

std::shared_ptr<Operation> launch_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack, bool computes) {
  const auto& schema = op.schema();
  const std::string& name = schema.name();
  TORCH_CHECK_NOT_IMPLEMENTED(!computes || op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              "sim cannot run ", name, ", because it has no CPU kernel");
  std::vector<Argument> arguments;
  std::optional<c10::Device> device;
  std::optional<at::Generator> generator;
  auto meet = [&](c10::Device other) {
    TORCH_CHECK(!device || other == *device, "Expected all tensors to be on the same device, but ",
                "found at least two devices, ", *device, " and ", other, "! (in ", name, ")");
    device = other;
  };
  size_t first = stack->size() - schema.arguments().size();
  // Batch norm's schema hides that it updates the running statistics.
  bool updates_statistics = name == "aten::native_batch_norm" && (*stack)[first + 5].toBool();
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const auto& declared = schema.arguments()[i];
    c10::IValue& value = (*stack)[first + i];
    bool written = (declared.alias_info() && declared.alias_info()->isWrite()) ||
                   (updates_statistics && declared.name().rfind("running_", 0) == 0);
    bool indexes = value.isOptionalTensorList(), may_be_on_host = indexes || declared.name() == "lr";
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (value.isGenerator()) generator = std::exchange(value, c10::IValue()).toGenerator();
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      if (!is_ours(tensor) && !written && (tensor.dim() == 0 || may_be_on_host)) return tensor;
      meet(tensor.device());
      if (!is_ours(tensor)) return tensor;
      arguments.push_back({tensor, on_host(tensor, name), written});
      return arguments.back().alias;
    });
  }

  c10::OptionalDeviceGuard guard(device);
  auto operation = launch(name, current_stream);
  bool normalises = name.find("native_batch_norm") != std::string::npos;
  auto kernel = [&] { normalises ? run_batch_norm(op, stack, first) : op.redispatchBoxed(kHostKeys, stack); };
  if (computes) op.hasTag(at::Tag::nondeterministic_seeded) ? draw(generator, kernel) : kernel();
  for (const Argument& argument : arguments) {
    if (argument.written) carry_back(argument);
    touch(operation, argument.ours, argument.written);
  }
  if (!computes) return operation;

  for (size_t i = first; i < stack->size(); ++i)
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& result) {
      TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_quantized(),
                                  "sim cannot run ", name, ", because it has dense tensors only");
      for (const Argument& argument : arguments)
        if (result.is_same(argument.alias)) return argument.ours;
      for (const Argument& argument : arguments)
        if (result.is_alias_of(argument.alias))
          return view_like(result, argument.ours.storage(), kOurKeys);
      size_t size = result.storage().nbytes();
      c10::Storage storage(c10::Storage::use_byte_size_t(), size, device_allocator(), true);
      if (result._is_zerotensor()) std::memset(storage.mutable_data(), 0, size);  // It has no data.
      else if (size) std::memcpy(storage.mutable_data(), result.storage().data(), size);
      at::Tensor ours = view_like(result, std::move(storage), kOurKeys);
      touch(operation, ours, true);
      return ours;
    });
  if (reads_back(op)) host_waits(clock_of(current_stream));
  return operation;
}

// Checks its devices and orders it on the stream, but runs no kernel.
std::shared_ptr<Operation> launch_only(const Call& call) {
  torch::jit::Stack stack = call.values;
  return launch_kernel(call.op, &stack, false);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto kernel = [&] { launch_kernel(op, stack, true); };
  is_dry ? run_dry(op, stack, true, kernel) : kernel();
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef size,
                         std::optional<at::MemoryFormat> format) {
  auto* impl = self.unsafeGetTensorImpl();
  if (self.sizes() != size) impl->set_sizes_contiguous(size);
  if (format) impl->empty_tensor_restride(*format);
  size_t needed = at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(),
                                                   self.storage_offset());
  if (needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  return self;
}

}  // namespace

at::Tensor on_host(const at::Tensor& tensor, const std::string& op) {
  const c10::Storage& ours = tensor.storage();
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(needed <= ours.nbytes(), op, " uses freed memory: a tensor of sizes ", tensor.sizes(),
              " needs ", needed, " bytes, and has a storage of size ", ours.nbytes());
  if (Block* block = block_of(tensor)) finish_collectives(block);
  c10::DataPtr borrowed(ours.mutable_data(), c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), ours.nbytes(), std::move(borrowed),
                       c10::GetAllocator(c10::kCPU), true);
  return view_like(tensor, std::move(storage), kHostKeys);
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) {
  // For ops with no derivative. torch 2.8 has no such fallback of its own for this device.
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(c10::DispatchKey::AutogradPrivateUse1))
    library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", has_compatible_type);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  // A block has one owner, so it cannot be shared until it is written.
  library.impl("_lazy_clone", [](const at::Tensor& self) { return self.clone(); });
  library.impl("_has_compatible_shallow_copy_type", has_compatible_type);
  for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real",
                           "view_as_complex", "is_set_to", "set_.source_Storage",
                           "set_.source_Storage_storage_offset", "set_.source_Tensor"})
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_unchanged>());

  // A composite kernel outranks the fallback, and would raise or round differently.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten") continue;
    auto has = [&](c10::DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    bool convolves = name.name == "aten::convolution" || name.name == "aten::convolution_backward";
    // Through their `out=` forms, these warn that they resize the result.
    bool warns = (name.name == "aten::mse_loss" || name.name == "aten::smooth_l1_loss") && name.overload_name.empty();
    if ((has(c10::DispatchKey::CPU) || convolves) && !has(c10::DispatchKey::PrivateUse1) &&
        (warns || op->hasComputedKernelForDispatchKey(c10::DispatchKey::XLA)))
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace sim
