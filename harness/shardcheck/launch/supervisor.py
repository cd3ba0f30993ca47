"""The template's loop: start children, pass on their messages, watch them, and reap them.

It has one thread and decides nothing, so it can always fork and always answer.
"""

import fcntl
import os
import selectors
import shutil
import signal
import socket
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardcheck.launch import processes
from shardcheck.launch.child import become
from shardcheck.launch.output import Output
from shardcheck.protocol import STACK_SIGNAL, Channel, Message, encode


class Tail:
    """A nameless file that a child appends to."""

    def __init__(self, folder: str) -> None:
        if hasattr(os, "memfd_create"):  # A disk's bookkeeping would slow every collective.
            self.descriptor = os.memfd_create("shardcheck")
        else:
            self.descriptor, path = tempfile.mkstemp(dir=folder)
            os.unlink(path)
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._offset = 0

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def take(self) -> str:
        """The whole lines written since the last call."""
        if not (unread := self.size() - self._offset):
            return ""
        data = os.pread(self.descriptor, unread, self._offset)
        lines = data[: data.rfind(b"\n") + 1]
        self._offset += len(lines)
        return lines.decode(errors="replace")

    def trim(self) -> None:
        """Give the space back. Only while the child is not writing."""
        if 1 << 20 < self._offset == self.size():
            os.ftruncate(self.descriptor, 0)
            self._offset = 0


@dataclass
class Child:
    name: str
    pid: int
    channel: Channel
    outputs: dict[str, Output]
    journal: Tail
    stacks: Tail
    folder: Path
    streams: bool
    """Whether output is passed on as it comes, as under `-s`."""
    owes_report: bool = True

    def descriptors(self) -> list[int]:
        files: list[Tail | Output] = [self.journal, self.stacks, *self.outputs.values()]
        return [file.descriptor for file in files]

    def close(self) -> None:
        self.channel.close()
        for descriptor in self.descriptors():
            os.close(descriptor)


class Supervisor:
    def __init__(self, channel: Channel, scratch: str, parent: int) -> None:
        self._pytest = channel
        self._scratch = scratch
        self._parent = parent
        self._children: dict[str, Child] = {}
        self._selector = selectors.PollSelector()
        self._wakeup = socket.socketpair()

    def serve(self) -> None:
        """Until pytest closes its end or dies."""
        processes.adopt_orphans()
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._pytest.connection.shutdown(socket.SHUT_RD))
        self._watch(self._wakeup[0], self._reap)
        self._watch(self._pytest, self._obey)
        try:
            with suppress(EOFError, ConnectionError):
                self._pytest.send("ready")
                # A fork of pytest can hold its end open, so the parent is watched too.
                while os.getppid() == self._parent:
                    if not (events := self._selector.select(timeout=1)):
                        self._pytest.flush()
                    for key, _ in events:
                        if self._selector.get_map().get(key.fd) is key:
                            key.data()
        finally:
            for child in self._children.values():
                processes.kill_group(child.pid)
            for child in self._children.values():
                os.waitpid(child.pid, 0)
            processes.kill_adopted(spare=set())

    def _watch(self, source: Any, handler: Callable[[], object]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handler)

    def _unwatch(self, source: Any) -> None:
        with suppress(KeyError):
            self._selector.unregister(source)

    def _obey(self) -> None:
        self._pytest.fill()
        while self._pytest.inbox:
            order = self._pytest.inbox.popleft()
            children = [self._children[n] for n in order.get("children", ()) if n in self._children]
            match order["kind"]:
                case "start":
                    self._start(order)
                case "tell":
                    line = encode(order["message"])
                    for child in children:
                        child.owes_report = True
                        with suppress(OSError):  # It has died, and that is reported when reaped.
                            child.channel.connection.sendall(line)
                case "inspect":
                    for child in children:
                        self._pytest.send("status", child=child.name, journal=child.journal.take())
                case "dump":
                    self._dump(children)
                case "kill":
                    for child in children:
                        processes.kill_group(child.pid)

    def _start(self, order: Message) -> None:
        folder = Path(self._scratch, order["pool"])
        try:
            folder.mkdir(exist_ok=True)
            ours, theirs = socket.socketpair()
            stdout, stderr = os.pipe(), os.pipe()
            journal, stacks = Tail(self._scratch), Tail(self._scratch)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # About a BLAS's idle threads.
                pid = os.fork()
        except OSError as error:
            self._pytest.send("exit", child=order["child"], how=f"could not be forked: {error}")
            return
        if pid == 0:
            for other in self._children.values():
                other.close()
            for end in (ours, self._pytest, *self._wakeup):
                end.close()
            os.close(stdout[0])
            os.close(stderr[0])
            kept = [stdout[1], stderr[1], theirs.detach(), journal.descriptor, stacks.descriptor]
            become(order, kept, str(folder))
        theirs.close()
        os.close(stdout[1])
        os.close(stderr[1])
        outputs = {"stdout": Output(stdout[0]), "stderr": Output(stderr[0])}
        name, streams = order["child"], order["streams"]
        child = Child(name, pid, Channel(ours), outputs, journal, stacks, folder, streams)
        self._children[name] = child
        self._watch(child.channel, partial(self._relay, child))
        for stream, output in outputs.items():
            self._watch(output.descriptor, partial(self._drain, child, stream))

    def _relay(self, child: Child) -> None:
        try:
            child.channel.fill()
        except EOFError:
            self._unwatch(child.channel)
        while child.channel.inbox:
            message = child.channel.inbox.popleft()
            message |= self._evidence(child)
            if message["kind"] == "report":
                self._pass_on_report(child, message)
            else:
                self._pytest.send(message["kind"], **message)

    def _pass_on_report(self, child: Child, message: Message) -> None:
        """A pass can wait for the pool's other reports, or for pytest's next inspection."""
        child.owes_report = False
        child.journal.trim()
        more = any(c.owes_report and c.folder == child.folder for c in self._children.values())
        waits = more and message["report"]["outcome"] == "passed"
        (self._pytest.hold if waits else self._pytest.send)("report", **message)

    def _drain(self, child: Child, stream: str) -> None:
        output = child.outputs[stream]
        data = output.read()
        if data is None:
            self._unwatch(output.descriptor)
        elif data and child.streams:
            text = data.decode(errors="surrogateescape")
            self._pytest.send("printed", child=child.name, stream=stream, text=text)
        else:
            output.keep(data)

    def _evidence(self, child: Child) -> Message:
        printed = {}
        for stream, output in child.outputs.items():
            if output.is_readable():
                self._drain(child, stream)
            if text := output.take():
                printed[stream] = text
        return {"child": child.name, "journal": child.journal.take(), "output": printed}

    def _dump(self, children: list[Child]) -> None:
        """Have each child write its stacks. A stopped one does so as it is continued."""
        stopped = {child.name for child in children if _is_stopped(child.pid)}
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
            if child.name in stopped:
                os.kill(child.pid, signal.SIGSTOP)
            stack = child.stacks.take()
            evidence = self._evidence(child)
            self._pytest.send("stack", stack=stack, stopped=child.name in stopped, **evidence)

    def _reap(self) -> None:
        self._wakeup[0].recv(4096)
        for child in list(self._children.values()):
            pid, status = os.waitpid(child.pid, os.WNOHANG)
            if pid:
                self._bury(child, os.waitstatus_to_exitcode(status))

    def _bury(self, child: Child, code: int) -> None:
        del self._children[child.name]
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # While the group has members, its id is ours.
        processes.kill_adopted(spare={other.pid for other in self._children.values()})
        child.channel.connection.setblocking(False)
        self._relay(child)
        how, stack = processes.describe_exit(code), child.stacks.take()
        evidence = self._evidence(child)
        self._unwatch(child.channel)
        for output in child.outputs.values():
            self._unwatch(output.descriptor)
        child.close()
        if all(other.folder != child.folder for other in self._children.values()):
            shutil.rmtree(child.folder, ignore_errors=True)
        self._pytest.send("exit", how=how, stack=stack, **evidence)


def _is_stopped(pid: int) -> bool:
    if not hasattr(os, "waitid"):  # macOS, before Python 3.13.
        return False
    with suppress(ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
    return False
