// A call of a c10d operator, whichever of its forms it has, and what NCCL asks of its arguments.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "aliases.h"

namespace sim {

enum class Pattern {
  kAllReduce,
  kReduce,
  kBroadcast,
  kAllGather,
  kGather,
  kReduceScatter,
  kScatter,
  kAllToAll,
  kSend,
  kReceive,
  kBarrier
};

// How NCCL needs a tensor to lie in memory.
enum class Layout {
  kAny,         // It is copied first.
  kContiguous,  // Anything else is refused.
  kDense,       // It may be transposed.
  kUnchecked,   // Nothing is refused, and its memory is used as if it were contiguous.
};

// One of c10d's operators.
struct Form {
  Pattern pattern;
  Layout outputs, inputs;
  bool has_a_list = false;  // It has a tensor for each rank, and not one tensor that is cut up.
};

struct Request {
  explicit Request(const Arguments& arguments);

  bool is(Pattern pattern) const { return form.pattern == pattern; }
  bool is_pairwise() const { return is(Pattern::kSend) || is(Pattern::kReceive); }
  bool only_reads() const;
  // Otherwise the program has asked for gloo by name, or for a library of its own.
  bool stands_for_nccl() const;
  void refuse_what_nccl_does() const;
  // The bytes of the buffer through which NCCL passes a list of equal tensors.
  size_t staging_bytes() const;

  const std::string& name;
  const Form& form;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  c10::intrusive_ptr<c10d::Backend> backend;
  int rank, size;
  // A call that works in place has the same tensors in both.
  std::vector<at::Tensor> outputs, inputs;
  std::vector<int64_t> output_splits, input_splits;
  c10::intrusive_ptr<c10d::ReduceOp> reduction;
  int64_t peer = 0;  // Or the root.
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
};

}  // namespace sim
