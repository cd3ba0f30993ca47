"""The checks of `watch` between ranks, on summaries that are made by hand."""

import pytest

from shardcheck.protocol.scripts import PRESUMED, ParameterSummary, Stepped
from shardcheck.watch.cross_rank import CrossRankChecks


def stepped(step, group="[0, 1]", value=1.0, gradient=1.0, other=1.0, rate=0.1, **more):
    parameters = {
        name: ParameterSummary(group, "", 8, 1e-5, [value, 3.0], [factor, 2 * factor], rate)
        for name, factor in (("w", gradient), ("b", other))
    }
    return Stepped(0, step, "a.py:1", parameters, data_parallel=[0, 1], **more)


def fault(step=1, both=(), **second):
    invariants, both = CrossRankChecks(2), dict(both)
    invariants.take(0, stepped(step, **both))
    invariants.take(1, stepped(step, **both | second))
    return invariants.fault


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"value": 2.0}, "from the same seed"),
        ({"value": 2.0, "step": 2}, "equal before the last step"),
        ({"gradient": 2.0}, "what keeps a gradient from being reduced"),
        ({"gradient": 2.0, "other": 2.0}, "a loss scale"),
        ({"gradient": 2.0, "both": {"group": PRESUMED}}, "wrap the whole model"),
        ({"gradient": 2.0, "facts": {"ddp under no_sync": True}}, "ran under no_sync()"),
        ({"rate": 0.2}, "step its scheduler"),
        ({"both": {"batch": "a", "batch_elements": 64}}, "read the same batch"),
        ({"both": {"modes": {"d": True}}, "modes": {"d": False}}, "'d' is in eval mode on rank 1"),
    ],
)
def test_ranks_that_disagree_get_the_hint_for_it(options, words):
    assert words in fault(**options)


def test_ranks_that_agree_have_no_fault():
    assert fault(both={"modes": {"teacher": False}}, batch="b", batch_elements=64) == ""
