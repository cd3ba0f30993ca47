"""Warns where gradients are reduced more often than they are stepped."""

from collections import Counter

from shardcheck.compat.tensors import backward_id
from shardcheck.protocol.journal import Call
from shardcheck.protocol.wording import count
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.reporter import Reporter
from shardcheck.verdict.stacks import short_path

_ADVICE = (
    "All but the last could be under DDP's or FSDP1's no_sync(), or FSDP2's "
    "set_requires_gradient_sync(False). Under FSDP that keeps whole gradients, which takes memory."
)


class RepeatedReductions(Listener):
    """Counts the backward passes in which DDP, or one unit of FSDP, reduces its gradients."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._step = reporter, Step(0)
        self._passes: set[tuple[str, int]] = set()
        self._where = ""

    def began(self, step: Step) -> None:
        self._step, self._passes = step, set()

    def communicated(self, call: Call) -> None:
        is_ddps = call.op == "all_reduce" and any(self._step.is_synced.values())
        is_fsdps = call.op == "reduce_scatter" and call.unit
        if (is_ddps or is_fsdps) and len(call.members) > 1 and (number := backward_id()) >= 0:
            self._passes.add((call.unit, number))
            self._where = call.where

    def before(self, update: OptimizerStep) -> None:
        """The next optimizer of the step counts for itself."""
        most = max(Counter(unit for unit, _ in self._passes).values(), default=0)
        if most > 1:
            self._reporter.warn(
                f"gradients are reduced {count(most, 'time')} for each optimizer step, in the "
                f"backward at {short_path(self._where)}. {_ADVICE}"
            )
        self._passes = set()
