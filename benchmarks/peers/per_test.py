"""torch's MultiProcessTestCase: new processes for every test."""

import torch.distributed as dist
import work
from torch.testing._internal import common_distributed


class Base(common_distributed.MultiProcessTestCase):
    world_size = work.RANKS

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def body(self, seed):
        dist.init_process_group(
            "gloo",
            store=dist.FileStore(self.file_name, work.RANKS),
            rank=self.rank,
            world_size=work.RANKS,
        )
        work.parity(self.rank, seed)
        dist.barrier()
        dist.destroy_process_group()


work.classes(Base, globals())
