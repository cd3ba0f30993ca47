// A dry run's record of the memory that was allocated and released. dry_run.py reads it.
#pragma once

#include "memory.h"

namespace sim {

enum Purpose { kTensor, kRefill, kWorkspace, kTemporary };

void log_allocation(Block& block);
void log_release(const Block& block);
void log_purpose(const Block& block, Purpose purpose);
void log_empty_cache();
// While it is muted, this thread's allocations are left out. Returns whether it was.
SIM_API bool sim_mute_log(bool mutes);
// The host has waited for the device, so what `record_stream` held back can be used again.
void log_synchronization();

}  // namespace sim
