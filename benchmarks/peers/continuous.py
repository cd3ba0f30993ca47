"""torch's MultiProcContinuousTest: new processes for every class."""

import work
from torch.testing._internal import common_distributed


class Base(common_distributed.MultiProcContinuousTest):
    world_size = work.RANKS

    @classmethod
    def backend_str(cls):
        return "gloo"

    def body(self, seed):
        work.parity(self.rank, seed)


work.classes(Base, globals())
