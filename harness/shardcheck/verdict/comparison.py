"""From what the ranks measured against a reference to the first difference, and its cause."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardcheck.protocol.scripts import KINDS, Compared, Measure, Reading
from shardcheck.protocol.wording import count, meanings

Ranks = list[tuple[int, Compared]]
_MARGIN = 3
"""On what a disturbed run of the reference showed."""
_MOST_NOISE, _MOST_NOISE_IN_HALF = 0.05, 0.5
_LEAST_SLOPE = 0.01
_FINE = 1e-6
"""An epsilon between float32's and half precision's."""
_NOISY = ("activation", "gradient", "clipping norm", "update")
_EXPLANATORY = ("input", "activation")


class Point(NamedTuple):
    """One tensor in one step, on the rank where it is furthest off."""

    step: int
    rank: int
    measure: Measure
    allowed: float

    @property
    def is_wrong(self) -> bool:
        return not self.measure.error <= self.allowed


@dataclass
class Difference:
    """The first."""

    step: int
    kind: str
    text: str
    is_fault: bool = True
    """Otherwise it only means that the runs cannot be compared."""
    is_gross: bool = True
    """Whether no other measure of the noise could explain it."""


class Comparison:
    """`noise` is a second run of the reference, disturbed as by rounding, against the first."""

    def __init__(self, ranks: Ranks, noise: Ranks, has_own_arguments: bool) -> None:
        self._ranks, self._has_own_arguments = ranks, has_own_arguments
        self.steps = sorted({compared.step for _, compared in ranks})
        self.epsilon = max((compared.epsilon for _, compared in ranks), default=0.0)
        self._shares: dict[tuple[str, str], float] = {}
        """Each tensor's noise over its size, in its worst step: a ReLU flips in one of them."""
        for measure in (m for _, compared in noise for m in compared.measures if _size(m)):
            key = measure.kind, measure.name
            self._shares[key] = max(self._shares.get(key, 0.0), measure.error / _size(measure))
        # The noise on a few elements may be small by luck, so use at least the typical one.
        gradients = [share for (kind, _), share in self._shares.items() if kind == "gradient"]
        self._typical = statistics.median(gradients or [0.0])
        self.points = [point for step in self.steps for point in self._points(step)]

    def _points(self, step: int) -> list[Point]:
        worst: dict[tuple[int, int, str], Point] = {}
        for rank, compared in _of(self._ranks, step):
            for measure in compared.measures:
                spread = self._shares.get((measure.kind, measure.name), 0.0) * _size(measure)
                if measure.kind in ("gradient", "clipping norm"):
                    spread = max(spread, self._typical * measure.scale)
                point = Point(step, rank, measure, measure.allowed + _MARGIN * spread)
                key = KINDS.index(measure.kind), measure.order, measure.name
                worst[key] = max(worst.get(key, point), point, key=_excess)
        return [worst[key] for key in sorted(worst)]

    def judged_points(self) -> list[Point]:
        """Without the activations that differ by right, as in a step whose gradients agree."""
        failing = {p.step for p in self.points if p.is_wrong and p.measure.kind not in _EXPLANATORY}
        return [point for point in self.points if not point.is_wrong or point.step in failing]

    def unrepeatable(self, epsilon: float) -> str:
        """Of a disturbed run of the reference: how it differs by more than that explains."""
        for step in self.steps:
            for point in (p for p in self.points if p.step == step and p.is_wrong):
                kind, is_far = point.measure.kind, point.measure.error > point.measure.scale / 5
                if kind in ("initial value", "setting") or (kind == "input" and is_far):
                    return f"step {step}: {_title(point)} is not the same twice"
            slope, scatter = _fit(_of(self._ranks, step))
            most = _MOST_NOISE_IN_HALF if epsilon > _FINE else _MOST_NOISE
            if not (moved := math.hypot(slope - 1, scatter)) <= most:
                return f"step {step}: the gradients move by {moved:.0%} from one run to the next"
        return ""

    def first_difference(self) -> Difference | None:
        for step in self.steps:
            ranks = _of(self._ranks, step)
            if obstacle := next((c.obstacle for _, c in ranks if c.obstacle), None):
                return Difference(step, "model", obstacle, is_fault=False)
            if found := next(self._differences(step, ranks), None):
                excuse = next((compared.excuse for _, compared in ranks if compared.excuse), "")
                if excuse and found.is_fault and found.kind in (*_EXPLANATORY, "gradient"):
                    return Difference(step, found.kind, excuse, is_fault=False)
                return found
        return None

    def _differences(self, step: int, ranks: Ranks) -> Iterator[Difference]:
        points = [point for point in self.points if point.step == step]
        wrong = {
            kind: [p for p in points if p.measure.kind == kind and p.is_wrong] for kind in KINDS
        }
        if wrong["initial value"]:
            yield self._describe(wrong["initial value"], ranks)
        scale = self._wrong_scale(ranks)
        if wrong["gradient"] or wrong["clipping norm"] or scale:
            yield from self._other_samples(step, ranks)
            if wrong["input"]:
                yield self._describe(wrong["input"], ranks)
            if lasting := _lasting([p for p in points if p.measure.kind == "activation"]):
                yield self._describe(lasting[:1], ranks)
            if wrong["gradient"]:
                gradients = [point for point in points if point.measure.kind == "gradient"]
                yield self._describe_gradients(wrong["gradient"], gradients, wrong, ranks)
        for kind in ("clipping norm", "setting", "update"):
            if wrong[kind]:
                yield self._describe(wrong[kind], ranks)
        if scale:
            yield Difference(step, "gradient", f"step {step}: {scale}")

    def _other_samples(self, step: int, ranks: Ranks) -> Iterator[Difference]:
        # Ranks with the same batch, as under tensor parallelism, count once.
        readings = list({c.reading.digest: c.reading for _, c in ranks if c.reading}.values())
        if not readings:
            return
        first, ours = readings[0], sum(reading.samples for reading in readings)
        theirs, is_known = first.reference_samples, all(r.found is not None for r in readings)
        has_others = any(reading.has_others for reading in readings)
        is_split_otherwise = sum(r.elements for r in readings) == first.reference_elements
        reads_more = ours > theirs and (has_others or not is_known)
        reads_less = ours < theirs and self._has_own_arguments
        if (reads_more or reads_less) and not is_split_otherwise:
            yield Difference(step, "batch size", _other_sizes(step, readings), is_fault=False)
        found = len({index for reading in readings for index in reading.found or ()})
        if has_others or found < theirs:
            yield from _other_order(step, readings)
        if not is_known:
            return
        if not has_others and (found < theirs or ours != theirs):
            twice = ", some of them twice" * (ours > found)
            text = (
                f"step {step}: the inputs differ: the ranks together read {found} of the "
                f"reference's {count(theirs, 'sample')}{twice}. Hint: check each rank's offset, "
                "and what becomes of the remainder of a division."
            )
            yield Difference(step, "input", text)

    def _wrong_scale(self, ranks: Ranks) -> str:
        """Rounding in half precision hides it in single elements, and cancels in the slope."""
        slope, scatter = _fit(ranks)
        if self.epsilon <= _FINE or abs(slope - 1) <= max(_LEAST_SLOPE, scatter / 2):
            return ""
        return (
            f"the gradients are on the whole {slope:.3f} times the reference's, though rounding "
            "could explain each one alone"
        )

    def _describe(self, wrong: list[Point], ranks: Ranks, *more: str) -> Difference:
        first, *others = wrong
        measure, dtype = first.measure, max((c for _, c in ranks), key=lambda c: c.epsilon).dtype
        lines = [
            f"step {first.step}, rank {first.rank}: {_title(first)} differs from the reference's",
            f"  {measure.detail}",
        ]
        is_a_tensor = measure.kind not in ("input", "setting")
        if is_a_tensor:
            lines.append(f"  off by {measure.error:.2e}; {dtype} allows {first.allowed:.2e}")
        if measure.ratio and abs(measure.ratio - 1) > 1e-4:
            numbers = {what: n for _, compared in ranks for what, n in compared.numbers.items()}
            equals = meanings(measure.ratio, numbers, max(1e-3, 4 * self.epsilon))
            which = f", which is {', and '.join(equals)}" if equals else ""
            lines.append(f"  it is {measure.ratio:.5g} times the reference's{which}")
        if others and is_a_tensor:
            names = [point.measure.name for point in others]
            lines.append(f"also different: {', '.join(names[:8])}{', ...' * (len(names) > 8)}")
        hint = measure.hint or "".join(more) or _hint(first)
        text = "\n".join([*lines, *filter(None, [hint])])
        is_gross = measure.kind not in _NOISY or measure.error > 1000 * first.allowed
        return Difference(first.step, measure.kind, text, is_gross=is_gross)

    def _describe_gradients(
        self, wrong: list[Point], every: list[Point], by_kind: dict[str, list[Point]], ranks: Ranks
    ) -> Difference:
        ratios = [point.measure.ratio for point in wrong]
        is_common = all(r and math.isclose(r, ratios[0] or 0, rel_tol=0.02) for r in ratios)
        if all(ratios) and by_kind["clipping norm"]:
            norm = by_kind["clipping norm"][0].measure
            if not math.isclose(norm.ratio or 0, ratios[0] or 0, rel_tol=0.02):
                return self._describe(by_kind["clipping norm"], ranks)
        if is_common and 2 * len(wrong) > len(every):
            hint = (
                "All are off by one factor. Hint: look at what the loss and the gradients are "
                "divided by, and whether the ranks sum where they should average."
            )
            return replace(self._describe(wrong, ranks, hint), kind="scale")
        hint = self._wrong_scale(ranks)
        if 2 * len(wrong) > len(every):
            hint = (
                "Hint: look at the labels, the loss and the reduction. If the ranks have unequal "
                "numbers of tokens, a mean of their means is not the mean over all."
            )
        return self._describe(wrong[::-1], ranks, hint)  # In the order of backward.


def _of(ranks: Ranks, step: int) -> Ranks:
    return sorted((each for each in ranks if each[1].step == step), key=lambda each: each[0])


def _size(measure: Measure) -> float:
    """A gradient that is zero on paper is all noise."""
    return max(measure.scale, measure.allowed)


def _excess(point: Point) -> tuple[bool, float]:
    """Of ranks that are wrong, the first is named."""
    return point.is_wrong, 0.0 if point.is_wrong else point.measure.error


def _fit(ranks: Ranks) -> tuple[float, float]:
    """The slope of all gradients over the reference's, and the size of what is left."""
    xx, xy, yy = (sum(compared.products[n] for _, compared in ranks) for n in range(3))
    if not 0 < xx < math.inf:
        return 1.0, 0.0
    return xy / xx, math.sqrt(max(yy / xx - (xy / xx) ** 2, 0))


def _lasting(activations: list[Point]) -> list[Point]:
    """None lasts if the forward ends rightly, nor one inside a module whose output is right."""
    if not activations or not activations[-1].is_wrong:
        return []
    right = tuple(f"{point.measure.name}." for point in activations if not point.is_wrong)
    return [p for p in activations if p.is_wrong and not p.measure.name.startswith(right)]


def title(kind: str, name: str, step: int) -> str:
    if kind == "initial value" and step > 1:
        return f"the value of {name} as the step begins"
    forms = {"input": "input {}", "activation": "the output of {}", "setting": "the {}"}
    return forms.get(kind, f"the {kind} of {{}}").format(name or "the model")


def _title(point: Point) -> str:
    return title(point.measure.kind, point.measure.name, point.step)


def _hint(point: Point) -> str:
    if point.measure.kind == "initial value" and point.step > 1:
        return "The optimizer's update was right. Hint: look at what else changes the parameters."
    return {
        "initial value": "Hint: build the model from the same seed on every rank.",
        "input": "Hint: the ranks must together read the reference's samples, in any order.",
        "clipping norm": (
            "Hint: clip after the gradients are averaged, by a norm that counts each element "
            "once: over all shards and stages, and not again for each replica."
        ),
        "setting": "Hint: look at how it depends on the number of ranks, and at the scheduler.",
        "update": "Its gradient and learning rate were right, so look at the optimizer.",
    }.get(point.measure.kind, "")


def _other_sizes(step: int, readings: list[Reading]) -> str:
    ours, theirs = sum(reading.samples for reading in readings), readings[0].reference_samples
    return (
        f"in step {step} the ranks together read {count(ours, 'sample')}, and the reference "
        f"{theirs}. That is no bug, if the batch size is that of one rank. Give the reference the "
        f'whole batch with the script\'s own option, as in --reference-args "--batch-size {ours}".'
    )


def _other_order(step: int, readings: list[Reading]) -> Iterator[Difference]:
    """Reasons for other samples that are no fault. Ranks that shuffle apart are one."""
    first = readings[0]
    shuffle_alike = all(reading.shuffles == first.shuffles for reading in readings)
    if shuffle_alike and first.shuffles != first.reference_shuffles[: len(first.shuffles) or 1]:
        yield Difference(step, "shuffling", "the runs shuffle their samples differently", False)
    if first.splits_a_stream:
        text = (
            "the runs read different samples, as the script splits a stream among its ranks. "
            "Hint: give the reference as many ranks, with --reference-size."
        )
        yield Difference(step, "stream", text, is_fault=False)
