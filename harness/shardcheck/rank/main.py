"""A rank's life: join the world, then run a pytest session that serves the controller."""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import pytest
import torch.distributed as dist

from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import RankSpec, Report, SessionSpec
from shardcheck.protocol.role import become_rank
from shardcheck.rank.join import join
from shardcheck.rank.options import RankOptions
from shardcheck.rank.session import RankSession
from shardcheck.world import World

# The fork server imported some plugins, so pytest cannot rewrite their own asserts.
_PRELOADED = "-Wignore:Module already imported so:pytest.PytestAssertRewriteWarning"


def main(endpoints: Endpoints, spec: RankSpec, session: SessionSpec) -> None:
    serve(
        endpoints, session, partial(join, spec, endpoints.folder), partial(RankSession, endpoints)
    )


def serve(
    endpoints: Endpoints,
    session: SessionSpec,
    start: Callable[[], tuple[World, dist.Store]],
    new_session: Callable[..., RankSession],
) -> None:
    become_rank()
    _leave_a_stack_on_exit(endpoints.stacks)
    with suppress(AttributeError, OSError):
        # Otherwise gloo's threads preempt each other, and a collective takes three times as long.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        world, store = start()
    except BaseException as error:
        message = traceback.format_exception_only(error)[-1]
        endpoints.channel.send(Report("failed", message, traceback=traceback.format_exc()))
        endpoints.channel.receive()  # Stay, so that the other ranks see no error of our making.
        return
    basetemp = Path(session.basetemp or endpoints.folder)
    with suppress(FileNotFoundError):  # Another machine may keep the project elsewhere.
        os.chdir(session.folder)
    sys.argv[:] = session.argv
    rank = new_session(world, store, basetemp, session.xdist_worker)
    options = RankOptions(world.rank, session, basetemp)
    end = [*session.arguments, "--"].index("--")  # The last filter wins.
    arguments = [*session.arguments[:end], _PRELOADED, *session.arguments[end:]]
    status = pytest.main(arguments, plugins=[options, rank])
    if not rank.began:
        sys.stderr.write(f"the rank's pytest session could not start: {status!r}\n")
    if not rank.began or status == pytest.ExitCode.INTERNAL_ERROR:
        _exit(int(status))


_exit = os._exit


def _leave_a_stack_on_exit(stacks: int) -> None:
    """Without one, the verdict on `os._exit` or SIGTERM could name no line."""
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
