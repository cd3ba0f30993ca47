// Autocast, by the lists that torch has for CUDA.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "aliases.h"

namespace sim {
namespace {

void refuse_binary_cross_entropy(const c10::OperatorHandle&, torch::jit::Stack*) {
  SIM_REQUIRE(Error, false,
              "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to "
              "autocast.\nUse binary_cross_entropy_with_logits or BCEWithLogitsLoss instead.");
}

// cuDNN's recurrent layers run in float16, whichever dtype autocast was given.
void run_in_float16(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  Arguments arguments(op.schema(), *stack);
  for (size_t i = 0; i < arguments.size(); ++i)
    arguments[i] = map_tensors(arguments[i], [](const at::Tensor& tensor) {
      return at::autocast::cached_cast(at::kHalf, tensor, kDevice);
    });
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  auto key = c10::DispatchKey::AutocastPrivateUse1;
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key))
    library.fallback(torch::CppFunction::makeFallthrough());
}

// torch's macros expect the library to be called `m`, and ATen's names to be in scope.
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at;
#define SIM_LOWER_PRECISION(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define SIM_FLOAT32(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define SIM_FLOAT32_BY_DEFAULT(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define SIM_PROMOTE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_LOWER_PRECISION_FP(SIM_LOWER_PRECISION)
  AT_FORALL_FP32(SIM_FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(SIM_FLOAT32_BY_DEFAULT)
  AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(KERNEL_DIFFERENT_REDISPATCH_SIGNATURE_PRIVATEUSEONE)
  AT_FORALL_PROMOTE(SIM_PROMOTE)
  m.impl("binary_cross_entropy",
         torch::CppFunction::makeFromBoxedFunction<&refuse_binary_cross_entropy>());
  for (std::string layer : {"lstm", "gru", "rnn_tanh", "rnn_relu"})
    for (const char* overload : {".input", ".data"})
      m.impl((layer + overload).c_str(),
             torch::CppFunction::makeFromBoxedFunction<&run_in_float16>());
}

}  // namespace sim
