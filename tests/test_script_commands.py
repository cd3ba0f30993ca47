"""`shardcheck watch` and `shardcheck compare` as commands: arguments, output and exit codes."""

import os
import signal
from pathlib import Path

import pytest

from shardcheck.cli import main
from shardcheck.cli.compare import _reference_arguments
from shardcheck.launch.output import SharedFile
from shardcheck.results.files import read

EXAMPLE = Path(__file__).parents[1] / "examples" / "train.py"
VARIABLES = """
    RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_RANK ROLE_NAME
    ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT OMP_NUM_THREADS TORCHELASTIC_RESTART_COUNT
    TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE TORCHELASTIC_ERROR_FILE
"""


def test_the_example_goes_to_its_diagnosis_and_leaves_results(project):
    run = project.command("compare", "--backend", "cpu", EXAMPLE)

    assert run.status == 1, run.output
    assert "0.5 is one over the number of ranks (2)" in run.output
    results = read(project.folder / "shardcheck-compare.json")
    assert [test.outcome for test in results.tests] == ["failed"]
    wrong = {
        (s, kind) for s, kind, _, error, allowed in results.errors[0].tensors if error > allowed
    }
    assert wrong == {(1, "gradient"), (2, "gradient"), (3, "gradient")}
    project.assert_nothing_is_left()


def test_a_module_runs_as_under_torchrun(project):
    project.write("package/__init__.py", "")
    project.write(
        "package/train.py",
        f"""
        import atexit, os, sys, torch, torch.distributed as dist
        assert set({VARIABLES.split()}) <= set(os.environ)
        os.environ["MASTER_PORT"] = "1"
        dist.init_process_group("nccl")
        model = torch.nn.Linear(2, 2).to(int(os.environ["LOCAL_RANK"]))
        assert torch.cuda.max_memory_allocated() == 0 and torch.ones(1).pin_memory() == 1
        sys.kept = open(f"log{{dist.get_rank()}}", "w")
        sys.kept.write(f"{{sys.argv[1:]}} {{torch.rand(1)}}")
        atexit.register(print, "goodbye")
        sys.exit(0)
        """,
    )
    run = project.command(
        "watch", "--backend=cpu", "--world-size=3", "-m", "package.train", "-m", "--help"
    )

    assert (run.status, run.output.count("goodbye")) == (0, 3), run.output
    assert "no torch.optim optimizer stepped" in run.output
    logs = {path.read_text() for path in project.folder.glob("log?")}
    assert len(logs) == 3 and all(log.startswith("['-m', '--help'] ") for log in logs)


def test_a_script_that_wants_more_ranks_is_refused(project):
    project.write("train.py", "import torch\ntorch.distributed.init_process_group(world_size=4)")
    run = project.command("watch", "--backend=cpu", "train.py")
    assert run.status == 2 and "a group of 4 ranks at train.py:2, and has only 2" in run.output


def test_output_is_shown_as_it_comes_and_ctrl_c_leaves_nothing(project):
    project.write(
        "train.py",
        """
        import subprocess, time
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        print("started")
        time.sleep(600)
        """,
    )
    process = project.start("shardcheck", "watch", "--backend=cpu", "train.py")
    assert process.stdout.readline().startswith("started")
    process.send_signal(signal.SIGINT)
    assert project.finish(process).status == 130
    project.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["watch"], "name the script"),
        (["compare", "no such.py"], "there is no file no such.py"),
        (["compare", "--reference-args", "'--open", str(EXAMPLE)], "No closing quotation"),
        (["compare", "--results", "train.py", str(EXAMPLE)], "must end in .json"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        (None, ["a"]),
        ("--batch '8 8'", ["a", "--batch", "8 8"]),
        ("n=8", ["a", "n=8"]),
        ("b", ["b"]),
        ("", []),
    ],
)
def test_the_references_arguments_are_added_unless_they_start_anew(given, arguments):
    assert _reference_arguments(["a"], given) == arguments


def test_a_journal_that_is_read_takes_no_room(tmp_path):
    journal, line = SharedFile(str(tmp_path)), b"x" * 99_999 + b"\n"
    for _ in range(100):
        os.write(journal.descriptor, line)
        assert journal.take() == line.decode()
    assert os.fstat(journal.descriptor).st_blocks * 512 < 2**20
    os.close(journal.descriptor)
