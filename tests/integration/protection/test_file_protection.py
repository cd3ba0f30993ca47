"""`compare` changes no file, `watch` leaves what torchrun would, and we replace only our own."""

import signal
import textwrap
import zipfile

import pytest

from shardcheck.cli import main
from shardcheck.compare.capacity import shortage
from shardcheck.results.files import Run, Writer

TRAINING = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.1)

def step():
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def script(project, rest):
    project.write("train.py", TRAINING + textwrap.dedent(rest))


def files_in(*folders):
    return {p: p.is_file() and p.read_bytes() for folder in folders for p in folder.rglob("*")}


def test_compare_leaves_every_file_and_each_run_starts_from_the_same(project, tmp_path):
    (outside := tmp_path / "outside, too").mkdir()
    for path in (outside / "old.pt", project.folder / "latest.pt", project.folder / "log"):
        path.write_text("precious")
    script(
        project,
        f"""
        import subprocess
        assert os.environ["WANDB_MODE"] == "disabled"
        assert open("latest.pt").read() == "precious" and not os.path.exists("new")
        dist.barrier()
        if rank == 0:
            torch.save(model.state_dict(), "latest.pt")
            os.mkdir("new")
            subprocess.run(["sh", "-c", "echo more >> log; rm '{outside}/old.pt'"], check=True)
        dist.barrier()
        assert os.path.isdir("new")
        for _ in range(3):
            step()
        """,
    )
    before = files_in(project.folder, outside)

    run = project.command("compare", "--backend=cpu", "--log-dir=logs", "--tee=3", "train.py")

    assert run.status == 0, run.output
    (project.folder / "shardcheck-compare.json").unlink()
    assert files_in(project.folder, outside) == before
    project.assert_nothing_is_left()


def test_what_will_not_fit_is_refused_with_its_arithmetic():
    assert shortage(10**6, 3, free=10**9) == ""
    assert "4 bytes x 10 copies = 0.04 GiB on disk" in shortage(10**6, 3, free=10**6)
    assert "GiB of memory" in shortage(10**13, 3, free=10**18)


def test_a_save_ends_before_its_rank_gets_sigterm(project):
    script(
        project,
        """
        import signal
        class Slow:
            def __reduce__(self):
                open("saving", "w").close()
                time.sleep(3)
                return int, ()
        step()
        if rank == 0:
            torch.save({"slow": Slow(), "w": torch.ones(9)}, "latest.pt")
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(open("term", "w").close()))
            time.sleep(600)
        while not os.path.exists("saving"):
            time.sleep(0.05)
        raise ValueError("a bad sample")
        """,
    )
    run = project.command("watch", "--backend=cpu", "train.py")

    assert run.status == 1 and "a bad sample" in run.output, run.output
    assert zipfile.ZipFile(project.folder / "latest.pt").testzip() is None
    assert (project.folder / "term").exists()
    project.assert_nothing_is_left()


def test_ranks_end_as_python_does(project, wait):
    # In a module of its own: the order in which Python finalizes a script's globals varies.
    project.write("logs.py", "import os\nfile = open(f'log{os.environ[\"RANK\"]}', 'w')")
    script(
        project,
        """
        import atexit, pickle, subprocess, threading
        class Config: ...
        def save_late():
            time.sleep(1)
            pickle.dump(Config(), open(f"late{rank}", "wb"))
        step()
        import logs
        logs.file.write("never closed")
        atexit.register(lambda: open(f"exit{rank}", "w").write(str(hash("a"))))
        threading.Thread(target=save_late).start()
        subprocess.Popen(["sh", "-c", f"sleep 4; touch uploaded{rank}"], stdout=-3, stderr=-3)
        """,
    )
    run = project.command("watch", "--backend=cpu", "train.py", PYTHONHASHSEED="random")

    assert run.status == 0, run.output
    assert (project.folder / "log1").read_text() == "never closed"
    assert b"Config" in (project.folder / "late0").read_bytes()
    assert len({path.read_text() for path in project.folder.glob("exit?")}) == 2
    wait(lambda: len(list(project.folder.glob("uploaded?"))) == 2, seconds=20)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"])
def test_a_signal_reaches_the_scripts_handler(project, name):
    script(
        project,
        f"""
        import signal
        asked = []
        signal.signal(signal.{name}, lambda *_: asked.append(True))
        step()
        print("ready") if rank == 0 else None
        while not asked:
            time.sleep(0.05)
        step()
        time.sleep(1)
        torch.save(model.state_dict(), f"saved{{rank}}")
        """,
    )
    process = project.start("shardcheck", "watch", "--backend=cpu", "train.py")
    assert any("ready" in line for line in process.stdout)
    process.send_signal(number := getattr(signal, name))
    run = project.finish(process)

    assert run.status == (0 if name == "SIGUSR1" else 128 + number), run.output
    assert len(list(project.folder.glob("saved?"))) == 2


@pytest.mark.parametrize("option", ["--html", "--markdown"])
def test_a_report_replaces_only_a_report(tmp_path, option, capsys):
    Writer(results := tmp_path / "results.json").write(Run())
    (source := tmp_path / "x.py").write_text("precious")

    assert main(["report", str(results), option, str(source)]) == 2
    assert source.read_text() == "precious" and "x.py holds" in capsys.readouterr().err
    assert [main(["report", str(results), option, str(tmp_path / "new")]) for _ in "12"] == [0, 0]


def test_results_replace_only_results_and_only_with_some(project):
    source = project.tests("def test_it(world): ...").read_text()
    project.write("other.json", '{"format": "another program\'s"}')
    Writer(earlier := project.folder / "earlier.json").write(Run(started="then"))

    refused = project.dry_pytest("--world-results=test_it.py")
    project.dry_pytest("--world-results=earlier.json", "test_mistyped.py")
    project.dry_pytest("--world-results=earlier.json", "-k", "nothing")

    assert refused.status == 4 and (project.folder / "test_it.py").read_text() == source
    assert '"then"' in earlier.read_text()
    assert main(["compare", "--results", str(project.folder / "other.json"), __file__]) == 2
