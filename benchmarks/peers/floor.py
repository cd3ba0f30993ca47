"""The limit: one import, one fork per rank, the test bodies, no harness, every known saving."""

import gc
import os
import tempfile

gc.disable()
import torch._dynamo  # noqa: F401  (FSDP2 imports it on first use)
import torch.distributed as dist
import work

store = tempfile.mktemp()
for rank in range(work.RANKS):
    if os.fork() == 0:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        dist.init_process_group(
            "gloo", store=dist.FileStore(store, work.RANKS), rank=rank, world_size=work.RANKS
        )
        for seed in range(work.CLASSES * work.TESTS):
            work.parity(rank, seed)
        dist.barrier()
        os._exit(0)
assert all(os.wait()[1] == 0 for _ in range(work.RANKS))
print(work.CLASSES * work.TESTS, "passed", flush=True)
os._exit(0)
