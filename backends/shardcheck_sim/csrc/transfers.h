// Copies. One that does not block is in flight until the host has waited for it.
#pragma once

#include "order.h"

namespace sim {

// Completes the copies that have run by the host's clock.
void deliver_transfers(const Clock& host);

}  // namespace sim
