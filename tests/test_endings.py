"""Runs that cannot start, and runs that are ended from outside."""

import os
import signal

import pytest

STUCK = """
import ctypes, subprocess

def test_stuck(world):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    open(f"up{world.rank}", "w").close()
    ctypes.PyDLL(None).sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=str)
def test_ending_pytest_ends_the_ranks_and_their_children(project, wait, number):
    project.tests(STUCK)
    process = project.start("pytest", "--world-backends=cpu")
    wait(lambda: len(list(project.folder.glob("up*"))) == 2)
    assert len(project.processes()) == 6  # pytest, the fork server, two ranks and their children.

    process.send_signal(number)

    assert project.finish(process).status != 0
    project.assert_nothing_is_left()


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


def test_a_group_that_cannot_start_is_explained_once(project):
    project.write(
        "conftest.py",
        """
        import os
        if os.environ.get("RANK") == "1":
            raise RuntimeError("no licence for rank one")
        """,
    )
    project.tests(
        "@pytest.mark.xfail\n@pytest.mark.parametrize('n', range(3))\ndef test_it(world, n): pass"
    )

    run = project.pytest()

    assert set(run.outcomes().values()) == {"error"}
    assert ["no licence for rank one" in case.text for case in run.cases.values()] == [
        True,
        False,
        False,
    ]
    project.assert_nothing_is_left()


def test_ranks_that_collect_other_tests_are_explained_once(project):
    project.tests(
        """
        @pytest.mark.parametrize("n", [os.getpid(), -os.getpid()])
        def test_unstable(world, n): pass
        def test_stable(world): pass
        """
    )

    run = project.pytest()

    assert list(run.outcomes().values()) == ["error", "error", "passed"]
    assert ["collected other tests" in case.message for case in run.cases.values()] == [
        True,
        False,
        False,
    ]


def test_a_long_test_shows_that_it_is_alive_and_pytest_timeout_ends_it(project):
    project.tests(
        """
        @pytest.mark.timeout(16)
        def test_long(world):
            time.sleep(600)  # sleeps here
        def test_later(world): pass
        """
    )

    run = project.pytest()

    assert "test_long[cpu-ws2]: ranks 0-1 still running after 10 s" in run.output
    assert (
        "Timeout" in run["test_long"].message
        and project.line("sleeps here") in run["test_long"].text
    )
    assert run["test_later"].outcome == "passed"
    project.assert_nothing_is_left()
