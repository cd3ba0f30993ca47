// What an operator returns, found by its Meta kernel with no values.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace sim {

using ValuesOf = Values (*)(const at::Tensor&);

// An operator with its arguments.
struct Call {
  Call(const c10::OperatorHandle& op, torch::jit::Stack& stack, ValuesOf values_of);

  const c10::OperatorHandle& op;
  const ValuesOf values_of;
  torch::jit::Stack values;
  std::vector<at::Tensor> tensors;
  std::vector<size_t> written;  // Places in `tensors`.
  bool is_dynamic;              // The shape of its result depends on values,
  bool is_bounded = false;      // and those are not known.
};

// A call's tensors after it has run, and its results, all on the meta device.
struct Shapes {
  std::vector<at::Tensor> arguments;
  torch::jit::Stack results;
  int64_t flops = 0;
  std::vector<int64_t> temporaries;  // In bytes, as CUDA's kernel allocates them.
};

// Layers repeat, so the answer is cached.
std::shared_ptr<const Shapes> shapes_of(const Call& call);

}  // namespace sim
