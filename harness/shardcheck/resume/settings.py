"""Do the learning rate and the optimizer's other settings go on as they did?"""

import math
from typing import Any

from shardcheck.protocol.wording import name_ranks
from shardcheck.resume.comparison import Ranks, StepComparison


def compare(runs: StepComparison) -> None:
    runs.found.compared.append("settings")
    told: set[str] = set()
    for at, (old, new) in enumerate(runs.steps):
        changed = _changed(old, new)
        for key in sorted(changed.keys() - told):
            (ranks, got, was), step = changed[key], runs.first.start + at
            name = "learning rate (lr)" if key == "lr" else key
            text = f"the optimizer's {name} is {_shown(got)} at step {step}, and was {_shown(was)}"
            if key == "lr" and _grows_with_the_ranks(runs, got, was):
                runs.found.notes.append(f"{text}, as the script scales it with the ranks")
            else:
                cause = f"\n  {_cause_of_rate(runs, got, at)}" if key == "lr" else ""
                runs.found.faults.append(f"on {name_ranks(ranks)}, {text}{cause}")
        told |= changed.keys()


def _changed(old: Ranks, new: Ranks) -> dict[str, tuple[set[int], Any, Any]]:
    """For each setting: the ranks, and one parameter's new and old value."""
    of_all = {name: own for record in old.values() for name, own in record.settings.items()}
    found: dict[str, tuple[set[int], Any, Any]] = {}
    for rank, record in new.items():
        wanted = old[rank].settings if len(old) == len(new) else of_all
        for name in (name for name in record.settings if name in wanted):
            for key in record.settings[name].keys() & wanted[name].keys():
                got, was = record.settings[name][key], wanted[name][key]
                if not _is_close(got, was):
                    found.setdefault(key, (set(), got, was))[0].add(rank)
    return found


def _is_close(a: Any, b: Any) -> bool:
    are_numbers = isinstance(a, float) and isinstance(b, float)
    return math.isclose(a, b, rel_tol=1e-7) if are_numbers else bool(a == b)


def _grows_with_the_ranks(runs: StepComparison, got: float, was: float) -> bool:
    ratio = len(runs.new) / len(runs.old)
    return runs.is_resized and (_is_close(got, was * ratio) or _is_close(got, was * ratio**0.5))


def _cause_of_rate(runs: StepComparison, rate: float, at: int) -> str:
    rates = (next(iter(pauses.values())).rate for pauses in runs.first.pauses)
    steps = [number for number, old in enumerate(rates, 1) if _is_close(old, rate)]
    if at + 1 in steps:
        return f"that is step {at + 1}'s: the schedule starts again; restore the scheduler"
    if steps:
        nearest = min(steps, key=lambda number: abs(number - runs.first.start - at))
        return f"that is step {nearest}'s: the schedule has lost its place"
    return "the scheduler, or the count of steps that it follows, was not restored"


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
