#include "aliases.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace sim {
namespace {

at::SparseTensorImpl& sparse_impl(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

void set_sparse(const at::Tensor& to, const at::Tensor& like, const at::Tensor& indices,
                const at::Tensor& values) {
  auto &target = sparse_impl(to), &model = sparse_impl(like);
  target.raw_resize_(model.sparse_dim(), model.dense_dim(), like.sizes());
  target.set_indices_and_values_unsafe(indices, values);
  target.set_coalesced(model.coalesced());
}

}  // namespace

at::Tensor view_like(const at::Tensor& model, c10::Storage storage, c10::DispatchKeySet keys) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                    model.storage_offset());
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

at::Tensor on_host(const at::Tensor& tensor, const std::string& op) {
  const c10::Storage& ours = tensor.storage();
  size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                   tensor.itemsize(), tensor.storage_offset());
  SIM_REQUIRE(Error, needed <= ours.nbytes(), op, " uses freed memory: a tensor of sizes ",
              tensor.sizes(), " needs ", needed, " bytes, and has a storage of size ",
              ours.nbytes());
  await_arrivals(tensor);
  c10::DataPtr borrowed(ours.mutable_data(), c10::Device(c10::kCPU));
  c10::Storage storage(c10::Storage::use_byte_size_t(), ours.nbytes(), std::move(borrowed),
                       c10::GetAllocator(c10::kCPU), true);
  return view_like(tensor, std::move(storage), kHostKeys);
}

c10::IValue map_tensors(const c10::IValue& value, const TensorFunction& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values)
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

at::Tensor map_sparse(const at::Tensor& sparse, const TensorFunction& change) {
  at::Tensor indices = change(sparse_impl(sparse).indices());
  at::Tensor values = change(sparse_impl(sparse).values());
  PlainKernels plain;
  c10::DeviceGuard guard(values.device());
  auto key = is_ours(values) ? c10::DispatchKey::SparsePrivateUse1 : c10::DispatchKey::SparseCPU;
  at::Tensor made =
      at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), values.dtype());
  set_sparse(made, sparse, indices, values);
  return made;
}

void assign_sparse(const at::Tensor& to, const at::Tensor& from) {
  PlainKernels plain;
  set_sparse(to, from, sparse_impl(from).indices(), sparse_impl(from).values());
}

c10::IValue* Arguments::find(const char* name) const {
  for (size_t i = 0; i < size(); ++i)
    if (schema.arguments()[i].name() == name) return &(*this)[i];
  return nullptr;
}

at::Tensor Arguments::tensor(const char* name) const {
  c10::IValue* value = find(name);
  return value && value->isTensor() ? value->toTensor() : at::Tensor();
}

bool Arguments::is_written(size_t index) const {
  const c10::AliasInfo* alias = schema.arguments()[index].alias_info();
  return alias && alias->isWrite();
}

}  // namespace sim
