// Moves a collective's data over gloo, and reduces it as NCCL does.
// gloo lacks many of NCCL's forms, dtypes and reductions, so most travel as an exchange of bytes.
#pragma once

#include "requests.h"

namespace sim {

struct Transport {
  c10::intrusive_ptr<c10d::Work> work;   // There is none between a rank and itself.
  std::function<void()> unpack = [] {};  // Writes the outputs, once the work has ended.
};

// The inputs are read at once, unless the call works in place.
Transport start_transport(const Request& request);

// gloo's send must be waited for, or its memory is never freed. A thread does that for these.
void abandon(c10::intrusive_ptr<c10d::Work> send);

}  // namespace sim
