"""The first and last steps of a process that the fork server starts."""

import faulthandler
import io
import json
import os
import signal
import socket
import sys
import traceback
from importlib import import_module
from typing import NoReturn

from shardcheck import protection
from shardcheck.compat import python
from shardcheck.launch import processes
from shardcheck.protocol.channel import STACK_SIGNAL, Channel, Endpoints, decode, encode
from shardcheck.protocol.messages import Start
from shardcheck.protocol.role import AUTOLOAD


def become(start: Start, descriptors: list[int], folder: str) -> NoReturn:
    """Right after the fork: take the given descriptors, then run the entry point."""
    try:
        os.setpgid(0, 0)
        processes.die_with_parent()
        python.forget_exit_handlers()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        stdout, stderr, *kept = descriptors
        for descriptor, standard in ((stdout, 1), (stderr, 2)):
            os.dup2(descriptor, standard)
            os.close(descriptor)
        assert start.inheritance
        _take_streams(start.inheritance.streams)
        if start.inheritance.protection:
            protection.enter(start.inheritance.protection, start.inheritance.environment)
        from shardcheck.compat.torch_state import inherited_a_device  # Not in the controller.

        # A preloaded module may have touched a device, as transformers does an XPU.
        if start.spawn or inherited_a_device():
            for descriptor in kept:
                os.set_inheritable(descriptor, True)
            # Some variables count only as the process starts. Vendors are loaded later, by name.
            variables = start.inheritance.environment | {AUTOLOAD: "0"}
            asked = start.inheritance.environment.get(AUTOLOAD)
            start.inheritance.environment = {AUTOLOAD: asked} if asked else {}  # It will be public.
            command = python_command(__name__, "run", encode(start), kept, folder)
            os.execve(sys.executable, command, variables)
        run(start, kept, folder)
    finally:
        os._exit(1)


def _take_streams(streams: list[int | str]) -> None:
    for standard, stream in enumerate(streams):
        if isinstance(stream, str) and stream:
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND if standard else os.O_RDONLY
            os.dup2(os.open(stream, flags, 0o666), standard)
        elif stream:
            os.dup2(stream, standard)


def run(start: Start | str, descriptors: list[int], folder: str) -> NoReturn:
    status = 1
    try:
        _enter(start, descriptors, folder)
        status = 0
    except SystemExit as end:
        if isinstance(start, str):  # With an interpreter of its own, it can end as Python does.
            raise
        status = int(bool(end.code))
    except BaseException:
        traceback.print_exc()
    try:
        python.run_exit_handlers()
    finally:
        os._exit(status)


def _enter(given: Start | str, descriptors: list[int], folder: str) -> None:
    start: Start = decode(given) if (is_fresh := isinstance(given, str)) else given  # type: ignore[arg-type, assignment]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channel, journal, stacks = descriptors
    if not (is_fresh and start.inheritance and start.inheritance.streams):
        sys.stdout, sys.stderr = _unbuffered(1), _unbuffered(2)  # The old ones expect a file.
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks)
    processes.adopt_orphans()
    module = import_module(start.module)  # Still without the vendors' autoload.
    inherited = start.inheritance
    assert inherited
    os.environ.pop(AUTOLOAD) if is_fresh else os.environ.clear()
    os.environ.update(inherited.environment)
    os.chdir(inherited.cwd if os.path.isdir(inherited.cwd) else folder)
    sys.path[:] = inherited.path
    endpoints = Endpoints(Channel(socket.socket(fileno=channel)), journal, stacks, folder)
    module.main(endpoints, *start.arguments)


def _unbuffered(descriptor: int) -> io.TextIOWrapper:
    raw = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)


def python_command(module: str, function: str, *arguments: object) -> list[str]:
    """A command line that calls a function in a fresh interpreter with this one's path."""
    program = (
        "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
        f"import {module}; {module}.{function}(*arguments)"
    )
    # Unbuffered, in C too, so that a crash loses no output.
    flags = [*python.interpreter_flags(), "-u"]
    return [sys.executable, *flags, "-c", program, json.dumps([sys.path, arguments])]
