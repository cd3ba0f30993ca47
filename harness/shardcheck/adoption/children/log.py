"""This process's end of the file that the controller reads."""

import faulthandler
import os
import signal
import traceback
from collections.abc import Callable

from shardcheck.protocol.channel import STACK_SIGNAL, encode
from shardcheck.protocol.children import LOG, ChildSettings, Started, stacks_file
from shardcheck.protocol.messages import Message, Report
from shardcheck.protocol.wording import clip
from shardcheck.verdict import stacks

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Log:
    """A fork inherits it, and writes under its own id."""

    def __init__(self, settings: ChildSettings) -> None:
        self.settings = settings
        self.descriptor = self._open(LOG)
        self.pid, self.stacks = 0, -1
        """These belong to the last process that has called `begin`."""
        self.has_reported = False
        self.before_a_report: list[Callable[[], object]] = []
        self.before_a_pass: list[Callable[[], object]] = []
        self.lack_behind: Callable[[str], str] = lambda error: ""

    def _open(self, name: str) -> int:
        return os.open(os.path.join(self.settings.folder, name), _APPEND, 0o600)

    def send(self, message: Message) -> None:
        os.write(self.descriptor, f"{os.getpid()} {encode(message)}\n".encode())

    def begin(self, started: Started) -> None:
        if self.pid != os.getpid():
            self.pid, self.stacks = os.getpid(), self._open(stacks_file(os.getpid()))
            faulthandler.enable(self.stacks)
            faulthandler.register(STACK_SIGNAL, self.stacks)
            faulthandler.register(signal.SIGTERM, self.stacks, chain=True)
        self.has_reported = False
        self.send(started)

    def report(self, error: BaseException | None) -> None:
        """Records the end of a process's life, of a pool's task, or of its part in a group."""
        if isinstance(error, SystemExit):  # `mp.spawn` exits as it handles the error.
            error = None if error.code in (0, None) else error.__context__ or error
        for each in self.before_a_report + ([] if error else self.before_a_pass):
            each()
        self.has_reported = True
        self.send(self._describe(error) if error else Report("passed"))

    def _describe(self, error: BaseException) -> Report:
        message, where, text = stacks.describe(traceback.TracebackException.from_exception(error))
        if lack := self.lack_behind(f"{message} {text}"):
            return Report("skipped", lack, where, skips_all=True)
        return Report("failed", clip(message, 4096), where, clip(text, 64 * 1024))
