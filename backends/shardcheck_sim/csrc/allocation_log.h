// A dry run's record of the memory that was allocated and released. dry_run.py reads it.
#pragma once

#include "memory.h"

namespace sim {

void log_allocation(Block& block);
void log_release(const Block& block);
void log_refill(const Block& block);

}  // namespace sim
