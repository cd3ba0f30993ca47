"""Which pools are warm, which devices they hold, and when they end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardcheck.launch.fork_server import ForkServer
from shardcheck.launch.job import Job
from shardcheck.launch.leases import Lease
from shardcheck.launch.pool import Console, Pool
from shardcheck.launch.processes import describe_exit
from shardcheck.protocol.marker import WorldId
from shardcheck.protocol.messages import (
    BackendInfo,
    Exited,
    FromChild,
    RankSpec,
    Shutdown,
    StoreAddress,
)
from shardcheck.verdict import stacks
from shardcheck.verdict.judge import Verdict, judge

MOST_WARM = 3


@dataclass
class Placement:
    """The machine on which each rank of a pool runs."""

    servers: list[ForkServer]
    local: list[tuple[int, int]]
    """Each rank's index among the ranks of its machine, and their number."""
    store: StoreAddress | None = None
    address: str = "127.0.0.1"

    @classmethod
    def on(cls, server: ForkServer, size: int, local_size: int | None = None) -> "Placement":
        local_size = min(local_size or size, size)
        return cls([server] * size, [(rank % local_size, local_size) for rank in range(size)])

    def for_each_local_rank(self) -> "Placement":
        """Returns the placement in which each of these servers stands for a whole machine."""
        places = [
            (s, (at, size))
            for s, (_, size) in zip(self.servers, self.local, strict=True)
            for at in range(size)
        ]
        return replace(
            self, servers=[server for server, _ in places], local=[at for _, at in places]
        )


class CannotStart(Exception):
    """The ranks did not all report that they were ready."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Pools:
    """Starts pools whose ranks run `module.main(endpoints, rank_spec, *arguments)`."""

    def __init__(
        self,
        place: Callable[[int], Placement],
        console: Console,
        streams: bool = False,
        leases: Path | None = None,
    ) -> None:
        """`leases` is a folder shared with the other controllers that want the same devices."""
        self._place, self._console = place, console
        self._streams, self._leases = streams, leases
        self._warm: dict[WorldId, Pool] = {}
        self._device_types: dict[WorldId, str] = {}
        self._started = 0
        self.idle_crashes: list[str] = []
        """The report of each rank that died with no request to serve."""

    def warm(self, world: WorldId) -> Pool | None:
        pool = self._warm.get(world)
        while pool and (received := pool.job.receive(0)):
            self._note_crash(pool, received)
        if pool and len(pool.job.alive) < pool.size:
            self.kill(pool)
            return None
        return pool

    def _note_crash(self, pool: Pool, received: FromChild) -> None:
        if isinstance(exited := received.message, Exited):
            cause = f"rank {received.index} of {pool.size} {exited.how}, after {pool.label}"
            printed = "".join(received.output.values()).splitlines()[-10:]
            self.idle_crashes.append("\n".join([cause, *stacks.render(exited.stack), *printed]))

    def all(self) -> list[Pool]:
        return list(self._warm.values())

    def start(
        self,
        module: str,
        info: BackendInfo,
        size: int,
        timeout: float,
        *arguments: Any,
        init_group: bool = True,
        cards: int = 0,
    ) -> Pool:
        """Starts a pool. It holds a card for each rank, or `cards` if its ranks start processes."""
        world = WorldId(info.name, size)
        self._make_room(world, info)
        placement = self._place(size)
        most_local = max(cards, *(local_size for _, local_size in placement.local))
        devices = list(range(min(most_local, info.devices or most_local)))
        lease = None
        if self._leases and info.devices:
            lease = Lease(
                self._leases, info.device_type, len(devices), info.devices, bool(info.sizes)
            )
            devices = lease.devices
        self._started += 1
        if store := placement.store:
            store = replace(store, prefix=f"{store.prefix}/{self._started}")
        specs = [
            RankSpec(info.name, rank, size, *local, devices, init_group, store, placement.address)
            for rank, local in enumerate(placement.local)
        ]
        job = Job(placement.servers, module, [[s, *arguments] for s in specs], self._streams)
        pool = self._warm[world] = Pool(job, self._console, lease)
        self._device_types[world] = info.device_type
        verdict = judge(pool.run(None, timeout))
        if verdict.outcome != "passed":
            self.kill(pool)
            raise CannotStart(verdict)
        return pool

    def _make_room(self, world: WorldId, info: BackendInfo) -> None:
        """Some cards take one process only, so pools of one device type never overlap."""
        for other, pool in list(self._warm.items()):
            # A worker that waited for devices while it held others could wait for ever.
            overlaps = self._device_types[other] == info.device_type or pool.lease
            if other == world or (info.devices and overlaps) or len(self._warm) >= MOST_WARM:
                self.close(pool)

    def kill(self, pool: Pool) -> None:
        self._warm = {world: other for world, other in self._warm.items() if other is not pool}
        pool.kill()

    def close(self, *pools: Pool) -> None:
        """Let the ranks exit, and kill those that do not."""
        deadline = time.monotonic() + 5
        for pool in pools:
            pool.job.send(Shutdown())
        for pool in pools:
            while pool.job.alive and (received := pool.job.receive(deadline - time.monotonic())):
                if getattr(received.message, "how", None) != describe_exit(0):
                    self._note_crash(pool, received)
            self.kill(pool)
