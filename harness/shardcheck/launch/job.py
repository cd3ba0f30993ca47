"""Processes started together on one or more fork servers, and the messages that they send."""

import itertools
import os
import select
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from shardcheck.launch.fork_server import ForkServer
from shardcheck.protocol.messages import Exited, FromChild, Kill, Message, Start, ToChildren

_numbers = itertools.count()


class Job:
    """Process `i` runs `module.main(endpoints, *arguments[i])` on `servers[i]`, if it has any."""

    def __init__(
        self,
        servers: Sequence[ForkServer],
        module: str,
        arguments: Sequence[list[Any] | None],
        streams: bool = False,
        spawn: bool = False,
    ) -> None:
        self.name = f"job{next(_numbers)}"
        self.servers = servers
        self.alive = {index for index, own in enumerate(arguments) if own is not None}
        self._inbox: deque[FromChild] = deque()
        # Forking a process that has loaded macOS's system frameworks is not safe.
        spawn |= sys.platform == "darwin" or os.environ.get("SHARDCHECK_SPAWN") == "1"
        for index in sorted(self.alive):
            server, own = servers[index], arguments[index] or []
            server.inboxes[self.name] = self._inbox
            start = Start(self.name, index, module, own, None, spawn, streams)
            start.inheritance = server.inheritance(start)
            server.send(start)

    def send(self, request: Message, indices: Iterable[int] | None = None) -> None:
        """Sends a request to those of these processes that are alive, or by default to all."""
        by_server: dict[ForkServer, list[int]] = {}
        for index in sorted(self.alive if indices is None else self.alive.intersection(indices)):
            by_server.setdefault(self.servers[index], []).append(index)
        for server, own in by_server.items():
            server.send(ToChildren(self.name, own, request))

    def receive(self, timeout: float) -> FromChild | None:
        """The next message of any process, or None if there is none in time."""
        deadline = time.monotonic() + timeout
        while not self._inbox:
            for index in self.alive:
                if lost := self.servers[index].lost:
                    self._inbox.append(FromChild(self.name, index, Exited(f"was lost: {lost}")))
                    break
            else:
                if not self._listen(deadline - time.monotonic()):
                    return None
        received = self._inbox.popleft()
        if isinstance(received.message, Exited):
            self.alive.discard(received.index)
        return received

    def give_up_on_silent_servers(self, since: float, timeout: float) -> None:
        """Takes a fork server for lost if it has not answered for too long.

        A machine can vanish without a word.
        """
        for server in {self.servers[index] for index in self.alive}:
            if server.ready and time.monotonic() - max(since, server.last_heard) > timeout:
                server.lost = f"{server.name} did not answer for {timeout:g} s"

    def kill(self, indices: Iterable[int] | None = None) -> None:
        """Kill these processes, by default all, and wait until they are gone."""
        killed = set(self.alive if indices is None else indices)
        self.send(Kill(), killed)
        deadline = time.monotonic() + 10
        while killed & self.alive and self.receive(deadline - time.monotonic()):
            pass
        self.alive -= killed
        for server in () if self.alive else self.servers:
            server.inboxes.pop(self.name, None)

    def _listen(self, timeout: float) -> bool:
        servers = {server.channel.fileno(): server for server in {*self.servers} if not server.lost}
        poll = select.poll()
        for descriptor in servers:
            poll.register(descriptor, select.POLLIN)
        readable = poll.poll(max(timeout, 0) * 1000)
        for descriptor, _ in readable:
            servers[descriptor].read()
        return bool(readable)
