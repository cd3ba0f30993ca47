// Host tensors that share the memory of the device's, so that the CPU's kernels can run on it.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

#include <functional>

#include "device.h"

namespace sim {

inline const c10::DispatchKeySet kHostKeys(c10::DispatchKey::CPU);
inline const c10::DispatchKeySet kOurKeys(c10::DispatchKey::PrivateUse1);

// The device's own use of host kernels is hidden from autograd, autocast and dispatch modes.
struct PlainKernels : c10::impl::ExcludeDispatchKeyGuard {
  PlainKernels()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                c10::autocast_dispatch_keyset | c10::python_ks) {}
};

at::Tensor view_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys);
// Waits for what collectives have yet to write there. `op` is named if the memory was freed.
at::Tensor on_host(const at::Tensor& tensor, const std::string& op);

using TensorFunction = std::function<at::Tensor(const at::Tensor&)>;
c10::IValue map_tensors(const c10::IValue& value, const TensorFunction& change);
std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values);

// A sparse tensor like this one, whose indices and values have gone through `change`.
at::Tensor map_sparse(const at::Tensor& sparse, const TensorFunction& change);
void assign_sparse(const at::Tensor& to, const at::Tensor& from);

// An operator's arguments, which are the last values on the stack.
class Arguments {
 public:
  Arguments(const c10::FunctionSchema& schema, torch::jit::Stack& stack)
      : schema(schema), first(stack.size() - schema.arguments().size()), stack_(stack) {}
  size_t size() const { return schema.arguments().size(); }
  c10::IValue& operator[](size_t index) const { return stack_[first + index]; }
  c10::IValue* find(const char* name) const;
  // It is undefined if the operator has no such argument, or was given none.
  at::Tensor tensor(const char* name) const;
  std::vector<at::Tensor> tensors() const { return tensors_in(torch::jit::last(stack_, size())); }
  bool is_written(size_t index) const;

  const c10::FunctionSchema& schema;
  const size_t first;

 private:
  torch::jit::Stack& stack_;
};

}  // namespace sim
