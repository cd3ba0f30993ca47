// What needs Python: the line that launched an operation, the GIL, and callbacks.
#pragma once

#include <ATen/core/stack.h>

namespace sim {

std::string python_line();

// Calls the host kernel of an operator that Python has defined, such as "sim::line".
c10::IValue call_python(const char* op, torch::jit::Stack arguments);

// A kernel that Python calls directly holds the GIL, for which gloo's threads may be waiting.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();

 private:
  void* thread_;
};

}  // namespace sim
