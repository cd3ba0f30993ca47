"""Decides each system call that could change a real file or reach a server.

It allows what is known to be safe, and stops the script at anything else. It is there for
accidents, not for a hostile script.
"""

import errno
import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from shardcheck.protection import interception, refusals
from shardcheck.protection.caller import Caller
from shardcheck.protection.endpoints import Address, Job, Peer
from shardcheck.protection.files import FileRules
from shardcheck.protection.interception import Answer, Method, Order, Request
from shardcheck.protection.refusals import Harm, Refusal, Refused
from shardcheck.protection.settings import Settings
from shardcheck.protection.syscalls import Effect
from shardcheck.protection.system import call

_NO_SOCKET = -1
_NO_FOLLOW, _A_FOLDER, _FOLLOW = 0x100, 0x200, 0x400
_OF_CREAT = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_TO_AN_ADDRESS = (Effect.CONNECT, Effect.SEND, Effect.SEND_MESSAGE, Effect.SEND_MESSAGES)
_REFRESH_EVERY = 0.1


def enter(settings: Settings) -> None:
    assert settings.guard
    method, address = settings.guard
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.connect(address)
        connection.send(settings.encode().encode())
        interception.submit(Method[method], connection)


def vouch() -> None:
    """Tell the guard that this thread's next connection is harmless."""
    with suppress(OSError):
        call("connect", _NO_SOCKET, None, 0)


class Guard(ExitStack):
    """Answers the kernel, on a thread for each rank, until it is closed."""

    def __init__(self, method: Method, files: FileRules, log: Path) -> None:
        super().__init__()
        self._method, self._files, self._log = method, files, log
        self._vouched, self._threads = set[int](), list[threading.Thread]()
        # Its name is abstract, since a path in TMPDIR can be too long for a socket.
        self._server = self.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._server.bind("")
        self._server.listen()
        self.address = os.fsdecode(self._server.getsockname())
        self._stop, stopper = socket.socketpair()
        self.callback(self._stop.close)
        self.callback(self._join)
        self.callback(stopper.close)
        self._start(self._accept)

    def _start(self, work: Callable[[], None]) -> None:
        self._threads.append(thread := threading.Thread(target=work, daemon=True))
        thread.start()

    def _join(self) -> None:
        for thread in self._threads:
            thread.join(5)  # A tracer ends only with its processes.
        self._files.refresh(has_ended=True)

    def _accept(self) -> None:
        poll = select.poll()
        for source in (self._server, self._stop):
            poll.register(source, select.POLLIN)
        while self._stop.fileno() not in (ready := dict(poll.poll(_REFRESH_EVERY * 1000))):
            if ready:
                self._start(partial(self._serve, self._server.accept()[0]))
            with suppress(OSError):  # The next call that needs the ledger reports a full disk.
                self._files.refresh()

    def _serve(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, user, _ = struct.unpack("iII", credentials)
        if user != os.geteuid() or not (greeting := connection.recv(2**16)):
            return connection.close()
        rank = Settings.decode(greeting.decode())
        decide = partial(self._decide, rank, Job(rank.parent, rank.store_port))
        with suppress(ProcessLookupError, ConnectionError):  # It was killed as it started.
            interception.serve(self._method, connection, pid, decide, self._stop.fileno())

    def _decide(self, rank: Settings, job: Job, request: Request) -> Answer:
        try:
            caller = Caller(request)
            if request.syscall.effect in _TO_AN_ADDRESS:
                return self._decide_connection(job, request.syscall.effect, caller)
            with self._files.deciding(request.thread):
                return self._decide_change(request, caller)
        except OSError as error:
            return error.errno or errno.EIO
        except Refused as refused:
            refusal = refused.refusal
        except Exception as error:  # The script must not be blamed for a fault of ours.
            refusal = Refusal(Harm.UNREADABLE, repr(error))
        with suppress(OSError, psutil.Error):  # It has ended meanwhile, or the disk is full.
            refusals.add(self._log, _located(refusal, rank, request.thread))
            return Order.HOLD
        return errno.EACCES

    def _decide_connection(self, job: Job, effect: Effect, caller: Caller) -> Answer:
        if self._files.allows_writes:
            return Order.GO_ON
        if caller.integer(0) == _NO_SOCKET:
            self._vouched.add(caller.thread)
            return errno.EBADF
        if effect is Effect.CONNECT and caller.thread in self._vouched:
            self._vouched.remove(caller.thread)
            return Order.GO_ON
        for address in caller.addresses():
            peer = job.peer_at(address, self._files.root)
            if peer is not Peer.SAFE:
                return _answer_for(address, peer, effect)
        return Order.GO_ON

    def _decide_change(self, request: Request, caller: Caller) -> Answer:
        files, syscall = self._files, request.syscall
        flags = 0 if syscall.flags is None else caller.integer(syscall.flags)
        match syscall.effect:
            case Effect.BIND:
                for address in caller.addresses():
                    if address.is_file and not os.path.lexists(files.outside(Path(address.host))):
                        files.check(Path(address.host), Effect.CREATE)
            case Effect.OPEN:
                flags = _OF_CREAT if syscall.flags is None else flags
                is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
                path = caller.path(syscall.paths[0], not (is_exclusive or flags & os.O_NOFOLLOW))
                if path and not caller.is_own_entry(path):
                    files.check_open(path, flags)
            case Effect.LINK:
                source = caller.path(syscall.paths[0], bool(flags & _FOLLOW))
                target = caller.path(syscall.paths[1], False)
                if target and files.check_link(source, target):
                    return 0
            case Effect.RENAME:
                source, target = (caller.path(place, False) for place in syscall.paths)
                if source and target and files.check_rename(source, target, flags):
                    return 0
            case effect if effect is Effect.REMOVE_FOLDER or flags & _A_FOLDER:
                if path := caller.path(syscall.paths[0], False):
                    files.check_rmdir(path)
            case effect:
                follows = syscall.follows_links and not flags & _NO_FOLLOW
                if path := caller.path(syscall.paths[0], follows):
                    files.check(path, effect)
        return Order.GO_ON


def _answer_for(address: Address, peer: Peer, effect: Effect) -> Answer:
    if peer is Peer.NOBODY:
        # A firewall could forward a port at which we see nobody, so a stream must not go on.
        is_stream = address.family != socket.AF_UNIX and not address.is_datagram
        return errno.ECONNREFUSED if is_stream else Order.GO_ON
    if peer is Peer.REMOTE and address.is_datagram and effect is Effect.CONNECT:
        return errno.ENETUNREACH  # The C library tries this on each address that it looks up.
    raise Refused(Harm.CONNECTION, str(address))


def _located(refusal: Refusal, rank: Settings, thread: int) -> Refusal:
    refusal.rank = rank.rank
    if Path(f"/proc/{rank.pid}/task/{thread}").exists():
        refusal.on_main_thread = thread == rank.pid
    else:
        refusal.program = psutil.Process(thread).name()
    return refusal
