// When attention is one fused op, as on CUDA. Its kernels are in attention.py.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "sim.h"

namespace at::native {
namespace {

// Its one fused kernel stands for CUDA's flash, memory-efficient and cuDNN ones.
int64_t choose_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                         const std::optional<Tensor>& mask, double dropout, bool, std::optional<double>,
                         bool shares_heads) {
  bool may_share = shares_heads && query.itemsize() == 2 && !(mask && mask->defined());  // Only flash can.
  auto fits = [&](const Tensor& t) {
    return t.dim() == 4 && t.sym_size(0) == query.sym_size(0) && (may_share || t.sym_size(1) == query.sym_size(1));
  };
  bool wanted = !globalContext().userEnabledMathSDP() || globalContext().userEnabledMemEfficientSDP() ||
                globalContext().userEnabledFlashSDP();
  if (sim::is_dry) dropout = 0;  // It takes no memory.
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
