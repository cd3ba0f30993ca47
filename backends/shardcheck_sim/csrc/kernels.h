// Every operator runs the CPU's kernel, on host aliases of its arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "order.h"

namespace sim {

// The kernel that is registered. It refuses what CUDA does, and hands the rest to the executor.
void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Replaces the operator's arguments on the stack with its results.
void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// Checks the devices of the arguments and orders the operator on its stream, but runs no kernel.
std::shared_ptr<Operation> launch_only(const c10::OperatorHandle& op, torch::jit::Stack arguments);

// Visits each operator of a namespace, such as "aten".
void for_each_operator(const char* space, const std::function<void(const c10::OperatorHandle&)>&);

}  // namespace sim
