"""Reads the paths and addresses of a system call out of the process that waits in it."""

import ctypes
import errno
import os
import socket
import struct
from pathlib import Path

from shardcheck.protection.endpoints import Address
from shardcheck.protection.interception import Request
from shardcheck.protection.refusals import Harm, Refused
from shardcheck.protection.syscalls import Effect, PathArguments

_CURRENT_FOLDER, _MOST_LINKS, _LONGEST_PATH, _MOST_MESSAGES = -100, 40, 4096, 1024
_MESSAGE_HEADER = struct.Struct("PI52x")


class Caller:
    """The thread that has made a request. Its paths are as it sees them, in a view or not."""

    def __init__(self, request: Request) -> None:
        self.thread, self._request, self._arguments = request.thread, request, request.arguments
        self._folder = f"/proc/{request.thread}"

    def integer(self, position: int) -> int:
        return ctypes.c_int(self._arguments[position]).value

    def path(self, place: PathArguments, follows_links: bool) -> Path | None:
        """Returns the file's path, or None for one with no name, such as a pipe."""
        name = ""
        if place.name is not None and (pointer := self._arguments[place.name]):
            name = os.fsdecode(self._read(pointer, _LONGEST_PATH).partition(b"\0")[0])
        folder = _CURRENT_FOLDER if place.folder is None else self.integer(place.folder)
        start = "cwd" if folder == _CURRENT_FOLDER else f"fd/{folder}"
        return self.resolve(name, follows_links or not name, start)

    def resolve(self, name: str, follows_links: bool, start: str = "cwd") -> Path | None:
        """`os.path.realpath` would follow a link from our root, and to our own /proc/self."""
        follows_links |= name.endswith(("/", "/."))
        remaining = _parts(name if name.startswith("/") else f"{self._folder}/{start}/{name}")
        path, links = "", 0
        while remaining:
            if (part := remaining.pop()) == "..":
                os.stat(f"{self._folder}/root{path}/.")  # It must be a folder.
            parent, path = path, path.rpartition("/")[0] if part == ".." else f"{path}/{part}"
            if path in ("/proc/self", "/proc/thread-self"):
                path = self._folder
            elif (remaining or follows_links) and (target := self._target_of(path)) != "":
                if target is None and remaining:
                    raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
                if target is None:
                    return None
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                path = "" if target.startswith("/") else parent
                remaining += _parts(target)
        return Path(path or "/")

    def _target_of(self, link: str) -> str | None:
        """Empty if it is no link."""
        try:
            target = os.readlink(f"{self._folder}/root{link}")
        except OSError:
            return ""
        if not link.startswith("/proc/"):
            return target
        # Those links lead straight to an open file, and only describe it to us.
        if not target.startswith("/") or not os.stat(link).st_nlink:
            return None
        root = os.readlink(f"{self._folder}/root").rstrip("/")
        if not f"{target}/".startswith(f"{root}/"):
            raise Refused(Harm.FILE, target)
        return target.removeprefix(root) or "/"

    def addresses(self) -> list[Address]:
        """Returns the addresses that the system call names.

        A message on a connected socket has none.
        """
        arguments, effect = self._arguments, self._request.syscall.effect
        if effect in (Effect.SEND_MESSAGE, Effect.SEND_MESSAGES):
            count = min(self.integer(2), _MOST_MESSAGES) if effect is Effect.SEND_MESSAGES else 1
            length = count * _MESSAGE_HEADER.size
            headers = self._read(arguments[1], length).ljust(length, b"\0")
            places = list(_MESSAGE_HEADER.iter_unpack(headers))
        else:
            at = 4 if effect is Effect.SEND else 1
            places = [(arguments[at], self.integer(at + 1))]
        raw = (self._read(pointer, min(length, 128)) for pointer, length in places if pointer)
        return [self._address(data) for data in raw if len(data) > 2]

    def _address(self, data: bytes) -> Address:
        family, port = struct.unpack_from("H", data)[0], int.from_bytes(data[2:4], "big")
        protocol = os.getxattr(f"{self._folder}/fd/{self.integer(0)}", "system.sockprotoname")
        is_datagram = protocol.startswith(b"UDP")
        if family in (socket.AF_INET, socket.AF_INET6):
            packed = data.ljust(24, b"\0")[
                slice(4, 8) if family == socket.AF_INET else slice(8, 24)
            ]
            return Address(family, socket.inet_ntop(family, packed), port, is_datagram)
        if family != socket.AF_UNIX:
            return Address(family, f"an address of the family {family}")
        if not data[2]:
            return Address(family, os.fsdecode(data[2:]))
        name = os.fsdecode(data[2:].partition(b"\0")[0])
        return Address(family, str(self.resolve(name, follows_links=True)))

    def _read(self, pointer: int, length: int) -> bytes:
        try:
            with open(f"{self._folder}/mem", "rb", buffering=0) as memory:
                return os.pread(memory.fileno(), max(length, 0), pointer % 2**63)
        except PermissionError as error:
            if Path(self._folder, "cmdline").read_bytes():  # A process that is ending has none.
                raise Refused(Harm.UNREADABLE, str(error)) from None
            raise

    def is_own_entry(self, path: Path) -> bool:
        """Whether the path is its own process's, in /proc."""
        _, top, pid, *_ = (*path.parts, "", "")
        return top == "proc" and pid.isdecimal() and Path(self._folder, "task", pid).exists()


def _parts(name: str) -> list[str]:
    """The last first."""
    return [part for part in reversed(name.split("/")) if part not in ("", ".")]
