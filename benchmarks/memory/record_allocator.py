"""On a card: what CUDA's allocator reserves for seeded random requests, under a tight limit.

PYTORCH_ALLOC_CONF=... python benchmarks/memory/record_allocator.py > tests/cuda/allocator/NAME.tsv
"""

import os
import random

import torch

LIMIT = 2**30

torch.cuda.set_per_process_memory_fraction((LIMIT + 1) / torch.cuda.mem_get_info()[1])
streams, live, draw = [torch.cuda.current_stream(), torch.cuda.Stream()], {}, random.Random(0)
print(LIMIT, os.environ.get("PYTORCH_ALLOC_CONF", ""), sep="\t")
for number in range(1200):
    if (chance := draw.random()) < 0.01:
        torch.cuda.empty_cache()
        event = "empty_cache", 0, 0
    elif live and (chance < 0.4 or len(live) > 40):
        del live[key := draw.choice(list(live))]
        event = "free", key, 0
    else:
        size, stream = int(2 ** draw.uniform(*draw.choice([(8, 24), (22, 28)]))), chance > 0.85
        try:
            with torch.cuda.stream(streams[stream]):
                live[number] = torch.empty(size, dtype=torch.uint8, device="cuda")
            event = "allocate", size, int(stream)
        except torch.OutOfMemoryError:
            event = "fail", size, int(stream)
    print(*event, torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), sep="\t")
