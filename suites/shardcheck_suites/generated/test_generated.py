"""A short fixed set. `shardcheck fuzz` runs this file on cases of its own."""

import json
import os
from pathlib import Path

import pytest

from shardcheck_suites.generated import mixtures
from shardcheck_suites.generated.cases import Case, draw
from shardcheck_suites.generated.known import known_bug_in
from shardcheck_suites.generated.mixtures import Mixed
from shardcheck_suites.generated.running import run_case


def cases():
    if path := os.environ.get("SHARDCHECK_CASES"):
        given = enumerate(json.loads(Path(path).read_text()))
        return {n: (Mixed if "layout" in case else Case).from_json(case) for n, case in given}
    drawn = {seed: draw(seed, size=(1, 3, 4)[seed % 3]) for seed in range(36)}
    drawn |= {seed: mixtures.draw(seed, size=4) for seed in range(100, 106)}
    return {seed: case for seed, case in drawn.items() if not known_bug_in(case)}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(
            case, id=str(number), marks=pytest.mark.world(size=case.size, needs=case.needs())
        )
        for number, case in cases().items()
    ],
)
def test_a_drawn_case_matches_the_oracle(world, case):
    run_case(world, case)
