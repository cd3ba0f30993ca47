// Registers the device's kernels. Those that make or reshape a tensor are its own, and the rest run
// on the host.
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "aliases.h"
#include "kernels.h"
#include "memory.h"
#include "special_cases.h"

namespace sim {
namespace {

at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout>, std::optional<at::Device> device, std::optional<bool>,
                 std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, device_allocator(), kOurKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                         std::optional<at::Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kOurKeys,
                                           c10::dtype_or_default(dtype));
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

// Lets `parameter.data = parameter.to(device)` work, as it does for CUDA.
bool has_compatible_type(const at::Tensor& self, const at::Tensor& from) {
  auto plain = [](const at::Tensor& t) { return (t.is_cpu() || is_ours(t)) && !t.is_sparse(); };
  return (plain(self) && plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

// For operators that touch no data themselves, so that the CPU's kernel works on any device.
template <c10::DispatchKey kKey>
void run_unchanged(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(kKey), stack);
}

template <void (*kKernel)(const c10::OperatorHandle&, torch::jit::Stack*)>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kKernel>();
}

void refuse_compressed(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "sim cannot run ", op.schema().name(),
                              ", because it has only dense and sparse COO tensors");
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(boxed<run_operator>()); }

TORCH_LIBRARY_IMPL(_, SparseCsrPrivateUse1, library) {
  library.fallback(boxed<refuse_compressed>());
}

TORCH_LIBRARY_IMPL(_, AutogradPrivateUse1, library) {
  // For ops with no derivative. torch 2.8 has no such fallback of its own for this device.
  auto key = c10::DispatchKey::AutogradPrivateUse1;
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key))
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
    library.impl(name, boxed<run_unchanged<c10::DispatchKey::CPU>>());

  // A composite kernel outranks the fallback, and would raise or round differently.
  for_each_operator("aten", [&](const c10::OperatorHandle& op) {
    bool is_composite = op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
                        op.hasComputedKernelForDispatchKey(c10::DispatchKey::XLA);
    bool is_special =
        special_case(op.schema().name()).runs_whole && op.schema().overload_name().empty();
    if ((is_composite || is_special) && !op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1))
      library.impl(c10::toString(op.operator_name()).c_str(), boxed<run_operator>());
  });
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  for (const char* name : {"_indices",
                           "_values",
                           "indices",
                           "values",
                           "_nnz",
                           "sparse_dim",
                           "dense_dim",
                           "_dimI",
                           "_dimV",
                           "is_coalesced",
                           "_coalesced_",
                           "_sparse_coo_tensor_with_dims",
                           "_sparse_coo_tensor_with_dims_and_tensors",
                           "empty.memory_format",
                           "empty_like",
                           "clone",
                           "copy_",
                           "copy_sparse_to_sparse_",
                           "resize_as_sparse_",
                           "sparse_resize_",
                           "sparse_resize_and_clear_",
                           "zero_"})
    library.impl(name, boxed<run_unchanged<c10::DispatchKey::SparseCPU>>());
  for_each_operator("aten", [&](const c10::OperatorHandle& op) {
    if (op.hasKernelForDispatchKey(c10::DispatchKey::SparseCPU) &&
        !op.hasKernelForDispatchKey(c10::DispatchKey::SparsePrivateUse1))
      library.impl(c10::toString(op.operator_name()).c_str(), boxed<run_operator>());
  });
}

}  // namespace sim
