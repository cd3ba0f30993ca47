"""FSDP2 on a library that lacks the reduce op which it would choose."""

from shardcheck.backend.interface import Backend
from shardcheck.parallelisms.fsdp2.units import sum_where_needed
from shardcheck.scripts.hooks import Listener, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.reporter import Reporter


class SumReductions(Listener):
    """Has such a unit sum and then divide, which gives the same gradients."""

    def __init__(self, backend: Backend, reporter: Reporter) -> None:
        self._backend, self._reporter = backend, reporter

    def began(self, step: Step) -> None:
        self._step = step

    def found(self, params: list[LocalParameter]) -> None:
        if self._step.number == 1:
            for change in sum_where_needed(self._step.models[-1].units, self._backend):
                self._reporter.changed(change)
