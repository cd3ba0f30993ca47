#include "requests.h"

#include <unordered_map>

namespace sim {
namespace {

using c10d::ReduceOp;

const Form& form_of(const std::string& name) {
  using enum Pattern;
  using enum Layout;
  static const auto& forms = *new std::unordered_map<std::string, Form>{
      {"c10d::allreduce_", {kAllReduce, kContiguous, kContiguous}},
      {"c10d::allreduce_coalesced_", {kAllReduce, kDense, kDense}},
      {"c10d::reduce_", {kReduce, kContiguous, kContiguous}},
      {"c10d::broadcast_", {kBroadcast, kContiguous, kContiguous}},
      {"c10d::allgather_", {kAllGather, kAny, kContiguous, true}},
      {"c10d::allgather_coalesced_", {kAllGather, kAny, kAny, true}},
      {"c10d::_allgather_base_", {kAllGather, kContiguous, kContiguous}},
      {"c10d::allgather_into_tensor_coalesced_", {kAllGather, kUnchecked, kUnchecked}},
      {"c10d::gather_", {kGather, kUnchecked, kContiguous, true}},
      {"c10d::reduce_scatter_", {kReduceScatter, kContiguous, kAny, true}},
      {"c10d::_reduce_scatter_base_", {kReduceScatter, kUnchecked, kUnchecked}},
      {"c10d::reduce_scatter_tensor_coalesced_", {kReduceScatter, kUnchecked, kUnchecked}},
      {"c10d::scatter_", {kScatter, kUnchecked, kUnchecked, true}},
      {"c10d::alltoall_", {kAllToAll, kContiguous, kContiguous, true}},
      {"c10d::alltoall_base_", {kAllToAll, kContiguous, kContiguous}},
      {"c10d::send", {kSend, kDense, kDense}},
      {"c10d::recv_", {kReceive, kDense, kDense}},
      {"c10d::recv_any_source_", {kReceive, kDense, kDense}},
      {"c10d::barrier", {kBarrier, kAny, kAny}},
      {"c10d::monitored_barrier_", {kBarrier, kAny, kAny}},
  };
  auto found = forms.find(name);
  TORCH_CHECK_NOT_IMPLEMENTED(found != forms.end(), "sim cannot run ", name);
  return found->second;
}

void check_layout(const Request& request, const at::Tensor& tensor, Layout layout) {
  SIM_REQUIRE(Error, !tensor.is_sparse(),
              "NCCL does not support sparse tensors. Please use dense tensors instead.");
  SIM_REQUIRE(ValueError,
              layout != Layout::kContiguous || tensor.is_contiguous(tensor.suggest_memory_format()),
              "Tensors must be contiguous");
  SIM_REQUIRE(ValueError, layout != Layout::kDense || tensor.is_non_overlapping_and_dense(),
              request.is_pairwise() ? "Tensors for P2P" : "Tensors",
              " must be non-overlapping and dense");
}

// NCCL moves memory, and not elements. That is right only if both sides lie in one order.
void check_order(const Request& request, const at::Tensor& output, const at::Tensor& input) {
  if (output.is_contiguous() && input.is_contiguous()) return;
  auto keeps_rows_whole = [&](const at::Tensor& t) {
    return request.form.has_a_list || t.size(0) == 1 || t.stride(0) * t.size(0) == t.numel();
  };
  bool is_alike = output.dim() == input.dim() && output.is_non_overlapping_and_dense() &&
                  input.is_non_overlapping_and_dense() && keeps_rows_whole(output) &&
                  keeps_rows_whole(input) && output.strides().slice(1) == input.strides().slice(1);
  SIM_REQUIRE(Error, is_alike, request.name,
              " would silently give a wrong result on NCCL, which takes a tensor's memory as it "
              "lies: the input has sizes ",
              input.sizes(), " and strides ", input.strides(), ", and the output ", output.sizes(),
              " and ", output.strides(), ". Make both contiguous.");
}

void check_dtype(const Request& request, at::ScalarType dtype) {
  using enum Pattern;
  bool is_viewed_as_real = !request.is(kReduceScatter) && !request.is(kGather);
  if (at::isComplexType(dtype) && is_viewed_as_real) dtype = c10::toRealValueType(dtype);
  bool is_fnuz = dtype == at::kFloat8_e4m3fnuz || dtype == at::kFloat8_e5m2fnuz;
  SIM_REQUIRE(Error, !request.reduction || !(is_fnuz || dtype == at::kFloat8_e8m0fnu),
              "Unsupported Float8 type for NCCL reduction");
  bool is_known = is_fnuz;
  for (auto known :
       {at::kBool, at::kByte, at::kChar, at::kInt, at::kLong, at::kHalf, at::kBFloat16, at::kFloat,
        at::kDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2, at::kFloat4_e2m1fn_x2})
    is_known |= dtype == known;
  if (is_known || (request.is(kScatter) && request.size == 1)) return;
  SIM_REQUIRE(Error, !request.is(kAllToAll) && !request.is(kGather) && !request.is(kScatter),
              "Unconvertible NCCL type ", dtype);
  SIM_REQUIRE(TypeError, false,
              "Input tensor data type is not supported for NCCL process group: ", dtype);
}

void check_reduction(ReduceOp::RedOpType op, at::ScalarType dtype) {
  SIM_REQUIRE(Error,
              !at::isComplexType(dtype) || op == ReduceOp::SUM || op == ReduceOp::AVG ||
                  op == ReduceOp::PREMUL_SUM,
              "NCCL only sums and averages complex tensors");
  SIM_REQUIRE(ValueError, op != ReduceOp::BAND && op != ReduceOp::BOR && op != ReduceOp::BXOR,
              "Cannot use a bitwise ReduceOp with NCCL");
  SIM_REQUIRE(TypeError, op != ReduceOp::AVG || dtype != at::kBool,
              "Cannot use ReduceOp.AVG with boolean inputs");
  bool is_real = at::isFloatingType(dtype) || at::isComplexType(dtype);
  SIM_REQUIRE(TypeError, op != ReduceOp::PREMUL_SUM || (is_real && !at::isFloat8Type(dtype)),
              "PreMulSum Data type must be half, float, bfloat16 or double");
}

void check_splits(const at::Tensor& tensor, const std::vector<int64_t>& splits, int size) {
  int64_t rows = tensor.dim() ? tensor.size(0) : 1;
  SIM_REQUIRE(Error, !splits.empty() || rows % size == 0,
              "Tensor's dim 0 does not divide equally across group size");
  SIM_REQUIRE(Error, splits.empty() || std::ssize(splits) == size,
              "Number of tensor splits not equal to group size");
  SIM_REQUIRE(Error, splits.empty() || c10::sum_integers(splits) == rows,
              "Split sizes doesn't match total dim 0 size");
}

// These hold for any library. `wholes` have a part for each rank, and `parts` are this rank's.
void check_sizes(const Request& request) {
  using enum Pattern;
  SIM_REQUIRE(ValueError, 0 <= request.peer && request.peer < request.size, request.name,
              ": there is no rank ", request.peer, " in a group of ", request.size);
  bool gathers = request.is(kAllGather) || request.is(kGather);
  bool is_cut = gathers || request.is(kReduceScatter) || request.is(kScatter);
  if (request.outputs.empty() || request.inputs.empty() || !(is_cut || request.is(kAllToAll)))
    return;
  if (request.outputs[0].scalar_type() != request.inputs[0].scalar_type()) {
    SIM_REQUIRE(TypeError, request.form.has_a_list || request.is(kAllToAll),
                "output tensor must have the same type as input tensor");
    SIM_REQUIRE(ValueError, false, "Invalid usage of tensors with different dtypes");
  }
  const auto& wholes = gathers ? request.outputs : request.inputs;
  const auto& parts = gathers ? request.inputs : request.outputs;
  size_t each = !request.form.has_a_list ? 1 : request.size;
  SIM_REQUIRE(ValueError,
              wholes.size() == (is_cut ? parts.size() : 1) * each &&
                  (is_cut || parts.size() == wholes.size()),
              request.name, ": the list has ", wholes.size(), " tensors for ", request.size,
              " ranks");
  if (request.is(kAllToAll)) {
    if (request.form.has_a_list) return;
    check_splits(request.inputs[0], request.input_splits, request.size);
    return check_splits(request.outputs[0], request.output_splits, request.size);
  }
  bool is_rooted = request.is(kGather) || request.is(kScatter);
  for (size_t i = 0; i < wholes.size(); ++i) {
    const at::Tensor &whole = wholes[i], &part = parts[i % parts.size()];
    if (!request.form.has_a_list) {
      SIM_REQUIRE(ValueError, whole.numel() == part.numel() * request.size, request.name,
                  ": the whole has ", whole.numel(), " elements, and ", request.size,
                  " ranks with ", part.numel(), " each make ", part.numel() * request.size);
    } else if (is_rooted || i / parts.size() == size_t(request.rank)) {
      SIM_REQUIRE(ValueError,
                  is_rooted ? whole.sizes() == part.sizes() : whole.numel() == part.numel(),
                  request.name, ": invalid tensor size at index ", i, " (expected ", part.sizes(),
                  ", got ", whole.sizes(), ")");
    }
  }
}

}  // namespace

// The first argument is the output, and a second one that holds tensors is the input.
Request::Request(const Arguments& arguments)
    : name(arguments.schema.name()),
      form(form_of(name)),
      group(arguments.find("process_group")->toCustomClass<c10d::ProcessGroup>()),
      backend(group->getBackend(kDevice)),
      rank(group->getRank()),
      size(group->getSize()),
      outputs(tensors_in(arguments[0])),
      inputs(arguments[1].isCustomClass() ? outputs : tensors_in(arguments[1])) {
  if (auto* op = arguments.find("reduce_op")) reduction = op->toCustomClass<ReduceOp>();
  for (const char* called : {"root_rank", "dst", "src"})
    if (auto* value = arguments.find(called)) peer = value->toInt();
  if (auto* value = arguments.find("output_split_sizes")) output_splits = value->toIntVector();
  if (auto* value = arguments.find("input_split_sizes")) input_splits = value->toIntVector();
  if (auto* value = arguments.find("timeout")) timeout = std::chrono::milliseconds(value->toInt());
  for (const auto& tensors : {outputs, inputs})
    for (const at::Tensor& tensor : tensors)
      SIM_REQUIRE(Error, is_ours(tensor), "Expected all tensors to be on the same device, but ",
                  name, " got one on ", tensor.device(), " beside those on sim");
  check_sizes(*this);
}

bool Request::only_reads() const {
  return is(Pattern::kSend) || is(Pattern::kBarrier) || (is(Pattern::kBroadcast) && peer == rank);
}

// The name "gloo" serves every device that gloo knows, and NCCL's stand-in only those that it
// lists.
bool Request::stands_for_nccl() const {
  auto devices = group->getDeviceTypes();
  return backend->getBackendName() == "gloo" &&
         std::none_of(devices.begin(), devices.end(), [](auto each) { return each.is_cuda(); });
}

void Request::refuse_what_nccl_does() const {
  SIM_REQUIRE(Error, name != "c10d::recv_any_source_",
              "NCCL refuses to receive from any source, and so does sim; name the sender");
  SIM_REQUIRE(NotImplementedError, name != "c10d::allgather_coalesced_",
              "ProcessGroupNCCL does not support allgather_coalesced");
  if (is(Pattern::kBarrier)) return;
  for (const at::Tensor& tensor : inputs) check_layout(*this, tensor, form.inputs);
  for (const at::Tensor& tensor : outputs) check_layout(*this, tensor, form.outputs);
  for (const at::Tensor& tensor : inputs.empty() ? outputs : inputs) {
    check_dtype(*this, tensor.scalar_type());
    if (reduction) check_reduction(reduction->op_, tensor.scalar_type());
  }
  bool is_copied =
      form.inputs == Layout::kAny || form.outputs == Layout::kAny || (form.has_a_list && size == 1);
  if (is_copied || inputs.empty() || outputs.empty() || inputs[0].is_same(outputs[0])) return;
  for (size_t i = 0; i < std::max(inputs.size(), outputs.size()); ++i)
    check_order(*this, outputs[i % outputs.size()], inputs[i % inputs.size()]);
}

size_t Request::staging_bytes() const {
  if (!form.has_a_list || !(is(Pattern::kAllGather) || is(Pattern::kReduceScatter))) return 0;
  const auto& list = is(Pattern::kAllGather) ? outputs : inputs;
  auto is_alike = [&](const at::Tensor& tensor) { return tensor.is_same_size(list[0]); };
  bool is_even = !list.empty() && std::all_of(list.begin(), list.end(), is_alike);
  return is_even ? list.size() * list[0].nbytes() : 0;
}

}  // namespace sim
