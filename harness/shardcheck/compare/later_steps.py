"""Lets a comparison's recorder see only the steps that are to be compared."""

from typing import Any

from torch import nn

from shardcheck.compare.recording import CompareRecorder
from shardcheck.protocol.journal import Call
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.whole_job.skipping import Skipper

_MOST_LATER_STEPS = 12
"""Each takes room on disk for three copies of the parameters."""


class OnlyCheckedSteps(Listener):
    """Passes on to the recorder only the first steps, and the ones that follow something new."""

    def __init__(self, recorder: CompareRecorder, skipper: Skipper, first_steps: int) -> None:
        self._recorder, self._skipper, self._first_steps = recorder, skipper, first_steps
        self._to: Listener = recorder
        self._room = _MOST_LATER_STEPS

    def began(self, step: Step) -> None:
        is_later = step.number > self._first_steps
        if is_later and not (self._skipper.is_checked and self._room and self._recorder.has_room()):
            return self.skipped(step.number)
        self._to, self._room = self._recorder, self._room - is_later
        self._to.began(step)

    def skipped(self, number: int) -> None:
        self._to = Listener()
        self._recorder.skipped(number)

    def found(self, params: list[LocalParameter]) -> None:
        self._to.found(params)

    def read(self, stream: str, data: Any) -> None:
        self._to.read(stream, data)

    def entered(self, module: nn.Module, name: str, args: Any) -> Any:
        return self._to.entered(module, name, args)

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        return self._to.returned(module, name, output)

    def communicated(self, call: Call) -> None:
        self._to.communicated(call)

    def before(self, update: OptimizerStep) -> None:
        self._to.before(update)

    def after(self, update: OptimizerStep) -> None:
        self._to.after(update)

    def ended(self) -> None:
        self._to.ended()

    def closed(self) -> None:
        self._recorder.closed()
