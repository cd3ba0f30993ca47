"""The protection's part in each Python process of a script."""

import errno
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.integrations.trackers import TRACKERS, Sandbox
from shardcheck.protection import clients, refusals
from shardcheck.protection.settings import Settings
from shardcheck.protocol.wording import no_room

_OF_THE_VIEW = (errno.EROFS, errno.EOVERFLOW, errno.EBUSY, errno.ESTALE)
"""What an overlay answers where the files below it would not."""


@cache
def start() -> Settings | None:
    """Starts the protection inside a process, before the script's first line.

    It does nothing in a process that is not protected.
    """
    if settings := Settings.inherited():
        refuse = partial(refusals.stop_here, settings, refusals.Harm.TRACKER)
        for tracker in TRACKERS:
            tracker.switch_off(Sandbox(Path(settings.refusals).parent, refuse))
        if not settings.allows_writes:
            clients.allow_only_downloads(settings)
        if settings.guard:
            patches.wrap(Reason.SIGNALS, signal, "signal", _set_handler)
        if os.getpid() != settings.pid:
            register_post_import_hook(partial(_refuse_nccl, settings), "torch.distributed")
    return settings


def _set_handler(original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """Has the kernel restart a call that SIGCHLD interrupts, which a `DataLoader` handles.

    A call that waits for the guard would otherwise fail with EINTR whenever a worker ends.
    """
    earlier = original(signalnum, handler)
    if signalnum == signal.SIGCHLD:
        signal.siginterrupt(signalnum, False)
    return earlier


def _refuse_nccl(settings: Settings, distributed: ModuleType) -> None:
    """A rank's child has none of our hooks, so it would train unchecked, or hang with no GPU."""

    def checked(backend: object) -> object:
        if "nccl" in str(backend):
            refusals.stop_here(settings, refusals.Harm.OWN_RANKS, "NCCL")
        return backend

    patches.convert(Reason.LAUNCH, distributed, "init_process_group", backend=checked)


def our_part_in(error: BaseException) -> str:
    """Says how the protection or this machine caused an error that the job would not have."""
    if not (settings := start()):
        return ""
    for cause in _chain(error):
        number = cause.errno if isinstance(cause, OSError) else None
        if number in (errno.ENOSPC, errno.EDQUOT):
            return no_room()
        if number == errno.EINTR and settings.guard:
            return f"a signal came while the guard was checking a system call ({cause})"
        if _is_offline(cause):
            return f"the script needs a server that this machine cannot reach ({cause})"
        # The guard carries out a rename between the view's mounts.
        if settings.view and (
            number in _OF_THE_VIEW or (number == errno.EXDEV and not settings.guard)
        ):
            return f"the private view of the files cannot do what the script asks ({cause})"
        frames = traceback.walk_tb(cause.__traceback__)
        packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames}
        for tracker in (each.package for each in TRACKERS if each.package in packages):
            return f"{tracker} is switched off, and so could not do what the script asks ({cause})"
    return ""


def _is_offline(error: BaseException | None) -> bool:
    """HTTP clients raise errors of their own while they handle the socket's."""
    while error and not isinstance(error, socket.gaierror):
        if isinstance(error, OSError) and error.errno == errno.ENETUNREACH:
            break
        error = error.__context__
    return error is not None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an error and its stated causes. An error that the script has handled is not one."""
    seen = []
    while error and error not in seen:
        seen.append(error)
        yield error
        error = error.__cause__
