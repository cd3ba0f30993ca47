"""Under torchrun, each launched process lends its fork server to the first, which leads the run.

torchrun ends all its workers when one dies, so the ranks are children that can be replaced.
"""

import os
import secrets
import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from shardcheck.launch.fork_server import ForkServer
from shardcheck.launch.pools import Placement
from shardcheck.protocol.channel import Channel
from shardcheck.protocol.messages import Finished, Hello, Start, StoreAddress


class TorchrunError(Exception):
    """The launched processes could not meet, or lost each other."""


@dataclass(frozen=True)
class Torchrun:
    """What torchrun told this process."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int

    @classmethod
    def detect(cls) -> "Torchrun | None":
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        if not {"TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", *names} <= os.environ.keys():
            return None
        rank, size, local_rank, local_size = (int(os.environ[name]) for name in names)
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if local_size == size:
            address = "127.0.0.1"
        return cls(rank, size, local_rank, local_size, address, port)

    @property
    def prefix(self) -> str:
        return f"shardcheck/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"

    def store(self, timeout: float) -> Any:
        import torch.distributed as dist

        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = dist.TCPStore(
            self.address,
            self.port,
            None,
            serves,
            timedelta(seconds=timeout),
            wait_for_workers=False,
        )
        return dist.PrefixStore(self.prefix, store)


class RemoteForkServer(ForkServer):
    """A follower's fork server, reached through that follower."""

    def __init__(self, channel: Channel, hello: Hello) -> None:
        super().__init__(channel, f"{hello.machine} (rank {hello.rank})")
        self.hello = hello
        self.ready = True
        # Its follower fills in its own, so no environment crosses the network.
        self.inheritance = lambda start: None


class Leader:
    """The first of torchrun's workers. It waits for the others to call in."""

    def __init__(self, torchrun: Torchrun, server: ForkServer, timeout: float) -> None:
        self._store = torchrun.store(timeout)
        family, address = _own_address(torchrun)
        token = secrets.token_hex(16)
        remotes: dict[int, RemoteForkServer] = {}
        deadline = time.monotonic() + timeout
        with socket.create_server((address, 0), family=family) as listener:
            self._store.set("leader", f"{address} {listener.getsockname()[1]} {token}")
            while len(remotes) < torchrun.size - 1:
                if not select.select([listener], [], [], max(deadline - time.monotonic(), 0))[0]:
                    absent = sorted(set(range(1, torchrun.size)) - remotes.keys())
                    raise TorchrunError(
                        f"torchrun's workers {absent} did not call in within {timeout:g} s. "
                        "Every node must run the same command on the same tests."
                    )
                if remote := _greet(listener.accept()[0], token):
                    remotes[remote.hello.rank] = remote
        self._remotes = [remotes[rank] for rank in sorted(remotes)]
        local = [(torchrun.local_rank, torchrun.local_size)]
        local += [(remote.hello.local_rank, remote.hello.local_size) for remote in self._remotes]
        store = StoreAddress(torchrun.address, torchrun.port, torchrun.prefix)
        self.placement = Placement([server, *self._remotes], local, store, address)

    def dismiss(self, status: int, text: str = "") -> None:
        for remote in self._remotes:
            remote.send(Finished(status, text))
            remote.close()


def follow(torchrun: Torchrun, server: ForkServer, timeout: float) -> int:
    """Pass messages between the leader and our fork server. Returns the run's exit status."""
    try:
        address, port, token = torchrun.store(timeout).get("leader").decode().split()
        leader = Channel(_with_keepalive(socket.create_connection((address, int(port)), timeout)))
    except (OSError, RuntimeError) as error:
        raise TorchrunError(f"rank {torchrun.rank} could not reach rank 0: {error}") from None
    place = torchrun.rank, torchrun.local_rank, torchrun.local_size
    leader.send(Hello(token, socket.gethostname(), *place))
    with suppress(EOFError, OSError):
        while True:
            for source in select.select([leader, server.channel], [], [])[0]:
                source.fill()
                while source.inbox:
                    message = source.inbox.popleft()
                    if isinstance(message, Finished):
                        print(message.text, end="", flush=True)
                        return message.status
                    if isinstance(message, Start):
                        message.inheritance = server.inheritance(message)
                    (server.channel if source is leader else leader).send(message)
    raise TorchrunError(f"rank {torchrun.rank} lost rank 0 or its own fork server")


def _own_address(torchrun: Torchrun) -> tuple[socket.AddressFamily, str]:
    """The address by which this machine reaches the store. Connecting UDP sends nothing."""
    family, *_, target = socket.getaddrinfo(
        torchrun.address, torchrun.port, type=socket.SOCK_DGRAM
    )[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return family, probe.getsockname()[0]


def _greet(connection: socket.socket, token: str) -> RemoteForkServer | None:
    connection.settimeout(5)
    channel = Channel(connection)
    with suppress(EOFError, ValueError, TypeError, KeyError):
        hello = channel.expect(Hello)
        if secrets.compare_digest(hello.token, token):
            _with_keepalive(connection)
            return RemoteForkServer(channel, hello)
    channel.close()
    return None


def _with_keepalive(connection: socket.socket) -> socket.socket:
    """Have the system notice a machine that vanished."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 5), ("TCP_USER_TIMEOUT", 30_000)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
