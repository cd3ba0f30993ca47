"""Which pools are warm, which devices they hold, and when they end."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shardcheck.backend.registry import BackendInfo
from shardcheck.launch.crew import Crew
from shardcheck.launch.host import Host
from shardcheck.launch.leases import Lease
from shardcheck.launch.pool import Console, Pool
from shardcheck.protocol import Message, Seat
from shardcheck.spec import WorldId
from shardcheck.verdict.judge import Verdict, judge

MOST_WARM = 3


@dataclass
class Placement:
    """Where each rank of a pool runs."""

    hosts: list[Host]
    local: list[tuple[int, int]]
    """Each rank's index among the ranks of its machine, and their number."""
    store: list[Any] | None = None
    address: str = "127.0.0.1"

    @classmethod
    def on(cls, host: Host, size: int) -> "Placement":
        return cls([host] * size, [(rank, size) for rank in range(size)])


class CannotStart(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


class Pools:
    def __init__(
        self,
        place: Callable[[int], Placement],
        session: Callable[[], Message],
        console: Console,
        streams: bool,
        leases: Path | None,
    ) -> None:
        self._place, self._session, self._console = place, session, console
        self._streams, self._leases = streams, leases
        self._warm: dict[WorldId, Pool] = {}
        self._device_types: dict[WorldId, str] = {}
        self._started = 0

    def warm(self, world: WorldId) -> Pool | None:
        pool = self._warm.get(world)
        while pool and pool.crew.receive(0):  # A rank may have died while it was idle.
            pass
        if pool and len(pool.crew.alive) < pool.size:
            self.kill(pool)
            return None
        return pool

    def all(self) -> list[Pool]:
        return list(self._warm.values())

    def start(self, world: WorldId, info: BackendInfo, init_group: bool, timeout: float) -> Pool:
        self._make_room(world, info)
        placement = self._place(world.size)
        most_local = max(size for _, size in placement.local)
        devices = list(range(min(most_local, info.devices or most_local)))
        lease = None
        if self._leases and info.devices:
            lease = Lease(self._leases, info.device_type, len(devices), info.devices)
            devices = lease.devices
        self._started += 1
        store = placement.store and [*placement.store[:2], f"{placement.store[2]}/{self._started}"]
        session = self._session()
        seats = [
            Seat(
                world.backend,
                rank,
                world.size,
                *local,
                devices,
                init_group,
                store,
                placement.address,
            )
            for rank, local in enumerate(placement.local)
        ]
        arguments = [{"seat": asdict(seat), "session": session} for seat in seats]
        crew = Crew(placement.hosts, "shardcheck.rank.main", arguments, self._streams)
        pool = self._warm[world] = Pool(crew, self._console, lease)
        self._device_types[world] = info.device_type
        verdict = judge(pool.step(None, timeout))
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
        """Let the ranks end their sessions, and kill those that do not."""
        deadline = time.monotonic() + 5
        for pool in pools:
            pool.crew.tell(pool.crew.alive, "exit")
        for pool in pools:
            while pool.crew.alive and pool.crew.receive(deadline - time.monotonic()):
                pass
            self.kill(pool)
