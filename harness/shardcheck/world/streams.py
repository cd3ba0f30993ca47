"""Which earlier calls each call must wait for on its device.

A library such as NCCL returns at once, and the host blocks later, anywhere. So the journal gets the
order of the streams, from which a deadlock follows. A wait that is not seen only hides one.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import torch

from shardcheck.backend.interface import Backend
from shardcheck.compat import c10d, patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.journal import Call

_Frontier = dict[Hashable, tuple[int, ...]]
"""For each of the library's own streams, the numbers of the last calls that were waited for."""


class Queued(NamedTuple):
    """A call, and the library's stream that it is on."""

    number: int
    lane: Hashable = None


class Streams:
    """Follows calls, waits and events through one rank's streams."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._module = backend, getattr(torch, backend.device_type)
        self._orders_pairs = backend.collectives.startswith("nccl") or backend.simulated
        self._calling: set[int] = set()
        self.forget()
        self._follow_events()

    def forget(self) -> None:
        self._frontiers: dict[Hashable, _Frontier] = {}
        self._events: dict[int, _Frontier] = {}
        self._last_calls: _Frontier = {}
        self._before_the_batch: tuple[int, ...] = ()
        self._last_stream: Hashable = None

    def _key(self, stream: Any = None) -> Hashable:
        stream = self._backend.current_stream() if stream is None else stream
        return getattr(stream, "stream_id", stream)

    def run(
        self, call: Call, is_async: bool, issue: Callable[[Call], int], run: Callable[[int], Any]
    ) -> tuple[Queued, Any]:
        """`issue` writes the call to the journal, and `run` makes it."""
        self._last_stream = stream = self._key()
        lane, earlier, beside = self._place(call)
        waited_for = (
            number for last in self._frontiers.get(stream, {}).values() for number in last
        )
        call.after = sorted({*earlier, *waited_for})
        number = issue(call)
        self._last_calls[lane] = (*beside, number)
        if not is_async:
            self._frontiers[stream] = {lane: (number,)}
        self._calling.add(number)
        try:
            return Queued(number, lane), run(number)
        finally:
            self._calling.discard(number)

    def _place(self, call: Call) -> tuple[Hashable, tuple[int, ...], tuple[int, ...]]:
        """Returns a call's lane, the calls before it there, and those that start with it."""
        last = self._last_calls.get(call.group, ())
        if call.op not in ("send", "recv"):
            return call.group, last, ()
        batching = c10d.batching_of_this_call() if self._orders_pairs else c10d.Batching.UNKNOWN
        if batching is c10d.Batching.FIRST:
            self._before_the_batch = last
            return call.group, last, ()
        if batching is c10d.Batching.LATER:
            return call.group, self._before_the_batch, last
        lane = call.group, call.peer
        is_ordered = batching is c10d.Batching.NONE and call.peer != torch.distributed.get_rank()
        return (lane, self._last_calls.get(lane, ()), ()) if is_ordered else ((lane, None), (), ())

    def waited_for(self, queued: Queued) -> None:
        if queued.lane is not None:
            self._merge(self._key(), {queued.lane: (queued.number,)})

    def _merge(self, stream: Hashable, other: _Frontier) -> None:
        """A frontier is never changed in place, so an event can share it."""
        own = self._frontiers.get(stream, {})
        later = {lane: last for lane, last in other.items() if last > own.get(lane, ())}
        self._frontiers[stream] = own | later if later else own
        self._last_stream = stream

    def holding_up(self, frame: FrameType) -> list[int]:
        """The calls for which the host waits, if it is in a read. This is its innermost frame."""
        waits_for_all = frame.f_code is getattr(self._module.synchronize, "__code__", None)
        frontier = self._last_calls if waits_for_all else self._frontiers.get(self._last_stream, {})
        return sorted(
            {*self._calling.copy(), *(n for last in frontier.copy().values() for n in last)}
        )

    def _follow_events(self) -> None:
        def recorded(event: Any, stream: Any = None) -> None:
            self._events[id(event)] = self._frontiers.get(self._key(stream), {})

        def waited(event: Any, stream: Any = None) -> None:
            self._merge(self._key(stream), self._events.get(id(event), {}))

        def record_event(original: Callable[..., Any], stream: Any, *args: Any, **more: Any) -> Any:
            recorded(event := original(stream, *args, **more), stream)
            return event

        def wait_event(stream: Any, event: Any) -> None:
            waited(event, stream)

        def wait_stream(self_: Any, stream: Any) -> None:
            self._merge(self._key(self_), self._frontiers.get(self._key(stream), {}))

        # A vendor's streams go through its events, and torch's own do not.
        for kind in {torch.Event, self._module.Event}:
            for name, note in {"record": recorded, "wait": waited}.items():
                _after(kind, name, note)
        _after(torch.Stream, "wait_event", wait_event)
        _after(torch.Stream, "wait_stream", wait_stream)
        patches.wrap(
            Reason.STREAMS, torch.Stream, "record_event", torch.compiler.disable(record_event)
        )


def _after(kind: type, name: str, note: Callable[..., None]) -> None:
    def noting(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        result = original(*args, **options)
        with suppress(TypeError):  # A vendor's method may take other arguments.
            note(*args, **options)
        return result

    if name in vars(kind):
        patches.wrap(Reason.STREAMS, kind, name, torch.compiler.disable(noting))
