"""A rank with the checks that need no reference. `compare` and `resume` build on it."""

from shardcheck.scripts.hooks import Listener
from shardcheck.scripts.session import Session
from shardcheck.watch.memory import MemoryWarnings
from shardcheck.watch.rank import StepChecks


class WatchSession(Session):
    """Checks each optimizer step."""

    def listeners(self) -> list[Listener]:
        # They are made first, so that their patches are innermost, and told last, as they change
        # values.
        recorders = self.recorders()
        checks = StepChecks(self), MemoryWarnings(self.devices, self.reporter)
        return [*super().listeners(), *checks, *recorders]

    def recorders(self) -> list[Listener]:
        return []
