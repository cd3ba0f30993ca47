from shardcheck.compare.outcome import Steps, other_length
from shardcheck.oracle.findings import Findings, Measure


def steps_with(*errors, trained=("w",)):
    def step(number, error):
        measures = [
            Measure("gradient", "w", error, 1e-5, 1.0),
            Measure("update", "w", 0, 1e-5, 1.0),
        ]
        return Findings(0, number, measures, has_gradients=True, has_trained=True)

    run = [step(number, error) for number, error in enumerate(errors, 1)]
    return Steps(run, [set(trained)] * len(run), has_grown=False)


def test_a_pass_says_how_much_of_the_tolerance_it_used_and_where_it_stopped():
    outcome = steps_with(0, 5e-6).conclusion(most_steps=2)

    assert outcome.outcome == "passed" and "the worst is at 50%" in outcome.text
    assert "any steps after step 2; see --steps" in outcome.not_compared


def test_the_first_step_that_differs_is_named():
    steps = steps_with(0, 0.5, 0.9)

    assert (steps.failed_at, steps.difference.kind, steps.is_gross) == (2, "gradient", True)


def test_a_parameter_that_only_the_reference_trains_is_a_difference():
    assert steps_with(0, trained=("w", "b")).difference.kind == "no optimizer"


def test_another_number_of_steps_fails_unless_the_arguments_differ():
    assert other_length(3, 3, 3, False) is None
    assert [other_length(2, 3, 3, may).outcome for may in (False, True)] == ["failed", "skipped"]
