"""A rank of a run before a save, or after it."""

from shardcheck.protocol.resume import RecordResume
from shardcheck.resume.rank import ResumeRecorder
from shardcheck.scripts.hooks import Listener
from shardcheck.watch.session import WatchSession


class ResumeSession(WatchSession):
    """Pauses before each step, and records those that it is told to."""

    def recorders(self) -> list[Listener]:
        order = self.request.observes
        assert isinstance(order, RecordResume)
        return [ResumeRecorder(self, order)]
