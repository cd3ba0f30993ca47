"""Measures a rank's inputs and activations against the reference's, in whatever order they are.

They only explain a difference in the gradients, since many differ by right, as partial sums do.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import nn

from shardcheck.compat.modules import NormBase
from shardcheck.oracle import shards
from shardcheck.oracle.batches import checksum
from shardcheck.oracle.compare import Expected, largest, rounding
from shardcheck.oracle.locating import locate, nearest_samples, ordinary
from shardcheck.protocol.scripts import Measure, Reading
from shardcheck.scripts.records import Record, Reference

_NORMS = (
    "Hint: batch normalisation takes its statistics from one rank's samples. For those of all "
    "ranks, use nn.SyncBatchNorm."
)


def measure(
    kind: str, name: str, order: int, expected: Expected, part: shards.LocalShard
) -> Measure:
    error, detail = expected.error(part)
    found = Measure(kind, name, order, error, expected.allowed, largest(expected.values), detail)
    if error > expected.allowed:
        loose = max(2 * expected.allowed, found.scale / 1000)
        found.ratio = Expected(expected.values, loose, expected.dtype).ratio(part)
    return found


def inputs(seen: Record, reference: Reference) -> tuple[list[Measure], Reading | None]:
    measures, readings = [], []
    for order, (stream, calls) in enumerate(seen.inputs.items()):
        if not (theirs := list(reference.calls("inputs", stream))):
            continue
        sizes = [sum(map(size, each)) for each in (calls, theirs) for size in (len, torch.numel)]
        reading = Reading(checksum(*calls), *sizes, None, False)  # type: ignore[arg-type, call-arg]
        readings.append(reading)
        if len({tensor.shape[1:] for tensor in (*calls, *theirs)}) > 1:
            continue
        part, whole = (
            _real(torch.cat(each)).double().nan_to_num(0, 0, 0) for each in (calls, theirs)
        )
        dtype = max(calls[0].dtype, theirs[0].dtype, key=rounding)
        expected = Expected(whole, rounding(dtype) * largest(whole), dtype)
        if (samples := nearest_samples(part, whole)) is not None:
            indices = _numbers(whole)[samples]
            measures.append(measure("input", stream, order, expected, _shard(indices, part)))
            is_found = _gaps(part, whole[samples]) <= expected.allowed
            twins = nearest_samples(whole, part)  # Equal samples are all found by any one of them.
            reading.found = _where(_gaps(whole, part[twins]) <= expected.allowed)
            reading.has_others = not is_found.all()
    # Positions and masks enter a model too, so take a stream in which the runs differ.
    return measures, max(readings, key=_tells_samples_apart, default=None)


def _tells_samples_apart(reading: Reading) -> tuple[bool, bool]:
    is_a_share = reading.found is not None and len(reading.found) < reading.reference_samples
    return reading.samples != reading.reference_samples, is_a_share or reading.has_others


def activations(
    seen: Record,
    reference: Reference,
    names: dict[str, str] | None,
    kinds: dict[str, type],
    dtype: torch.dtype,
) -> Iterator[Measure]:
    """`names` has the reference's name for each module, where the two differ."""
    order = {n: i for record in reference.ranks for i, n in enumerate(record.outputs)}
    for own, calls in seen.outputs.items():
        name = own if names is None else names.get(own)
        if name is None or name not in order:
            continue
        wholes = [ordinary(whole) for whole in _joined(reference.calls("outputs", name))]
        fits = [
            min(_fits(name, order[name], ordinary(part), wholes, dtype), key=_error, default=None)
            for part in calls
            if part.numel()
        ]
        if worst := max(filter(None, fits), key=_error, default=None):
            is_batch_norm = issubclass(kinds[own], NormBase) and "Batch" in kinds[own].__name__
            worst.hint = _NORMS * (is_batch_norm and kinds[own] is not nn.SyncBatchNorm)
            yield worst


def _fits(
    name: str, order: int, part: torch.Tensor, wholes: list[torch.Tensor], dtype: torch.dtype
) -> Iterator[Measure]:
    for whole in wholes:
        expected = Expected(whole, rounding(dtype) * largest(whole), dtype)
        if (samples := nearest_samples(part, whole)) is not None:
            places = [_numbers(whole)[samples]]
        elif whole.numel() % part.numel():  # No even share, so probably padded otherwise.
            places = []
        else:
            places = [p.indices for p in locate(part, whole, expected.allowed, reorders=False)[:1]]
        for indices in places:
            yield measure("activation", name, order, expected, _shard(indices, part))


def _joined(calls: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Microbatches, along their first dimension."""
    alike: dict[torch.Size, list[torch.Tensor]] = {}
    for tensor in calls:
        alike.setdefault(tensor.shape[1:], []).append(tensor)
    return map(torch.cat, alike.values())


def _error(found: Measure) -> float:
    return found.error


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _numbers(whole: torch.Tensor) -> torch.Tensor:
    return torch.arange(whole.numel(), device="cpu").view(whole.shape)


def _shard(indices: torch.Tensor, values: torch.Tensor) -> shards.LocalShard:
    return {"bounds": indices, "values": values}


def _gaps(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The largest in each sample."""
    return (a - b).abs().reshape(len(a), -1).amax(1)


def _where(is_true: torch.Tensor) -> list[int]:
    return is_true.nonzero().flatten().tolist()
