"""Expectations, results, splitting, xdist and torchrun, on adopted tests."""

import socket

from shardcheck.cli import main
from shardcheck.results import files

SUITE = """
from bases import TwoRanks, total

class Sums(TwoRanks):
    def test_right(self):
        self.join()
        self.assertEqual(total(1), 2)

    def test_wrong(self):
        self.assertEqual(self.rank, {})
"""


def write_two_folders(project):
    """Files of one name with no packages, as in PyTorch's tree."""
    project.adopt()
    project.write("pytest.ini", "[pytest]\nworld_adopt = true\npythonpath = .")
    project.write("north/test_sums.py", SUITE.format("0"))
    project.write("south/test_sums.py", SUITE.format("self.rank"))


def outcomes(path):
    return {result.id: result.outcome for result in files.read(path).tests}


def test_a_folder_goes_to_a_gated_matrix(project, monkeypatch, capsys):
    write_two_folders(project)
    monkeypatch.chdir(project.folder)

    first = project.pytest("-n2", "--world-results=first.json")
    assert main(["draft", "first.json", "-o", "known.toml"]) == 0
    for job in 1, 2:
        arguments = f"--world-split={job}/2", f"--world-results={job}.json"
        assert project.pytest(*arguments, "--world-expectations=known.toml").status == 0

    halves = [outcomes(project.folder / f"{job}.json") for job in (1, 2)]
    assert first.status == 1 and list(map(len, halves)) == [2, 2]
    assert halves[0] | halves[1] == {
        "north/test_sums.py::Sums::test_right": "passed",
        "north/test_sums.py::Sums::test_wrong": "xfailed",
        "south/test_sums.py::Sums::test_right": "passed",
        "south/test_sums.py::Sums::test_wrong": "passed",
    }
    capsys.readouterr()
    assert main(["report", "1.json", "2.json", "--require", "cpu=4"]) == 0
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert ["north", "1 passed, 1 xfailed"] in rows and ["south", "2 passed"] in rows


def test_torchrun_lends_its_processes(project):
    write_two_folders(project)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    pytest = ["-m", "pytest", "-pno:randomly", "--world-backends=cpu", "--junitxml=junit.xml"]

    run = project.finish(project.start(*torchrun, f"--master-port={port}", *pytest, "north"))

    assert run["test_right"].outcome == "passed", run.output
    assert run["test_wrong"].message.startswith("rank 1 of 2 failed first")
    project.assert_nothing_is_left()


def test_files_that_are_not_plainly_imported(project):
    project.adopt()
    project.write("test_leaves.py", "import sys\nsys.exit(0)")
    project.write("test_broken.py", f"{SUITE.format(0)}\nimport not_there")
    project.write(
        "test_mixed.py",
        """
        import pytest, shardcheck
        from bases import TwoRanks
        class Adopted(TwoRanks):
            def test_theirs(self): assert shardcheck.on_rank()
        def test_ours(world): assert world.size == 2
        def test_ordinary(): assert not shardcheck.on_rank()
        """,
    )

    run = project.pytest("--world-adopt", "--continue-on-collection-errors", "-rs")

    assert run.outcomes() == {
        "test_broken": "error",
        "test_leaves": "skipped",
        "test_theirs[cpu-ws2]": "passed",
        "test_ours[cpu-ws2]": "passed",
        "test_ordinary": "passed",
    }, run.output
    assert "No module named 'not_there'" in run["test_broken"].text
