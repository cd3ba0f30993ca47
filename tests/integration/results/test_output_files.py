"""Our own files are written through links and to devices, and are whole whatever happens."""

import os
import resource
import signal
import stat
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from shardcheck.cli import main
from shardcheck.plugin.options import OPTIONS
from shardcheck.results import files
from shardcheck.results.files import Result, Run, Writer
from shardcheck.results.output import ResultsError


def add_test(writer, run, detail=""):
    run.tests.append(Result(str(len(run.tests)), "cpu", 2, "passed", detail=detail))
    writer.append(run)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_results_are_written_through_a_link(tmp_path, link):
    (real := tmp_path / "real, too.json").touch(0o600)
    link(named := tmp_path / "link.json", real)

    (writer := Writer(named)).write(run := Run())
    add_test(writer, run)

    assert named.samefile(real) and len(files.read(real).tests) == 1
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_a_pipe_stays_one_and_gets_the_results_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    read = []
    (reader := threading.Thread(target=lambda: read.append(files.read(pipe)), daemon=True)).start()

    (writer := Writer(pipe)).write(run := Run(), is_final=False)
    add_test(writer, run)
    writer.write(run)
    reader.join(20)

    assert pipe.is_fifo() and read == [run]


@contextmanager
def room_for(size):
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_with_no_room_the_last_whole_results_stay(tmp_path):
    (writer := Writer(path := tmp_path / "results.json")).write(run := Run())
    add_test(writer, run)

    with room_for(2000):
        with pytest.raises(ResultsError, match=r"cannot write .* keeps what was last written"):
            add_test(writer, run, "x" * 3000)
        add_test(writer, run)
        with pytest.raises(ResultsError):
            writer.write(run)

    assert files.read(path).tests == run.tests[:1] and [*tmp_path.iterdir()] == [path]


def test_results_that_vanish_are_written_again(project):
    project.tests(
        """
        import shutil
        def test_first(world): ...
        def test_cleans(world): shutil.rmtree("out", ignore_errors=True)
        """
    )

    run = project.pytest("--world-results=out/results.json")

    run.assert_says(0, "shardcheck: warning: the results file vanished")
    assert len(files.read(project.folder / "out/results.json").tests) == 2


def test_a_full_device_gets_one_line_after_the_tests_have_run(project):
    project.tests("def test_it(world): ...")
    (project.folder / "full.json").symlink_to("/dev/full")

    run = project.pytest("--world-results=full.json")

    run.assert_says(4, "1 passed", "ERROR: --world-results: cannot write .*full.json: No space")
    assert "Traceback" not in run.output and (project.folder / "full.json").is_symlink()


@pytest.mark.parametrize(("line", "said"), [("y", "is not JSON"), ('{"a":', "over the limit")])
def test_an_endless_input_is_refused(line, said, capsys):
    with subprocess.Popen(["yes", line], stdout=subprocess.PIPE) as endless:
        assert main(["report", f"/dev/fd/{endless.stdout.fileno()}"]) == 2

    assert said in capsys.readouterr().err


def test_a_path_in_a_list_may_hold_a_comma(tmp_path):
    (with_comma := tmp_path / "a, b.toml").touch()

    paths = OPTIONS["expectations"][2](f"first.toml,{with_comma}, last.toml\nmore.toml")

    assert paths == [Path("first.toml"), with_comma, Path("last.toml"), Path("more.toml")]


def test_buffers_that_cannot_fit_are_refused(project):
    run = project.command("bench", "--backend=cpu", "--max-bytes=9000GiB")

    run.assert_says(2, "--max-bytes does not fit on cpu: 2 ranks x 3 buffers take 54,000.0 GiB")
