// Chooses the kernel of attention as CUDA does on an H100. The kernels are in attention.py.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "device.h"

namespace sim {
namespace {

using at::SDPBackend;

struct Attention {
  const at::Tensor &query, &key, &value;
  at::Tensor mask;
  double dropout;
  bool is_causal, shares_heads;

  bool is_half() const { return query.itemsize() == 2; }

  template <typename Test>
  bool each(Test test) const {
    return test(query) && test(key) && test(value);
  }

  // What every fused kernel needs. Some let several heads of the query share one of the keys.
  bool is_fusable(bool can_share) const {
    if (query.is_nested() || query.scalar_type() == at::kDouble || !query.is_floating_point())
      return false;
    if (mask.defined() && mask.dim() && mask.sym_stride(-1) != 1) return false;
    return each([&](const at::Tensor& t) {
      if (t.dim() != 4 || t.sym_size(0) != query.sym_size(0) || t.sym_size(2) == 0) return false;
      bool has_heads = t.sym_size(1) == query.sym_size(1) ||
                       (can_share && shares_heads && query.sym_size(1) % t.sym_size(1) == 0);
      return has_heads && (t.sym_stride(3) == 1 || t.sym_size(3) == 1);
    });
  }

  bool fits_flash() const {
    auto is_alike = [&](const at::Tensor& t) { return t.sym_size(3) == query.sym_size(3); };
    return is_fusable(true) && is_half() && !mask.defined() && each(is_alike) &&
           query.sym_size(3) <= 256 && (!is_causal || query.sym_size(2) == key.sym_size(2));
  }

  bool fits_efficient() const {
    auto is_aligned = [&](const at::Tensor& t) { return t.sym_size(3) % (is_half() ? 8 : 4) == 0; };
    return is_fusable(false) && each(is_aligned);
  }

  bool fits_cudnn() const {
    auto is_narrow = [](const at::Tensor& t) {
      return t.sym_size(3) % 8 == 0 && t.sym_size(3) <= 256;
    };
    bool takes_mask =
        !mask.defined() || (!mask.requires_grad() && (mask.dim() == 2 || mask.dim() == 4));
    return is_fusable(true) && is_half() && each(is_narrow) && takes_mask && key.sym_size(2) != 1 &&
           (dropout == 0 || query.sym_size(2) != 1) &&
           !at::globalContext().deterministicAlgorithms();
  }

  bool can_use(SDPBackend backend) const {
    const at::Context& context = at::globalContext();
    if (backend == SDPBackend::math) return context.userEnabledMathSDP();
    if (backend == SDPBackend::flash_attention)
      return context.userEnabledFlashSDP() && fits_flash();
    if (backend == SDPBackend::cudnn_attention)
      return context.userEnabledCuDNNSDP() && fits_cudnn();
    return backend == SDPBackend::efficient_attention && context.userEnabledMemEfficientSDP() &&
           fits_efficient();
  }
};

// Unless the user has set an order, cuDNN comes first on Hopper from torch 2.9.
std::vector<SDPBackend> backends_by_priority() {
  static const auto usual = at::globalContext().sDPPriorityOrder();
  auto order = at::globalContext().sDPPriorityOrder();
  std::vector<SDPBackend> backends(order.begin(), order.end());
  if (SIM_TORCH_AT_LEAST(2, 9) && order == usual)
    backends.insert(backends.begin(), SDPBackend::cudnn_attention);
  return backends;
}

int64_t cudas_choice(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                     std::optional<double>, bool shares_heads) {
  Attention attention{query,   key,       value,       mask.value_or(at::Tensor()),
                      dropout, is_causal, shares_heads};
  for (SDPBackend backend : backends_by_priority())
    if (attention.can_use(backend)) return static_cast<int64_t>(backend);
  SIM_REQUIRE(Error, false, "No available kernel. Aborting execution.");
}

// On a device other than CUDA's, torch takes "flash" to mean the CPU's kernel, for which DTensor
// has no rules. cuDNN's operator keeps as much for backward and has the same layout, so it runs.
int64_t kernel_to_run(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                      const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                      std::optional<double> scale, bool shares_heads) {
  int64_t choice = cudas_choice(query, key, value, mask, dropout, is_causal, scale, shares_heads);
  bool is_flash = choice == static_cast<int64_t>(SDPBackend::flash_attention);
  return is_flash ? static_cast<int64_t>(SDPBackend::cudnn_attention) : choice;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  backends_by_priority();  // It notes the usual order, before anyone can change that.
  library.impl("_fused_sdp_choice", cudas_choice);
}

}  // namespace sim

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &sim::kernel_to_run)
}
