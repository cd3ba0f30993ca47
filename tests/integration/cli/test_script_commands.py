"""`shardcheck watch` and `shardcheck compare` as commands: arguments, output and exit codes."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from paths import ROOT
from shardcheck.cli import main
from shardcheck.cli.compare import _reference_arguments
from shardcheck.launch.output import SharedFile
from shardcheck.results.files import read

EXAMPLE = ROOT / "examples" / "train.py"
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
    assert "as the script trains nothing" in run.output
    logs = {path.read_text() for path in project.folder.glob("log?")}
    assert len(logs) == 3 and all(log.startswith("['-m', '--help'] ") for log in logs)


def test_torchruns_options_work_as_there(project):
    project.write(
        "train.py",
        """
        import os, sys
        os.environ["SET_FIRST"] = str("torch" in sys.modules)
        import torch
        names = "ROLE_NAME", "MASTER_PORT", "NCCL_SOCKET_IFNAME", "SET_FIRST", "WORLD_SIZE"
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", "the first attempt"
        torch.distributed.init_process_group()
        typed = input() if os.environ["RANK"] == "1" else ""
        print("seen", typed, sys.argv, *map(os.environ.get, names))
        """,
    )
    options = ["--nproc_per_node", "gpu", "--nnodes=1", "--node_rank=0", "--role", "trainer"]
    options += ["--master-port", port := free_port(), "--max_restarts=1", "--log-dir=logs"]
    options += ["--tee", "3", "--local-ranks-filter", "1", "--backend=cpu"]
    command = [sys.executable, "-m", "shardcheck", "watch", *options, "./train.py", "--r", "-m"]
    variables = project.environment | {"NCCL_SOCKET_IFNAME": "eth7"}

    run = subprocess.run(
        command, cwd=project.folder, env=variables, input="hello", capture_output=True, text=True
    )

    assert run.returncode == 0, run.stdout + run.stderr
    assert [line for line in run.stdout.splitlines() if "seen" in line] == [
        f"[trainer1]:seen hello ['./train.py', '--r', '-m'] trainer {port} eth7 False 2"
    ]
    assert "warning: attempt 1 failed" in run.stdout
    assert "seen" in next(project.folder.glob("logs/*/attempt_1/0/stdout.log")).read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_a_fault_on_another_node_is_named_on_both(project, rendezvous):
    project.write(
        "train.py",
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        print("node", os.environ["GROUP_RANK"], "of", dist.get_world_size())
        dist.barrier()
        dist.all_reduce(torch.ones(1 + (dist.get_rank() == 2)))
        """,
    )
    options = [
        "--nnodes=2",
        "--rdzv-backend",
        rendezvous,
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
    ]
    options += ["--backend=cpu", "--local-addr=127.0.0.1"]
    started = [
        project.start(
            "shardcheck",
            "watch",
            *options,
            f"--node-rank={n}",
            f"--nproc-per-node={2 - n}",
            "train.py",
            GLOO_SOCKET_IFNAME="lo",
        )
        for n in (0, 1)
    ]

    for size, run in zip((2, 1), map(project.finish, started), strict=True):
        assert run.status == 1 and run.output.count("of 3\n") == size, run.output
        assert (
            "do not match" in run.output and "rank 2" in run.output and "train.py:5" in run.output
        )
    project.assert_nothing_is_left()


SPAWNING = """
    import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp

    def train(rank, size, results):
        os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
        dist.init_process_group("nccl", rank=rank, world_size=size)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2).to(rank))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            (model(torch.randn(4, 8).to(rank)).square().mean() * size ** len(sys.argv[1:])).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.put(rank)

    if __name__ == "__main__":
        os.mkdir("once")
        results, size = mp.get_context("spawn").SimpleQueue(), 3
        mp.spawn(train, args=(size, results), nprocs=size)
        print("got", sorted(results.get() for _ in range(size)))
"""


def test_a_script_that_starts_its_own_ranks_is_checked(project):
    project.write("train.py", SPAWNING)

    compared = project.command("compare", "--backend=cpu", "train.py", "--wrongly")
    watched = project.command("watch", "--backend=cpu", "train.py")

    assert compared.status == 1 and "3 is the number of ranks" in compared.output, compared.output
    assert watched.status == 0 and "got [0, 1, 2]" in watched.output, watched.output
    assert "3 optimizer steps" in watched.output and "on 3 ranks" in watched.output
    project.assert_nothing_is_left()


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
        (["watch", "--nnodes=two", str(EXAMPLE)], "is not N or MIN:MAX"),
        (["watch", "--nproc-per-node=0", str(EXAMPLE)], "no number of 1 or more"),
        (["watch", "--no-python", "/bin/sh"], "is no Python program"),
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


def test_the_script_gets_what_torchrun_would_give_it(project):
    project.write(
        "t.py",
        "import os, sys; print('got', sys.argv[1:], os.environ.get('WRAPPED'), len(os.environ['TORCHELASTIC_RUN_ID']))",
    )
    wrapper = project.write("python", f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"')
    wrapper.chmod(0o755)
    words = "--standalone", "--nproc-per-node=1", "t.py", "--", "--depth=2"

    ours = project.command("watch", "--backend=cpu", *words, PYTHON_EXEC=str(wrapper))
    theirs = project.finish(
        project.start("torch.distributed.run", *words, PYTHON_EXEC=str(wrapper))
    )

    [line] = [line for line in theirs.output.splitlines() if line.startswith("got")]
    assert line in ours.output and line.endswith("yes 36"), ours.output
    project.command("watch", *words, PYTHON_EXEC="false").assert_says(2, "has no shardcheck")
