// When attention is one fused op, as on CUDA. Its kernels are in attention.py.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "sim.h"

namespace at::native {
namespace {

// Only where the plain ops will not do: DTensor has no rule for some, and a test may forbid them.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>&, double dropout, bool, std::optional<double>,
                         bool) {
  auto fits = [&](const Tensor& t) {
    return t.dim() == 4 && t.sym_size(0) == query.sym_size(0) && t.sym_size(1) == query.sym_size(1);
  };
  // Its one fused kernel stands for CUDA's flash and cuDNN ones too.
  bool wanted = !globalContext().userEnabledMathSDP() ||
                (query.key_set().has(c10::DispatchKey::Python) && globalContext().userEnabledMemEfficientSDP());
  bool fused = wanted && dropout == 0 &&
               query.scalar_type() != kDouble && fits(query) && fits(key) && fits(value);
  TORCH_CHECK_NOT_IMPLEMENTED(
      dropout == 0 || globalContext().userEnabledMathSDP() || !query.key_set().has(c10::DispatchKey::Python),
      "sim cannot run aten::_scaled_dot_product_flash_attention, with dropout");
  return static_cast<int64_t>(fused ? SDPBackend::efficient_attention : SDPBackend::math);
}

}  // namespace

REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &choose_attention)

}  // namespace at::native
