// How the device does its work. A dry run puts another executor in this one's place, so no other
// part needs to know of it.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"

namespace sim {

class Executor {
 public:
  virtual ~Executor() = default;

  // Replaces the operator's arguments on the stack with its results.
  virtual void run(const c10::OperatorHandle& op, torch::jit::Stack* stack);
  // Whether it has dealt with a copy by itself, so that no data is to be moved.
  virtual bool skips_copy(const at::Tensor& /*from*/, const at::Tensor& /*to*/) { return false; }
  // Whether collectives are to go to c10d's host kernels, which it has replaced.
  virtual bool has_own_collectives() const { return false; }

  // Sets the block's data, and frees it.
  virtual void allocate(Block& block);
  virtual void release(Block& block);
  // A storage whose memory was freed has got this block, as when FSDP gathers a parameter.
  virtual void refilled(Block& /*block*/) {}
  virtual void empty_cache() {}
  virtual void host_has_waited() {}
};

inline Executor* executor = new Executor;

}  // namespace sim
