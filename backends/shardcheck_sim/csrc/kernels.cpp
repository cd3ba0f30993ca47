#include "kernels.h"

#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <cstring>

#include "aliases.h"
#include "executor.h"
#include "generator.h"
#include "special_cases.h"

namespace sim {
namespace {

bool reads_back(const c10::OperatorHandle& op) {
  if (op.hasTag(at::Tag::dynamic_output_shape)) return op.schema().name() != "aten::index";
  return op.hasTag(at::Tag::data_dependent_output);
}

// Attention draws only for its dropout, whose seed the backward is given.
bool draws(const c10::OperatorHandle& op, const Arguments& arguments) {
  c10::IValue* rate = arguments.find("dropout_p");
  return rate ? rate->toDouble() > 0 && !arguments.find("philox_seed")
              : op.hasTag(at::Tag::nondeterministic_seeded);
}

at::ScalarType wider(at::ScalarType dtype) {
  if (dtype == at::kBool) return at::kByte;
  if (dtype == at::kComplexHalf) return at::kComplexFloat;
  return at::isFloatingType(dtype) ? at::kFloat : at::kDouble;
}

// Runs a host kernel in a wider dtype than it was given, and narrows what it wrote.
void run_widened(const c10::OperatorHandle& op, torch::jit::Stack* stack, at::ScalarType narrow) {
  PlainKernels plain;
  const SpecialCase& special = special_case(op.schema().name());
  Arguments arguments(op.schema(), *stack);
  at::Tensor weight = arguments.tensor("weight");
  bool is_backward = op.schema().name().ends_with("_backward");
  at::ScalarType of_later = is_backward && weight.defined() ? weight.scalar_type() : at::kFloat;
  bool is_half = narrow == at::kComplexHalf || narrow == at::kHalf;
  auto narrowed = [&](at::ScalarType dtype) {
    if (is_half && dtype == at::kComplexFloat) return at::kComplexHalf;
    return is_half && dtype == at::kFloat ? at::kHalf : dtype == wider(narrow) ? narrow : dtype;
  };

  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = op.schema().arguments()[i].name();
    if (name == "dtype" && arguments[i].isInt() && arguments[i].toScalarType() == narrow)
      arguments[i] = wider(narrow);
    arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& own) {
      at::ScalarType dtype = own.scalar_type();
      bool is_narrow = dtype == narrow || (is_half && narrowed(wider(dtype)) == dtype);
      if (!is_narrow || name == "indices") return own;
      at::Tensor wide = own.to(wider(dtype));
      if (arguments.is_written(i) || name.starts_with("running_")) written.emplace_back(own, wide);
      return wide;
    });
  }
  op.redispatchBoxed(kHostKeys, stack);
  for (auto& [own, wide] : written) own.resize_(wide.sizes()).copy_(wide);
  for (size_t i = arguments.first; i < stack->size(); ++i)
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& result) {
      for (auto& [own, wide] : written)
        if (result.is_same(wide)) return own;
      bool keeps_precision = special.normalizes && i > arguments.first;
      if (keeps_precision && !result.is_floating_point()) return result;
      return result.to(keeps_precision ? of_later : narrowed(result.scalar_type()));
    });
}

// One call of an operator. Making it checks the devices, and puts host aliases on the stack.
class Launch {
 public:
  Launch(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : op_(op),
        name_(op.schema().name()),
        special_(special_case(name_)),
        stack_(stack),
        arguments_(op.schema(), *stack) {
    bool trains = special_.updates_statistics && arguments_.find("training")->toBool();
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const std::string& name = op.schema().arguments()[i].name();
      c10::IValue& value = arguments_[i];
      bool written = arguments_.is_written(i) || (trains && name.starts_with("running_"));
      bool may_be_on_host = value.isOptionalTensorList() || name == "lr";
      if (value.isDevice()) value = c10::Device(c10::kCPU);
      if (value.isGenerator()) generator_ = std::exchange(value, c10::IValue()).toGenerator();
      value = map_tensors(value, [&](const at::Tensor& tensor) {
        bool is_number = tensor.dim() == 0 && (!special_.refuses_host_scalars ||
                                               tensor.unsafeGetTensorImpl()->is_wrapped_number());
        if (!is_ours(tensor) && !written && (is_number || may_be_on_host)) return tensor;
        meet(tensor.device());
        return is_ours(tensor) ? alias_of(tensor, written) : tensor;
      });
    }
    SIM_REQUIRE(Error, !device_ || !device_->is_cpu(),
                "Expected a 'cpu' device type for generator but found 'sim'");
    if (device_) guard_.reset_device(*device_);
    operation = launch(name_, current_stream);
  }

  void run_kernel() {
    auto key = has_sparse_ ? c10::DispatchKey::SparseCPU : c10::DispatchKey::CPU;
    TORCH_CHECK_NOT_IMPLEMENTED(op_.hasComputedKernelForDispatchKey(key), "sim cannot run ", name_,
                                ", because it has no CPU kernel");
    auto kernel = [&] {
      if (is_widened()) return run_widened(op_, stack_, aliases_[0].ours.scalar_type());
      op_.redispatchBoxed(c10::DispatchKeySet(key), stack_);
    };
    draws(op_, arguments_) ? draw(generator_, kernel) : kernel();
  }

  void record_accesses() {
    for (const Alias& alias : aliases_) {
      if (alias.written && !alias.ours.is_sparse()) carry_back(alias);
      touch(operation, alias.ours, alias.written);
    }
  }

  void move_results_to_device() {
    for (const Alias& alias : aliases_)
      if (alias.written && alias.ours.is_sparse()) assign_sparse(alias.ours, copied(alias.host));
    for (size_t i = arguments_.first; i < stack_->size(); ++i)
      (*stack_)[i] = map_tensors((*stack_)[i], [&](const at::Tensor& result) {
        for (const Alias& alias : aliases_)
          if (result.is_same(alias.host)) return alias.ours;
        return copied(result);
      });
  }

  std::shared_ptr<Operation> operation;

 private:
  struct Alias {
    at::Tensor ours, host;
    bool written;
  };

  bool is_widened() const {
    if (aliases_.empty()) return false;
    at::ScalarType dtype = aliases_[0].ours.scalar_type();
    // Mixed dtypes must still reach the kernel, which refuses them.
    auto is_alike = [&](const Alias& alias) { return alias.ours.scalar_type() == dtype; };
    bool is_product = special_.sums_in_float && !has_sparse_ && name_.starts_with("aten::");
    return holds(special_.widens, dtype) ||
           (is_product && (dtype == at::kHalf || dtype == at::kBFloat16) &&
            std::ranges::all_of(aliases_, is_alike));
  }

  void meet(c10::Device device) {
    SIM_REQUIRE(Error, !device_ || device == *device_,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                *device_, " and ", device, "! (in ", name_, ")");
    device_ = device;
  }

  at::Tensor alias_of(const at::Tensor& tensor, bool written) {
    has_sparse_ |= tensor.is_sparse();
    auto of_part = [&](const at::Tensor& part) { return alias_of(part, written); };
    at::Tensor host = tensor.is_sparse() ? map_sparse(tensor, of_part) : on_host(tensor, name_);
    aliases_.push_back({tensor, host, written});
    return host;
  }

  // A kernel may resize an `out=` argument, and with it the alias's storage.
  static void carry_back(const Alias& alias) {
    const c10::Storage &ours = alias.ours.storage(), &host = alias.host.storage();
    if (host.data() != ours.data() && host.nbytes() > 0) {
      resize_storage(ours, host.nbytes());
      std::memcpy(ours.mutable_data(), host.data(), host.nbytes());
    }
    if (!alias.host.is_same_size(alias.ours) || alias.host.strides() != alias.ours.strides())
      alias.ours.unsafeGetTensorImpl()->set_sizes_and_strides(alias.host.sizes(),
                                                              alias.host.strides());
  }

  // The device's tensor for a result. A view of an argument stays a view.
  at::Tensor copied(const at::Tensor& result) {
    if (result.is_sparse()) return map_sparse(result, [&](auto& part) { return copied(part); });
    TORCH_CHECK_NOT_IMPLEMENTED(result.layout() == at::kStrided && !result.is_quantized(),
                                "sim cannot run ", name_,
                                ", because it has only dense and sparse COO tensors");
    for (const Alias& alias : aliases_)
      if (!alias.host.is_sparse() && result.is_alias_of(alias.host))
        return view_like(result, alias.ours.storage(), kOurKeys);
    size_t size = result.storage().nbytes();
    c10::Storage storage(c10::Storage::use_byte_size_t(), size, device_allocator(), true);
    if (size && result._is_zerotensor())  // It has no data.
      std::memset(storage.mutable_data(), 0, size);
    else if (size)
      std::memcpy(storage.mutable_data(), result.storage().data(), size);
    at::Tensor ours = view_like(result, std::move(storage), kOurKeys);
    touch(operation, ours, true);
    return ours;
  }

  const c10::OperatorHandle& op_;
  const std::string& name_;
  const SpecialCase& special_;
  torch::jit::Stack* stack_;
  Arguments arguments_;
  std::vector<Alias> aliases_;
  bool has_sparse_ = false;
  std::optional<c10::Device> device_;
  std::optional<at::Generator> generator_;
  c10::OptionalDeviceGuard guard_;
};

}  // namespace

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_what_cuda_does(Arguments(op.schema(), *stack));
  executor->run(op, stack);
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Launch call(op, stack);
  call.run_kernel();
  call.record_accesses();
  call.move_results_to_device();
  if (reads_back(op)) host_waits(clock_of(current_stream));
}

std::shared_ptr<Operation> launch_only(const c10::OperatorHandle& op, torch::jit::Stack arguments) {
  Launch call(op, &arguments);
  call.record_accesses();
  return call.operation;
}

void for_each_operator(const char* space,
                       const std::function<void(const c10::OperatorHandle&)>& visit) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames())
    if (auto op = dispatcher.findSchema(name); op && name.getNamespace() == space) visit(*op);
}

}  // namespace sim
