"""A short fixed set. `shardcheck fuzz` runs this file on cases of its own."""

import json
import os
from pathlib import Path

import pytest

from shardcheck_suites.generated.cases import Case, draw
from shardcheck_suites.generated.known import known_bug_in
from shardcheck_suites.generated.running import run_case


def cases():
    if path := os.environ.get("SHARDCHECK_CASES"):
        return dict(enumerate(map(Case.from_json, json.loads(Path(path).read_text()))))
    drawn = {seed: draw(seed, size=(1, 3, 4)[seed % 3]) for seed in range(36)}
    return {seed: case for seed, case in drawn.items() if not known_bug_in(case)}


def cases_of(size):
    """A marker on a parameter cannot choose the size, so each size has a function."""
    chosen = [
        pytest.param(case, id=str(number), marks=pytest.mark.world(needs=case.needs()))
        for number, case in cases().items()
        if case.size == size
    ]

    @pytest.mark.world(size=size)
    @pytest.mark.parametrize("case", chosen)
    def test(world, case):
        run_case(world, case)

    return test


for size in sorted({case.size for case in cases().values()}):
    globals()[f"test_drawn_cases_at_size_{size}"] = cases_of(size)
