"""A rank's life: join the world, then run a pytest session that takes orders."""

import faulthandler
import os
import signal
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import pytest

from shardcheck import spec
from shardcheck.protocol import Endpoints, Message, Report, Seat
from shardcheck.rank import preload
from shardcheck.rank.join import join
from shardcheck.rank.logs import capture_logs_quickly
from shardcheck.rank.quiet import Quiet
from shardcheck.rank.session import RankSession
from shardcheck.trace import Recorder


def main(endpoints: Endpoints, seat: Message, session: Message) -> None:
    spec.become_rank()
    _leave_a_stack_on_exit(endpoints.stacks)
    with suppress(AttributeError, OSError):
        # Otherwise gloo's threads preempt each other, and a collective takes three times as long.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        world, store = join(Seat(**seat), endpoints.folder)
    except BaseException as error:
        message = traceback.format_exception_only(error)[-1]
        report = Report("failed", message, traceback=traceback.format_exc())
        endpoints.channel.send("report", report=report.as_message())
        endpoints.channel.receive()  # Stay, so that the other ranks see no error of our making.
        return
    session["basetemp"] = session["basetemp"] or endpoints.folder
    with suppress(FileNotFoundError):  # Another machine may keep the project elsewhere.
        os.chdir(session["folder"])
    rank = RankSession(endpoints, world, store, Recorder(endpoints.journal), session)
    sys.argv[:] = session["argv"]
    preload.share_rewritten_modules(Path(endpoints.folder).parent)
    capture_logs_quickly()
    with preload.quick_plugin_search():
        status = pytest.main(session["arguments"], plugins=[Quiet(world.rank, session), rank])
    if not rank.began:
        sys.stderr.write(f"the rank's pytest session could not start: {status!r}\n")
    if not rank.began or status == pytest.ExitCode.INTERNAL_ERROR:
        _exit(int(status))


_exit = os._exit


def _leave_a_stack_on_exit(stacks: int) -> None:
    pid = os.getpid()

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(stacks)
        _exit(status)

    os._exit = exit_with_stack
    faulthandler.register(signal.SIGTERM, stacks, chain=True)

    def disown() -> None:
        """A worker's end is not the rank's."""
        faulthandler.unregister(signal.SIGTERM)
        faulthandler.disable()

    os.register_at_fork(after_in_child=disown)
