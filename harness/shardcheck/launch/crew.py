"""Processes started together on one or more hosts, and the messages that come back from them."""

import itertools
import os
import select
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from shardcheck.launch.host import Host
from shardcheck.protocol import Message

_numbers = itertools.count()


class Crew:
    """Member `i` runs `module.main(endpoints, **arguments[i])` on `hosts[i]`."""

    def __init__(
        self,
        hosts: Sequence[Host],
        module: str,
        arguments: Sequence[Message],
        streams: bool = False,
    ) -> None:
        self.name = f"pool{next(_numbers)}"
        self.hosts = hosts
        self.alive = set(range(len(hosts)))
        self._inbox: deque[tuple[int, Message]] = deque()
        self._heard = dict.fromkeys(hosts, time.monotonic())
        # Forking a process that has loaded macOS's system frameworks is not safe.
        spawn = sys.platform == "darwin" or os.environ.get("SHARDCHECK_SPAWN") == "1"
        places = {host: host.surroundings() for host in self._heard}
        for member, host in enumerate(hosts):
            order = {"module": module, "arguments": arguments[member], **places[host]}
            child = f"{self.name}/{member}"
            host.send("start", pool=self.name, child=child, spawn=spawn, streams=streams, **order)
        _crews[self.name] = self

    def order(self, kind: str, members: Iterable[int], **fields: Any) -> None:
        """Have the hosts `tell`, `inspect`, `dump` or `kill` these members."""
        by_host: dict[Host, list[str]] = {}
        for member in sorted(self.alive.intersection(members)):
            by_host.setdefault(self.hosts[member], []).append(f"{self.name}/{member}")
        for host, children in by_host.items():
            host.send(kind, children=children, **fields)

    def tell(self, members: Iterable[int], kind: str, **fields: Any) -> None:
        self.order("tell", members, message={**fields, "kind": kind})

    def receive(self, timeout: float) -> tuple[int, Message] | None:
        """The next member's message, or None if there is none in time."""
        deadline = time.monotonic() + timeout
        while not self._inbox:
            for member in self.alive:
                if lost := self.hosts[member].lost:
                    self._inbox.append((member, {"kind": "exit", "how": f"was lost: {lost}"}))
                    break
            else:
                if not self._listen(deadline - time.monotonic()):
                    return None
        member, message = self._inbox.popleft()
        if message["kind"] == "exit":
            self.alive.discard(member)
        return member, message

    def give_up_on_silent_hosts(self, since: float, patience: float) -> None:
        """For a caller that has kept asking for answers: a machine can vanish without a word."""
        for host in {self.hosts[member] for member in self.alive}:
            if host.ready and time.monotonic() - max(since, self._heard[host]) > patience:
                host.lost = f"{host.name} did not answer for {patience:g} s"

    def kill(self, members: Iterable[int] | None = None) -> None:
        """Kill members, by default all, and wait until they are gone."""
        doomed = set(self.alive if members is None else members)
        self.order("kill", doomed)
        deadline = time.monotonic() + 10
        while doomed & self.alive and self.receive(deadline - time.monotonic()):
            pass
        self.alive -= doomed
        if not self.alive:
            _crews.pop(self.name, None)

    def _listen(self, timeout: float) -> bool:
        hosts = {host.channel.fileno(): host for host in self._heard if not host.lost}
        poll = select.poll()
        for descriptor in hosts:
            poll.register(descriptor, select.POLLIN)
        readable = poll.poll(max(timeout, 0) * 1000)
        for descriptor, _ in readable:
            self._heard[hosts[descriptor]] = time.monotonic()
            _sort_mail(hosts[descriptor])
        return bool(readable)


_crews: dict[str, Crew] = {}
"""One host serves many crews, so whoever reads its channel delivers to all of them."""


def _sort_mail(host: Host) -> None:
    try:
        host.channel.fill()
    except EOFError:
        host.lost = f"the template process on {host.name} ended\n{host.last_words()}".strip()
    while host.channel.inbox:
        message = host.channel.inbox.popleft()
        if message["kind"] == "ready":
            host.ready = True
        elif message["kind"] == "broken":
            host.lost = f"torch could not be imported on {host.name}:\n{message['error']}"
        else:
            pool, _, member = message["child"].partition("/")
            if pool in _crews:
                _crews[pool]._inbox.append((int(member), message))
