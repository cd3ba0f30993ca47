#include "transport.h"

#include <ATen/ops/empty.h>

#include <condition_variable>
#include <deque>
#include <thread>

namespace sim {
namespace {

using c10d::ReduceOp;
using Tensors = std::vector<at::Tensor>;
using ByRank = std::vector<Tensors>;

Tensors aliases_of(const Tensors& tensors, const std::string& op) {
  Tensors aliases;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_sparse(), "sim cannot run ", op, " of sparse tensors");
    aliases.push_back(on_host(tensor, op));
  }
  return aliases;
}

// The memory of a dense tensor, in the order in which it lies.
at::Tensor bytes_of(const at::Tensor& tensor) {
  at::Tensor flat = tensor.as_strided({tensor.numel()}, {1});
  flat._set_conj(false);
  flat._set_neg(false);
  return flat.view(at::kByte);
}

// Each rank's part of a list, or of tensors that are cut up.
ByRank cut(const Request& request, const Tensors& tensors, const std::vector<int64_t>& splits) {
  ByRank parts(request.size);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const at::Tensor& tensor = tensors[i];
    if (request.form.has_a_list) {
      parts[i * request.size / tensors.size()].push_back(tensor);
      continue;
    }
    Tensors pieces = !splits.empty()          ? tensor.split_with_sizes(splits)
                     : tensor.is_contiguous() ? tensor.view(-1).tensor_split(request.size)
                                              : tensor.tensor_split(request.size);
    for (int rank = 0; rank < request.size; ++rank) parts[rank].push_back(pieces[rank]);
  }
  return parts;
}

// One buffer of bytes, with room for each rank's tensors.
struct Packed {
  explicit Packed(const ByRank& tensors) {
    auto room = [](const at::Tensor& tensor) { return (int64_t(tensor.nbytes()) + 15) / 16 * 16; };
    for (const Tensors& own : tensors) {
      sizes.push_back(0);
      for (const at::Tensor& tensor : own) sizes.back() += room(tensor);
    }
    buffer = at::empty({c10::sum_integers(sizes)}, at::kByte);
    int64_t offset = 0;
    for (const Tensors& own : tensors) {
      views.emplace_back();
      for (const at::Tensor& tensor : own) {
        at::Tensor bytes = buffer.narrow(0, offset, int64_t(tensor.nbytes()));
        views.back().push_back(bytes.view(tensor.scalar_type()).view(tensor.sizes()));
        offset += room(tensor);
      }
    }
  }

  at::Tensor buffer;
  std::vector<int64_t> sizes;
  ByRank views;
};

// NCCL multiplies each rank's floats before it sums them, so an average cannot overflow.
std::optional<double> factor_of(const Request& request, const at::Tensor& tensor) {
  if (!request.reduction || !(tensor.is_floating_point() || tensor.is_complex())) return {};
  if (request.reduction->op_ == ReduceOp::AVG) return 1.0 / request.size;
  if (request.reduction->op_ != ReduceOp::PREMUL_SUM) return {};
  auto* given = static_cast<c10d::NCCLPreMulSumSupplement*>(request.reduction->supplement_.get());
  return given->tensor_factor.defined() ? given->tensor_factor.item<double>()
                                        : given->double_factor;
}

// The CPU has no arithmetic for these dtypes.
at::Tensor computable(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kComplexHalf) return tensor.to(at::kComplexFloat);
  return at::isFloat8Type(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
}

at::Tensor combine(ReduceOp::RedOpType op, const at::Tensor& a, const at::Tensor& b) {
  if (op == ReduceOp::PRODUCT) return a.mul(b);
  if (op == ReduceOp::MAX) return a.fmax(b);  // As NCCL's, these two pass over a NaN.
  if (op == ReduceOp::MIN) return a.fmin(b);
  if (op == ReduceOp::BAND) return a.bitwise_and(b);
  if (op == ReduceOp::BOR) return a.bitwise_or(b);
  return op == ReduceOp::BXOR ? a.bitwise_xor(b) : a.add(b);
}

void reduce_into(const at::Tensor& output, ReduceOp::RedOpType op, const ByRank& terms, size_t at) {
  at::Tensor total = computable(terms[0][at]);
  for (size_t rank = 1; rank < terms.size(); ++rank)
    total = combine(op, total, computable(terms[rank][at]));
  if (op == ReduceOp::AVG && at::isIntegralType(total.scalar_type(), false))
    total = total.div(int64_t(terms.size()), "trunc");
  if (output.scalar_type() == at::kFloat8_e4m3fn) total = total.clamp(-448, 448);
  output.copy_(total);
}

Transport exchange(const Request& request, const Tensors& outputs, const Tensors& inputs) {
  using enum Pattern;
  bool is_root = request.rank == request.peer;
  ByRank sent(request.size), targets(request.size);
  if (request.is(kReduceScatter) || request.is(kScatter) || request.is(kAllToAll))
    sent = cut(request, inputs, request.input_splits);
  else if (request.is(kGather) || request.is(kReduce))
    sent[request.peer] = inputs;
  else if (!request.is(kBroadcast) || is_root)
    sent.assign(request.size, inputs);

  if (request.is(kAllGather) || request.is(kGather) || request.is(kAllToAll))
    targets = cut(request, outputs, request.output_splits);
  else if (request.is(kScatter) || request.is(kBroadcast))
    targets[request.peer] = outputs;
  else if (!request.is(kReduce) || is_root)
    targets.assign(request.size, outputs);

  Packed going(sent), coming(targets);
  for (int rank = 0; rank < request.size; ++rank)
    for (size_t i = 0; i < sent[rank].size(); ++i) {
      const at::Tensor& tensor = sent[rank][i];
      auto factor = factor_of(request, tensor);
      going.views[rank][i].copy_(factor ? computable(tensor).mul(*factor) : tensor);
    }
  c10d::AllToAllOptions options{.timeout = request.timeout};
  auto work = request.backend->alltoall_base(coming.buffer, going.buffer, coming.sizes, going.sizes,
                                             options);
  bool only_reads = request.only_reads();
  return {work, [=, reduction = request.reduction, got = coming.views] {
            PlainKernels plain;
            for (size_t rank = 0; rank < (reduction ? 1 : targets.size()) && !only_reads; ++rank)
              for (size_t i = 0; i < targets[rank].size(); ++i)
                if (reduction)
                  reduce_into(targets[rank][i], reduction->op_, got, i);
                else
                  targets[rank][i].copy_(got[rank][i]);
          }};
}

// NCCL lets a rank send to itself, and gloo has no connection for that.
void pass_to_self(const Request& request, const at::Tensor& bytes) {
  static auto& unmatched = *new std::map<std::string, std::array<std::deque<at::Tensor>, 2>>;
  auto& [sent, receivers] = unmatched[request.group->getGroupName()];
  request.is(Pattern::kSend) ? sent.push_back(bytes) : receivers.push_back(request.outputs[0]);
  if (sent.empty() || receivers.empty()) return;
  bytes_of(on_host(receivers.front(), request.name)).copy_(sent.front());
  sent.pop_front();
  receivers.pop_front();
}

// NCCL ignores tags, and matches sends in order. A send is copied, so that its tensor can be freed.
Transport pass(const Request& request, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "tensor has to be contiguous");
  bool sends = request.is(Pattern::kSend);
  Tensors bytes{sends ? bytes_of(tensor).clone() : bytes_of(tensor)};
  if (request.name == "c10d::recv_any_source_") return {request.backend->recvAnysource(bytes, 0)};
  if (request.peer == request.rank) {
    pass_to_self(request, bytes[0]);
    return {};
  }
  int peer = int(request.peer);
  return {sends ? request.backend->send(bytes, peer, 0) : request.backend->recv(bytes, peer, 0)};
}

bool is_plain_sum(const Request& request, const at::Tensor& tensor) {
  auto op = request.reduction->op_;
  return (op == ReduceOp::SUM || op == ReduceOp::AVG || op == ReduceOp::PREMUL_SUM) &&
         tensor.is_floating_point() && tensor.itemsize() > 1;
}

}  // namespace

Transport start_transport(const Request& request) {
  PlainKernels plain;
  if (request.is(Pattern::kBarrier)) {
    c10d::BarrierOptions options;
    options.timeout = request.timeout;
    return {request.backend->barrier(options)};
  }
  Tensors outputs = aliases_of(request.outputs, request.name);
  Tensors inputs = aliases_of(request.inputs, request.name);
  if (request.is_pairwise()) return pass(request, outputs[0]);

  // These two may be as large as a model, so they go in place and not as a copy for each rank.
  bool is_one_buffer = outputs.size() == 1 && outputs[0].is_non_overlapping_and_dense();
  if (is_one_buffer && request.is(Pattern::kBroadcast)) {
    Tensors bytes{bytes_of(outputs[0])};
    c10d::BroadcastOptions options;
    options.rootRank = request.peer;
    options.timeout = request.timeout;
    return {request.backend->broadcast(bytes, options)};
  }
  if (is_one_buffer && request.is(Pattern::kAllReduce) && is_plain_sum(request, outputs[0])) {
    if (auto factor = factor_of(request, outputs[0])) outputs[0].mul_(*factor);
    Tensors flat{outputs[0].as_strided({outputs[0].numel()}, {1})};
    c10d::AllreduceOptions options;
    options.timeout = request.timeout;
    return {request.backend->allreduce(flat, options)};
  }
  return exchange(request, outputs, inputs);
}

void abandon(c10::intrusive_ptr<c10d::Work> send) {
  static struct Reaper {
    std::mutex mutex;
    std::condition_variable has_work;
    std::deque<c10::intrusive_ptr<c10d::Work>> sends;

    Reaper() { std::thread(&Reaper::run, this).detach(); }
    [[noreturn]] void run() {
      while (true) {
        std::unique_lock lock(mutex);
        has_work.wait(lock, [&] { return !sends.empty(); });
        auto oldest = std::move(sends.front());
        sends.pop_front();
        lock.unlock();
        try {
          oldest->wait();
        } catch (const std::exception&) {  // The journal reports a send that nobody receives.
        }
      }
    }
  }& reaper = *new Reaper;
  std::lock_guard lock(reaper.mutex);
  reaper.sends.push_back(std::move(send));
  reaper.has_work.notify_one();
}

}  // namespace sim
