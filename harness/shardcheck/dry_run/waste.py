"""Warns where gradients are reduced more often than they are stepped."""

from collections import Counter

from shardcheck.compat.tensors import backward_id, in_backward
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
        self._calls: list[tuple[Call, int]] = []
        """Each reduction in a backward pass, with the number of that pass."""

    def began(self, step: Step) -> None:
        self._step, self._calls = step, []

    def communicated(self, call: Call) -> None:
        is_ddps = call.op == "all_reduce" and any(self._step.is_synced.values())
        if (is_ddps or call.op == "reduce_scatter") and len(call.members) > 1 and in_backward():
            self._calls.append((call, backward_id()))

    def before(self, update: OptimizerStep) -> None:
        """A call has its unit and its line only once it has been issued."""
        calls = [(call, n) for call, n in self._calls if call.unit or call.op == "all_reduce"]
        passes = Counter(unit for unit, _ in {(call.unit, number) for call, number in calls})
        if (most := max(passes.values(), default=0)) > 1:
            self._reporter.warn(
                f"gradients are reduced {count(most, 'time')} for each optimizer step, in the "
                f"backward at {short_path(calls[0][0].where)}. {_ADVICE}"
            )
        self._calls = []
