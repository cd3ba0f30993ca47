"""The commands follow `scripts/long_job.py` to its exit, with no option."""

import pytest

from paths import TESTS

WHOLE = "reached step 600 and the exit: 3 evaluations, 3 epoch ends; ran [1-5]\\d steps in full"


@pytest.fixture
def run(project):
    project.write("t.py", (TESTS / "scripts" / "long_job.py").read_text())

    def run(command, words=""):
        return project.command(*command.split(), "t.py", *words.split())

    return run


@pytest.mark.parametrize(
    "words", ["scaler clip accumulate reads-gradients", "fsdp1 own-optimizer", "fsdp2 clip", "tp"]
)
def test_compare_skips_to_the_exit(run, words):
    compared = "compared: the gradients of the later steps", "compared: the schedule"
    run("compare", words).assert_says(0, WHOLE, *compared)


@pytest.mark.parametrize(
    ("words", "reached"),
    [("pipeline", r"reached step 600 and the exit.* ran \d\d steps"), ("compile", WHOLE)],
)
def test_a_dry_run_skips_to_the_exit(run, words, reached):
    run("dry-run", words).assert_says(0, reached)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("last-batch-unsynced", "step 200"),
        ("wrong-after-evaluation", r"step 201.*gradient"),
        ("long-schedule", "does not follow one process's schedule"),
        ("plateau own-metric", "step 201.*ReduceLROnPlateau"),
        ("lone-reduce", "all_reduce"),
        ("crashes-at-the-end", "no room for the final save"),
    ],
)
def test_compare_finds_a_late_fault(run, words, message):
    run("compare", words).assert_says(1, f"(?s)FAILED.*{message}")


def test_padding_that_an_evaluation_counts_is_a_warning(project, run):
    line = project.line("# totals", "t.py")

    run("compare", "padded").assert_says(0, f"warning: .* at {line} counts 1 sample twice")


@pytest.mark.parametrize("words", ["insists-on-progress", "stops-early plateau"])
def test_what_follows_from_skipping_is_no_fault(run, words):
    run("compare", words).assert_says(0, "reached step [46]00 and the exit")


def test_an_optimizer_that_never_steps_is_not_green_and_a_summary_says_why(project, run):
    run("compare", "idle-optimizer").assert_says(2, "never stepped: SGD, of 9 elements")

    summary = project.command("report", "shardcheck-compare.json", "--markdown=-")

    summary.assert_says(0, r"### Scripts \(1\)\n\n- t.py::compare .*never stepped")


def test_a_job_that_never_ends_stops_at_the_budget(run):
    unseen = r"not checked: any save, the exit, .* budget of 2 s"
    run("dry-run --budget=2", "endless").assert_says(0, r"reached step [\d,]+[:;]", unseen)


@pytest.mark.parametrize(
    ("words", "moment", "line"),
    [
        ("large-evaluation", "in the evaluation after step 200", "# large"),
        ("longer-batch", "step 40", "# longer"),
        ("leaks", r"step \d+", "# leak"),
    ],
)
def test_a_dry_run_finds_a_late_peak(project, run, words, moment, line):
    found = run("dry-run --device-memory=2GiB", words)

    found.assert_says(1, f"out of memory: .*{moment}", f"at {project.line(line, 't.py')}\\b")


def test_resume_reaches_a_late_save_and_the_next(run):
    found = run("resume", "saves")

    found.assert_says(0, "saved after step 200", "after step 400.* too", "warning: .*in place")


def test_resume_fails_on_a_later_save(run):
    run("resume", "saves forgets-later").assert_says(1, "FAILED.*after step 400", "exp_avg")


def test_the_step_can_be_named_in_the_arguments_that_resume(project, run):
    options = "--resume-args=from step{step}.pt"

    found = project.command("resume", options, "t.py", "saves", "renames", "numbered")

    found.assert_says(0, "resumes from step200.pt")
    assert "in place" not in found.output


def test_watch_checks_replicas_in_an_evaluation(run):
    run("watch", "loads-on-rank-0").assert_says(1, "step 600, in the evaluation after it")


def test_watch_names_a_rank_that_skips_a_microbatch(run):
    found = run("watch", "accumulate skips-microbatch")

    assert "in step 5, rank 1 skips a microbatch" in found.output
