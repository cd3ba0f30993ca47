"""A rank of a comparison: one of those that are judged, or one of the reference's."""

from shardcheck.compare.evaluation import PaddedEvaluations
from shardcheck.compare.later_steps import OnlyCheckedSteps
from shardcheck.compare.recording import RankRecorder
from shardcheck.compare.reference import ReferenceRecorder
from shardcheck.protocol.compare import RecordComparison
from shardcheck.scripts.hooks import Listener
from shardcheck.watch.session import WatchSession


class CompareSession(WatchSession):
    """Records each step."""

    def recorders(self) -> list[Listener]:
        order = self.request.observes
        assert isinstance(order, RecordComparison)
        self._is_reference = bool(order.replay)
        recorder = (ReferenceRecorder if order.replay else RankRecorder)(self, order)
        if not self.skipper:
            return [recorder]
        checked = OnlyCheckedSteps(recorder, self.skipper, self.request.steps or 0)
        return [checked] if order.replay else [checked, PaddedEvaluations(self)]

    def translations(self) -> list[str]:
        """Returns the changes to report, which leave out that the reference runs on the host."""
        return [] if self._is_reference else super().translations()
