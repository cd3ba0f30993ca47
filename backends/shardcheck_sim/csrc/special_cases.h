// The one table of the operators whose CUDA kernel differs from the CPU's kernel, which sim runs.
// tests/cuda holds it to torch's operator database, and to what a card answered.
#pragma once

#include "aliases.h"

namespace sim {

// A set of dtypes, with a bit for each.
using Dtypes = uint64_t;

struct SpecialCase {
  // CUDA has no kernel for these, and the CPU has.
  Dtypes refuses = 0;
  // CUDA has a kernel for these, so they are computed in a wider dtype that the CPU has.
  Dtypes widens = 0;
  // CUDA's kernel sums halves in float32. Most CPUs are many times quicker if they do the same.
  bool sums_in_float = false;
  // Its later results are statistics, or their parameters' gradients, which keep their precision.
  bool normalizes = false;
  // Its schema hides that it updates the running statistics in training.
  bool updates_statistics = false;
  // A host tensor with no dimensions cannot stand for a number.
  bool refuses_host_scalars = false;
  // The host runs it whole, although torch has a composite kernel for other devices.
  bool runs_whole = false;
  // It calls cuBLAS, which keeps a workspace for each thread and stream.
  bool uses_cublas = false;
  // Whether this call raises under `torch.use_deterministic_algorithms`.
  bool (*is_nondeterministic)(const Arguments&) = nullptr;
  // Raises what else CUDA raises.
  void (*check)(const Arguments&) = nullptr;
};

const SpecialCase& special_case(const std::string& op);
bool holds(Dtypes dtypes, at::ScalarType dtype);
void refuse_what_cuda_does(const Arguments& arguments);

}  // namespace sim
