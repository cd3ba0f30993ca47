"""The fork server's life: import torch once, then fork on request. `LocalForkServer` starts it."""

import gc
import os
import shutil
import signal
import socket
import traceback
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import NoReturn

from shardcheck.compat.python import run_exit_handlers
from shardcheck.launch.supervisor import Supervisor
from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import ImportFailed


def main(
    descriptor: int, scratch: str, parent: int, preload: list[str], lent: list[int]
) -> NoReturn:
    def leave(*_: object) -> NoReturn:
        run_exit_handlers()  # A module may keep a temporary folder until then, as torch 2.8 does.
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)  # Unloading torch would take longer than many a run's tests.

    def leave_if_orphaned(signal_number: int, frame: FrameType | None) -> None:
        if os.getppid() != parent:
            leave()

    for each in lent:
        os.set_inheritable(each, False)
    signal.signal(signal.SIGTERM, leave)
    signal.signal(signal.SIGALRM, leave_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, 0.25, 0.25)
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        _import(preload)
    except Exception:
        channel.send(ImportFailed(traceback.format_exc()))
        leave()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    try:
        Supervisor(channel, scratch, parent).serve()
    except Exception:
        traceback.print_exc()
    leave()


def _import(preload: list[str]) -> None:
    gc.disable()  # Collections during the imports cost a third of their time.
    import_module("torch")
    for module in preload:
        with suppress(Exception):  # Only a saving: a child that needs it will say what is wrong.
            import_module(module)
    gc.freeze()  # So that a child's collections neither visit nor copy these pages.
    gc.enable()
