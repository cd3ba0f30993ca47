"""The verdict on a step: from all ranks' findings to the first thing that differs, if any does."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from shardcheck.oracle.findings import Difference, Evidence, Findings, Measure
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.replicas import disagreement
from shardcheck.oracle.tolerance import coarsest, is_coarse, rounding, wrong_slope
from shardcheck.protocol.wording import count, dimensions_named, first_line, meanings, some

CERTAIN = (
    Kind.RECOMPUTATION,
    Kind.MASKS,
    Kind.MODE,
    Kind.DROPOUT_RATE,
    Kind.BATCH_SIZE,
    Kind.INITIAL_VALUE,
)
"""The kinds that neither rounding nor chance could explain."""
NOISY = (
    Kind.ACTIVATION,
    Kind.LOSS,
    Kind.GRADIENT,
    Kind.SLOPE,
    Kind.CLIPPING_NORM,
    Kind.BUFFER,
    Kind.UPDATE,
)
"""The kinds in which rounding shows."""


def first_difference(evidence: Evidence) -> Difference | None:
    found = next(_differences(evidence), None)
    if not found or found.kind not in (*NOISY[:-1], Kind.INPUT):
        return found
    caveats = [caveat for rank in evidence.ranks for caveat in rank.caveats]
    if found.kind in (Kind.INPUT, Kind.ACTIVATION):  # They come before the optimizer's step.
        caveats = [caveat for caveat in caveats if caveat.kind != Kind.REDUCED_IN_THE_STEP]
    elif not wrong_loss(evidence):  # A right forward shows that the slices were guessed rightly.
        caveats = [caveat for caveat in caveats if caveat.kind != Kind.UNMATCHED_PARAMETER]
    if common_ratio(evidence):  # Only an optimizer that sums where we average could explain that.
        caveats = [caveat for caveat in caveats if caveat.kind == Kind.REDUCED_IN_THE_STEP]
    # What is wrong before a mask was lost is a fault, unless it is only laid out in another way.
    shapes = found.measure.shapes if found.measure else []
    is_earlier = bool(shapes) and shapes[0][1:] == shapes[1][1:]
    for caveat in caveats:
        if not (caveat.kind == Kind.LOST_MASK and is_earlier):
            return replace(caveat, text=f"{caveat.text}\nand so {first_line(found.text)}")
    return found


def has_wrong_result(evidence: Evidence) -> bool:
    """Whether a loss, a gradient, a clipping norm or a buffer is wrong."""
    return any(_results(evidence))


def could_not_fail(has_gradients: bool, has_trained: bool) -> Difference | None:
    """Says why a run in which nothing differed could not have failed, if that is so."""
    if not has_gradients:
        text = "every gradient is zero, in the reference too, so no fault could have shown"
        return Difference(Kind.ZERO_GRADIENTS, text, is_fault=False)
    if not has_trained:
        text = "nothing was trained: no step changed any parameter, in the reference either"
        return Difference(Kind.NOTHING_TRAINED, text, is_fault=False)
    return None


def _differences(evidence: Evidence) -> Iterator[Difference]:
    """Yields a step's differences in order of precedence. Only the first is ever asked for."""
    yield from (fault for rank in evidence.ranks for fault in rank.faults)
    yield from _masks(evidence)
    yield from _describe(evidence, evidence.wrong(Kind.INITIAL_VALUE))
    whole = {(rank.rank, module) for rank in evidence.ranks for module in rank.whole}
    wrong = [m for m in evidence.measures(Kind.ACTIVATION) if m.is_wrong]
    wrong = [m for m in wrong if (m.rank, m.module) in whole and m.shapes[0] == m.shapes[1]]
    # Other activations may differ with no fault, as partial sums do, so they only explain.
    if result := next(_results(evidence), None):
        # Other inputs would change the gradients' direction, and not only their size.
        is_only_scaled = result.kind == Kind.CLIPPING_NORM
        yield from (d for d in _samples(evidence) if not (is_only_scaled and d.kind == Kind.INPUT))
        if not is_only_scaled and (result.kind != Kind.BUFFER or not wrong):
            yield from _lasting_activation(evidence, result)
    yield from _describe(evidence, sorted(wrong, key=lambda measure: measure.order)[:1])
    yield from filter(None, [result])
    yield from _describe(evidence, evidence.wrong(Kind.UPDATE))
    yield from _describe(evidence, evidence.wrong(Kind.SETTING)[:1])


def _results(evidence: Evidence) -> Iterator[Difference]:
    """What forward and backward have left."""
    if not any(rank.loss_factors for rank in evidence.ranks):
        yield from _describe(evidence, evidence.wrong(Kind.LOSS))
    wrong, norms = evidence.wrong(Kind.GRADIENT), evidence.wrong(Kind.CLIPPING_NORM)[:1]
    if norms and _is_scaled_by_clipping(evidence, norms[0]):
        scaled = f"and so every gradient is {wrong[0].ratio:.5g} times the reference's"
        yield from _describe(evidence, norms, scaled)
    if wrong:
        yield _gradients(evidence, wrong)
    yield from _describe(evidence, norms)
    yield from _slope(evidence)
    if text := wrong_loss(evidence):
        losses = [rank for rank in evidence.ranks if rank.loss]
        own = sorted(rank.loss[0] for rank in losses)
        if own[0] < losses[0].loss[1] < own[-1] and all(r.may_weigh_gradients for r in losses):
            yield Difference(Kind.WEIGHTED_LOSS, text, is_fault=False)
        yield Difference(Kind.LOSS, f"the loss is wrong: {text}")
    is_shuffled = any(rank.reading for rank in evidence.ranks)  # A queue keeps the samples' order.
    buffers = [m for m in evidence.wrong(Kind.BUFFER) if not (is_shuffled and m.is_reordered)]
    yield from _describe(evidence, buffers)


def _is_scaled_by_clipping(evidence: Evidence, norm: Measure) -> bool:
    """Whether all gradients are off by one factor, which the norm does not merely follow."""
    factor = common_ratio(evidence)
    return bool(factor and not math.isclose(norm.ratio or 0, factor, rel_tol=0.02))


def _describe(evidence: Evidence, wrong: list[Measure], *more: str) -> Iterator[Difference]:
    if not wrong:
        return
    first, lines = wrong[0], [str(wrong[0])]
    if equals := meaning_of(first, evidence):
        lines.append(f"  {first.ratio:.5g} is {', and '.join(equals)}")
    if first.kind not in (Kind.INPUT, Kind.ACTIVATION, Kind.LOSS):
        lines += found.lines() if (found := disagreement(first, evidence)) else []
    if others := [m.name for m in sorted(wrong[1:], key=lambda measure: measure.order)]:
        alike = first.kind == Kind.GRADIENT and common_ratio(evidence)
        more = (*more, f"also wrong{', by the same factor' if alike else ''}: {some(others)}")
    yield Difference(first.kind, "\n".join([*lines, *filter(None, more)]), first.rank, first)


def meaning_of(measure: Measure, evidence: Evidence) -> list[str]:
    """The sizes that its ratio has to do with."""
    microbatches = max(rank.facts.get(Fact.MICROBATCHES, 1) for rank in evidence.ranks)
    sizes = (evidence.fact(Fact.SIZES) or {}) | {"the number of microbatches": microbatches}
    return meanings(measure.ratio, sizes, _slack(measure)) if measure.ratio else []


def _slack(measure: Measure) -> float:
    """Within which two ratios are the same."""
    return max(1e-3, 2 * rounding(measure.dtype))


def _share_a_ratio(wrong: list[Measure]) -> bool:
    return all(
        m.ratio and math.isclose(m.ratio, wrong[0].ratio or 0, rel_tol=_slack(m)) for m in wrong
    )


def common_ratio(evidence: Evidence) -> float | None:
    """The factor by which all gradients that are large enough to tell are wrong."""
    wrong = evidence.wrong(Kind.GRADIENT)
    telling = {m.name for m in evidence.measures(Kind.GRADIENT) if m.scale > 10 * m.allowed}
    return (
        wrong[0].ratio if wrong and len(wrong) >= len(telling) and _share_a_ratio(wrong) else None
    )


def _gradients(evidence: Evidence, wrong: list[Measure]) -> Difference:
    """Names the first that backward computed, unless their order says nothing."""
    if not _share_a_ratio(wrong):
        wrong = sorted(wrong, key=lambda measure: -measure.order)
    also = [
        first_line(str(m))
        for kind in (Kind.CLIPPING_NORM, Kind.BUFFER)
        for m in evidence.wrong(kind)[:1]
    ]
    return next(_describe(evidence, wrong, *also, wrong_loss(evidence)))


def _slope(evidence: Evidence) -> Iterator[Difference]:
    """Finer dtypes show a wrong scale in each gradient."""
    if not is_coarse(coarsest("float32", *(rank.dtype for rank in evidence.ranks))):
        return
    if slope := wrong_slope(products(evidence), max(rank.slack for rank in evidence.ranks)):
        text = f"the gradients are on the whole {slope:.3f} times the reference's"
        yield Difference(Kind.SLOPE, f"{text}, though rounding could explain each one alone")


def products(evidence: Evidence) -> list[float]:
    return [sum(terms) for terms in zip(*(rank.products for rank in evidence.ranks), strict=True)]


def wrong_loss(evidence: Evidence) -> str:
    """Describes a wrong loss, or returns "".

    Ranks that split a loss may sum it or average it, and divide the gradients later.
    """
    ranks = [rank for rank in evidence.ranks if rank.loss]
    if not (factors := {factor for rank in ranks for factor in rank.loss_factors}):
        return ""
    total, wanted = sum(r.loss[0] for r in ranks), statistics.fmean(r.loss[1] for r in ranks)
    allowed = statistics.fmean(measure.allowed for measure in evidence.measures(Kind.LOSS))
    if any(abs(total / factor - wanted) <= allowed for factor in factors):
        return ""
    return f"the ranks' mean loss is {total / len(ranks):.6g}, and the reference gets {wanted:.6g}"


def _masks(evidence: Evidence) -> Iterator[Difference]:
    first: dict[tuple[str, str], Findings] = {}
    for rank in evidence.ranks:
        for part, (line, seed) in rank.mask_seeds.items():
            if (peer := first.setdefault((rank.batch, part), rank)).mask_seeds[part][1] != seed:
                ours, theirs = (each.facts.get(Fact.PLACE, {}) for each in (rank, peer))
                apart = [name for name in ours if ours[name] != theirs.get(name)]
                along = f" along {dimensions_named(apart)}" if apart else ""
                text = (
                    f"the dropout at {line} is on an activation that is replicated{along}, but "
                    f"rank {peer.rank} and rank {rank.rank} would draw different masks, so the "
                    "replicas disagree from there on"
                )
                yield Difference(Kind.MASKS, text)


def _lasting_activation(evidence: Evidence, result: Difference) -> Iterator[Difference]:
    lasting = [measure for rank in evidence.ranks for measure in [*_lasting(rank, evidence)][::-1]]
    on = "" if result.rank is None else f", on rank {result.rank},"
    # A single number is often a rank's own mean, which differs from the whole batch's by right.
    if any(rank.loss_factors for rank in evidence.ranks) and not wrong_loss(evidence):
        lasting = [measure for measure in lasting if not measure.is_scalar]
    first = sorted(lasting, key=lambda m: (m.is_scalar, m.order))[:1]
    yield from _describe(evidence, first, f"and so{on} {first_line(result.text)}")


def is_partial_sum(measure: Measure, evidence: Evidence) -> bool:
    return bool((found := disagreement(measure, evidence)) and found.right == "sum")


def _lasting(rank: Findings, evidence: Evidence) -> Iterator[Measure]:
    """Yields the wrong activations whose error is still there at the end of the forward.

    An error inside a module does not last if that module's output is right.
    """

    def call(measure: Measure) -> tuple[str, int]:
        return measure.module, measure.call

    def side(measure: Measure) -> tuple[str, bool]:
        return measure.module, measure.is_output

    known = [m for m in rank.measures if m.kind == Kind.ACTIVATION]
    known = [m for m in known if not (m.is_wrong and is_partial_sum(m, evidence))]
    end = max(known, key=lambda measure: measure.order, default=None)
    if not any(m.is_wrong and side(m) == side(end) for m in known if end):
        return
    spoilt = {call(m) for m in known if m.is_wrong and side(m)[1]}
    returns_rightly: dict[str, bool] = {}
    for measure in reversed(known):
        if side(measure)[1]:
            returns_rightly[measure.module] = call(measure) not in spoilt
        parts = measure.module.split(".")
        enclosing = (".".join(parts[:length]) for length in range(len(parts) + 1))
        if measure.is_wrong and not any(map(returns_rightly.get, enclosing)):
            yield measure


def _samples(evidence: Evidence) -> Iterator[Difference]:
    """Ranks with the same batch, as under tensor parallelism, count once."""
    readings = list({r.reading.digest: r.reading for r in evidence.ranks if r.reading}.values())
    if len({reading.reference_samples for reading in readings}) != 1:
        return  # There are none, or the ranks have counted different inputs, as queries and texts.
    ours, theirs = sum(reading.samples for reading in readings), readings[0].reference_samples
    found = len({index for reading in readings for index in reading.found or ()})
    if any(reading.found is None or reading.has_others for reading in readings):
        if ours != theirs and sum(r.elements for r in readings) != readings[0].reference_elements:
            text = f"the ranks together read {count(ours, 'sample')}, and the reference {theirs}"
            yield Difference(Kind.BATCH_SIZE, text, is_fault=False)
    elif found < theirs or ours != theirs:
        text = (
            f"the inputs differ: the ranks together read {found} of the reference's "
            f"{count(theirs, 'sample')}{', some of them twice' if ours > found else ''}"
        )
        yield Difference(Kind.SHARE_OF_SAMPLES, text)
    for wrong in _describe(evidence, evidence.wrong(Kind.INPUT)[:1]):
        # Where the ranks load the same batch and split it themselves, a wrong share is theirs.
        yield replace(wrong, is_fault=bool(evidence.fact(Fact.ONE_BATCH)))
