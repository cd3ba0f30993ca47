"""Refuses any change to an existing file, and removes the new ones afterwards.

A seccomp filter, which needs no privilege, has the kernel ask us before each such system call, in
whatever language or child process it is made. It is there for accidents, not for a hostile script.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import shutil
import socket
import struct
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardcheck.protection.system import call


class _Syscall(NamedTuple):
    """A system call that may change what its paths name."""

    numbers: tuple[int | None, int | None]
    """On each of `_MACHINES`."""
    paths: tuple[tuple[int | None, int], ...]
    """The arguments that give each one's folder, if any does, and the path."""
    effect: str
    flags: int | None = None


_MACHINES = {"x86_64": (317, 0xC000003E), "aarch64": (277, 0xC00000B7)}
"""The number of `seccomp`, and the kernel's name for the machine."""
_PLAIN, _AT = ((None, 0),), ((0, 1),)
_CALLS = (
    _Syscall((2, None), _PLAIN, "writes", flags=1),  # open
    _Syscall((257, 56), _AT, "writes", flags=2),  # openat
    _Syscall((85, None), _PLAIN, "writes"),  # creat
    _Syscall((76, 45), _PLAIN, "writes"),  # truncate
    _Syscall((90, None), _PLAIN, "writes"),  # chmod
    _Syscall((268, 53), _AT, "writes"),  # fchmodat
    _Syscall((87, None), _PLAIN, "removes"),  # unlink
    _Syscall((84, None), _PLAIN, "removes"),  # rmdir
    _Syscall((263, 35), _AT, "removes"),  # unlinkat
    _Syscall((82, None), ((None, 0), (None, 1)), "removes"),  # rename
    _Syscall((264, 38), ((0, 1), (2, 3)), "removes"),  # renameat
    _Syscall((316, 276), ((0, 1), (2, 3)), "removes"),  # renameat2
    _Syscall((83, None), _PLAIN, "adds"),  # mkdir
    _Syscall((258, 34), _AT, "adds"),  # mkdirat
    _Syscall((88, None), ((None, 1),), "adds"),  # symlink
    _Syscall((266, 36), ((1, 2),), "adds"),  # symlinkat
    _Syscall((86, None), ((None, 0), (None, 1)), "removes"),  # link: a new name could be written.
    _Syscall((265, 37), ((0, 1), (2, 3)), "removes"),  # linkat
)
_UNSEEN = (425, 437)
"""io_uring and openat2, whose callers fall back on the calls above."""
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NO_FILES = ("/proc/", "/sys/", "/dev/")
_OPENMP = "/dev/shm/__KMP_REGISTERED_LIB_"
"""LLVM's OpenMP keeps one for each process, from before the guard starts."""


def is_available() -> bool:
    actions = Path("/proc/sys/kernel/seccomp/actions_avail")
    has_it = sys.platform == "linux" and actions.exists() and "user_notif" in actions.read_text()
    return has_it and platform.machine() in _MACHINES


def _calls() -> dict[int, _Syscall]:
    column = list(_MACHINES).index(platform.machine())
    return {number: each for each in _CALLS if (number := each.numbers[column]) is not None}


def _filter(machine: int) -> bytes:
    """A classic BPF program: each instruction has a code, two jumps and a constant."""
    load, equals, has_bits, answer = 0x20, 0x15, 0x45, 0x06
    allow, ask = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x7FC00000)
    program = [(load, 0, 0, 4), (equals, 1, 0, machine), allow, (load, 0, 0, 0)]
    for number in _UNSEEN:
        program += [(equals, 0, 1, number), (answer, 0, 0, 0x50000 | errno.ENOSYS)]
    for number, each in _calls().items():
        body = [ask]
        if each.flags:
            body = [(load, 0, 0, 16 + 8 * each.flags), (has_bits, 0, 1, _WRITING), ask, allow]
        program += [(equals, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *each) for each in (*program, allow))


def enter(address: str) -> None:
    seccomp, machine = _MACHINES[platform.machine()]
    code = ctypes.create_string_buffer(program := _filter(machine))
    call("prctl", 38, 1, 0, 0, 0)  # No new privileges.
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    listener = call("syscall", seccomp, 1, 8, header)  # Set a filter, with a new listener.
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], [listener])
    os.close(listener)


class Guard:
    """Answers the kernel, on a thread, for the processes that have entered."""

    def __init__(self, shared: list[str], allows_writes: bool = False) -> None:
        self._allows_writes, self._changed = allows_writes, set[Path]()
        self._shared = tuple(f"{os.path.realpath(folder)}/" for folder in shared)
        self.refused, self._new, self._calls = list[str](), set[Path](), _calls()
        self._folder = tempfile.mkdtemp(prefix="shardcheck-")
        self.address, self._is_open = os.path.join(self._folder, "guard"), True
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self) -> "Guard":
        self._socket = socket.create_server(self.address, family=socket.AF_UNIX)  # type: ignore[arg-type]
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        self._thread.join()
        self._socket.close()
        for path in (*self._new, Path(self._folder)):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def written(self) -> list[str]:
        tops = [path for path in self._new.copy() if "__pycache__" not in path.parts]
        inside = (path for top in tops for path in top.rglob("*"))
        return list(map(str, (*tops, *inside, *self._changed.copy())))

    def may_write(self, path: Path) -> bool:
        """On the script's behalf, so that a new file is removed with its own."""
        return self._allows(path, "writes")

    def _serve(self) -> None:
        poll, listeners = select.poll(), []
        poll.register(self._socket, select.POLLIN)
        while self._is_open:
            for descriptor, events in poll.poll(50):
                if descriptor == self._socket.fileno():
                    with self._socket.accept()[0] as connection:
                        for listener in socket.recv_fds(connection, 1, 1)[1]:
                            listeners.append(listener)
                            poll.register(listener, select.POLLIN)
                elif events & select.POLLIN:
                    with suppress(OSError):  # The caller has ended meanwhile.
                        self._answer(descriptor)
                else:
                    poll.unregister(descriptor)
        for listener in listeners:
            os.close(listener)

    def _answer(self, listener: int) -> None:
        fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
        identity, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
        asked = self._calls[number]
        try:
            paths = [_path(pid, arguments, *place, asked.effect) for place in asked.paths]
            is_exclusive = asked.flags and arguments[asked.flags] & os.O_EXCL
            may = all(
                self._allows(path, "adds" if is_exclusive else asked.effect) for path in paths
            )
        except OSError as error:
            self.refused.append(f"a file whose name could not be read ({error.strerror})")
            may = False
        fcntl.ioctl(
            listener, _SEND, struct.pack("QqiI", identity, 0, 0 if may else -errno.EACCES, may)
        )

    def _allows(self, path: Path, effect: str) -> bool:
        is_a_device = str(path).startswith(_NO_FILES) and not path.is_relative_to("/dev/shm")
        is_a_device |= str(path).startswith(_OPENMP)
        if is_a_device or str(path).startswith(self._shared) or self._new & {path, *path.parents}:
            return True
        if not os.path.lexists(path):
            self._new |= {path} if path.parent.exists() else set()
            return True
        if effect == "adds" or (effect == "writes" and not path.is_file()):
            return True
        if self._allows_writes:
            self._changed.add(path)
            return True
        if path.parent.name == "__pycache__":  # Python does without.
            return False
        if path.suffix == ".lock" and not path.stat().st_size:  # Caches take one even to read.
            return effect == "writes"
        self.refused.append(str(path))
        return False


def _path(pid: int, arguments: list[int], folder: int | None, place: int, effect: str) -> Path:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        name = os.fsdecode(os.pread(memory.fileno(), 4096, arguments[place]).partition(b"\0")[0])
    if not name.startswith("/"):
        descriptor = -1 if folder is None else ctypes.c_int(arguments[folder]).value
        base = os.readlink(f"/proc/{pid}/{'cwd' if descriptor < 0 else f'fd/{descriptor}'}")
        name = os.path.join(base, name)
    if name.startswith(("/proc/", "/dev/std", "/dev/fd/")):  # Those links are the caller's own.
        return Path(name)
    return (
        Path(name).resolve()
        if effect == "writes"
        else Path(name).parent.resolve() / Path(name).name
    )
