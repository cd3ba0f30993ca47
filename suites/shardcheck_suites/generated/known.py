"""Which known bug of torch a drawn case would meet, so that it does not bury new ones."""

from collections.abc import Callable

from shardcheck_suites.generated.cases import Case
from shardcheck_suites.support.releases import has_bug

SIGNS: dict[str, Callable[[Case], object]] = {
    "stale-root": lambda case: case.evaluates == "nothing",
    "divided-twice": lambda case: (
        case.factor
        and (case.shards or case.size) == 1
        and (case.forces_sum or case.policy == "fp16")
    ),
    "empty-parameter": lambda case: any(x.hidden == 0 and x.calls for x in case.layers),
    "columns-fewer-ranks": lambda case: case.columns and type(case.reshard) is int,
    "idle-unit-held-sync": lambda case: (
        case.policy == "bf16_wide"
        and case.accumulates == "held_sync"
        and any(x.wrap != "root" and not x.calls for x in case.layers)
    ),
    "inference-first": lambda case: case.first == "inference",
    "thawed-dtype": lambda case: (
        case.policy != "none"
        and (case.first == "frozen" or (case.thaws and any(x.frozen == "all" for x in case.layers)))
    ),
}


def known_bug_in(case: Case) -> str | None:
    return next((name for name, sign in SIGNS.items() if has_bug(name) and sign(case)), None)
