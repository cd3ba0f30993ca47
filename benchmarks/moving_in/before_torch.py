"""The tests of examples/moving_in/after.py, on PyTorch's own harnesses."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal import common_distributed, common_fsdp


class TestSum(common_distributed.MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_sum(self):
        store = dist.FileStore(self.file_name, self.world_size)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
        x = torch.tensor([self.rank + 1.0])
        dist.all_reduce(x)
        self.assertEqual(x.item(), 3)
        dist.destroy_process_group()


class TestParity(common_fsdp.FSDPTest):
    world_size = 2

    def test_parity(self):
        self.run_subtests({"reshard": [True, False]}, self._test_parity)

    def _test_parity(self, reshard):
        torch.manual_seed(0)
        model = nn.Linear(5, 7)
        reference = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=reshard)
        x = torch.randn(2, 4, 5)[self.rank]
        for each in (model, reference):
            each(x).square().mean().backward()
        self.assertEqual(model.weight.grad.full_tensor(), reference.module.weight.grad)
