// Collectives are ordered on streams as NCCL's are. Their data arrives when something needs it.
#pragma once

#include "order.h"

namespace sim {

// Completes all in flight, but for sends and receives that nobody has waited for.
void finish_collectives();
// Completes those that a stream has waited for, and that have run by this clock.
void finish_awaited_collectives(const Clock& clock);

}  // namespace sim
