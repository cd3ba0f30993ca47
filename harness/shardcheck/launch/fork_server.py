"""The controller's handle on a fork server, whether on this machine or across a socket."""

import os
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from shardcheck.launch.child_main import python_command
from shardcheck.protection import scratch
from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import FromChild, ImportFailed, Inheritance, Message, Ready, Start
from shardcheck.protocol.role import AUTOLOAD

_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_SLEEPING_THREADS = {"OMP_WAIT_POLICY": "PASSIVE"}
"""A reference computes on several threads, which on a busy machine must not spin as they wait."""


class ForkServer:
    """A process that has imported torch, and forks children on request."""

    def __init__(self, channel: Channel, name: str = "this machine") -> None:
        self.channel = channel
        self.name = name
        self.ready = False
        self.lost = ""
        """Why it can start nothing more."""
        self.last_heard = time.monotonic()
        self.inheritance: Callable[[Start], Inheritance | None] = lambda start: inheritance()
        self.inboxes: dict[str, deque[FromChild]] = {}
        """The messages for each job. A server serves many, so whoever reads delivers to all."""

    def send(self, message: Message) -> None:
        with suppress(OSError):  # Its loss shows when we next read.
            self.channel.send(message)

    def read(self) -> None:
        """Take in what it has sent. This blocks unless its channel is readable."""
        self.last_heard = time.monotonic()
        try:
            self.channel.fill()
        except EOFError:
            self.lost = self.lost or f"the fork server on {self.name} ended\n{self.log()}".strip()
        while self.channel.inbox:
            match self.channel.inbox.popleft():
                case Ready():
                    self.ready = True
                case ImportFailed(traceback):
                    self.lost = f"torch could not be imported on {self.name}:\n{traceback}"
                case FromChild(job) as message if job in self.inboxes:
                    self.inboxes[job].append(message)

    def log(self) -> str:
        """The end of its own output, where that can be had."""
        return ""

    def close(self) -> None:
        self.channel.close()


class LocalForkServer(ForkServer):
    """Starts one on this machine, and does not wait for it."""

    def __init__(self, preload: Sequence[str] = (), descriptors: Sequence[int] = ()) -> None:
        """Starts the server. Its children may get `descriptors` as their standard streams."""
        self._folders = ExitStack()
        self.scratch = self._folders.enter_context(scratch.folder())
        ours, theirs = socket.socketpair()
        super().__init__(Channel(ours))
        arguments = (theirs.fileno(), str(self.scratch), os.getpid(), preload, descriptors)
        with theirs, (self.scratch / "server.log").open("wb") as log:
            self._process = subprocess.Popen(
                python_command("shardcheck.launch.server_main", "main", *arguments),
                # One broken vendor package must not take `import torch` down for all backends.
                env={**_SLEEPING_THREADS, **inheritance().environment, AUTOLOAD: "0"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno(), *descriptors],
                start_new_session=True,  # Ctrl-C goes to the controller, which ends ranks in order.
            )

    def log(self) -> str:
        with suppress(OSError):
            return (self.scratch / "server.log").read_text(errors="replace")[-4000:]
        return ""

    def close(self) -> None:
        with suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_RDWR)
        super().close()
        self._process.terminate()  # It may still be importing, and not listening.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        self._process.kill()
        self._process.wait()
        self._folders.close()


def inheritance() -> Inheritance:
    environment = {**dict.fromkeys(_ONE_THREAD, "1"), **os.environ}
    environment.pop("PYTEST_CURRENT_TEST", None)
    return Inheritance(environment, os.getcwd(), sys.path)
