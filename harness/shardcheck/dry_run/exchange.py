"""Collectives among the ranks that run. Each of the others is taken to act as one of those.

Small tensors travel through the job's store, so a rank waits for the same partners as in the job.
"""

import os
import pickle
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.backend.interface import DryDevice
from shardcheck.compat import c10d
from shardcheck.dry_run.roles import doubles_of
from shardcheck.dry_run.validation import validate
from shardcheck.protocol.messages import StoreAddress
from shardcheck.world import signatures

_MOST_PER_KEY = 2**22
"""The store refuses 8 MiB."""
_PAIRWISE = {
    **{"MAX": torch.maximum, "MIN": torch.minimum, "PRODUCT": torch.mul},
    **{"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor},
}
_Tensors = list[torch.Tensor]


class Mailbox:
    """The store, with a connection for each thread, since a read blocks its connection."""

    def __init__(self, address: StoreAddress) -> None:
        self._address, self._own = address, threading.local()

    @property
    def _store(self) -> dist.Store:
        if not hasattr(self._own, "store"):
            host, port = self._address.host, self._address.port
            self._own.store = dist.TCPStore(host, port, timeout=timedelta(days=1))
        return self._own.store

    def post(self, key: str, value: Any) -> None:
        data = pickle.dumps(value)
        for number, start in enumerate(range(0, len(data) + 1, _MOST_PER_KEY)):
            self._store.set(f"dry/{key}/{number}", data[start : start + _MOST_PER_KEY])  # type: ignore[arg-type]

    def fetch(self, key: str) -> Any:
        parts: list[bytes] = []
        while not parts or len(parts[-1]) == _MOST_PER_KEY:
            parts.append(self._store.get(f"dry/{key}/{len(parts)}"))
        return pickle.loads(b"".join(parts))


@dataclass
class _SampledGroup:
    """A process group, by its own numbering of ranks."""

    name: str
    rank: int
    members: list[int]
    running: list[int]
    doubles: list[int]
    """For each member, the running one whose values stand for its own."""


class SampledCollectives:
    """Takes the place of gloo's kernels, which `sim` calls too."""

    def __init__(
        self,
        device: DryDevice,
        mailbox: Mailbox,
        running: list[int],
        on_absent_peer: Callable[[str, int, list[int]], None],
    ) -> None:
        self._device, self._mailbox, self._running = device, mailbox, set(running)
        self._on_absent_peer = on_absent_peer
        self._groups: dict[dist.ProcessGroup, _SampledGroup] = {}
        self._counts = Counter[str]()
        self.on_buffers: Callable[[_Tensors], None] = lambda tensors: None
        os.environ["TORCH_GLOO_LAZY_INIT"] = (
            "1"  # Or a new group would wait for all of its members.
        )
        self._library = torch.library.Library("c10d", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That they replace torch's own.
            for name in filter(partial(hasattr, torch.ops.c10d), signatures.OPS):
                self._library.impl(name, torch.compiler.disable(partial(self._kernel, name)), "CPU")

    def _kernel(self, name: str, *values: Any) -> Any:
        op, source, _ = signatures.OPS[name]
        overload = getattr(torch.ops.c10d, name).default
        arguments = dict(zip(c10d.argument_names(overload), values, strict=False))
        group = self._group(dist.ProcessGroup.unbox(arguments["process_group"]))
        outputs = [] if op.endswith("barrier") else signatures.flatten(values[0])
        inputs = signatures.flatten(arguments.get("input_tensors", arguments.get(source, [])))
        validate(op, arguments, inputs, outputs, len(group.members))
        self.on_buffers([*inputs, *outputs])
        if op in ("send", "recv"):
            finish = self._pass(op, group, arguments, outputs)
        else:
            finish = self._start(op, group, arguments, inputs, outputs)
        if not (results := c10d.number_of_results(overload)):
            return finish()
        work = self._device.defer(torch.no_grad()(finish), outputs)
        return (values[0], work) if results == 2 else work

    def _group(self, group: dist.ProcessGroup) -> _SampledGroup:
        if group not in self._groups:
            members = dist.get_process_group_ranks(group)
            running = [place for place, rank in enumerate(members) if rank in self._running]
            name, doubles = f"{group.group_name} {members[0]}", doubles_of(len(members), running)
            self._groups[group] = _SampledGroup(name, group.rank(), members, running, doubles)
        return self._groups[group]

    def _next_key(self, queue: str) -> str:
        self._counts[queue] += 1
        return f"{queue}/{self._counts[queue]}"

    def _pack(self, tensors: _Tensors, whole: _Tensors) -> tuple[list[bytes] | None, bool]:
        """Returns the bytes of these parts of `whole`, and whether they are right."""
        states = set(map(self._device.values, whole))
        if "none" in states:
            return None, False
        flat = (tensor.detach().flatten().contiguous().view(torch.uint8) for tensor in tensors)
        return [each.numpy().tobytes() for each in flat], "assumed" not in states

    def _pass(
        self, op: str, group: _SampledGroup, arguments: dict[str, Any], tensors: _Tensors
    ) -> Callable[[], None]:
        peer = arguments.get("dst", arguments.get("src"))
        if peer is None:
            raise NotImplementedError("a dry run cannot receive from any source")
        if peer not in group.running:
            self._on_absent_peer(op, group.members[peer], group.members)
            return partial(self._fill, tensors if op == "recv" else [], None, False)
        route = f"{group.rank}>{peer}" if op == "send" else f"{peer}>{group.rank}"
        key = self._next_key(f"{group.name}/{route} {arguments['tag']}")
        self._mailbox.post(f"{key}/{op}", self._pack(tensors, tensors) if op == "send" else None)
        if op == "send":
            return partial(self._mailbox.fetch, f"{key}/recv")
        return lambda: self._fill(tensors, *self._mailbox.fetch(f"{key}/send"))

    def _start(
        self,
        op: str,
        group: _SampledGroup,
        arguments: dict[str, Any],
        inputs: _Tensors,
        outputs: _Tensors,
    ) -> Callable[[], None]:
        root, size = arguments.get("root_rank"), len(group.members)
        spreads = op in ("broadcast", "scatter")
        if spreads and root not in group.running and not all(map(torch.is_floating_point, outputs)):
            self._on_absent_peer(op, group.members[root or 0], group.members)
        if spreads and root != group.rank:
            inputs = []
        parts = dict.fromkeys(group.running, inputs)
        if op in ("reduce_scatter", "scatter", "all_to_all") and inputs:
            is_listed, sizes = "input_tensors" in arguments, arguments.get("input_split_sizes")
            parts = {m: _part(inputs, m, size, is_listed, sizes) for m in group.running}
        key = f"{self._next_key(group.name)} {op}"  # A mismatch waits, until it is reported.
        self._mailbox.post(
            f"{key}/{group.rank}", {m: self._pack(part, inputs) for m, part in parts.items()}
        )
        reduction = c10d.reduce_op_name(arguments["reduce_op"]) if "reduce_op" in arguments else ""

        def finish() -> None:
            got = {m: self._mailbox.fetch(f"{key}/{m}")[group.rank] for m in group.running}
            is_exact = len(group.running) == size and all(exact for _, exact in got.values())
            data = {member: each for member, (each, _) in got.items()}
            if spreads:
                if op == "scatter" or root != group.rank:
                    self._fill(outputs, *got.get(root, (None, False)))  # type: ignore[arg-type]
            elif root not in (None, group.rank) or not outputs:
                return
            elif None in data.values() or "none" in map(self._device.values, outputs):
                self._fill(outputs, None, False)
            elif "reduce" in op:
                _reduce(outputs, data, Counter(group.doubles), reduction)
                self._note(outputs, is_exact and reduction != "PREMUL_SUM")
            else:
                _gather(outputs, data, group.doubles, arguments)
                self._note(outputs, is_exact)

        return finish

    def _fill(self, outputs: _Tensors, data: list[bytes] | None, is_exact: bool) -> None:
        for place, output in enumerate(outputs):
            if data is None or self._device.values(output) == "none":
                self._device.drop_values(output)
            else:
                _write(output, data[place])
                self._note([output], is_exact)

    def _note(self, outputs: _Tensors, is_exact: bool) -> None:
        for output in () if is_exact else outputs:
            self._device.assume_values(output)


def _part(
    tensors: _Tensors, member: int, size: int, is_listed: bool, rows: list[int] | None
) -> _Tensors:
    """Returns those of a collective's tensors that go to one member, or come from it."""
    if is_listed:
        return tensors[member::size]
    if rows:
        return [tensors[0].narrow(0, sum(rows[:member]), rows[member])]
    return [t.reshape(size, t.numel() // size)[member] for t in tensors]


def _read(data: bytes, like: torch.Tensor) -> torch.Tensor:
    """A double's part may be of another length than that of the rank which it stands for."""
    if not like.numel():
        return like
    raw = bytearray(data[: like.nbytes].ljust(like.nbytes, b"\0"))
    return torch.frombuffer(raw, dtype=like.dtype).view(like.shape)


def _write(output: torch.Tensor, data: bytes) -> None:
    output.detach().copy_(_read(data, output))


def _gather(
    outputs: _Tensors, data: dict[int, Any], doubles: list[int], arguments: dict[str, Any]
) -> None:
    size, rows = len(doubles), arguments.get("output_split_sizes")
    for member, double in enumerate(doubles):
        if "output_lists" in arguments:
            targets = arguments["output_lists"][member]
        else:
            targets = _part(outputs, member, size, "output_tensors" in arguments, rows)
        for target, each in zip(targets, data[double], strict=True):
            _write(target, each)


def _reduce(outputs: _Tensors, data: dict[int, Any], counts: Counter[int], name: str) -> None:
    for place, output in enumerate(outputs):
        terms = {member: _read(data[member][place], output) for member in counts}
        if name in _PAIRWISE:
            output.detach().copy_(reduce(_PAIRWISE[name], terms.values()))
            continue
        wide = (
            torch.float64
            if output.is_floating_point()
            else torch.promote_types(output.dtype, torch.int64)
        )
        total = sum(term.to(wide) * counts[member] for member, term in terms.items())
        output.detach().copy_(total / counts.total() if name == "AVG" else total)  # type: ignore[arg-type]
