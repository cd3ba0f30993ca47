"""Checks a collective against all ranks' inputs, which travel over a connection of our own."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from shardcheck.compat import c10d
from shardcheck.compat.tensors import outside_modes
from shardcheck.oracle.tensors import checksum
from shardcheck.triage.calls import HOST
from shardcheck.triage.collective_cases import REDUCTIONS, CollectiveCase
from shardcheck.triage.host_comparison import CannotCompare
from shardcheck.world import signatures
from shardcheck.world.exchange import Exchange

_MOST_ELEMENTS = 2**28
_exchanges: dict[dist.ProcessGroup, Exchange] = {}
_messages = Counter[str]()


def _flat(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor.to(HOST, copy=True).flatten() for tensor in tensors]


class Collective:
    """One call, on one rank. Making it, and each of its methods, waits for the group."""

    def __init__(self, name: str, arguments: dict[str, Any], device: torch.device) -> None:
        self.group, self._device = dist.ProcessGroup.unbox(arguments["process_group"]), device
        group, source = self.group, signatures.OPS[name][1]
        if (members := c10d.ranks_of(group)) is None or name == "allgather_coalesced_":
            raise CannotCompare("its group or its form is not known")
        if group not in _exchanges:
            _exchanges[group] = Exchange.within(group, members)
        self._exchange, call = (
            _exchanges[group],
            signatures.describe(name, arguments, group, members),
        )
        self.text = f"{call}, in a group of {len(members)}"
        first = next(iter(arguments))
        inputs, self._outputs = (signatures.flatten(arguments[at]) for at in (source, first))
        every = [*inputs, *self._outputs]
        reduction = (
            c10d.reduce_op_name(arguments["reduce_op"]) if "reduce_op" in arguments else "SUM"
        )
        dtype = every[0].dtype
        can_reduce = reduction in REDUCTIONS and (dtype.is_floating_point or reduction != "AVG")
        is_plain = all(x.is_contiguous() and (x.dtype, x.device) == (dtype, device) for x in every)
        fits = sum(x.numel() for x in every) * len(members) <= _MOST_ELEMENTS
        can_check = can_reduce and is_plain and fits and not dtype.is_complex
        ranks = self._exchange(
            {
                "contract": call.contract if can_check else "",
                "inputs": _flat(inputs) if can_check else [],
                "outputs": [] if first == source else [x.numel() for x in self._outputs],
                "sends": call.sends or [],
                "offset": max(x.storage_offset() % 16 for x in every),
            }
        )
        if not can_check or any(rank["contract"] != call.contract for rank in ranks):
            raise CannotCompare("the host cannot run it, or it is too large")
        self._given = [rank["inputs"] for rank in ranks]
        sizes = [[[len(x) for x in own] for own in self._given]]
        sizes += [[rank[side] for rank in ranks] for side in ("outputs", "sends")]
        unit = math.gcd(*(n for side in sizes for own in side for n in own)) or 1
        inputs_, outputs, sends = ([[n // unit for n in own] for own in side] for side in sizes)
        self.case = CollectiveCase(name, dtype, inputs_, outputs, sends, unit, reduction)
        offset = max(rank["offset"] for rank in ranks)
        self.case = replace(self.case, root=arguments.get("root_rank", 0), offset=offset)
        try:
            terms = self.case.terms(group.rank(), self._given)
            fits = terms is None or terms.size(1) == sum(x.numel() for x in self._outputs)
        except (RuntimeError, IndexError, ValueError):
            fits = False
        if not all(self._exchange(fits)):
            raise CannotCompare("its arguments do not fit each other")

    def error(self, result: Any) -> str:
        if (work := signatures.work_of(result)) is not None:
            work.wait()
        return self._agreed(self.case.error(self.group.rank(), self._given, _flat(self._outputs)))

    def replay(self, tries: int) -> tuple[str, bool]:
        """The error, and whether it took more than one try."""
        for number in range(tries if self.case.unit <= 2**14 else min(tries, 3)):
            if error := self._agreed(self.case.attempt(self.group, self._device)):
                return error, number > 0
        return "", False

    def _agreed(self, error: str) -> str:
        return next(filter(None, self._exchange(error)), "")


def message(
    name: str, arguments: dict[str, Any]
) -> Callable[[], tuple[str, CollectiveCase]] | None:
    """A sender leaves a checksum in the store. A receiver gets the check, for after its wait."""
    group, [tensor, *_] = dist.ProcessGroup.unbox(arguments["process_group"]), arguments["tensors"]
    if c10d.ranks_of(group) is None or name == "recv_any_source_" or not tensor.is_contiguous():
        raise CannotCompare("its group or its form is not known")
    ends = arguments.get("src", group.rank()), arguments.get("dst", group.rank())
    _messages[key := f"{name} {group.group_name} {ends}"] += 1
    store, entry = c10d.store_of(group), f"triage {ends} {_messages[key]}"
    label = f"{arguments['tag']}:{tensor.nbytes}"  # Sizes that differ are the program's fault.
    if name == "send":
        store.set(entry, f"{label} {checksum(*_flat([tensor]))}")
        return None

    def check() -> tuple[str, CollectiveCase]:
        with outside_modes():
            received = checksum(*_flat([tensor]))
        # Libraries differ in whether tags or order match messages. And a host may have sent it.
        labelled, sent = store.get(entry).decode().split() if store.check([entry]) else ("", "")
        is_wrong = labelled == label and sent != received
        case = CollectiveCase(
            "send", tensor.dtype, [[1], [1]], [[], [1]], [], max(tensor.numel(), 1)
        )
        return "the bytes that arrived are not those that were sent" if is_wrong else "", case

    return check
