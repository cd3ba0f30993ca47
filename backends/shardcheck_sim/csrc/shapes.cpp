#include "shapes.h"

#include <unordered_map>

#include "aliases.h"
#include "python.h"

namespace sim {
namespace {

bool is_mask(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte;
}

at::Tensor on_meta(const at::Tensor& tensor) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                       c10::GetAllocator(c10::kMeta), true);
  return view_like(tensor, std::move(storage), c10::DispatchKeySet(c10::DispatchKey::Meta));
}

void write_signature(const c10::IValue& value, std::string& text) {
  auto write = [&](auto... numbers) {
    (text.append(reinterpret_cast<char*>(&numbers), sizeof numbers), ...);
  };
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    write(tensor.scalar_type(), tensor.dim(), tensor.device().type());
    write(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) write(tensor.size(dim), tensor.stride(dim));
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) write_signature(item, text);
  } else if (value.isInt() || value.isDouble()) {
    value.isInt() ? write(value.toInt()) : write(value.toDouble());
  } else if (!value.isGenerator() && !value.isTensor()) {
    text += c10::str(value);
  }
  text += value.tagKind();
}

Shapes run_on_meta(const Call& call) {
  PlainKernels plain;
  Shapes shapes;
  torch::jit::Stack stack = call.values;
  for (c10::IValue& value : stack) {
    if (value.isDevice()) value = c10::Device(c10::kMeta);
    if (value.isGenerator()) value = c10::IValue();
    value = map_tensors(value, [&](const at::Tensor& tensor) {
      bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      bool selects = call.is_dynamic && is_mask(tensor) && call.values_of(tensor) == kComputed;
      return shapes.arguments.emplace_back(is_number ? tensor
                                           : selects ? on_host(tensor, "")
                                                     : on_meta(tensor));
    });
  }
  c10::impl::GenericList arguments(c10::AnyType::get());
  for (size_t i = 0; i < stack.size(); ++i)
    if (!call.op.schema().arguments()[i].kwarg_only()) arguments.push_back(stack[i]);
  call.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  shapes.results = stack;
  torch::jit::Stack described{call.op.schema().name(), arguments, tensors_in(stack)};
  shapes.temporaries = call_python("sim::temporaries", described).toIntVector();
  shapes.flops = call_python("sim::flops", described).toInt();
  return shapes;
}

}  // namespace

Call::Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, ValuesOf values_of)
    : op(op),
      values_of(values_of),
      values(stack.end() - op.schema().arguments().size(), stack.end()) {
  bool indexes = op.schema().name() == "aten::index";
  is_dynamic = op.hasTag(at::Tag::dynamic_output_shape) && !indexes &&
               !op.schema().argumentIndexWithName("output_size");
  for (size_t i = 0; i < values.size(); ++i) {
    const auto* alias = op.schema().arguments()[i].alias_info();
    for (const at::Tensor& tensor : tensors_in(values[i])) {
      tensors.push_back(tensor);
      if (alias && alias->isWrite()) written.push_back(tensors.size() - 1);
      bool is_selector = indexes ? i == 1 && is_mask(tensor)
                                 : is_dynamic && (i || op.schema().name() != "aten::masked_select");
      is_dynamic |= is_selector;
      is_bounded |= is_selector && values_of(tensor) != kComputed;
    }
  }
  if (op.schema().name() == "aten::masked_select" && values_of(tensors[0]) != kNone &&
      values_of(tensors[1]) != kNone)
    is_bounded = false;  // Its result is small in any case. Printing a tensor calls it.
}

std::shared_ptr<const Shapes> shapes_of(const Call& call) {
  if (call.is_dynamic) return std::make_shared<Shapes>(run_on_meta(call));
  static thread_local auto& cache =
      *new std::unordered_map<std::string, std::shared_ptr<const Shapes>>;
  std::string signature = c10::toString(call.op.operator_name());
  for (const c10::IValue& value : call.values) write_signature(value, signature);
  if (auto found = cache.find(signature); found != cache.end()) return found->second;
  auto shapes = std::make_shared<Shapes>(run_on_meta(call));
  return cache[signature] = shapes;
}

}  // namespace sim
