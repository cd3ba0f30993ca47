"""A project's own base class. Its tests import it as a sibling, as PyTorch's do."""

import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase


class TwoRanks(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def join(self, library="nccl"):
        torch.cuda.set_device(self.rank)
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group(library, store=store, rank=self.rank, world_size=self.world_size)


def total(value, device="cuda"):
    dist.all_reduce(x := torch.tensor([float(value)], device=device))
    return x.item()
