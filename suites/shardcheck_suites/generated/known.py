"""Which known bug of torch a drawn case would meet, so that it does not bury new ones."""

from collections.abc import Callable

import torch
from packaging.specifiers import SpecifierSet

from shardcheck_suites.generated.cases import Case
from shardcheck_suites.generated.mixtures import Mixed
from shardcheck_suites.support.layouts import Layout
from shardcheck_suites.support.pipelines import SPLITTING, V_SHAPED, stages_per_rank
from shardcheck_suites.support.releases import RELEASE, has_bug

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


def _has_an_empty_shard(length: int, ranks: int) -> bool:
    return -(-length // ranks) * (ranks - 1) >= length


SIGNS_IN_MIXTURES: dict[str, Callable[[Mixed, Layout], object]] = {
    "split-backward-resharded": lambda case, layout: (
        layout.pp > 1 and layout.schedule in SPLITTING and layout.uses_fsdp and layout.reshards
    ),
    "frozen-first-stage": lambda case, layout: (
        layout.pp > 1 and layout.schedule in SPLITTING and case.frozen == "0"
    ),
    "empty-parameter": lambda case, layout: (
        layout.uses_fsdp
        and any(_has_an_empty_shard(length, layout.tp) for length in (case.hidden, case.words))
    ),
    "empty-vocabulary-shard": lambda case, layout: (
        case.words >= layout.tp and _has_an_empty_shard(case.words, layout.tp)
    ),
    "empty-class-shard": lambda case, layout: (
        layout.splits_loss and _has_an_empty_shard(case.words, layout.tp)
    ),
    "in-place-on-one-row": lambda case, layout: (
        case.resumed and min(case.hidden, case.words) < layout.tp
    ),
    "empty-strided-shard": lambda case, layout: (
        case.resumed
        and layout.tp > 1
        and any(
            _has_an_empty_shard(len(rows), layout.shard * layout.cp * layout.ep)
            for length in (case.hidden, case.words)
            for rows in torch.empty(length).chunk(layout.tp)
        )
    ),
    "sequence-parallel-thaws": lambda case, layout: (
        case.resumed and layout.splits_sequence and case.frozen in ("0", "1")
    ),
}


def _fails_to_start(layout: Layout) -> bool:
    """Before 2.12, as the suites' expectations record for `pipeline/`."""
    stages = layout.pp * stages_per_rank(layout.schedule)
    meets = {"<2.12": layout.schedule in V_SHAPED, "==2.9.*": True, ">=2.10,<2.12": stages > 2}
    return layout.pp > 1 and any(met and RELEASE in SpecifierSet(key) for key, met in meets.items())


def known_bug_in(case: Case | Mixed) -> str | None:
    if isinstance(case, Case):
        met = (name for name, sign in SIGNS.items() if sign(case))
    else:
        layouts = (case.layout, case.resumed or case.layout)
        if any(map(_fails_to_start, layouts)):
            return "pipeline-start"
        met = (n for n, sign in SIGNS_IN_MIXTURES.items() if any(sign(case, x) for x in layouts))
    return next(filter(has_bug, met), None)
