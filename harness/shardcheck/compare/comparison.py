"""Takes the records that the runs have left to the oracle."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from shardcheck.compare.parameter_matching import renamed
from shardcheck.compare.record import CompareRecord
from shardcheck.compare.trials import Replayed
from shardcheck.oracle import measures
from shardcheck.oracle.findings import Difference, Findings
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.record import Parts, Record, Reference, partly_held, whole_parts
from shardcheck.oracle.tensors import largest

Run = list[dict[int, CompareRecord]]
"""For each step, each rank's record."""
_RUNNING_STATISTICS = ("running_mean", "running_var")
"""Batch norm's, which each rank may learn from its own samples."""


def replayed(ranks: dict[int, CompareRecord]) -> Replayed:
    """Merges what the reference's ranks noted in one step, as each may have its own parameters."""
    first, *others = (each.replayed or Replayed() for each in ranks.values())
    for other in others:
        first.settings = other.settings | first.settings
    return first


def against(ranks: Run, reference: Run) -> Iterator[Findings]:
    for step, (theirs, ours) in enumerate(zip(ranks, reference, strict=False), 1):
        own: list[Record] = list(ours.values())
        turned = {r: own[(at := r * len(own) // len(theirs)) :] + own[:at] for r in theirs}
        yield from _findings(step, theirs, {rank: Reference(turned[rank]) for rank in theirs})


def against_the_mean(
    ranks: Run, shares: list[Run], weights: Sequence[Sequence[float]]
) -> Iterator[Findings]:
    """`shares` are one-process runs, each on one share of the data. Each step has its weights."""
    for step, (theirs, weighed, *runs) in enumerate(zip(ranks, weights, *shares, strict=False), 1):
        records = [run[0] for run in runs]
        mean, scales = _mean(records, weighed)
        references, shared = {}, _learnt_buffers(records, next(iter(theirs.values())))
        for rank in theirs:
            own = records[at := replayed(runs[0]).shares[rank]]
            # DDP gives the others the first's buffers in the middle of a step.
            own = replace(own, **mean, buffers=({} if at else own.buffers) | shared)
            others = [
                replace(r, gradients={}, losses=[], buffers={})
                for r in records
                if r is not records[at]
            ]
            references[rank] = Reference([own, *others], scales)
        yield from _findings(step, theirs, references)


def _learnt_buffers(shares: list[CompareRecord], first: CompareRecord) -> dict[str, torch.Tensor]:
    """Returns the buffers that depend on the data, which must equal the first rank's."""
    return {
        name: first.buffers[name]
        for name, own in shares[0].buffers.items()
        if name in first.buffers and not name.endswith(_RUNNING_STATISTICS)
        if not all(own.equal(share.buffers.get(name, own)) for share in shares)
    }


def _findings(
    step: int, ranks: dict[int, CompareRecord], references: dict[int, Reference]
) -> Iterator[Findings]:
    seen: set[object] = set()
    for rank, own in ranks.items():
        reference, counterpart = references[rank], references[rank].own
        assert isinstance(counterpart, CompareRecord) and counterpart.replayed
        matches = None if own.replayed else counterpart.matches.get(rank, {})
        record = renamed(own, matches)
        whole = {*record.calls} - partly_held(reference.shapes, record.start)
        new = {
            at: _unseen(at, getattr(record, at), seen) for at in ("start", "gradients", "updated")
        }
        for name, parts in record.gradients.items():  # The update shows whether that matters.
            wanted = reference.whole("gradients", name) if parts[0]["values"] is None else None
            if wanted is not None and not wanted.any():
                new["gradients"].pop(name, None)
        record = replace(record, **new, mask_seeds=counterpart.ranks_mask_seeds.get(rank, {}))  # type: ignore[arg-type]
        found = measures.findings_of(reference, record, rank, len(ranks), step)
        found.measures += measures.activations(reference, record, rank, whole)
        for name in (name for name in own.start if matches is not None and name not in matches):
            text = (
                f"{name} {tuple(own.shapes[name])} is no parameter of the reference's, by its "
                "name and shape or by its values"
            )
            found.faults.insert(0, Difference(Kind.UNMATCHED_PARAMETER, text, is_fault=False))
        found.faults += own.faults
        found.batch = str(counterpart.replayed.shares.get(rank))
        found.may_weigh_gradients = not own.has_wrapper
        found.facts |= own.facts | {Fact.ONE_BATCH: counterpart.facts[Fact.ONE_BATCH]}
        found.facts[Fact.JOINS_BATCHES] = len(ranks) > len(reference.ranks)
        if any(each.is_wrong and each.ratio for each in found.measures):
            found.facts[Fact.GRADIENT_NORM] = _norm(unclipped(*reference.ranks)[0])
        yield found


def _unseen(moment: str, parts: Parts, seen: set[object]) -> Parts:
    """A replica that has an earlier rank's very bits would only be measured again."""
    new = {}
    for name, [part] in parts.items():
        key = moment, name, getattr(part["values"], "stored_at", None), str(part["bounds"])
        if not (key[2] and key in seen):
            seen.add(key)
            new[name] = [part]
    return new


def trained(reference: Run) -> dict[int, set[str]]:
    return {
        number: {
            name
            for record in step.values()
            for name, [part] in record.gradients.items()
            if part["values"] is not None and largest(part["values"])
        }
        for number, step in enumerate(reference, 1)
    }


def _clipping(norm: float, limit: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)


def unclipped(record: Record, *others: Record) -> tuple[dict[str, torch.Tensor], float]:
    """Its gradients, and the factor that undoes their clipping."""
    own = Reference([record, *others])
    wholes = {name: own.whole("gradients", name) for name in own.shapes}
    factor = math.prod(_clipping(*each) for each in record.norms.values())
    return {name: whole for name, whole in wholes.items() if whole is not None}, 1 / factor


def _mean(records: Sequence[Record], weights: Sequence[float]) -> tuple[dict, dict[str, float]]:
    """What one record would hold of it, and the size of each gradient's terms."""
    total, scales = dict[str, torch.Tensor](), dict[str, float]()
    for record, weight in zip(records, weights, strict=True):
        gradients, factor = unclipped(record)
        for name, gradient in gradients.items():
            term = gradient.to(torch.promote_types(gradient.dtype, torch.float32)) * (
                factor * weight
            )
            total[name], scales[name] = (
                total.get(name, 0) + term,
                scales.get(name, 0) + largest(term),
            )
    norms, first = {}, records[0]
    if len(first.norms) == 1:
        [(what, (norm, limit))], (own, factor) = first.norms.items(), unclipped(first)
        norms[what] = [norm * _norm(total) / (_norm(own) * factor or 1), limit]
        for name in total:
            total[name] *= _clipping(*norms[what])
            scales[name] *= _clipping(*norms[what])
    losses = [w * loss for each, w in zip(records, weights, strict=True) for loss in each.losses]
    return {"gradients": whole_parts(total), "norms": norms, "losses": losses}, scales


def _norm(gradients: dict[str, torch.Tensor]) -> float:
    return math.hypot(*(float(each.abs().double().norm()) for each in gradients.values()))
