#include "executor.h"

#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "kernels.h"

namespace sim {

void Executor::run(const c10::OperatorHandle& op, torch::jit::Stack* stack) { compute(op, stack); }

void Executor::allocate(Block& block) {
  block.data = static_cast<char*>(c10::alloc_cpu(block.size));
  std::memset(block.data, 0xFF, block.size);  // That is NaN in every floating-point type.
}

void Executor::release(Block& block) { c10::free_cpu(block.data); }

}  // namespace sim
