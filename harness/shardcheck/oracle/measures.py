"""From one rank's record and the reference's to that rank's findings. It asks no other rank."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from functools import cache
from itertools import islice
from typing import Any

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference, Findings, Measure, numbers_in
from shardcheck.oracle.inputs import measure_inputs
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.locating import Place, joined, locate, ordinary, runs_of
from shardcheck.oracle.record import Activation, Record, Reference, title
from shardcheck.oracle.recorder import number, sample
from shardcheck.oracle.tensors import (
    MASKED,
    Expected,
    distance,
    largest,
    ratio,
    without_masks,
)
from shardcheck.oracle.tolerance import coarsest, is_coarse, rounding
from shardcheck.protocol.journal import Call
from shardcheck.protocol.wording import setting_name

_Measures = Iterator[Measure | None]


def findings_of(reference: Reference, record: Record, rank: int, size: int, step: int) -> Findings:
    """Measures one rank's step against the reference, with no allowance for noise yet.

    The drivers add `activations` where they need them.
    """
    dtype = coarsest(record.dtype, record.reduces_in, *(each.dtype for each in reference.ranks))
    found = Findings(rank, step, dtype=dtype, mask_seeds=record.mask_seeds, slack=reference.slack)
    found.backwards = len(record.losses)
    inputs, found.reading = measure_inputs(reference, record)
    measures = (
        *_initial_values(reference, record, step),
        *inputs,
        *_loss(reference, record, found),
        *_gradients(reference, record, size, found),
        *_norms(reference, record, dtype),
        *buffers(reference, record),
        *_updates(reference, record, found),
        *_settings(reference, record),
    )
    first_use = _first_uses(reference)
    for measure in filter(None, measures):
        measure.rank, measure.order = rank, first_use[measure.module]
        found.measures.append(measure)
    found.faults = [*_modes(reference, record, rank), *recomputation(record, rank)]
    found.caveats = [*record.caveats, *reference.own.caveats, *_other_draws(reference, record)]
    found.facts[Fact.MICROBATCHES] = microbatches(reference.own, record)
    found.facts[Fact.ANOTHER_OPTIMIZER] = dict(_other_optimizers(reference, record))
    return found


def microbatches(reference: Record, record: Record) -> int:
    ours, theirs = Counter(record.calls), Counter(reference.calls)
    return max(
        [1, len(record.losses), *(ours[name] // theirs[name] for name in ours if theirs[name])]
    )


def _other_optimizers(reference: Reference, record: Record) -> Iterator[tuple[str, Any]]:
    sides = {"ours": record.settings, "theirs": reference.merged("settings")}
    for name in record.updated:
        kinds = {side: own.get(name, {}).get("optimizer", "none") for side, own in sides.items()}
        if kinds["ours"] != kinds["theirs"]:
            yield name, kinds


def facts_of(record: Record) -> dict[Fact, Any]:
    """Returns the facts of a record that only serve to explain a failure."""
    wholes = record.taken_as_whole.items()
    return {
        Fact.TYPES: record.types,
        Fact.TAKEN_AS_WHOLE: {key: [at, kept.cpu().real.tolist()] for key, (at, kept) in wholes},
    }


def is_users_gather(call: Call) -> bool:
    """Whether a gradient might have been meant to flow back through it."""
    return call.op == "all_gather" and "float" in call.dtype and not call.unit


class _FirstUses(dict[str, int]):
    """A module that is never called is used where the one around it is."""

    def __missing__(self, module: str) -> int:
        return self[module.rpartition(".")[0]] if module else -1


def _first_uses(reference: Reference) -> _FirstUses:
    calls = [name for rank in reference.ranks for name in rank.calls]
    return _FirstUses((name, at) for at, name in reversed(list(enumerate(calls))))


def _named(measure: Measure | None, title: str, owner: str) -> Measure | None:
    """`owner` is the parameter or buffer that it belongs to."""
    if measure:
        measure.title, measure.module = title, owner.rpartition(".")[0]
    return measure


def _initial_values(reference: Reference, record: Record, step: int) -> _Measures:
    form = "the initial value of {}" if step == 1 else "the value of {} as the step begins"
    for name, parts in record.start.items():
        for part in parts if (start := reference.whole("start", name)) is not None else ():
            assert start is not None
            dtype = coarsest(start.dtype, part["values"].dtype)
            expected = Expected(start, rounding(dtype) * largest(start), dtype)
            yield _named(expected.measure(Kind.INITIAL_VALUE, name, part), form.format(name), name)


def _loss(reference: Reference, record: Record, found: Findings) -> _Measures:
    theirs = [loss for rank in reference.ranks for loss in rank.losses]
    if not (record.losses and theirs):
        return
    found.loss = [math.fsum(map(number, losses)) for losses in (record.losses, theirs)]
    got, wanted = torch.tensor(found.loss, dtype=torch.float64, device="cpu")
    above, below = _divisors(record.loss_terms), _divisors(reference.own.loss_terms) or [1]
    found.loss_factors = sorted({p / q for p in above for q in below})
    scale = loss_scale(reference.own, found.loss[1])
    expected = Expected(wanted, rounding(found.dtype) * scale, found.dtype, True, scale=scale)
    yield expected.measure(Kind.LOSS, "the loss", {"bounds": [], "values": got})


def loss_scale(record: Record, loss: float) -> float:
    """A loss near zero is a difference of larger terms, and carries their rounding."""
    last = max(map(largest, islice(reversed(record.activations.values()), 1)), default=0.0)
    return max(abs(loss) if math.isfinite(loss) else 0.0, min(last, MASKED) / 10)


def vanishes(scale: float, top: float, dtype: torch.dtype) -> bool:
    """A gradient that is zero on paper, as a key's bias, holds only the rounding of others."""
    return scale <= top * 100 * min(torch.finfo(dtype).eps, 2**-23)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _gradients(reference: Reference, record: Record, size: int, found: Findings) -> _Measures:
    scales = dict(reference.scales)
    for name in reference.shapes.keys() - scales.keys() if record.gradients else ():
        if sizes := [largest(part["values"]) for part in reference.parts("gradients", name)]:
            scales[name] = max(sizes)
    top = max(scales.values(), default=0.0)
    found.has_gradients = top > 0
    for name, parts in record.gradients.items():
        whole, what = reference.whole("gradients", name), f"the gradient of {name}{record.moment}"
        for part in parts:
            if whole is None or part["values"] is None:
                yield _named(_one_sided(name, whole, part, record.moment), what, name)
                continue
            terms = top / 10 if vanishes(scales[name], top, whole.dtype) else scales[name]
            allowed = rounding(found.dtype) * terms * max(1, size**0.5 / 2)
            expected = Expected(whole, allowed, found.dtype, True, scale=scales[name])
            if measure := _named(expected.measure(Kind.GRADIENT, name, part), what, name):
                yield measure
                exact = native = shards.take(whole, part["bounds"])
                if name in reference.native:
                    native = shards.take(reference.native[name], part["bounds"])
                if exact.shape == part["values"].shape:
                    wide = torch.float64 if is_coarse(found.dtype) else torch.float32
                    add_products(found.products, exact, native, part["values"], dtype=wide)


def _one_sided(
    name: str, whole: torch.Tensor | None, part: shards.LocalShard, moment: str
) -> Measure | None:
    if whole is None:
        is_wrong = part["values"] is not None and part["values"].any()
        problem = "is there, though the reference has none"
    else:
        is_wrong = part["bounds"] is not None and shards.take(whole, part["bounds"]).numel()
        problem = f"is missing: the optimizer's {name} has no gradient{moment}"
    return Measure(Kind.GRADIENT, name, math.inf, problem=problem) if is_wrong else None


def add_products(
    products: list[float], *exact_native_own: torch.Tensor, dtype: torch.dtype = torch.float64
) -> None:
    flat = {
        id(t): torch.view_as_real(t.resolve_conj()) if t.is_complex() else t
        for t in exact_native_own
    }
    flat = {key: tensor.flatten().to(dtype) for key, tensor in flat.items()}
    e, n, o = (flat[id(tensor)] for tensor in exact_native_own)
    dot = cache(lambda a, b: float(a @ b))  # The first two are often one tensor.
    for place, pair in enumerate(((e, e), (e, n), (e, o), (n, n), (n, o), (o, o))):
        products[place] += dot(*pair)


def _number(kind: Kind, name: str, ours: float, theirs: float, share: float, dtype: str) -> Any:
    got, wanted = torch.tensor([ours, theirs], dtype=torch.float64, device="cpu")
    expected = Expected(wanted, share * largest(wanted), dtype)
    return expected.measure(kind, name, {"bounds": [], "values": got})


def _norms(reference: Reference, record: Record, dtype: str) -> _Measures:
    for name in record.norms if record.norms.keys() == reference.own.norms.keys() else ():
        (norm, limit), (wanted, their_limit) = record.norms[name], reference.own.norms[name]
        norm *= their_limit / limit if limit else 1  # A script may scale it with the gradients.
        yield _number(Kind.CLIPPING_NORM, name, norm, wanted, 5 * rounding(dtype), dtype)


def buffers(reference: Reference, record: Record) -> Iterator[Measure]:
    """One that is split counts only if it is found in the reference's, as it may be no part."""
    wholes = reference.merged("buffers")
    for name, buffer in record.buffers.items():
        if (whole := wholes.get(name)) is None or whole.isnan().any():
            continue
        dtype = coarsest(record.dtype, reference.own.dtype, buffer.dtype)
        share, scale = (
            rounding(dtype) if rounding(whole.dtype) else 0,
            largest(without_masks(whole)),
        )
        expected = Expected(whole, share * scale, dtype, relative=share, scale=scale)
        part = {"bounds": shards.bounds(whole), "values": buffer}
        if buffer.shape != whole.shape:
            places = locate(buffer.real.double(), whole.real.double(), expected.allowed, False)
            if not places or places[0].error > expected.allowed:
                continue
            part["bounds"] = places[0].indices
        if measure := _named(expected.measure(Kind.BUFFER, name, part), f"the buffer {name}", name):
            measure.is_reordered = measure.is_wrong and _is_reordered(buffer, expected)
            yield measure


def _is_reordered(values: torch.Tensor, expected: Expected) -> bool:
    if values.numel() != expected.values.numel():
        return False
    ours, theirs = (x.real.flatten().double().sort().values for x in (values, expected.values))
    return distance(ours, theirs) <= expected.allowed


def _updates(reference: Reference, record: Record, found: Findings) -> _Measures:
    for name, parts in record.updated.items():
        start, wanted = reference.whole("start", name), reference.whole("updated", name)
        if start is None or wanted is None or not rounding(wanted.dtype):
            continue
        moved = largest(change := wanted - start)
        found.has_trained |= moved > 0
        for part in parts:
            dtype = coarsest(wanted.dtype, part["values"].dtype)
            storing = 2 * torch.finfo(getattr(torch, dtype)).eps * largest(wanted)
            is_stepped = any(name in rank.gradients for rank in reference.ranks)
            allowed = 5 * rounding(dtype) * moved + storing if is_stepped else 0.0
            measure = Expected(wanted, allowed, dtype, scale=moved).measure(Kind.UPDATE, name, part)
            if measure and measure.sample:
                own = part["values"].double() - shards.take(start, part["bounds"])
                measure.ratio = ratio(own, shards.take(change, part["bounds"]).double(), allowed)
            yield _named(measure, f"the updated {name}", name)


def _settings(reference: Reference, record: Record) -> _Measures:
    """Measures each optimizer setting that differs, and each learning rate."""
    wanted = reference.merged("settings")
    for name, own in record.settings.items():
        for key in (key for key in own if key in wanted.get(name, ())):
            for ours, theirs in zip(*map(numbers_in, (own[key], wanted[name][key])), strict=False):
                if key == "lr" or not math.isclose(ours, theirs, rel_tol=1e-6):
                    found = _number(Kind.SETTING, name, ours, theirs, 1e-6, "float32")
                    found.key = key
                    yield _named(found, f"the {setting_name(key)} of {name}", name)


def activations(
    reference: Reference, record: Record, rank: int, only: Container[str] | None = None
) -> Iterator[Measure]:
    """Measures each activation against the part of the reference's, in any call, that fits it best.

    `only` names some modules.
    """
    dtype = coarsest(record.dtype, reference.own.dtype)
    order = {where: at for at, where in enumerate(reference.merged("activations"))}
    calls: dict[tuple[object, ...], list[tuple[Activation, torch.Tensor]]] = {}
    for where, whole in (each for rank in reference.ranks for each in rank.activations.items()):
        calls.setdefault(where[:3], []).append((where, whole))
    for where, tensor in islice(
        record.activations.items(), record.lost_mask and record.lost_mask[1]
    ):
        if where[:3] not in calls or not (only is None or where.module in only):
            continue
        theirs = sorted(calls[where[:3]], key=lambda call: call[0] != where)
        part, wholes = ordinary(tensor.cpu()), [whole for _, whole in theirs]
        if fit := _best_fit(part, wholes, rounding(dtype)):
            expected = Expected(fit[0], rounding(dtype) * largest(fit[0]), dtype)
            name = str(Activation(*where[:3], 0))
            if found := expected.measure(Kind.ACTIVATION, name, {"bounds": fit[1], "values": part}):
                found.title, found.module, found.rank = str(where), where.module, rank
                found.is_output, found.call = where.side == "output", where.call
                found.order, found.shapes = order[theirs[0][0]], [[*part.shape], [*fit[0].shape]]
                found.is_reordered = found.is_wrong and _is_reordered(part, expected)
                yield found


def _best_fit(
    part: torch.Tensor, calls: list[torch.Tensor], share: float
) -> tuple[torch.Tensor, shards.Bounds] | None:
    fits: list[tuple[Place, torch.Tensor]] = []
    for run in runs_of(calls):
        whole = ordinary(joined(calls, run))
        enough, by_rows = share * largest(whole), part.shape[1:] != whole.shape[1:]
        for place in locate(part, whole, enough, False, by_rows)[:1]:
            if place.error <= enough:
                return whole, place.bounds
            fits = [min([*fits, (place, whole)], key=lambda fit: fit[0].error)]
    return (fits[0][1], fits[0][0].bounds) if fits else None


def _modes(reference: Reference, record: Record, rank: int) -> Iterator[Difference]:
    modes, rates = reference.merged("modes"), reference.merged("rates")
    words = {True: "training", False: "eval"}
    for name in sorted(record.modes, key=lambda name: name in record.rates, reverse=True):
        if (ours := record.modes[name]) != modes.get(name, ours):
            text = f"the module {name!r} is in {words[ours]} mode"
            yield Difference(
                Kind.MODE, f"{text}, and the reference's in {words[not ours]} mode", rank
            )
    for name, own in record.rates.items():
        if own != rates.get(name, own):
            ours_, theirs = (" and ".join(map(str, sorted(r))) or 0 for r in (own, rates[name]))
            text = f"the dropout rate of {title(name)} is {ours_}, and the reference's is {theirs}"
            yield Difference(Kind.DROPOUT_RATE, text, rank)


def recomputation(record: Record, rank: int) -> Iterator[Difference]:
    """Yields the first activation that a checkpoint recomputes differently.

    This needs no reference, which would share the fault.
    """
    for key, again in record.recomputed:
        firsts = (t if t.shape == again.shape else sample(t) for t in record.computed[key][::-1])
        ours, error = ordinary(again.cpu().real), math.inf
        allowed = 10 * rounding(coarsest(again.dtype, record.dtype)) * largest(ours)
        for first in (first for first in firsts if first.shape == again.shape):
            if (error := min(error, distance(ordinary(first.cpu().real), ours))) <= allowed:
                break
        if allowed < error < math.inf:
            text = f"{key[0]} is not the same when backward recomputes it: off by {error:.2e}"
            yield Difference(Kind.RECOMPUTATION, text, rank)
            return


def _other_draws(reference: Reference, record: Record) -> Iterator[Difference]:
    if record.lost_mask:
        text = f"the reference has no input like that of the dropout at {record.lost_mask[0]}"
        yield Difference(Kind.LOST_MASK, text, is_fault=False)
    for line, drawn in record.draws.items():
        if (theirs := reference.own.draws.get(line, drawn)) != drawn:
            text = (
                f"{line} draws {drawn} random numbers on a rank and {theirs} in the reference, "
                "so the two get different ones"
            )
            yield Difference(Kind.OTHER_DRAWS, text, is_fault=False)
