"""pytest's handle on a template, whether on this machine or across a socket."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardcheck.launch.child import python_command
from shardcheck.protocol import Channel

_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Host:
    """A template that starts processes for us."""

    def __init__(self, channel: Channel, name: str = "this machine") -> None:
        self.channel = channel
        self.name = name
        self.ready = False
        self.lost = ""
        """Why it can start nothing more."""

    def send(self, kind: str, /, **fields: Any) -> None:
        with suppress(OSError):  # Its loss shows when we next read.
            self.channel.send(kind, **fields)

    def surroundings(self) -> dict[str, Any]:
        """The environment, folder and import path for a process started now."""
        return surroundings()

    def last_words(self) -> str:
        return ""

    def close(self) -> None:
        self.channel.close()


class LocalHost(Host):
    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="shardcheck-"))
        ours, theirs = socket.socketpair()
        super().__init__(Channel(ours))
        arguments = (theirs.fileno(), str(self._scratch), os.getpid(), preload)
        with theirs, (self._scratch / "template.log").open("wb") as log:
            self._process = subprocess.Popen(
                python_command("shardcheck.launch.template", "main", *arguments),
                # One broken vendor package must not take `import torch` down for all backends.
                env={**surroundings()["environment"], "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to pytest, which ends the ranks in order.
            )

    def last_words(self) -> str:
        with suppress(OSError):
            return (self._scratch / "template.log").read_text(errors="replace")[-4000:]
        return ""

    def close(self) -> None:
        with suppress(OSError):
            self.channel.connection.shutdown(socket.SHUT_RDWR)
        super().close()
        deadline = time.monotonic() + (10 if self.ready else 0)  # Until then, it has no children.
        while self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)  # `wait(timeout)` sleeps ever longer, up to 50 ms.
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)


def surroundings() -> dict[str, Any]:
    environment = {**dict.fromkeys(_ONE_THREAD, "1"), **os.environ}
    environment.pop("PYTEST_CURRENT_TEST", None)
    return {"environment": environment, "cwd": os.getcwd(), "path": sys.path}
