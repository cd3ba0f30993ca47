"""FSDP2 on a library that lacks the reduce op which it would choose."""

from shardcheck.backend.interface import Backend
from shardcheck.compat import fsdp
from shardcheck.scripts.hooks import Listener, Step
from shardcheck.scripts.models import Held


class SumReductions(Listener):
    """Has such a unit sum and then divide, which gives the same gradients."""

    def __init__(self, backend: Backend) -> None:
        self._lacks = backend.missing()

    def began(self, step: Step) -> None:
        self._step = step

    def found(self, held: list[Held]) -> None:
        for unit in self._step.models[-1].units if self._step.number == 1 else ():
            op = "reduce_premul_sum" if unit.setting("gradient_divide_factor") else "reduce_avg"
            # With one shard, torch would then divide twice.
            if op in self._lacks and fsdp.shards_of(unit) > 1:
                next(iter(unit.modules.values())).set_force_sum_reduction_for_comms(True)
