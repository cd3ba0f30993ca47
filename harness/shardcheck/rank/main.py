"""A rank's life: join the world, then run a pytest session that serves the controller."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import RankSpec, Report, SessionSpec
from shardcheck.protocol.role import become_rank
from shardcheck.rank import process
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
    process.prepare(endpoints.stacks)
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
        process.exit_now(int(status))
