"""Which differences in the optimizer's settings are the user's choice."""

import pytest

from shardcheck.compare import settings
from shardcheck.compare.trials import Replayed


def decay(step):
    return 0.1 * 0.99**step


def steps(ranks, key="lr", growth=2, length=6):
    def theirs(step):
        return {"w": {key: ranks(step)}} if step < 3 else {}

    return [
        Replayed(growth=growth, settings={"w": {key: decay(n)}}, ranks_settings=theirs(n))
        for n in range(length)
    ]


@pytest.mark.parametrize(
    ("is_chosen", "given"),
    [
        (True, steps(lambda step: 8 * decay(step))),
        (True, steps(lambda step: decay(2 * step))),
        (True, steps(lambda step: 2 * decay(2 * step))),
        (True, steps(lambda step: decay(2 * step), key="momentum")),
        (False, steps(lambda step: decay(2 * step), growth=1)),
        (False, steps(lambda step: decay(2 * step), length=3)),
        (False, steps(lambda step: decay(4 * step))),
        (False, steps(lambda step: decay(step) * (1 - 1e-5 * step), growth=1)),
        (False, steps(lambda step: 2 * decay(step), key="weight_decay")),
        (False, steps(lambda step: 0.0)),
    ],
)
def test_only_a_factor_on_the_rate_or_a_schedule_in_samples_is_chosen(is_chosen, given):
    assert bool(settings.chosen(given)) == is_chosen


@pytest.mark.parametrize(("speed", "needed"), [(1, 0), (2, 6)])
def test_the_reference_goes_on_only_for_another_schedule(speed, needed):
    assert settings.steps_needed(steps(lambda step: 2 * decay(speed * step), length=3)) == needed
