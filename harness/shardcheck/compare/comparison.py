"""Takes the records that the runs have left to the oracle."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch

from shardcheck.compare.parameter_matching import renamed
from shardcheck.compare.record import CompareRecord
from shardcheck.compare.trials import Replayed
from shardcheck.launch.limits import usable_cores
from shardcheck.oracle import differences, measures
from shardcheck.oracle.findings import Difference, Evidence, Findings, Measure
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.record import Parts, Record, Reference, partly_held, whole_parts
from shardcheck.oracle.rules import clipping_limit
from shardcheck.oracle.tensors import largest

Step = dict[int, CompareRecord]
"""Each rank's record of one step."""
Run = list[Step]
_MOST_THREADS = 4
"""Each may hold a copy of the gradients."""
_RUNNING_STATISTICS = ("running_mean", "running_var")
"""Batch norm's, which each rank may learn from its own samples."""


def replayed(ranks: dict[int, CompareRecord]) -> Replayed:
    """Merges what the reference's ranks noted in one step, as each may have its own parameters."""
    first, *others = (each.replayed or Replayed() for each in ranks.values())
    for other in others:
        first.settings = other.settings | first.settings
    return first


def against(ranks: Run, reference: Run) -> list[Findings]:
    """Measures each step of the ranks against the same step of a reference."""

    def counterparts(theirs: Step, ours: Step) -> dict[int, Reference]:
        own: list[Record] = list(ours.values())
        turned = {r: own[(at := r * len(own) // len(theirs)) :] + own[:at] for r in theirs}
        return {rank: Reference(turned[rank]) for rank in theirs}

    return _measured(ranks[: len(reference)], lambda at: counterparts(ranks[at], reference[at]))


def against_the_mean(
    ranks: Run, shares: list[Run], weights: Sequence[Sequence[float]]
) -> list[Findings]:
    """Measures the ranks against a weighted mean of one-process runs, one for each rank's batch."""

    def counterparts(step: int) -> dict[int, Reference]:
        theirs, records = ranks[step], [run[step][0] for run in shares]
        mean, scales = _mean(records, weights[step])
        caveats = list(_unseen_clipping(records))
        references, shared = {}, _learnt_buffers(records, next(iter(theirs.values())))
        for rank in theirs:
            own = records[at := replayed(shares[0][step]).shares[rank]]
            # DDP gives the others the first's buffers in the middle of a step.
            own = replace(own, **mean, buffers=({} if at else own.buffers) | shared)
            own.caveats = [*own.caveats, *caveats]
            others = [
                replace(r, gradients={}, losses=[], buffers={})
                for r in records
                if r is not records[at]
            ]
            references[rank] = Reference([own, *others], scales)
        return references

    return _measured(ranks[: min(map(len, [weights, *shares]))], counterparts)


def _unseen_clipping(shares: list[CompareRecord]) -> Iterator[Difference]:
    """The mean of clipped gradients is not their clipped mean, so clipping must be undone."""
    limits = (clipping_limit(_norm(unclipped(each)[0])) for each in shares if not each.norms)
    if len(shares) > 1 and (limit := max(limits, default=0)):
        text = (
            f"the script clips its gradients to a norm of {limit:g} by its own code, so runs on "
            "each rank's batch cannot be averaged"
        )
        yield Difference(Kind.NO_JOINED_STEP, text, is_fault=False)


def _measured(ranks: Run, counterparts: Callable[[int], dict[int, Reference]]) -> list[Findings]:
    """Measures the steps side by side. `counterparts` gives each rank's reference for a step.

    Finding a rank's activations in the reference's is slow, and they only explain a wrong result.
    So they are measured in the first step, and in each wrong one up to the first that rounding
    cannot explain. A rerun needs all of them, as it measures their rounding.
    """
    gross_steps: list[int] = []

    def measure(step: int) -> list[Findings]:
        pairs = list(_findings(step + 1, ranks[step], counterparts(step)))
        evidence = Evidence([found for found, _ in pairs])
        is_wrong = differences.has_wrong_result(evidence)
        is_rerun = any(record.replayed for record in ranks[step].values())
        if not step or is_rerun or (is_wrong and min(gross_steps, default=step) >= step):
            for found, activations in pairs:
                found.measures += activations
        if any(each.is_gross for each in evidence.wrong(Kind.GRADIENT)):
            gross_steps.append(step)
        return evidence.ranks

    # torch's own threads meet after each operator, which stalls on a busy machine. These never do.
    with ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS)) as pool:
        return [found for step in pool.map(measure, range(len(ranks))) for found in step]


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
) -> Iterator[tuple[Findings, Iterator[Measure]]]:
    """Yields each rank's findings, and its activations, which are not measured until asked for."""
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
        for name in (name for name in own.start if matches is not None and name not in matches):
            text = (
                f"{name} {tuple(own.shapes[name])} is no parameter of the reference's, by its "
                "name and shape or by its values"
            )
            found.faults.insert(0, Difference(Kind.UNMATCHED_PARAMETER, text, is_fault=False))
        for match in [match for match in (matches or {}).values() if match.is_guessed][:1]:
            text = (
                f"the ranks' slices of {match.name} are not cut from the reference's values, so "
                "they were taken to be equal blocks in the order of the ranks"
            )
            found.caveats.append(Difference(Kind.UNMATCHED_PARAMETER, text, is_fault=False))
        found.faults += own.faults
        found.batch = str(counterpart.replayed.shares.get(rank))
        found.may_weigh_gradients = not own.has_wrapper
        found.facts |= own.facts | {Fact.ONE_BATCH: counterpart.facts[Fact.ONE_BATCH]}
        found.facts[Fact.JOINS_BATCHES] = len(ranks) > len(reference.ranks)
        if any(each.is_wrong and each.ratio for each in found.measures):
            found.facts[Fact.GRADIENT_NORM] = _norm(unclipped(*reference.ranks)[0])
        yield found, measures.activations(reference, record, rank, whole)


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
    """Returns a record's whole gradients, and the factor that undoes their clipping."""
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
