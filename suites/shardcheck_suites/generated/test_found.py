"""Bugs of torch that drawn cases have found, each shrunk. `known.py` keeps them out of the hunt."""

import pytest

from shardcheck_suites.generated.cases import Case, Layer
from shardcheck_suites.generated.known import known_bug_in
from shardcheck_suites.generated.running import run_case
from shardcheck_suites.support.releases import has_bug, known_bug

FOUND = {
    "empty-parameter": Case(layers=(Layer(hidden=0),)),
    "idle-unit-held-sync": Case(
        layers=(Layer(wrap="unit", calls=0),), policy="bf16_wide", accumulates="held_sync"
    ),
    "columns-fewer-ranks": Case(
        size=4, layers=(Layer(hidden=8, wrap="unit"),), reshard=2, columns=True
    ),
}
RAISES = {"idle-unit-held-sync": AttributeError}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name,
            marks=[
                known_bug(name, raises=RAISES.get(name, RuntimeError)),
                pytest.mark.world(size=case.size, needs=case.needs()),
            ],
        )
        for name, case in FOUND.items()
    ],
)
def test_a_case_that_once_failed(world, name):
    run_case(world, FOUND[name])


@pytest.mark.parametrize("name", FOUND)
def test_the_hunt_recognises_it(world, name):
    assert known_bug_in(FOUND[name]) == (name if has_bug(name) else None)
