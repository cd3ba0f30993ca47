"""What a script's rank tells the controller."""

import gc
import io
import os
from contextlib import suppress
from typing import NoReturn

from shardcheck.backend.interface import Backend
from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import Message, Report
from shardcheck.protocol.scripts import Noted
from shardcheck.rank.process import exit_now


class Reporter:
    """It raises nothing into the script, which might catch it."""

    def __init__(self, channel: Channel, backend: Backend) -> None:
        self._channel, self._backend, self._pid = channel, backend, os.getpid()
        self._noted: set[str] = set()

    def send(self, message: Message) -> None:
        if os.getpid() == self._pid:  # Not from a data loader's worker.
            self._channel.send(message)

    def note(self, what_is_not_checked: str, is_a_change: bool = False) -> None:
        if what_is_not_checked not in self._noted:
            self._noted.add(what_is_not_checked)
            self.send(Noted(what_is_not_checked, is_a_change))

    def changed(self, what: str) -> None:
        self.note(what, is_a_change=True)

    def raise_device_faults(self, waits: bool = False) -> None:
        try:
            self._backend.finish_phase() if waits else self._backend.raise_faults()
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            self.end(Report("failed", text, traceback=text.partition("\n")[2]))

    def end(self, report: Report) -> NoReturn:
        """Then stay, so that the other ranks see no error of our making."""
        _flush_files()
        self.send(report)
        with suppress(EOFError):
            self._channel.receive()
        exit_now(0)


def _flush_files() -> None:
    """The interpreter would as it exits, which a forked process never does."""
    for each in gc.get_objects():
        if issubclass(type(each), (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
            with suppress(OSError, ValueError):
                each.flush()
