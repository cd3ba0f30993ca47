"""The system calls that can change a file or reach a server, and the filter that stops them.

Linux's calls up to `_NEWEST` have all been sorted. A later one is answered as on an older kernel.
"""

import errno
import os
import platform
import socket
import struct
from enum import Enum, auto
from functools import cache
from typing import NamedTuple


class Effect(Enum):
    """What a call does to the file or address that it names."""

    OPEN = auto()
    WRITE = auto()
    OVERWRITE = auto()
    SET_ATTRIBUTES = auto()
    CREATE = auto()
    REMOVE = auto()
    REMOVE_FOLDER = auto()
    RENAME = auto()
    LINK = auto()
    ENTER = auto()
    BIND = auto()
    CONNECT = auto()
    SEND = auto()
    SEND_MESSAGE = auto()
    SEND_MESSAGES = auto()


class PathArguments(NamedTuple):
    """The positions of a folder's descriptor and of a name in it. A call may lack either."""

    folder: int | None
    name: int | None


class Syscall(NamedTuple):
    """A call about which the kernel asks the guard."""

    numbers: tuple[int | None, int]
    """The call's numbers on aarch64 and on x86_64."""
    effect: Effect
    paths: tuple[PathArguments, ...] = ()
    flags: int | None = None
    """The position of that argument."""
    follows_links: bool = False


class Machine(NamedTuple):
    """What differs between processors."""

    column: int
    audit_name: int
    seccomp: int
    number_register: int
    argument_registers: tuple[int, ...]
    result_register: int


MACHINES = {
    "aarch64": Machine(0, 0xC00000B7, 277, 8, (0, 1, 2, 3, 4, 5), 0),
    "x86_64": Machine(1, 0xC000003E, 317, 15, (14, 13, 12, 7, 9, 8), 10),
}
HANDOVER = socket.MSG_EOR | socket.MSG_DONTROUTE | socket.MSG_TRUNC
"""A `sendmsg` with just these flags gives the guard its listener, so it cannot wait for it."""

_NAME, _SECOND_NAME = (PathArguments(None, 0),), (PathArguments(None, 1),)
_AT, _DESCRIPTOR = (PathArguments(0, 1),), (PathArguments(0, None),)
_TWO_NAMES, _TWO_AT = (*_NAME, *_SECOND_NAME), (*_AT, PathArguments(2, 3))
_CALLS = {
    "open": Syscall((None, 2), Effect.OPEN, _NAME, 1, True),
    "openat": Syscall((56, 257), Effect.OPEN, _AT, 2, True),
    "creat": Syscall((None, 85), Effect.OPEN, _NAME, None, True),
    "truncate": Syscall((45, 76), Effect.WRITE, _NAME, None, True),
    "chmod": Syscall((None, 90), Effect.SET_ATTRIBUTES, _NAME, None, True),
    "fchmod": Syscall((52, 91), Effect.SET_ATTRIBUTES, _DESCRIPTOR),
    "fchmodat": Syscall((53, 268), Effect.SET_ATTRIBUTES, _AT, None, True),
    "chown": Syscall((None, 92), Effect.SET_ATTRIBUTES, _NAME, None, True),
    "fchown": Syscall((55, 93), Effect.SET_ATTRIBUTES, _DESCRIPTOR),
    "lchown": Syscall((None, 94), Effect.SET_ATTRIBUTES, _NAME),
    "fchownat": Syscall((54, 260), Effect.SET_ATTRIBUTES, _AT, 4, True),
    "utime": Syscall((None, 132), Effect.SET_ATTRIBUTES, _NAME, None, True),
    "utimes": Syscall((None, 235), Effect.SET_ATTRIBUTES, _NAME, None, True),
    "futimesat": Syscall((None, 261), Effect.SET_ATTRIBUTES, _AT, None, True),
    "utimensat": Syscall((88, 280), Effect.SET_ATTRIBUTES, _AT, 3, True),
    "setxattr": Syscall((5, 188), Effect.SET_ATTRIBUTES, _NAME, None, True),
    "lsetxattr": Syscall((6, 189), Effect.SET_ATTRIBUTES, _NAME),
    "fsetxattr": Syscall((7, 190), Effect.SET_ATTRIBUTES, _DESCRIPTOR),
    "removexattr": Syscall((14, 197), Effect.SET_ATTRIBUTES, _NAME, None, True),
    "lremovexattr": Syscall((15, 198), Effect.SET_ATTRIBUTES, _NAME),
    "fremovexattr": Syscall((16, 199), Effect.SET_ATTRIBUTES, _DESCRIPTOR),
    "ioctl": Syscall((29, 16), Effect.SET_ATTRIBUTES, _DESCRIPTOR),
    "unlink": Syscall((None, 87), Effect.REMOVE, _NAME),
    "rmdir": Syscall((None, 84), Effect.REMOVE_FOLDER, _NAME),
    "unlinkat": Syscall((35, 263), Effect.REMOVE, _AT, 2),
    "rename": Syscall((None, 82), Effect.RENAME, _TWO_NAMES),
    "renameat": Syscall((38, 264), Effect.RENAME, _TWO_AT),
    "renameat2": Syscall((276, 316), Effect.RENAME, _TWO_AT, 4),
    "link": Syscall((None, 86), Effect.LINK, _TWO_NAMES),
    "linkat": Syscall((37, 265), Effect.LINK, _TWO_AT, 4),
    "mkdir": Syscall((None, 83), Effect.CREATE, _NAME),
    "mkdirat": Syscall((34, 258), Effect.CREATE, _AT),
    "mknod": Syscall((None, 133), Effect.CREATE, _NAME),
    "mknodat": Syscall((33, 259), Effect.CREATE, _AT),
    "symlink": Syscall((None, 88), Effect.CREATE, _SECOND_NAME),
    "symlinkat": Syscall((36, 266), Effect.CREATE, (PathArguments(1, 2),)),
    "chdir": Syscall((49, 80), Effect.ENTER, _NAME, None, True),
    "bind": Syscall((200, 49), Effect.BIND),
    "connect": Syscall((203, 42), Effect.CONNECT),
    "sendto": Syscall((206, 44), Effect.SEND),
    "sendmsg": Syscall((211, 46), Effect.SEND_MESSAGE),
    "sendmmsg": Syscall((269, 307), Effect.SEND_MESSAGES),
}
_UNAVAILABLE = {
    # Their callers fall back on the calls above.
    "io_uring_setup": (425, 425),
    "openat2": (437, 437),
    "open_by_handle_at": (265, 304),
    # These would change what a path means, or write from inside the kernel.
    "mount": (40, 165),
    "umount2": (39, 166),
    "pivot_root": (41, 155),
    "chroot": (51, 161),
    "setns": (268, 308),
    "open_tree": (428, 428),
    "move_mount": (429, 429),
    "fsopen": (430, 430),
    "fspick": (433, 433),
    "mount_setattr": (442, 442),
    "swapon": (224, 167),
    "acct": (89, 163),
}
_NEWEST = 450
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC | os.O_CREAT
_SET_FLAGS, _SET_EXTENDED_FLAGS = 0x40086602, 0x401C5820
_LOAD, _EQUALS, _EXCEEDS, _HAS_BITS, _RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
_Instruction = tuple[int, int, int, int]
"""An instruction of classic BPF: a code, the jumps if true and if false, and a constant."""


def machine() -> Machine:
    return MACHINES[platform.machine()]


@cache
def by_number() -> dict[int, Syscall]:
    column = machine().column
    return {number: call for call in _CALLS.values() if (number := call.numbers[column])}


def bpf_filter(action: int) -> bytes:
    """The program that answers with `action` for the calls that the guard must see."""
    allow, ask = (_RETURN, 0, 0, 0x7FFF0000), (_RETURN, 0, 0, action)
    unavailable, column = (_RETURN, 0, 0, 0x50000 | errno.ENOSYS), machine().column

    def load(argument: int, half: int = 0) -> _Instruction:
        return _LOAD, 0, 0, 16 + 8 * argument + 4 * half

    conditions: dict[str, list[_Instruction]] = {
        "open": [load(1), (_HAS_BITS, 0, 1, _WRITING)],
        "openat": [load(2), (_HAS_BITS, 0, 1, _WRITING)],
        "ioctl": [load(1), (_EQUALS, 1, 0, _SET_FLAGS), (_EQUALS, 0, 1, _SET_EXTENDED_FLAGS)],
        "sendto": [load(4), (_EQUALS, 0, 2, 0), load(4, half=1), (_EQUALS, 1, 0, 0)],
        "sendmsg": [load(2), (_EQUALS, 1, 0, HANDOVER)],
    }
    program = [(_LOAD, 0, 0, 4), (_EQUALS, 1, 0, machine().audit_name), unavailable]
    program += [(_LOAD, 0, 0, 0), (_EXCEEDS, 0, 1, _NEWEST), unavailable]
    for numbers in _UNAVAILABLE.values():
        program += [(_EQUALS, 0, 1, numbers[column]), unavailable]
    for name, call in _CALLS.items():
        if number := call.numbers[column]:
            body = [*conditions.get(name, ()), ask, allow]
            program += [(_EQUALS, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in (*program, allow))
