"""The process that imports torch once and forks every rank. Run by `Host`, never imported."""

import gc
import os
import shutil
import signal
import socket
import sys
import traceback
from importlib import import_module
from types import FrameType

from shardcheck.launch.imports import quick_imports
from shardcheck.launch.scratch import temporary_folders_in


def main(descriptor: int, scratch: str, parent: int, preload: list[str]) -> None:
    def leave(status: int) -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(status)

    def leave_if_orphaned(signal_number: int, frame: FrameType | None) -> None:
        if os.getppid() != parent:
            leave(1)

    gc.disable()  # Collections during the imports cost a third of their time.
    signal.signal(signal.SIGALRM, leave_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.25, 0.25)
    from shardcheck.launch.supervisor import Supervisor
    from shardcheck.protocol import Channel

    channel = Channel(socket.socket(fileno=descriptor))
    try:
        with quick_imports(saves=True), temporary_folders_in(scratch):
            import_module("shardcheck.rank.preload").preload(preload)
    except Exception:
        channel.send("broken", error=traceback.format_exc())
        leave(1)
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        Supervisor(channel, scratch, parent).serve()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    leave(0)


# CPython maps memory for frames 16 KB at a time, and unmaps it as they return. Imports and tests
# cross such a border thousands of times. One huge frame leaves room for all that follow it, on the
# ranks too; pages that nothing touches cost nothing.
main.__code__ = main.__code__.replace(co_stacksize=1 << 16)
