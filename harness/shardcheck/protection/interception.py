"""Has the kernel ask us before a process, or any descendant of it, makes certain system calls.

A seccomp filter needs no privilege, and holds in every language. It asks through a listener. Before
Linux 5.5, and where a container's runtime has the only listener, it asks through ptrace.
"""

import ctypes
import errno
import fcntl
import os
import platform
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from shardcheck.protection import syscalls
from shardcheck.protection.system import call, python_calling


class Method(Enum):
    """How the kernel asks. The value is what the filter returns for it."""

    LISTENER = 0x7FC00000
    TRACER = 0x7FF00000


class Order(Enum):
    """What becomes of a call that we do not answer ourselves."""

    GO_ON = auto()
    HOLD = auto()
    """The call never returns, so that the script can neither hide it nor leave its line."""


class Request(NamedTuple):
    """A call that waits for its answer."""

    thread: int
    syscall: syscalls.Syscall
    arguments: tuple[int, ...]


Answer = Order | int
"""A number is the call's errno, or 0 if we have carried it out."""
Decide = Callable[[Request], Answer]

_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_RESUME, _GET_REGISTERS, _SET_REGISTERS, _SEIZE, _LISTEN = 7, 0x4204, 0x4205, 0x4206, 0x4208
_FOLLOW_CHILDREN, _STOP_AT_FILTER, _KILL_ON_EXIT = 2 | 4 | 8, 0x80, 0x100000
_FILTER_EVENT, _STOP_EVENT, _GENERAL_REGISTERS, _ARM_NUMBER = 7, 128, 1, 0x404
_THIS_THREADS_TRACEES = 0x40000000 | 0x20000000


def submit(method: Method, connection: socket.socket) -> None:
    """Puts this process under the guard.

    It must have only one thread, and `serve` has the connection's other end.
    """
    if method is Method.TRACER and not connection.recv(1):
        raise OSError("this process could not be traced")
    code = ctypes.create_string_buffer(program := syscalls.bpf_filter(method.value))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    flags = _NEW_LISTENER if method is Method.LISTENER else 0
    listener = call("syscall", syscalls.machine().seccomp, _SET_FILTER, flags, header)
    if method is Method.LISTENER:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", listener)
        connection.sendmsg([b"."], [rights], syscalls.HANDOVER)
        os.close(listener)


def serve(method: Method, connection: socket.socket, pid: int, decide: Decide, stop: int) -> None:
    """Answers the guarded system calls, on a thread of its own.

    It returns when the processes have ended, or the descriptor `stop` is readable.

    If this fails, their calls fail or they are killed. They never run unasked.
    """
    with connection:
        if method is Method.TRACER:
            call("ptrace", _SEIZE, pid, 0, _FOLLOW_CHILDREN | _STOP_AT_FILTER | _KILL_ON_EXIT)
            connection.send(b".")
            return _trace(decide)
        for listener in socket.recv_fds(connection, 1, 1)[1]:
            with open(listener, "rb", buffering=0):
                _listen(listener, decide, stop)


def _listen(listener: int, decide: Decide, stop: int) -> None:
    poll = select.poll()
    for descriptor in (listener, stop):
        poll.register(descriptor, select.POLLIN)
    while poll.poll() == [(listener, select.POLLIN)]:
        with suppress(FileNotFoundError, InterruptedError):  # A signal has ended the call.
            fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
            identity, thread, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice)
            answer = decide(Request(thread, syscalls.by_number()[number], tuple(arguments)))
            if answer is not Order.HOLD:
                result = (-answer, 0) if isinstance(answer, int) else (0, _CONTINUE)
                fcntl.ioctl(listener, _SEND, struct.pack("QqiI", identity, 0, *result))


def _trace(decide: Decide) -> None:
    with suppress(ChildProcessError):
        while True:
            thread, status = os.waitpid(-1, _THIS_THREADS_TRACEES)
            if os.WIFSTOPPED(status):
                with suppress(ProcessLookupError):
                    _handle_stop(thread, status >> 16, os.WSTOPSIG(status), decide)


def _handle_stop(thread: int, event: int, number: int, decide: Decide) -> None:
    if event == _STOP_EVENT and number != signal.SIGTRAP:  # It was told to stop, as by SIGSTOP.
        call("ptrace", _LISTEN, thread, 0, 0)
        return
    if event == _FILTER_EVENT:
        machine, registers = syscalls.machine(), (ctypes.c_uint64 * 34)()
        length = _registers(_GET_REGISTERS, thread, _GENERAL_REGISTERS, registers)
        arguments = tuple(registers[at] for at in machine.argument_registers)
        syscall = syscalls.by_number()[registers[machine.number_register]]
        if (answer := decide(Request(thread, syscall, arguments))) is Order.HOLD:
            return
        if isinstance(answer, int):  # The kernel skips a call whose number is -1.
            registers[machine.result_register] = -answer
            if platform.machine() == "aarch64":
                _registers(_SET_REGISTERS, thread, _ARM_NUMBER, ctypes.c_int(-1))
            else:
                registers[machine.number_register] = -1
            _registers(_SET_REGISTERS, thread, _GENERAL_REGISTERS, registers, length)
    call("ptrace", _RESUME, thread, 0, 0 if event else number)


def _registers(
    request: int, thread: int, kind: int, values: "ctypes._CData", length: int = 0
) -> int:
    """Get or set them, and return their length in bytes."""
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(values), length or ctypes.sizeof(values))
    call("ptrace", request, thread, kind, vector)
    return int(vector[1])


@cache
def available_method() -> Method | None:
    """Found by trial, as versions do not tell what a container or a security module allows."""
    if sys.platform != "linux" or platform.machine() not in syscalls.MACHINES:
        return None
    return next(filter(_works, Method), None)


def _works(method: Method) -> bool:
    def decide(request: Request) -> Answer:
        with open(f"/proc/{request.thread}/mem", "rb", buffering=0) as memory:
            name = os.pread(memory.fileno(), 2, request.arguments[0])
        return Order.GO_ON if name == b"/\0" else errno.EDOM

    def serve_quietly() -> None:
        with suppress(OSError, ValueError):
            serve(method, ours, int(ours.recv(16)), decide, stop.fileno())

    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    stop, stopper = socket.socketpair()
    with stop, stopper:
        (thread := threading.Thread(target=serve_quietly, daemon=True)).start()
        with theirs:
            command = python_calling(try_out, method.name, theirs.fileno())
            trial = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True)
        stopper.close()
        thread.join()
    return trial.returncode == 0


def try_out(method: str, descriptor: int) -> None:
    """One call must go on, and one be denied. It forks, as a rank is no child of ours."""
    if os.fork():
        sys.exit(bool(os.wait()[1]))
    signal.alarm(10)
    (connection := socket.socket(fileno=descriptor)).send(str(os.getpid()).encode())
    submit(Method[method], connection)
    os.chdir("/")
    try:
        os.chdir(".")
    except OSError as error:
        sys.exit(error.errno != errno.EDOM)
    sys.exit(1)
