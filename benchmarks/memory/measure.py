"""On a card: the peak of one of the jobs as its rank 0, and the temporaries of its operators.

python benchmarks/memory/measure.py NAME [LIMIT]      # Prints lines of JSON. LIMIT is in bytes.
"""

import json
import sys

import torch
import torch.distributed as dist
from jobs import JOBS, prepare
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def described(tensor):
    strides = "" if tensor.is_contiguous() else tensor.stride()
    return f"{str(tensor.dtype)[6:]}{list(tensor.shape)}{strides}"


class Temporaries(TorchDispatchMode):
    """Prints each operator that holds at least a MiB more while it runs than when it returns."""

    def __init__(self, least=2**20):
        super().__init__()
        self.seen, self.least = set(), least

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        given = str(tree_map_only(torch.Tensor, described, args))[:700].replace("'", "")
        if (op, given) in self.seen or op.namespace != "aten":
            return op(*args, **(kwargs or {}))
        self.seen.add((op, given))
        torch.cuda.reset_peak_memory_stats()
        result = op(*args, **(kwargs or {}))
        sizes = torch.cuda.memory.memory_stats_as_nested_dict()["requested_bytes"]["all"]
        if (extra := sizes["peak"] - sizes["current"]) >= self.least:
            made = [described(each) for each in tree_leaves(result) if torch.is_tensor(each)]
            print(json.dumps([op.name(), given, made[:6], extra]))
        return result


def main(name, limit=None):
    job = JOBS[name]
    torch.cuda.set_device(0)
    if limit:
        torch.cuda.set_per_process_memory_fraction(int(limit) / torch.cuda.mem_get_info()[1])
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=job.ranks)
    step = prepare(job)
    for _ in range(3):
        step()
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    print(json.dumps(["peak", name, job.ranks, *peaks]), flush=True)
    if not (job.compile or limit):
        with Temporaries():
            step()


if __name__ == "__main__":
    main(*sys.argv[1:])
