#include "special_cases.h"

#include <ATen/Context.h>
#include <ATen/core/Reduction.h>

#include <sstream>
#include <unordered_map>

namespace sim {
namespace {

template <typename... Types>
constexpr Dtypes set_of(Types... dtypes) {
  return ((Dtypes(1) << static_cast<int>(dtypes)) | ...);
}

constexpr Dtypes kIntegers = set_of(at::kByte, at::kChar, at::kShort, at::kInt, at::kLong);
constexpr Dtypes kHalves = set_of(at::kHalf, at::kBFloat16);
constexpr Dtypes kComplex = set_of(at::kComplexHalf, at::kComplexFloat, at::kComplexDouble);
constexpr Dtypes kBool = set_of(at::kBool), kComplexHalf = set_of(at::kComplexHalf);

bool always(const Arguments&) { return true; }
bool has_weights(const Arguments& call) { return call.tensor("weights").defined(); }
bool counts_floats(const Arguments& call) { return call.tensor("self").is_floating_point(); }
bool reduces(const Arguments& call) {
  return call.find("reduction")->toInt() != at::Reduction::None;
}
bool multiplies(const Arguments& call) {
  c10::IValue* reduce = call.find("reduce");
  bool is_product =
      reduce && (reduce->toStringRef() == "prod" || reduce->toStringRef() == "multiply");
  return is_product && call.tensor("src").defined();
}
bool takes_the_maximum(const Arguments& call) { return call.find("mode")->toInt() == 2; }
bool gives_indices(const Arguments& call) { return call.find("dim") != nullptr; }

void check_parameters_match_input(const Arguments& call) {
  at::ScalarType dtype = call.tensor("input").scalar_type();
  for (const at::Tensor& parameter : {call.tensor("weight"), call.tensor("bias")})
    SIM_REQUIRE(Error, !parameter.defined() || parameter.scalar_type() == dtype,
                "expected scalar type ", dtype, " but found ", parameter.scalar_type());
}

void check_scattered_dtype(const Arguments& call) {
  at::ScalarType dtype = call.tensor("self").scalar_type();
  SIM_REQUIRE(NotImplementedError,
              call.find("reduce")->toStringRef() == "sum" || !holds(kComplex | kBool, dtype),
              "\"scatter_reduce\" not implemented for '", dtype, "' on CUDA");
}

void check_int8_product(const Arguments& call) {
  at::Tensor left = call.tensor("self"), right = call.tensor("mat2");
  if (left.dim() != 2 || right.dim() != 2) return;
  SIM_REQUIRE(Error, left.size(0) > 16, "self.size(0) needs to be greater than 16, but got ",
              left.size(0));
  for (int64_t size : right.sizes())
    SIM_REQUIRE(Error, size > 0 && size % 8 == 0,
                "the sizes of mat2 need to be multiples of 8, but got ", right.sizes());
}

void check_float8_product(const Arguments& call) {
  at::Tensor left = call.tensor("self"), right = call.tensor("mat2");
  if (left.dim() != 2 || right.dim() != 2) return;
  SIM_REQUIRE(Error, right.size(0) % 16 == 0 && right.size(1) % 16 == 0, "mat2 shape ",
              right.sizes(), " must be divisible by 16");
  SIM_REQUIRE(Error, left.stride(1) == 1 && right.stride(0) == 1,
              "Only multiplication of row-major and column-major matrices is supported by "
              "cuBLASLt");
}

// An operator's name covers all of its overloads, its in-place form, and a kernel of that name in
// our Python. It may be in several rows.
constexpr std::pair<const char*, SpecialCase> kRows[] = {
    // Dtypes that only the CPU has.
    {"mm addmm bmm baddbmm addbmm mv addmv dot vdot convolution avg_pool2d avg_pool3d "
     "max_pool2d_with_indices max_pool3d_with_indices upsample_bilinear2d upsample_bicubic2d "
     "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
     {.refuses = kIntegers}},
    {"angle igamma igammac histc", {.refuses = kHalves}},
    {"_fused_rms_norm", {.refuses = kIntegers | kBool}},
    {"_embedding_bag_per_sample_weights_backward", {.refuses = set_of(at::kBFloat16)}},
    {"_amp_foreach_non_finite_check_and_unscale", {.refuses = set_of(at::kBFloat16)}},
    {"addcmul all any", {.refuses = kComplexHalf}},
    {"embedding_renorm native_dropout", {.refuses = kComplex}},
    {"native_dropout_backward", {.refuses = kComplex | kIntegers | kBool}},
    {"scatter_reduce", {.check = check_scattered_dtype}},
    {"histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors",
     {.refuses = ~Dtypes(0)}},

    // Dtypes that only CUDA has.
    {"avg_pool3d avg_pool3d_backward _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward "
     "_upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward multi_margin_loss "
     "multi_margin_loss_backward multilabel_margin_loss_forward multilabel_margin_loss_backward "
     "trace",
     {.widens = kHalves}},
    {"_fft_r2c rrelu_with_noise", {.widens = set_of(at::kHalf)}},
    {"_fft_c2c _fft_c2r acos acosh angle asin asinh atan atanh channel_shuffle cos cosh div equal "
     "eye "
     "exp flip gather isin ldexp lerp log logaddexp logcumsumexp logsumexp pixel_shuffle "
     "pixel_unshuffle pow prod rsqrt scatter sigmoid sigmoid_backward sin sinh sqrt sum tan tanh "
     "tanh_backward trace",
     {.widens = kComplexHalf}},
    {"abs trace", {.widens = kBool}},
    {"histc max_unpool2d max_unpool3d", {.widens = kIntegers}},

    // Normalization. CUDA computes it in float32, whatever the dtypes of its parameters.
    {"native_layer_norm native_layer_norm_backward native_batch_norm native_batch_norm_backward "
     "_native_batch_norm_legit _batch_norm_with_update batch_norm_backward",
     {.widens = kHalves, .normalizes = true}},
    {"native_batch_norm", {.updates_statistics = true}},
    {"native_layer_norm native_group_norm", {.check = check_parameters_match_input}},

    // Products. cuBLAS has the last two for some shapes only.
    {"mm addmm bmm baddbmm addbmm mv addmv dot _int_mm _scaled_mm", {.uses_cublas = true}},
    {"mm addmm bmm baddbmm convolution convolution_backward", {.sums_in_float = true}},
    {"_int_mm", {.check = check_int8_product}},
    {"_scaled_mm", {.check = check_float8_product}},

    // Kernels with no deterministic form. Those for which torch's Python finds one are left out.
    {"_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward "
     "avg_pool3d_backward fractional_max_pool2d_backward fractional_max_pool3d_backward "
     "max_unpool2d max_unpool3d _ctc_loss_backward grid_sampler_2d_backward "
     "grid_sampler_3d_backward reflection_pad1d_backward reflection_pad3d_backward index_reduce "
     "put upsample_linear1d_backward upsample_bilinear2d_backward upsample_bicubic2d_backward "
     "upsample_trilinear3d_backward _upsample_bilinear2d_aa_backward "
     "_upsample_bicubic2d_aa_backward",
     {.is_nondeterministic = always}},
#if !SIM_TORCH_AT_LEAST(2, 12)
    {"max_pool3d_with_indices_backward", {.is_nondeterministic = always}},
#endif
    {"bincount", {.is_nondeterministic = has_weights}},
    {"histc", {.is_nondeterministic = counts_floats}},
    {"nll_loss2d_forward", {.is_nondeterministic = reduces}},
    {"scatter scatter_reduce", {.is_nondeterministic = multiplies}},
    {"_embedding_bag_dense_backward", {.is_nondeterministic = takes_the_maximum}},
    {"median nanmedian", {.is_nondeterministic = gives_indices}},

    // Most elementwise kernels take a host tensor with no dimensions as a number. These do not.
    {"_prelu_kernel _scaled_mm addbmm addcdiv addmm addmv addr baddbmm binary_cross_entropy "
     "bitwise_left_shift bitwise_right_shift bitwise_xor bucketize cat clamp_max clamp_min complex "
     "embedding equal gather gcd igamma igammac index_add index_copy index_reduce index_select lcm "
     "logaddexp masked_scatter masked_select mse_loss multi_margin_loss "
     "multilabel_margin_loss_forward nextafter nll_loss_forward polar put scatter scatter_add "
     "smooth_l1_loss take",
     {.refuses_host_scalars = true}},

    // The composite kernels of the first two raise, and the others warn that they resize a result.
    {"convolution convolution_backward mse_loss smooth_l1_loss", {.runs_whole = true}},
};

std::unordered_map<std::string, SpecialCase> by_name() {
  std::unordered_map<std::string, SpecialCase> cases;
  for (const auto& [names, row] : kRows) {
    std::istringstream words(names);
    for (std::string name; words >> name;) {
      SpecialCase& own = cases["aten::" + name];
      own.refuses |= row.refuses;
      own.widens |= row.widens;
      own.sums_in_float |= row.sums_in_float;
      own.normalizes |= row.normalizes;
      own.updates_statistics |= row.updates_statistics;
      own.refuses_host_scalars |= row.refuses_host_scalars;
      own.uses_cublas |= row.uses_cublas;
      own.runs_whole |= row.runs_whole;
      if (row.is_nondeterministic) own.is_nondeterministic = row.is_nondeterministic;
      if (row.check) own.check = row.check;
      cases["aten::" + name + "_"] = cases["sim::" + name] = own;
    }
  }
  return cases;
}

// No kernel runs on no elements, and a real or complex argument of another dtype promotes the rest.
void check_dtypes(const Arguments& call, Dtypes refused) {
  std::vector<at::Tensor> tensors = call.tensors();
  if (tensors.empty() || !holds(refused, tensors[0].scalar_type())) return;
  bool promotes = call.find("other") != nullptr;
  for (const at::Tensor& tensor : tensors) {
    bool is_real = tensor.is_floating_point() || tensor.is_complex();
    if (holds(refused, tensor.scalar_type()) ? tensor.numel() == 0 : promotes && is_real) return;
  }
  SIM_REQUIRE(NotImplementedError, false, "\"", call.schema.name(), "\" not implemented for '",
              tensors[0].scalar_type(), "' on CUDA");
}

}  // namespace

const SpecialCase& special_case(const std::string& op) {
  static const auto& cases = *new auto(by_name());
  static const SpecialCase ordinary;
  auto found = cases.find(op);
  return found == cases.end() ? ordinary : found->second;
}

bool holds(Dtypes dtypes, at::ScalarType dtype) { return dtypes & set_of(dtype); }

void refuse_what_cuda_does(const Arguments& arguments) {
  const SpecialCase& special = special_case(arguments.schema.name());
  if (special.refuses) check_dtypes(arguments, special.refuses);
  if (special.check) special.check(arguments);
  if (special.is_nondeterministic && at::globalContext().deterministicAlgorithms() &&
      special.is_nondeterministic(arguments)) {
    at::globalContext().alertNotDeterministic(
        remember_refusal(arguments.schema.name() + " on CUDA"));
  }
}

}  // namespace sim
