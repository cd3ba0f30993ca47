"""Runs that cannot start, and runs that are ended from outside."""

import json
import os
import signal

import pytest

from shardcheck.results import files

STUCK = """
import ctypes, subprocess

def test_stuck(world):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    open(f"up{world.rank}", "w").close()
    ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_ending_pytest_ends_the_ranks_and_their_children_and_leaves_the_results(
    project, wait, number
):
    project.tests("def test_first(world): pass" + STUCK)
    process = project.start(
        "pytest", "-pno:randomly", "--world-backends=cpu", "--world-results=r.json"
    )
    wait(lambda: len(list(project.folder.glob("up*"))) == 2)
    assert len(project.processes()) == 6  # pytest, the fork server, two ranks and their children.

    process.send_signal(number)

    assert project.finish(process).status != 0
    project.assert_nothing_is_left()
    run = files.read(project.folder / "r.json")
    assert not run.complete and [(r.id, r.outcome) for r in run.results()] == [
        ("test_it.py::test_first", "passed"),
        ("test_it.py::test_stuck", "not run"),
    ]
    assert json.dumps(run.backends[0]["versions"]).startswith('{"torch": "2.')


def test_a_dead_xdist_worker_takes_its_ranks_along(project, wait):
    project.tests(STUCK + "\ndef test_later(world): pass")
    project.write(
        "conftest.py",
        """
        import os, pathlib, shardcheck
        if "PYTEST_XDIST_WORKER" in os.environ and not shardcheck.on_rank():
            pathlib.Path("worker").write_text(str(os.getpid()))
        """,
    )
    process = project.start(
        "pytest", "-n1", "-pno:randomly", "--world-backends=cpu", "--junitxml=junit.xml"
    )
    wait(lambda: len(list(project.folder.glob("up*"))) == 2)

    os.kill(int((project.folder / "worker").read_text()), signal.SIGKILL)

    run = project.finish(process)
    assert (run.status, run["test_later"].outcome) == (1, "passed")
    project.assert_nothing_is_left()


@pytest.fixture(scope="module")
def run(shared_project):
    shared_project.write(
        "conftest.py",
        """
        import os
        if (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")) == ("1", "3"):
            raise RuntimeError("no licence for rank one")
        """,
    )
    shared_project.tests(
        """
        @pytest.mark.xfail
        @pytest.mark.world(size=3)
        @pytest.mark.parametrize("n", range(3))
        def test_unstarted(world, n): pass

        @pytest.mark.parametrize("n", [os.getpid(), -os.getpid()])
        def test_unstable(world, n): pass
        def test_stable(world): pass

        @pytest.mark.timeout(13)
        def test_long(world):
            time.sleep(600)  # sleeps here
        def test_later(world): pass
        """
    )
    return shared_project.pytest()


def cases_of(run, name):
    return [case for key, case in run.cases.items() if key.startswith(f"{name}[")]


def test_a_group_that_cannot_start_is_explained_once(run):
    cases = cases_of(run, "test_unstarted")

    assert [case.outcome for case in cases] == ["error"] * 3
    assert ["no licence for rank one" in case.text for case in cases] == [True, False, False]


def test_ranks_that_collect_other_tests_are_explained_once(run):
    cases = [*cases_of(run, "test_unstable"), run["test_stable"]]

    assert [case.outcome for case in cases] == ["error", "error", "passed"]
    assert ["collected other tests" in case.message for case in cases] == [True, False, False]


def test_a_long_test_shows_that_it_is_alive_and_pytest_timeout_ends_it(run, shared_project):
    assert "test_long[cpu-ws2]: ranks 0-1 still running after 10 s" in run.output
    assert "Timeout" in run["test_long"].message
    assert shared_project.line("sleeps here") in run["test_long"].text
    assert run["test_later"].outcome == "passed"


def test_nothing_is_left(run, shared_project):
    shared_project.assert_nothing_is_left()
