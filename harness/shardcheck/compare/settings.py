"""Which of the optimizer's settings differ from one process's by the user's own choice.

Those are a constant factor on the learning rate, and a schedule that is the same in samples.
"""

import math
from collections.abc import Iterator

from shardcheck.compare.trials import Replayed
from shardcheck.oracle.findings import numbers_in
from shardcheck.protocol.wording import setting_name

_SLACK = 2e-6
_Setting = tuple[str, str]
"""A parameter's name, and a key of its group."""
_Series = list[tuple[float, ...]]


def chosen(steps: list[Replayed]) -> dict[_Setting, str]:
    """Returns the optimizer's settings that differ by the user's choice, each with its note."""
    notes = {}
    for (name, key), ranks, own in _differing(steps):
        at = next(at for at, each in enumerate(ranks) if not _are_close(each, own[at]))
        text = (
            f"the {setting_name(key)} is {_shown(ranks[at])} on the ranks, and {_shown(own[at])} "
            "in one process"
        )
        if _has_one_factor(key, ranks, own):
            notes[name, key] = f"{text}; the ranks' was used"
        elif _is_same_in_samples(key, ranks, own, steps[0].growth):
            notes[name, key] = f"{text}, as its schedule goes by samples; the ranks' was used"
    return notes


def steps_needed(steps: list[Replayed]) -> int:
    """Returns how many steps the reference must take.

    To compare schedules, it must go on until it has seen as many samples as the ranks.
    """
    is_open = not all(_has_one_factor(key, *series) for (_, key), *series in _differing(steps))
    return sum(bool(step.ranks_settings) for step in steps) * steps[0].growth if is_open else 0


def _differing(steps: list[Replayed]) -> Iterator[tuple[_Setting, _Series, _Series]]:
    """Yields each setting that differs, with the ranks' values and the reference's.

    The reference may have taken more steps, and so have more values.
    """
    settings = {(n, key): None for step in steps for n, own in step.settings.items() for key in own}
    for name, key in settings:
        own = [step for step in steps if numbers_in(step.settings.get(name, {}).get(key))]
        both = [step for step in own if numbers_in(step.ranks_settings.get(name, {}).get(key))]
        ranks = [numbers_in(step.ranks_settings[name][key]) for step in both]
        series = [numbers_in(step.settings[name][key]) for step in own]
        if not all(map(_are_close, ranks, series)):
            yield (name, key), ranks, series


def _has_one_factor(key: str, ranks: _Series, own: _Series) -> bool:
    pairs = [(a[0], b[0]) for a, b in zip(ranks, own, strict=False)]
    factor = next((a / b for a, b in pairs if b), 0.0)
    return key == "lr" and factor > 0 and all(_are_close((a,), (b * factor,)) for a, b in pairs)


def _is_same_in_samples(key: str, ranks: _Series, own: _Series, growth: int) -> bool:
    """A step of the ranks' stands for `growth` of the reference's, give or take half."""

    def follows(factor: float) -> bool:
        for at, values in enumerate(ranks):
            near = own[max(at * growth - growth // 2, 0) : (at + 1) * growth]
            if not near:
                return False
            for value, column in zip(values, zip(*near, strict=True), strict=True):
                if not min(column) * (1 - _SLACK) <= value / factor <= max(column) * (1 + _SLACK):
                    return False
        return True

    factors = [1.0]
    if key == "lr" and ranks[0][0] and own[0][0]:
        factors += [ranks[0][0] / own[0][0]]
    return growth > 1 and any(map(follows, factors))


def _are_close(a: tuple[float, ...], b: tuple[float, ...]) -> bool:
    return all(math.isclose(x, y, rel_tol=_SLACK / 2) for x, y in zip(a, b, strict=False))


def _shown(values: tuple[float, ...]) -> str:
    return ", ".join(f"{value:.6g}" for value in values)
