"""The fork server's loop: start children, pass on their messages, watch them, and reap them.

It has one thread and decides nothing, so it can always fork and always answer.
"""

import os
import selectors
import shutil
import signal
import socket
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardcheck.launch import processes
from shardcheck.launch.child_main import become
from shardcheck.launch.output import Output, SharedFile
from shardcheck.protocol.channel import STACK_SIGNAL, Channel
from shardcheck.protocol.messages import (
    Alive,
    DumpStacks,
    Exited,
    FromChild,
    KeepDescendants,
    Kill,
    ListWrites,
    Message,
    Poll,
    Printed,
    Ready,
    Report,
    Signal,
    Stacks,
    Start,
    ToChildren,
    Writes,
)


@dataclass
class Child:
    """The fork server's end of everything that connects it to one process."""

    start: Start
    pid: int
    channel: Channel
    outputs: dict[str, Output]
    journal: SharedFile
    stacks: SharedFile
    folder: Path

    def descriptors(self) -> list[int]:
        files: list[SharedFile | Output] = [self.journal, self.stacks, *self.outputs.values()]
        return [file.descriptor for file in files]

    def close(self) -> None:
        self.channel.close()
        for descriptor in self.descriptors():
            os.close(descriptor)


class Supervisor:
    """Serves one controller."""

    def __init__(self, channel: Channel, scratch: str, parent: int) -> None:
        self._controller = channel
        self._scratch = scratch
        self._parent = parent
        self._children: dict[tuple[str, int], Child] = {}
        self._selector = selectors.PollSelector()
        self._wakeup = socket.socketpair()
        self._spares = False

    def serve(self) -> None:
        """Serves requests until the controller closes its end or dies."""
        processes.adopt_orphans()
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._stop_listening())
        self._watch(self._wakeup[0], self._reap)
        self._watch(self._controller, self._serve_requests)
        try:
            with suppress(EOFError, ConnectionError):
                self._controller.send(Ready())
                # A fork of the controller can hold its end open, so the parent is watched too.
                while os.getppid() == self._parent:
                    for key, _ in self._selector.select(timeout=1):
                        if self._selector.get_map().get(key.fd) is key:
                            key.data()
        finally:
            for child in self._children.values():
                processes.kill_group(child.pid)
            for child in self._children.values():
                os.waitpid(child.pid, 0)
            if not self._spares:
                processes.kill_adopted(spare=set())

    def _stop_listening(self) -> None:
        with suppress(OSError):  # The controller may have closed its end already.
            self._controller.connection.shutdown(socket.SHUT_RD)

    def _watch(self, source: Any, handler: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _unwatch(self, source: Any) -> None:
        with suppress(KeyError):
            self._selector.unregister(source)

    def _serve_requests(self) -> None:
        self._controller.fill()
        while self._controller.inbox:
            match self._controller.inbox.popleft():
                case Start() as start:
                    self._start(start)
                case Signal() as request:
                    self._serve(request, list(self._children.values()))
                case ToChildren(job, indices, request):
                    found = (self._children.get((job, index)) for index in indices)
                    self._serve(request, [child for child in found if child])

    def _serve(self, request: Message, children: list[Child]) -> None:
        match request:
            case DumpStacks():
                self._dump(children)
            case Poll():
                for child in children:
                    job, index = child.start.job, child.start.index
                    self._controller.send(FromChild(job, index, Alive(), child.journal.take()))
            case Signal(number):
                for child in children:
                    processes.send_signal(child.pid, number)
            case ListWrites():
                for child in children:
                    self._pass_on(child, Writes(processes.open_for_writing(child.pid)))
            case KeepDescendants():
                self._spares = True
            case Kill():
                for child in children:
                    processes.kill_group(child.pid)
            case _:
                for child in children:
                    with suppress(OSError):  # It has died, and that is reported when it is reaped.
                        child.channel.send(request)

    def _start(self, start: Start) -> None:
        folder = Path(self._scratch, start.job)
        try:
            folder.mkdir(exist_ok=True)
            ours, theirs = socket.socketpair()
            stdout, stderr = os.pipe(), os.pipe()
            journal, stacks = SharedFile(self._scratch), SharedFile(self._scratch)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # About a BLAS's idle threads.
                pid = os.fork()
        except OSError as error:
            self._controller.send(
                FromChild(start.job, start.index, Exited(f"could not be forked: {error}"))
            )
            return
        if pid == 0:
            for other in self._children.values():
                other.close()
            for end in (ours, self._controller, *self._wakeup):
                end.close()
            os.close(stdout[0])
            os.close(stderr[0])
            kept = [stdout[1], stderr[1], theirs.detach(), journal.descriptor, stacks.descriptor]
            become(start, kept, str(folder))
        theirs.close()
        os.close(stdout[1])
        os.close(stderr[1])
        outputs = {"stdout": Output(stdout[0]), "stderr": Output(stderr[0])}
        child = Child(start, pid, Channel(ours), outputs, journal, stacks, folder)
        self._children[start.job, start.index] = child
        self._watch(child.channel, partial(self._relay, child))
        for stream, output in outputs.items():
            self._watch(output.descriptor, partial(self._drain, child, stream))

    def _relay(self, child: Child) -> None:
        try:
            child.channel.fill()
        except EOFError:
            self._unwatch(child.channel)
        while child.channel.inbox:
            self._pass_on(child, message := child.channel.inbox.popleft())
            if isinstance(message, Report):
                child.journal.trim()

    def _pass_on(self, child: Child, message: Message) -> None:
        self._controller.send(self._with_writings(child, message))

    def _drain(self, child: Child, stream: str) -> None:
        output = child.outputs[stream]
        data = output.read()
        if data is None:
            self._unwatch(output.descriptor)
        elif data and child.start.streams:
            text = data.decode(errors="surrogateescape")
            self._controller.send(
                FromChild(child.start.job, child.start.index, Printed(stream, text))
            )
        else:
            output.keep(data)

    def _with_writings(self, child: Child, message: Message) -> FromChild:
        printed = {}
        for stream, output in child.outputs.items():
            if output.is_readable():
                self._drain(child, stream)
            if text := output.take():
                printed[stream] = text
        return FromChild(child.start.job, child.start.index, message, child.journal.take(), printed)

    def _dump(self, children: list[Child]) -> None:
        """Have each child write its stacks. A stopped one does so as it is continued."""
        stopped = {child.pid for child in children if processes.is_stopped(child.pid)}
        before = [child.stacks.size() for child in children]
        for child in children:
            os.kill(child.pid, STACK_SIGNAL)
            os.kill(child.pid, signal.SIGCONT)
        deadline, sizes = time.monotonic() + 0.5, before
        while time.monotonic() < deadline:
            time.sleep(0.02)
            earlier, sizes = sizes, [child.stacks.size() for child in children]
            if sizes == earlier and all(map(int.__gt__, sizes, before)):
                break
        for child in children:
            if child.pid in stopped:
                os.kill(child.pid, signal.SIGSTOP)
            self._pass_on(child, Stacks(child.stacks.take(), child.pid in stopped))

    def _reap(self) -> None:
        self._wakeup[0].recv(4096)
        for child in list(self._children.values()):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                self._clean_up_after(child, os.waitstatus_to_exitcode(status))

    def _clean_up_after(self, child: Child, code: int) -> None:
        del self._children[child.start.job, child.start.index]
        if not self._spares:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # While it has members, its id is ours.
            processes.kill_adopted(spare={other.pid for other in self._children.values()})
        child.channel.connection.setblocking(False)
        self._relay(child)
        exited = self._with_writings(
            child, Exited(processes.describe_exit(code), child.stacks.take(), code)
        )
        self._unwatch(child.channel)
        for output in child.outputs.values():
            self._unwatch(output.descriptor)
        child.close()
        if all(other.folder != child.folder for other in self._children.values()):
            shutil.rmtree(child.folder, ignore_errors=True)
        self._controller.send(exited)
