"""Compares and shows what `shardcheck bench` has measured."""

from collections.abc import Iterable

from shardcheck.protocol.wording import table
from shardcheck.results.files import Timing

_LEAST_SLOWDOWN = 1.1
Point = tuple[str, int, str, str, int]


def _rounds(timings: Iterable[Timing]) -> dict[Point, list[float]]:
    rounds: dict[Point, list[float]] = {}
    for each in timings:
        point = each.backend, each.size, each.collective, each.dtype, each.bytes
        rounds.setdefault(point, []).extend(each.seconds)
    return rounds


def slowdowns(now: Iterable[Timing], baseline: Iterable[Timing]) -> dict[Point, str]:
    """Returns the points at which even the fastest round is well behind the baseline's slowest."""
    new, found = _rounds(now), {}
    for point, old in _rounds(baseline).items():
        backend, size, collective, dtype, length = point
        if point in new and min(new[point]) > _LEAST_SLOWDOWN * max(old):
            found[point] = (
                f"{collective} of {length:,} bytes of {dtype}, on {size} ranks of {backend}: "
                f"{_span(new[point])}, and was {_span(old)}"
            )
    return found


def unmeasured(now: Iterable[Timing], baseline: Iterable[Timing]) -> int:
    """How many a baseline, if there is one, has nothing to say of."""
    old = _rounds(baseline)
    return len(_rounds(now).keys() - old.keys()) if old else 0


def _span(seconds: list[float]) -> str:
    return f"{min(seconds) * 1e6:,.0f} to {max(seconds) * 1e6:,.0f} us"


def as_table(timings: Iterable[Timing]) -> list[str]:
    head = ["backend", "ranks", "collective", "bytes", "latency (us)", "noise", "algbw (GB/s)"]
    rows = [
        [
            *(each.backend, str(each.size), each.collective, f"{each.bytes:,}"),
            f"{each.latency * 1e6:,.1f}",
            f"{(max(each.seconds) - min(each.seconds)) / each.latency:.0%}",
            *(f"{length / each.latency / 1e9:.3g}" for length in (each.bytes, each.bus_bytes)),
        ]
        for each in timings
    ]
    return table([[*head, "busbw (GB/s)"], *rows])
