"""A simulated accelerator: host memory and CPU kernels, with a device's rules and a race check.

PYTEST_DONT_REWRITE: a rank imports this before its pytest starts.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardcheck import Accelerator, Operation


class Race(AssertionError):
    """Two streams used the same memory, and nothing ordered them."""


class Sim(Accelerator):
    """The backend that loads the simulated device into a rank."""

    device_type = "sim"
    collectives = "gloo"
    imports = ("shardcheck_sim.registration",)
    simulated = runs_on_host = True
    offers = ("stream_order",)
    lacks = {"codegen": "no compiler generates code for it"}

    def device_name(self) -> str:
        return "simulated"

    def group_backend(self) -> str:
        return "sim:gloo"  # With no library for host tensors, as on NCCL.

    def missing(self) -> dict[str, str]:
        """Returns the capabilities that sim lacks. It can average, although gloo cannot."""
        return {name: why for name, why in super().missing().items() if name != "reduce_avg"}

    def raise_faults(self) -> None:
        if races := self.module.take_races():
            raise Race(races)

    def is_as_on_cuda(self, error: BaseException) -> bool:
        from shardcheck_sim.refusals import is_refusal

        return is_refusal(error)

    def start_dry_run(self, *arguments: Any) -> Any:
        from shardcheck_sim.dry_run import DryRun

        return DryRun(*arguments)

    @contextmanager
    def timeline(self) -> Iterator[list[Operation]]:
        operations: list[Operation] = []
        self.module.timeline(True)
        try:
            yield operations
        finally:
            operations += map(_operation, self.module.timeline(False).splitlines())


def _operation(line: str) -> Operation:
    name, stream, settled, *entries = line.split()
    clock: dict[int, int] = defaultdict(lambda: int(settled))
    clock.update((int(other), int(tick)) for other, tick in (e.split(":") for e in entries))
    return Operation(name, int(stream), clock)
