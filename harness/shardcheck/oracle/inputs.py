"""Which of the reference's samples a rank read. Their order does not matter."""

import torch

from shardcheck.oracle.findings import InputSamples, Measure
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.locating import nearest_samples
from shardcheck.oracle.record import Record, Reference
from shardcheck.oracle.tensors import Expected, checksum, largest
from shardcheck.oracle.tolerance import coarsest, rounding


def measure_inputs(
    reference: Reference, record: Record
) -> tuple[list[Measure], InputSamples | None]:
    measures, readings = list[Measure](), list[InputSamples]()
    for stream, calls in record.inputs.items():
        if not (theirs := _calls(reference, stream)):
            continue
        sizes = [sum(map(size, each)) for each in (calls, theirs) for size in (len, torch.numel)]
        readings.append(reading := InputSamples(checksum(*calls), *sizes))  # type: ignore[arg-type]
        if len({tensor.shape[1:] for tensor in (*calls, *theirs)}) > 1:
            continue
        part, whole = _joined(calls), _joined(theirs)
        dtype = coarsest(calls[0].dtype, theirs[0].dtype)
        expected = Expected(whole, rounding(dtype) * largest(whole), dtype)
        if (samples := nearest_samples(part, whole)) is not None:
            indices = torch.arange(whole.numel(), device="cpu").view(whole.shape)[samples]
            shard = {"bounds": indices, "values": part}
            measures += filter(None, [expected.measure(Kind.INPUT, f"input {stream}", shard)])
            nearest = nearest_samples(
                whole, part
            )  # Equal samples are all found by any one of them.
            is_read = _gaps(whole, part[nearest]) <= expected.allowed
            reading.found = is_read.nonzero().flatten().tolist()
            reading.has_others = not (_gaps(part, whole[samples]) <= expected.allowed).all()
    # Positions and masks enter a model too, so take a stream in which the runs differ.
    return measures, max(readings, key=_tells_samples_apart, default=None)


def _calls(reference: Reference, stream: str) -> list[torch.Tensor]:
    """Ranks that had the same, as under tensor parallelism, count once."""
    ranks = {checksum(*calls): calls for r in reference.ranks if (calls := r.inputs.get(stream))}
    return [tensor for digest in sorted(ranks) for tensor in ranks[digest]]


def _joined(calls: list[torch.Tensor]) -> torch.Tensor:
    whole = torch.cat(calls).cpu()
    return (torch.view_as_real(whole) if whole.is_complex() else whole).double().nan_to_num(0, 0, 0)


def _gaps(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The largest in each sample."""
    return (a - b).abs().reshape(len(a), -1).amax(1)


def _tells_samples_apart(reading: InputSamples) -> tuple[bool, bool]:
    is_a_share = reading.found is not None and len(reading.found) < reading.reference_samples
    return reading.samples != reading.reference_samples, is_a_share or reading.has_others
