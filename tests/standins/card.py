"""Stands in for one H100 with NCCL, as a run on a real one found it. It is `sim` underneath.

Collectives return at once. Ranks can share the card only if their host ids differ. An index that
is out of bounds is a device-side assert, which fires at a later read.
"""

import os
import sys
import threading

import torch
import torch.distributed as dist

from shardcheck import Accelerator
from shardcheck.compat import patches
from shardcheck_backends.cuda import Cuda
from shardcheck_sim import Sim

ASSERT = (
    "/pytorch/aten/src/ATen/native/cuda/Indexing.cu:1478: indexSelectSmallIndex: block: [0,0,0], "
    "thread: [3,0,0] Assertion `srcIndex < srcSelectDimSize` failed."
)
ERROR = "CUDA error: device-side assert triggered\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1"
_kept = []


class Card(Accelerator):
    device_type, collectives = "sim", "nccl"
    imports, lacks, offers = Sim.imports, Sim.lacks, ("symmetric_memory",)
    can_share, share = Cuda.can_share, Cuda.share

    def load(self):
        super().load()
        if not _kept:
            torch.sim.return_at_once()
            refuse_other_devices()
            refuse_duplicate_cards()
            assert_late()

    def require(self): ...
    def group_backend(self):
        return "sim:gloo"

    def device_count(self):
        return 1

    def device_name(self):
        return "a stand-in for an H100"

    def device_memory(self):
        return int(os.environ.get("CARD_MEMORY", 85_017_493_504))


def refuse_other_devices():
    def set_device(index):
        if index > 0:
            raise RuntimeError("CUDA error: invalid device ordinal")

    torch._C._accelerator_setDeviceIndex = set_device


def refuse_duplicate_cards():
    def make(size, rank, ranks, library, store, *args, **options):
        if not ranks and library != "gloo":
            store.set(f"host{rank}", os.environ.get("NCCL_HOSTID", ""))
            if len({store.get(f"host{other}") for other in range(size)}) < size:
                raise RuntimeError("NCCL error: Duplicate GPU detected")
        return original(size, rank, ranks, library, store, *args, **options)

    original = dist.distributed_c10d._new_process_group_helper
    dist.distributed_c10d._new_process_group_helper = make


def assert_late():
    fired = []

    def embedding(weight, indices, *_):
        rows = weight.cpu()
        if (indices := indices.cpu()).max() >= len(rows):
            fired.append(False)
        return rows[indices % len(rows)].to(weight.device)

    def raising(original):
        def read(*args, **options):
            if fired and not any(fired):
                fired.append(True)
                print(ASSERT, file=sys.stderr)
                if os.environ.get("WATCHDOG"):  # It aborts the rank as that describes the error.
                    import inspect

                    inspect.getsourcelines = inspect.findsource = lambda *_: os.abort()
                    threading.Timer(0.5, os.abort).start()
            if fired:
                raise RuntimeError(ERROR)
            return original(*args, **options)

        return read

    _kept.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("embedding", embedding, "PrivateUse1")
    torch.Tensor.item, torch.sim.synchronize = map(
        raising, (torch.Tensor.item, torch.sim.synchronize)
    )
    torch.Tensor.cpu = raising(torch.Tensor.cpu)
    patches.replace(
        patches.Reason.CUDA, torch.Stream, "synchronize", raising(torch.Stream.synchronize)
    )
