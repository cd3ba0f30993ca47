"""The exit code, the terminal, JUnit and the results file agree on every mix of outcomes."""

import random
import re

import pytest

from shardcheck.results import files

HEAD = """
@pytest.fixture
def bad_setup(world): assert world.rank

@pytest.fixture
def bad_teardown(world):
    yield
    world.rank and os.abort()

@pytest.fixture(scope="class")
def bad_wide(world):
    yield
    raise OSError("the wide teardown")
"""
# The test's source, with N for its name, and the outcome that it must get.
KINDS = {
    "passes": ("def N(world): dist.barrier()", "passed"),
    "skips": ("def N(world): pytest.skip('no')", "skipped"),
    "xfails": ("@pytest.mark.xfail\ndef N(world): assert world.rank", "xfailed"),
    "fails": ("def N(world): assert world.rank", "failed"),
    "crashes": ("def N(world): world.rank and os.abort()", "failed"),
    "xpasses": ("@pytest.mark.xfail(strict=True)\ndef N(world): pass", "failed"),
    "setup": ("def N(bad_setup): pass", "error"),
    "teardown": ("@pytest.mark.xfail(raises=KeyError)\ndef N(bad_teardown): {}[0]", "error"),
    "leaks": (
        "class TestN:\n    def N(self, bad_wide): torch.relu = print\n"
        "    @pytest.mark.skip\n    def N_follower(self, bad_wide): pass",
        "error",
    ),
}
GREEN = ["passes", "skips", "xfails"]
# Each fault beside green tests alone, where nothing else can turn the run red, and drawn mixes.
MIXES = {"green": GREEN, "teardown": [*GREEN, "teardown"], "leaks": [*GREEN, "leaks"]}
MIXES |= {f"seed{seed}": random.Random(seed).choices(list(KINDS), k=9) for seed in range(2)}


def run_mix(project, source, *options):
    project.tests(HEAD + source)
    run = project.pytest("--world-results=r.json", "--tb=short", *options)
    results = files.read(project.folder / "r.json").results()
    red = {
        "exit code": run.status != 0,
        "terminal": bool(re.search(r"\d (failed|error)", run.output.splitlines()[-1])),
        "junit": bool({"failed", "error"} & {*run.outcomes().values()}),
        "results": any(result.outcome in files.BAD for result in results),
    }
    assert len({*red.values()}) == 1, (red, run.output)
    return run, {result.id.rpartition("::")[2]: result for result in results}


@pytest.mark.parametrize("mix", MIXES)
def test_every_test_has_its_outcome_everywhere(project, mix):
    kinds = random.Random(mix).sample(MIXES[mix], len(MIXES[mix]))
    named = {f"test_{number}_{kind}": KINDS[kind] for number, kind in enumerate(kinds)}
    source = "\n".join(text.replace("N", name) for name, (text, _) in named.items())

    run, results = run_mix(project, source, *(["-n1"] if mix == "seed1" else []))

    for name, (_, outcome) in named.items():
        assert (run[name].outcome, results[name].outcome) == (outcome, outcome), run.output
    assert (run.status == 0) == (mix == "green")


def test_a_rank_that_dies_between_tests_fails_the_run(project):
    source = """
def test_first(world): world.rank and signal.setitimer(signal.ITIMER_REAL, 0.5)
def test_meanwhile(): time.sleep(1.5)
def test_last(world): pass
"""

    run, results = run_mix(project, source)

    cause = "rank 1 of 2 was killed by SIGALRM (Alarm clock), after test_it.py::test_first[cpu-ws2]"
    assert results["run"].reason == cause and cause in run["run"].text
    assert run["test_last"].outcome == "passed"


def test_under_xdist_a_collection_error_and_a_lost_worker_have_their_reasons(project):
    project.write("test_broken.py", "import no_such_module")
    project.write(
        "conftest.py",
        "import os\ndef pytest_runtest_setup(item): 'kills' in item.name and os._exit(3)",
    )
    project.tests("def test_kills_its_worker(world): pass")

    run = project.dry_pytest("-n1", "--world-results=r.json")

    lost, broken = files.read(project.folder / "r.json").results()
    assert (run.status, lost.outcome, broken.outcome) == (1, "failed", "error")
    assert "worker 'gw0' crashed" in lost.reason
    assert broken.id == "test_broken.py" and "no_such_module" in broken.detail
