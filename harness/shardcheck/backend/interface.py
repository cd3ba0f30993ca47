"""What the harness and the suites ask of a device."""

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from shardcheck.protocol.capabilities import CAPABILITIES, SHARED, SHARING, UNCOMMON
from shardcheck.protocol.wording import unknown

if TYPE_CHECKING:
    import numpy
    import torch


class Unavailable(Exception):
    """This machine cannot run the backend. The message says what is missing and how to fix it."""


@dataclass(frozen=True)
class Operation:
    """A kernel or collective, and what was ordered before it."""

    name: str
    stream: int
    clock: Mapping[int, int]
    """For every stream, the number of its last operation that has run once this one has."""

    def precedes(self, other: "Operation") -> bool:
        return other.clock[self.stream] >= self.clock[self.stream]

    def can_overlap(self, other: "Operation") -> bool:
        return not self.precedes(other) and not other.precedes(self)


class DryDevice(Protocol):
    """A device whose large tensors have no memory behind them. The host's then have none either."""

    def values(self, tensor: "torch.Tensor") -> str:
        """`computed`, `none`, or `assumed` for a small tensor that was made from one with none."""

    def assume_values(self, tensor: "torch.Tensor") -> None: ...
    def drop_values(self, tensor: "torch.Tensor") -> None:
        """Drops a tensor's values, as if an operator that writes to it had been skipped."""

    def free_on_host(self, tensor: "torch.Tensor") -> None:
        """Give back its memory, if it is large."""

    def defer(self, finish: Callable[[], None], outputs: list["torch.Tensor"]) -> Any:
        """A boxed `Work` that calls `finish` when it is first waited for."""

    def flops(self) -> int: ...
    def now(self) -> int:
        """The number of allocations and releases so far, which is the time in `allocations`."""

    def allocation_of(self, tensor: "torch.Tensor") -> int:
        """Returns the row of a tensor's memory in `allocations`, or -1."""

    def allocations(self) -> "numpy.ndarray":
        """Returns a row for each allocation, and one with no size for each `empty_cache`.

        A row has `size`, `place`, `stream`, `line` and `purpose`, and the times `allocated`,
        `released` and `reusable`.
        """

    def unlogged(self) -> AbstractContextManager[None]:
        """What this thread allocates in the block gets no row."""

    def hand_over(self, logged: "torch.Tensor", unlogged: "torch.Tensor") -> None:
        """Gives the first tensor's row in the log of allocations to the second tensor."""


class Backend(ABC):
    """A device type and the library that runs its collectives.

    An instance lives in a rank or in a throwaway probe, never in the pytest process.
    """

    device_type: str
    collectives: str
    imports: Sequence[str] = ()
    """The vendor's modules, imported in this order after torch."""
    environment: Mapping[str, str] = {}
    """Set before those imports."""
    visible_devices: str | None = None
    """The variable that limits a process to some of the devices."""
    lacks: Mapping[str, str] = {}
    """Capabilities that it does not have, each with the reason."""
    offers: Sequence[str] = ()
    """The uncommon capabilities that it has."""
    compiler = "inductor"
    expectations: Path | None = None
    owns_one_device = False
    """Whether a process sees only its own card, at index 0."""
    simulated = False
    """A simulated backend runs only when it is named."""
    runs_on_host = False
    """Whether it must not see the machine's cards, to which torch would turn by itself."""
    hint = ""
    """How to make it available, shown when it is not."""

    def __init__(self, name: str) -> None:
        self.name = name
        library = name.partition(":")[2]
        self._is_shared = library == SHARED
        library = "" if self._is_shared else library
        self._borrows_gloo = library == "gloo" and self.collectives != "gloo"
        self.collectives = library or self.collectives

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"<backend {self.name}>"

    def load(self) -> None:
        """Start the vendor's software. The rank's variables are already set."""
        os.environ.update(self.environment)
        if self.runs_on_host:
            os.environ.update(_NO_CARDS)
            # CUDA counts its cards once, so a script that sets the variable later still has none.
            importlib.import_module("torch").cuda.is_available()
        if self._is_shared and not self.can_share():
            raise Unavailable(f"ranks cannot share a device over {self.collectives} here")
        if self._is_shared:
            self.share()
        for module in self.imports:
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                if not f"{module}.".startswith(f"{error.name}."):
                    raise
                raise Unavailable(f"{module} is not installed") from None

    @abstractmethod
    def require(self) -> None:
        """Raises `Unavailable` if this machine cannot run the backend.

        It is called after `load`.
        """

    @abstractmethod
    def device_count(self) -> int | None:
        """How many devices are visible, or None if every rank can have its own."""

    @abstractmethod
    def device_name(self) -> str: ...

    def device_memory(self) -> int | None:
        """The bytes of one device, or None if it uses the host's or does not say."""
        return None

    def shares_devices(self) -> bool:
        """Whether several ranks can use one device."""
        return self._borrows_gloo or self._is_shared

    def can_share(self) -> bool:
        """Whether it also runs as `NAME:shared`, where its library lets ranks share a device."""
        return False

    def share(self) -> None:  # noqa: B027
        """Make the library accept that. Each process calls it once, before the vendor's imports."""

    def sizes(self) -> Sequence[int] | None:
        """How many devices of one machine can form a group, if not any number can.

        A group of `n` then gets neighbouring devices, from a multiple of `n`.
        """
        return None

    def select(self, devices: Sequence[int], local_rank: int) -> int:
        """Limits this process to the pool's devices, before `load`. Returns the index to `bind`."""
        position = local_rank % len(devices)
        if self.visible_devices is None or list(devices) == list(range(len(devices))):
            return devices[position]
        visible = self.visible()
        chosen = [visible[device] if visible else str(device) for device in devices]
        os.environ[self.visible_devices] = ",".join(chosen)
        return position

    def visible(self) -> list[str]:
        """The entries of the visible-devices variable."""
        listed = os.environ.get(self.visible_devices or "", "")
        return [entry.strip() for entry in listed.split(",") if entry.strip()]

    @abstractmethod
    def bind(self, index: int) -> "torch.device":
        """Make a device this rank's own, and return it."""

    def unbound(self, index: int) -> "torch.device":
        """Returns this rank's device without making it current.

        The user's code must be the first to start CUDA.
        """
        if self.device_type == "cuda":
            return importlib.import_module("torch").device("cuda", index)
        return self.bind(index)

    def group_backend(self) -> str:
        """The `backend` argument of `init_process_group`."""
        if self.collectives == "gloo" and self.device_type != "cpu":
            return f"cpu:gloo,{self.device_type}:gloo"  # Plain gloo makes a group for every mesh.
        return self.collectives

    def has_streams_for_collectives(self) -> bool:
        """Whether they are queued on streams, as NCCL's are. gloo runs them on its own threads."""
        return self.device_type != "cpu" and (self.collectives != "gloo" or self.simulated)

    def group_options(self) -> dict[str, Any]:
        """More arguments of `init_process_group`, such as `pg_options`."""
        return {}

    def missing(self) -> dict[str, str]:
        """Every capability that it lacks on this machine, with the reason."""
        for name in (*self.lacks, *self.offers):
            if name not in CAPABILITIES:
                raise ValueError(
                    f"{type(self).__name__}: {unknown('capability', name, CAPABILITIES)}"
                )
        missing = dict.fromkeys(sorted(UNCOMMON - {*self.offers}), "the backend does not offer it")
        missing.update(self.lacks)
        if self.collectives == "gloo" and _torch_release() < (2, 9):
            missing["reduce_avg"] = (
                "before torch 2.9, gloo's reduce-scatter sums when asked for AVG"
            )
        if self._borrows_gloo:
            for name in _NOT_IN_GLOO:
                missing[name] = "gloo does not have it for device tensors"
        if self._is_shared:
            missing["symmetric_memory"] = SHARING
        return missing

    def has(self, capability: str) -> bool:
        if capability not in CAPABILITIES:
            raise ValueError(unknown("capability", capability, CAPABILITIES))
        return capability not in self.missing()

    def versions(self) -> dict[str, str]:
        """The vendor's software, for the header and the results."""
        return {}

    @abstractmethod
    def seed(self, seed: int) -> None:
        """Seed the device's generator."""

    @abstractmethod
    def synchronize(self) -> None: ...

    def finish_phase(self) -> None:
        """Raise what went wrong asynchronously, so that it fails the test that caused it."""
        self.synchronize()
        self.raise_faults()

    def raise_faults(self) -> None:  # noqa: B027
        """Raise what is known to have gone wrong so far, without waiting for the device."""

    def is_as_on_cuda(self, error: BaseException) -> bool:
        """Whether a simulated device raised this error on purpose, because CUDA or NCCL does."""
        return False

    @abstractmethod
    def stream(self) -> Any:
        """A new stream."""

    @abstractmethod
    def current_stream(self) -> Any: ...

    @abstractmethod
    def use_stream(self, stream: Any) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def event(self) -> Any:
        """A new event."""

    def memory_allocated(self) -> int:
        raise NotImplementedError(self._needs("memory_stats"))

    def peak_memory(self) -> int:
        raise NotImplementedError(self._needs("memory_stats"))

    def reset_peak_memory(self) -> None:
        raise NotImplementedError(self._needs("memory_stats"))

    def capture(self, stream: Any) -> AbstractContextManager[Callable[[], None]]:
        """Capture the block's work on `stream` as a graph. Gives the function that replays it."""
        raise NotImplementedError(self._needs("graphs"))

    def timeline(self) -> AbstractContextManager[list[Operation]]:
        """Record the device's operations inside the block. The list is filled when it ends."""
        raise NotImplementedError(self._needs("stream_order"))

    def start_dry_run(
        self,
        number_line: Callable[[], int],
        on_read: Callable[[], None],
        on_bound: Callable[[str], None],
    ) -> DryDevice:
        """Turns the device into that of a dry run, for the life of the process.

        `number_line` is asked at each large allocation. The others

        are told of each read of an assumed value, and of each operator whose result gets the
        largest shape that it can have.
        """
        raise NotImplementedError(f"{self.name} has no dry run")

    def _needs(self, capability: str) -> str:
        return f"{self.name} lacks {capability}; mark the test world(needs={capability!r})"


def _torch_release() -> tuple[int, ...]:
    return tuple(map(int, importlib.import_module("torch").__version__.split(".")[:2]))


_NO_CARDS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "ONEAPI_DEVICE_SELECTOR": "*:cpu",
}
_NOT_IN_GLOO = (
    "reduce_premul_sum",
    "send_recv",
    "coalesced_gather",
    "graphs",
    "group_allocator",
    "symmetric_memory",
)
