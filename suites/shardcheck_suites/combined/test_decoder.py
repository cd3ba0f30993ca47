from itertools import combinations

import pytest

from shardcheck_suites.support.layouts import DIMENSIONS, Layout, check_layouts

DEGREES = {1: [8], 2: [2, 4], 3: [2, 2, 2]}


def every_combination():
    """Eight ranks have room for any three dimensions. The options take turns."""
    chosen = (names for count in DEGREES for names in combinations(DIMENSIONS, count))
    for turn, names in enumerate(chosen):
        degrees = dict(zip(names, DEGREES[len(names)], strict=True))
        layout = Layout(
            **degrees,
            schedule="Interleaved1F1B" if degrees.get("pp") == 2 and turn % 2 else "1F1B",
            splits_sequence=turn % 2 == 0,
            splits_loss=turn % 3 == 0,
        )
        marks = [pytest.mark.world(size=8, needs=layout.needs())]
        marks += [pytest.mark.smoke] if names == ("pp", "shard", "tp") else []
        yield pytest.param(layout, id="-".join(f"{n}{d}" for n, d in degrees.items()), marks=marks)


@pytest.mark.parametrize("layout", list(every_combination()))
def test_a_step_equals_that_of_one_process(world, layout):
    check_layouts(world, layout, steps=1, words=15)  # Uneven, and no rank's share is empty.
