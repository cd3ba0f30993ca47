"""A rank of a comparison: one of those that are judged, or one of the reference's."""

import torch

from shardcheck.compare.evaluation import PaddedEvaluations
from shardcheck.compare.later_steps import OnlyCheckedSteps
from shardcheck.compare.recording import RankRecorder
from shardcheck.compare.reference import ReferenceRecorder
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.compare import RecordComparison
from shardcheck.scripts.hooks import Listener
from shardcheck.watch.session import WatchSession


class CompareSession(WatchSession):
    """Records each step."""

    replays_dropout = True

    def recorders(self) -> list[Listener]:
        order = self.request.observes
        assert isinstance(order, RecordComparison)
        self._is_reference = bool(order.replay)
        if not self.request.autocasts:
            patches.convert(Reason.PRECISION, torch.autocast, "__init__", enabled=lambda _: False)
        recorder = (ReferenceRecorder if order.replay else RankRecorder)(self, order)
        if not self.skipper:
            return [recorder]
        checked = OnlyCheckedSteps(recorder, self.skipper, self.request.steps or 0)
        return [checked] if order.replay else [checked, PaddedEvaluations(self)]

    def translations(self) -> list[str]:
        """Returns the changes to report, which leave out that the reference runs on the host."""
        return [] if self._is_reference else super().translations()
