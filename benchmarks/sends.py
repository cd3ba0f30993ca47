"""The time and memory of a round of sends on `sim`, early and late in a long run.

shardcheck watch --backend sim benchmarks/sends.py
"""

import time

import psutil
import torch
import torch.distributed as dist

ROUNDS, SAMPLE = 20_000, 500

dist.init_process_group("nccl")
rank, spans = dist.get_rank(), []
torch.cuda.set_device(rank)
for _ in range(ROUNDS // SAMPLE):
    began = time.perf_counter()
    for _ in range(SAMPLE):
        for sender in range(2):
            x = torch.ones(1024, device="cuda")
            dist.isend(x, 1 - rank) if rank == sender else dist.irecv(x, sender).wait()
    spans.append(((time.perf_counter() - began) / SAMPLE, psutil.Process().memory_info().rss))
dist.barrier()
(first, before), (last, after) = spans[0], spans[-1]
if not rank:
    print(f"a round: {first * 1e3:.2f} ms in the first {SAMPLE}, {last / first:.2f} times that in")
    print(f"the last of {ROUNDS:,}; memory grew by {(after - before) / 2**20:.1f} MiB")
