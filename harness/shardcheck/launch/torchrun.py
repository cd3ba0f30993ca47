"""Under torchrun, every launched pytest lends its template to the first, which runs the tests.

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

from shardcheck.launch.host import Host, surroundings
from shardcheck.launch.pools import Placement
from shardcheck.protocol import Channel, Message


class LaunchError(Exception):
    pass


@dataclass(frozen=True)
class Launch:
    """What torchrun told this process."""

    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int

    @classmethod
    def detect(cls) -> "Launch | None":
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

    def store(self, patience: float) -> Any:
        import torch.distributed as dist

        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        timeout = timedelta(seconds=patience)
        store = dist.TCPStore(
            self.address, self.port, None, serves, timeout, wait_for_workers=False
        )
        return dist.PrefixStore(self.prefix, store)


class RemoteHost(Host):
    def __init__(self, channel: Channel, hello: Message) -> None:
        super().__init__(channel, f"{hello['machine']} (rank {hello['rank']})")
        self.hello = hello
        self.ready = True

    def surroundings(self) -> dict[str, Any]:
        return {}  # Its follower fills in its own, so no environment crosses the network.


class Leader:
    """Rank 0's pytest: waits for the others to call in."""

    def __init__(self, launch: Launch, host: Host, patience: float) -> None:
        self._store = launch.store(patience)
        family, address = _own_address(launch)
        token = secrets.token_hex(16)
        remotes: dict[int, RemoteHost] = {}
        deadline = time.monotonic() + patience
        with socket.create_server((address, 0), family=family) as listener:
            self._store.set("leader", f"{address} {listener.getsockname()[1]} {token}")
            while len(remotes) < launch.size - 1:
                if not select.select([listener], [], [], max(deadline - time.monotonic(), 0))[0]:
                    absent = sorted(set(range(1, launch.size)) - remotes.keys())
                    raise LaunchError(
                        f"torchrun's workers {absent} did not call in within {patience:g} s. "
                        "Every node must run the same command on the same tests."
                    )
                if remote := _greet(listener.accept()[0], token):
                    remotes[remote.hello["rank"]] = remote
        self._remotes = [remotes[rank] for rank in sorted(remotes)]
        local = [(launch.local_rank, launch.local_size), *(r.hello["local"] for r in self._remotes)]
        store = [launch.address, launch.port, launch.prefix]
        self.placement = Placement([host, *self._remotes], local, store, address)

    def dismiss(self, status: int) -> None:
        for remote in self._remotes:
            remote.send("finished", status=status)
            remote.close()


def follow(launch: Launch, host: Host, patience: float) -> int:
    """Pass messages between the leader and our template. Returns the run's exit status."""
    try:
        address, port, token = launch.store(patience).get("leader").decode().split()
        leader = Channel(_watched(socket.create_connection((address, int(port)), patience)))
    except (OSError, RuntimeError) as error:
        raise LaunchError(f"rank {launch.rank} could not reach rank 0's pytest: {error}") from None
    local = [launch.local_rank, launch.local_size]
    leader.send("hello", token=token, rank=launch.rank, local=local, machine=socket.gethostname())
    with suppress(EOFError, OSError):
        while True:
            for source in select.select([leader, host.channel], [], [])[0]:
                source.fill()
                while source.inbox:
                    message = source.inbox.popleft()
                    if message["kind"] == "finished":
                        return int(message["status"])
                    if message["kind"] == "start":
                        message |= surroundings()
                    (host.channel if source is leader else leader).send(message["kind"], **message)
    raise LaunchError(f"rank {launch.rank} lost rank 0's pytest or its own template")


def _own_address(launch: Launch) -> tuple[socket.AddressFamily, str]:
    """The address by which this machine reaches the store. Connecting UDP sends nothing."""
    family, *_, target = socket.getaddrinfo(launch.address, launch.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return family, probe.getsockname()[0]


def _greet(connection: socket.socket, token: str) -> RemoteHost | None:
    connection.settimeout(5)
    channel = Channel(connection)
    with suppress(EOFError, ValueError, TypeError, KeyError):
        hello = channel.receive()
        if secrets.compare_digest(hello["token"], token):
            _watched(connection)
            return RemoteHost(channel, hello)
    channel.close()
    return None


def _watched(connection: socket.socket) -> socket.socket:
    """Have the system notice a machine that vanished."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 5), ("TCP_KEEPINTVL", 5), ("TCP_USER_TIMEOUT", 30_000)):
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection
