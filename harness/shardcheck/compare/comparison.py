"""Loads the records that the runs have left, and takes them to the oracle."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile

import torch

from shardcheck.compare.parameter_matching import renamed
from shardcheck.compare.store import Store
from shardcheck.oracle import measures
from shardcheck.oracle.findings import Difference, Findings
from shardcheck.oracle.record import Parts, Record, Reference, partly_held, whole_parts
from shardcheck.oracle.tensors import largest

Run = list[dict[int, Record]]
"""For each step, each rank's record."""


def load(store: Store, name: str) -> Run:
    return list(takewhile(bool, (store.load(f"{name}{step}") for step in count(1))))


def against(ranks: Run, reference: Run) -> Iterator[Findings]:
    for step, (theirs, ours) in enumerate(zip(ranks, reference, strict=False), 1):
        own = list(ours.values())
        turned = {r: own[(at := r * len(own) // len(theirs)) :] + own[:at] for r in theirs}
        yield from _findings(step, theirs, {rank: Reference(turned[rank]) for rank in theirs})


def against_the_mean(
    ranks: Run, shares: list[Run], weights: list[list[float]]
) -> Iterator[Findings]:
    """`shares` are one-process runs, each on one share of the data. Each step has its weights."""
    for step, (theirs, weighed, *runs) in enumerate(zip(ranks, weights, *shares, strict=False), 1):
        records = [run[0] for run in runs]
        mean, scales = _mean(records, weighed)
        references = {}
        for rank in theirs:
            own = records[at := records[0].facts["shares"][rank]]
            # DDP gives the others the first's buffers in the middle of a step.
            own = replace(own, **mean, buffers={} if at else own.buffers)
            others = [
                replace(r, gradients={}, losses=[], buffers={})
                for r in records
                if r is not records[at]
            ]
            references[rank] = Reference([own, *others], scales)
        yield from _findings(step, theirs, references)


def _findings(
    step: int, ranks: dict[int, Record], references: dict[int, Reference]
) -> Iterator[Findings]:
    seen: set[object] = set()
    for rank, own in ranks.items():
        reference, facts = references[rank], references[rank].own.facts
        matches = facts["matches"].get(rank, {}) if "matches" not in own.facts else None
        record = renamed(own, matches)
        whole = {*record.calls} - partly_held(reference.shapes, record.start)
        new = {
            at: _unseen(at, getattr(record, at), seen) for at in ("start", "gradients", "updated")
        }
        for name, parts in record.gradients.items():  # The update shows whether that matters.
            wanted = reference.whole("gradients", name) if parts[0]["values"] is None else None
            if wanted is not None and not wanted.any():
                new["gradients"].pop(name, None)
        record = replace(record, **new, mask_seeds=facts.get("masks", {}).get(rank, {}))  # type: ignore[arg-type]
        found = measures.findings_of(reference, record, rank, len(ranks), step)
        found.measures += measures.activations(reference, record, rank, whole)
        for name in (name for name in own.start if matches is not None and name not in matches):
            text = (
                f"{name} {tuple(own.shapes[name])} is no parameter of the reference's, by its "
                "name and shape or by its values"
            )
            found.faults.insert(0, Difference("unmatched parameter", text, is_fault=False))
        found.faults += own.facts["own faults"]
        found.batch = str(facts["shares"].get(rank))
        found.may_weigh_gradients = not own.facts.get("has a wrapper")
        found.facts |= own.facts | {"one batch": facts["one batch"]}
        found.facts["joins batches"] = len(ranks) > len(reference.ranks)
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


def trained(reference: Run) -> list[set[str]]:
    """In each step. A run must not pass by leaving one out."""
    return [
        {
            n
            for record in step.values()
            for n, [p] in record.gradients.items()
            if p["values"] is not None and largest(p["values"])
        }
        for step in reference
    ]


def _clipping(norm: float, limit: float) -> float:
    return min(limit / (norm + 1e-6), 1.0)


def _unclipped(record: Record, *others: Record) -> tuple[dict[str, torch.Tensor], float]:
    """Its gradients, and the factor that undoes their clipping."""
    own = Reference([record, *others])
    wholes = {name: own.whole("gradients", name) for name in own.shapes}
    factor = math.prod(_clipping(*each) for each in record.norms.values())
    return {name: whole for name, whole in wholes.items() if whole is not None}, 1 / factor


def _mean(records: list[Record], weights: list[float]) -> tuple[dict, dict[str, float]]:
    """What one record would hold of it, and the size of each gradient's terms."""
    total, scales = dict[str, torch.Tensor](), dict[str, float]()
    for record, weight in zip(records, weights, strict=True):
        gradients, factor = _unclipped(record)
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
        [(what, (norm, limit))], (own, factor) = first.norms.items(), _unclipped(first)
        norms[what] = [norm * _norm(total) / (_norm(own) * factor or 1), limit]
        for name in total:
            total[name] *= _clipping(*norms[what])
            scales[name] *= _clipping(*norms[what])
    losses = [w * loss for each, w in zip(records, weights, strict=True) for loss in each.losses]
    return {"gradients": whole_parts(total), "norms": norms, "losses": losses}, scales


def _norm(gradients: dict[str, torch.Tensor]) -> float:
    return math.hypot(*(float(each.double().norm()) for each in gradients.values()))


def fitted_weights(whole: list[Record], shares: list[Record]) -> tuple[list[float], float]:
    """Those that bring the shares' gradients nearest to those of a run, and what is left."""
    runs = [*map(_unclipped, shares), _unclipped(*whole)]
    products = torch.zeros(len(runs), len(runs), dtype=torch.float64)
    for name, like in runs[-1][0].items():
        rows = torch.stack(
            [
                (own[name] if name in own and own[name].shape == like.shape else like * 0)
                .real.flatten()
                .double()
                * f
                for own, f in runs
            ]
        )
        products += rows @ rows.T
    weights = torch.linalg.pinv(products[:-1, :-1]) @ products[:-1, -1]
    left = 1 - weights @ products[:-1, -1] / products[-1, -1].clamp(min=1e-300)
    return weights.tolist(), float(left.clamp(min=0).sqrt())
