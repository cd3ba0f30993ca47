"""Gives `multiprocessing`'s spawn a process that has imported torch, and has done nothing else.

A spare is forked before the rank takes its device. For each child it forks twice, so that the
rank adopts the child, and waits for it as for any other. That needs Linux.
"""

import multiprocessing.util
import os
import pickle
import select
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from fcntl import F_DUPFD, fcntl
from typing import Any, NoReturn

import numpy
import torch

from shardcheck.adoption.children import main
from shardcheck.adoption.children.log import Log
from shardcheck.compat import patches, python
from shardcheck.compat.patches import Reason

_MOST_DESCRIPTORS, _LONGEST = 250, 2**17
_READ_AT_IMPORT = ("TORCH_", "TORCHDYNAMO", "PYTORCH_", "PYTHON", "LD_", "OMP_", "MKL_", "GLOG")
_READ_LATER = ("TORCH_NCCL_", "PYTHONPATH")
_exit = os._exit


class WarmProcess:
    """A rank's handle on a process that has imported torch, and waits to be used."""

    def __init__(self, closes: Sequence[int]) -> None:
        """The spare has no use for the descriptors that it `closes`."""
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._variables, self._pid = _read_at_import(os.environ), os.getpid()
        self._asking = threading.Lock()
        if os.fork() == 0:
            for descriptor in (self._socket.detach(), *closes):
                os.close(descriptor)
            _serve(theirs)
        theirs.close()

    def serve_spawns(self, log: Log) -> None:
        def spawn(cold: Callable[..., int], path: Any, words: list[Any], kept: list[int]) -> int:
            descriptors = [0, 1, 2, *map(int, kept)]
            request = pickle.dumps(
                (words, descriptors, main.with_settings(os.environ, log), os.getcwd())
            )
            is_safe = (
                os.getpid() == self._pid
                and words[-1] == "--multiprocessing-fork"
                and os.fsdecode(path) == sys.executable
                and _read_at_import(os.environ) == self._variables
            )
            if not is_safe or len(descriptors) > _MOST_DESCRIPTORS or len(request) > _LONGEST:
                return cold(path, words, kept)
            with self._asking:
                socket.send_fds(self._socket, [request], descriptors)
                return int(self._socket.recv(32))

        patches.wrap(Reason.CHILDREN, multiprocessing.util, "spawnv_passfds", spawn)


def _read_at_import(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if name.startswith(_READ_AT_IMPORT) and not name.startswith(_READ_LATER)
    }


def _serve(connection: socket.socket) -> NoReturn:
    try:
        while (received := socket.recv_fds(connection, _LONGEST, _MOST_DESCRIPTORS))[0]:
            reader, writer = os.pipe()
            if (go_between := os.fork()) == 0:
                if child := os.fork():
                    os.write(writer, b"%d" % child)
                    _exit(0)
                os.close(writer)
                connection.close()
                (hang_up := select.poll()).register(reader, select.POLLHUP)
                hang_up.poll()  # Until the rank is its parent.
                os.close(reader)
                _run(received[1], *pickle.loads(received[0]))
            os.waitpid(go_between, 0)
            connection.send(os.read(reader, 32))
            for descriptor in (reader, writer, *received[1]):
                os.close(descriptor)
    finally:
        _exit(0)


def _run(
    received: list[int], words: list[Any], wanted: list[int], variables: dict[str, str], folder: str
) -> NoReturn:
    """As `python -c` would."""
    status = 1
    try:
        moved = [fcntl(descriptor, F_DUPFD, max(*wanted, *received) + 1) for descriptor in received]
        for descriptor in received:
            os.close(descriptor)
        for descriptor, number in zip(moved, wanted, strict=True):
            os.dup2(descriptor, number)
            os.close(descriptor)
        os.environ.clear()
        os.environ.update(variables)
        os.chdir(folder)
        sys.argv[:] = ["-c", words[-1]]
        torch.default_generator.seed()
        numpy.random.seed()
        main.start()
        exec(words[-2], {})
    except SystemExit as end:
        status = int(end.code or 0)
    except BaseException as error:
        sys.last_value = error
        traceback.print_exc()
    try:
        python.run_exit_handlers()
    finally:
        _exit(status)
