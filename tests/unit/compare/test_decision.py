"""`decide`, on findings that are made up. No process starts."""

import math
from dataclasses import replace

import pytest

from paths import ROOT
from shardcheck.compare.decision import Agreement, decide
from shardcheck.compare.trials import Fit, Known, Mean, ReferenceRun, Replayed, Weighing
from shardcheck.oracle.findings import Findings, Measure
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.outcome import Outcome, Status
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import Heading, RunConfig, RunScript
from shardcheck.verdict.judge import Verdict
from shardcheck.watch.cross_rank import CrossRankChecks
from shardcheck.watch.run import ScriptRun

CPU = BackendInfo("cpu")
EVEN, UNEVEN, NO_FIT = [0.5, 0.5], [0.6, 0.4], Weighing([0.5, 0.5], False, [], False)


def findings(error=0.0, activation=None, steps=1):
    """`activation` is the shape of an output that is wrong."""
    measures = [
        Measure(Kind.GRADIENT, "w", error, 1e-5, 1.0),
        Measure(Kind.UPDATE, "w", 0, 1e-5, 1.0),
    ]
    if activation is not None:
        output = {"module": "norm", "shapes": [activation] * 2, "is_output": True}
        output["is_scalar"] = math.prod(activation) == 1
        measures.append(Measure(Kind.ACTIVATION, "output 0 of norm", 1.0, 1e-5, 1.0, **output))
    flags = {"has_gradients": True, "has_trained": True}
    return [Findings(0, step + 1, measures, **flags) for step in range(steps)]


def ran(outcome="passed"):
    return ScriptRun(CPU, 2, CrossRankChecks(2), Verdict(outcome, "why"), collectives=1)


def reference(found, targets=8, steps=1, trained="w", **noted):
    step = Replayed({0: 0, 1: 1}, targets=targets, averaged_targets=targets, **noted)
    return ReferenceRun(ran(), [step] * steps, found, {1: set(trained)})


BROKEN = ReferenceRun(ran("failed"), [])


def play(joined, mean=0.0, fit=NO_FIT, noise=0.0, targets=(8, 8), taken=1, answer=lambda _: None):
    """The outcome, and how often the script was started."""
    request = RunScript("train.py", False, [], "", steps=3)
    known = Known(request, RunConfig(CPU, 2, []), RunConfig(CPU, 1, []), ran(), taken)
    while not isinstance(trial := decide(known), Outcome):
        assert trial not in known.results
        if isinstance(trial, Mean | Fit):
            is_mean = isinstance(trial, Mean)
            error = mean(list(trial.weights[0])) if is_mean and callable(mean) else mean
            known.results[trial] = findings(error) if is_mean else fit
        elif (given := answer(trial)) is not None:
            known.results[trial] = given
        elif trial.jitter:
            known.results[trial] = reference(findings(noise, steps=taken))
        else:
            is_share = trial.share is not None
            known.results[trial] = reference([], targets[trial.share]) if is_share else joined
    return trial, 1 + sum(isinstance(each, ReferenceRun) for each in known.results.values())


def only(right):
    return lambda weights: float(weights != pytest.approx(right))


def in_turn(trial):
    return reference(findings()) if trial.in_turn else None


OFF, OFF_IN_A_MODULE = reference(findings(0.5)), reference(findings(0.5, [4, 8]))
OFF_IN_ITS_OWN_LOSS = reference(findings(0.5, []))
PASSES = [
    (Agreement.JOINED, 2, {"joined": reference(findings())}),
    (Agreement.JOINED, 3, {"joined": reference(findings(2e-5)), "noise": 1e-5}),
    (Agreement.IN_TURN, 3, {"joined": replace(BROKEN, takes_turns=True), "answer": in_turn}),
    (Agreement.INTERACTS_IN_A_MODULE, 4, {"joined": OFF_IN_A_MODULE}),
    (
        Agreement.INTERACTS_IN_A_MODULE,
        4,
        {"joined": OFF_IN_A_MODULE, "targets": (6, 4), "mean": only(UNEVEN)},
    ),
    (Agreement.INTERACTS_IN_THE_LOSS, 4, {"joined": OFF, "fit": NO_FIT._replace(interacts=True)}),
    (
        Agreement.SUMMED,
        4,
        {
            "joined": reference(findings(0.5), has_grown=True),
            "fit": Weighing([1.0, 1.0], True, [], False),
        },
    ),
    (Agreement.NO_JOINED_STEP, 4, {"joined": BROKEN}),
]


@pytest.mark.parametrize(("agreement", "starts", "options"), PASSES)
def test_each_way_to_a_pass(agreement, starts, options):
    outcome, started = play(**options)

    assert (outcome.status, outcome.found, started) == (Status.PASSED, [agreement], starts)


def test_each_way_to_a_pass_is_tested_and_is_a_row_of_the_documented_table():
    lines = (ROOT / "docs" / "scripts.md").read_text().splitlines()
    passes = {line.split("|")[1].strip() for line in lines if "| pass" in line}

    assert passes == set(Agreement) == {agreement for agreement, *_ in PASSES}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Kind.GRADIENT, {"joined": OFF, "mean": 0.5}),
        (Kind.GRADIENT, {"joined": reference(findings(2e-5)), "mean": 0.5}),
        (Kind.NO_OPTIMIZER, {"joined": reference(findings(), trained="wb")}),
        (Kind.STEPS, {"joined": reference(findings(), steps=2)}),
        (Kind.UNEQUAL_MEANS, {"joined": OFF, "fit": Weighing(UNEVEN, True, [], False)}),
        (
            Kind.UNEQUAL_MEANS,
            {"joined": OFF_IN_ITS_OWN_LOSS, "fit": NO_FIT._replace(unequal=UNEVEN)},
        ),
        (Kind.UNEQUAL_MEANS, {"joined": OFF_IN_ITS_OWN_LOSS, "targets": (6, 4)}),
        (Kind.UNEQUAL_MEANS, {"joined": OFF_IN_A_MODULE, "targets": (6, 4), "mean": only(EVEN)}),
        (Kind.UNEQUAL_MEANS, {"joined": BROKEN, "targets": (6, 4), "mean": only(EVEN)}),
    ],
)
def test_a_failure(kind, options):
    outcome, _ = play(**options)

    assert (outcome.status, outcome.found) == (Status.FAILED, [kind])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Kind.UNEXPLAINED_MEAN, {"joined": OFF}),
        (Kind.UNEXPLAINED_MEAN, {"joined": OFF_IN_ITS_OWN_LOSS}),
        (Kind.NO_REFERENCE, {"joined": BROKEN, "answer": lambda _: BROKEN}),
        (Kind.NEVER_STEPS, {"joined": OFF, "taken": 0}),
    ],
)
def test_what_is_not_shown_does_not_pass(kind, options):
    outcome, _ = play(**options)

    assert (outcome.status, outcome.found) == (Status.NOT_CHECKED, [kind])


def test_a_pass_says_how_much_of_the_tolerance_it_used_and_where_it_stopped():
    outcome, _ = play(reference(findings(5e-6, steps=3), steps=3), taken=3)

    assert "the worst is at 50%" in outcome.text
    assert "any steps after step 3; see --steps" in outcome[Heading.NOT_COMPARED]


def test_a_tolerance_that_a_missing_gradient_would_meet_is_no_pass():
    outcome, _ = play(reference(findings(5e-3)), mean=1.0, noise=0.2)

    assert (outcome.status, outcome.found) == (Status.NOT_CHECKED, [Kind.TOO_NOISY])
