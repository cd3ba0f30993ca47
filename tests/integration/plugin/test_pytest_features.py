"""On the ranks it is plain pytest."""

import json
import sys

import pexpect
import pytest

CONFTEST = """
import os, pytest, shardcheck

def pytest_addoption(parser):
    parser.addoption("--flavour", default="plain")

def log(event):
    with open("events", "a") as file:
        file.write(f"{os.environ.get('RANK', 'pytest')} {event}\\n")

@pytest.fixture(scope="session")
def session_wide(world):
    log("session up")
    yield world.size
    log("session down")

@pytest.fixture(scope="module")
def module_wide(session_wide, request):
    log(f"{request.module.__name__} up")
    yield
    log(f"{request.module.__name__} down")
"""
SOURCE = """
import gc, logging, random, warnings, numpy

def test_world(world):
    assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size()) and world.group is dist.group.WORLD
    assert [os.environ[n] for n in ("RANK", "LOCAL_RANK", "WORLD_SIZE")] == [str(world.rank)] * 2 + ["2"]
    assert (str(world.backend), world.device.type, shardcheck.on_rank()) == ("cpu", "cpu", True)
    assert world.mesh(replicate=2, shard=-1).shape == (2, 1)
    with pytest.raises(ValueError, match="multiple_of=3"):
        world.mesh(a=3, b=-1)
    [zero, one] = world.exchange({"rank": world.rank, "t": torch.full((world.rank, 2), 1.5).bfloat16()})
    assert (zero["t"].shape, one["t"].tolist(), one["rank"]) == ((0, 2), [[1.5, 1.5]], 1)

@pytest.mark.world
def test_marker_alone():
    assert dist.is_initialized()

def test_through_a_wide_fixture(module_wide, session_wide, request):
    assert (session_wide, request.config.getoption("flavour")) == (2, "mint")

@pytest.mark.skip(reason="the ranks were keeping fixtures for this")
def test_skipped_here(module_wide): pass

class TestClass:
    @pytest.mark.parametrize("value", [lambda: 1, lambda: 2])
    def test_method(self, world, value):
        assert value() in (1, 2)

def test_folders(world, tmp_path, world_tmp_path):
    (world_tmp_path / str(world.rank)).touch()
    assert len(set(world.exchange(str(tmp_path)))) == 2
    assert sorted(path.name for path in world_tmp_path.iterdir()) == ["0", "1"]

def test_builtin_fixtures(world, capsys, caplog, monkeypatch, record_property):
    monkeypatch.setenv("SOME", "thing")
    print("hello")
    logging.getLogger("mine").warning("logged")
    record_property("size", world.size)
    assert (capsys.readouterr().out, caplog.messages) == ("hello\\n", ["logged"])
    with pytest.warns(UserWarning):
        warnings.warn("expected")
    warnings.warn("shown in the summary")

def test_data_loader_workers(world):
    assert sum(torch.utils.data.DataLoader(range(10), num_workers=2)) == 45

@pytest.mark.parametrize("turn", range(2))
def test_seeds(world, turn, module_wide):
    expected = torch.rand(1, generator=torch.Generator().manual_seed(0))
    assert (torch.rand(1), random.random()) == (expected, random.Random(0).random())
    assert numpy.random.rand() == numpy.random.RandomState(0).rand()

def test_skip(world): pytest.skip("on every rank")
def test_xfail(world): pytest.xfail("on every rank")

def test_marked_on_the_ranks(world, request):
    request.applymarker(pytest.mark.xfail(strict=True, reason="late"))

@pytest.mark.world(needs="streams")
def test_needs(world): pass

@pytest.mark.world(min_size=3, multiple_of=2)
def test_smallest_size(world): pass

def test_ordinary():
    assert not shardcheck.on_rank()
    assert gc.isenabled() and gc.get_freeze_count() < 1000  # Python 3.12 freezes a few itself.
"""


@pytest.fixture(scope="module")
def run(shared_project):
    shared_project.write("conftest.py", CONFTEST)
    shared_project.tests(SOURCE)
    shared_project.write(
        "tests/conftest.py", "import pytest\n@pytest.fixture\ndef nearby(): return 1"
    )
    shared_project.tests("def test_last(module_wide, nearby): pass", "tests/test_last.py")
    return shared_project.pytest("--flavour", "mint", "-rs")


def test_each_feature_behaves_as_in_one_process(run):
    unusual = {name: outcome for name, outcome in run.outcomes().items() if outcome != "passed"}

    assert unusual == {
        "test_skipped_here[cpu-ws2]": "skipped",
        "test_skip[cpu-ws2]": "skipped",
        "test_xfail[cpu-ws2]": "xfailed",
        "test_marked_on_the_ranks[cpu-ws2]": "failed",
        "test_needs[cpu-ws2]": "skipped",
    }, run.output
    assert len(run.cases) == 18 and "test_smallest_size[cpu-ws4]" in run.cases
    assert run.output.count("UserWarning: shown in the summary") == 1


def test_wide_fixtures_run_once_on_each_rank_and_never_in_pytest(run, shared_project):
    events = (shared_project.folder / "events").read_text().splitlines()

    order = [
        "session up",
        "test_it up",
        "test_it down",
        "session down",  # An xfail is a failure too, and its pool is replaced.
        "session up",
        "test_last up",
        "test_last down",
        "session down",
    ]
    for rank in "01":
        assert [event[2:] for event in events if event[0] == rank] == order
    assert len(events) == 16


def test_the_header_and_summary_speak_of_backends(run, shared_project):
    assert "cpu  any number of ranks" in run.output and "over gloo; torch 2." in run.output
    assert (
        "backend  passed  failed  skipped  xfailed\ncpu      12      1       3        1"
        in run.output
    )
    assert "cpu skipped 1: needs streams: its streams are placeholders" in run.output
    assert f"{shared_project.line('def test_skip(')}: on every rank" in run.output


def test_stopping_early_and_rerunning_the_last_failure(project):
    project.tests(
        """
        @pytest.fixture(scope="module")
        def wide(world):
            yield
            open(f"down{world.rank}", "w").close()
        def test_first(wide): pass
        def test_second(wide, world): assert os.path.exists("fixed")
        def test_third(wide): pass
        """
    )
    assert list(project.pytest("-x").outcomes().values()) == ["passed", "failed"]
    assert len(list(project.folder.glob("down*"))) == 2
    project.write("fixed", "")

    assert project.pytest("--lf").outcomes() == {"test_second[cpu-ws2]": "passed"}


@pytest.fixture(scope="module")
def unusual(new_project):
    """One run with the settings that few projects have, and a file for each."""
    project = new_project()
    project.write("pytest.ini", "[pytest]\npython_functions = test_* check_*")
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(items):
            for item in items:
                item.name = item.name.encode().decode("unicode_escape")
        """,
    )
    project.tests(
        """
        import pathlib

        @pytest.mark.parametrize("word", ["größe", "größer"])
        def test_renamed(world, word): assert shardcheck.on_rank()

        def check_root(world, pytestconfig): assert pytestconfig.rootpath.name == "project"

        @pytest.mark.world(init_group=False)
        def test_own_group(world):
            assert not dist.is_initialized() and os.environ["MASTER_ADDR"] == "127.0.0.1"
            dist.init_process_group("gloo")
            dist.all_reduce(x := torch.ones(1))
            assert x.item() == 2
            port = f":{int(os.environ['MASTER_PORT']):04X}"
            sockets = [line.split() for name in ("tcp", "tcp6") for line in pathlib.Path("/proc/net", name).read_text().splitlines()]
            assert [s[1] for s in sockets if s[3] == "0A" and s[1].endswith(port)] == ["0100007F" + port]
        def test_usual_group(world): dist.barrier()
        """
    )
    project.tests(
        """
        from expecttest import assert_expected_inline
        def test_agree(world):
            with shardcheck.record_collectives() as trace:
                dist.all_reduce(torch.ones(3))
                dist.barrier()
            assert_expected_inline(str(trace), '''old''')
            assert_expected_inline("second", '''old''')
        def test_ranks_differ(world):
            assert_expected_inline(f"rank {world.rank}", '''rank 0''')
        @pytest.mark.parametrize("case", "ab")
        def test_cases_differ(world, case):
            assert_expected_inline(case, '''a''')
        """,
        "test_snapshots.py",
    )
    project.tests(
        """
        import warnings
        def test_prints(world): print("from", world.rank, end="")
        def test_warns(world):
            if world.rank: warnings.warn("careful")
        @pytest.fixture(scope="session")
        def bad_ending(world):
            yield
            raise OSError("the last teardown")
        def test_last(bad_ending): pass
        """,
        "test_warnings.py",
    )
    (elsewhere := project.folder.with_name("elsewhere")).mkdir()
    (elsewhere / "pytest.ini").touch()
    options = ["-s", "-W", "error"]
    run = project.pytest(*options, "--world-results", elsewhere / "r.json", EXPECTTEST_ACCEPT="1")
    return project, run


def test_uncaptured_lines_carry_their_rank_and_warnings_can_be_errors(unusual):
    _, run = unusual

    assert "[rank 0] from 0\n" in run.output and "[rank 1] from 1\n" in run.output
    outcomes = [run[name].outcome for name in ("test_prints", "test_warns", "test_last")]
    assert outcomes == ["passed", "failed", "error"]
    assert "the last teardown" in run["test_last"].message
    assert run["test_warns"].text.endswith("-W error")


def test_snapshots_are_rewritten_once_and_only_where_all_agree(unusual):
    project, run = unusual
    source = (project.folder / "test_snapshots.py").read_text()

    assert "because ranks disagree" in run["test_ranks_differ"].message
    assert "test_cases_differ[cpu-ws2-b] disagree" in run.output
    assert source.count("all_reduce(float32[3], SUM)\nbarrier()\n'''") == 1
    assert all(text in source for text in ("'''second'''", "'''rank 0'''", "'''a'''"))


def test_a_test_can_start_its_own_group(unusual):
    _, run = unusual

    assert (run["test_own_group"].outcome, run["test_usual_group"].outcome) == ("passed",) * 2


def test_a_conftest_may_rename_tests_once_they_are_collected(unusual):
    outcomes = unusual[1].outcomes()

    assert [outcomes[name] for name in outcomes if "renamed" in name] == ["passed"] * 2


def test_a_result_file_outside_the_project_does_not_move_the_ranks_root(unusual):
    assert unusual[1]["check_root"].outcome == "passed"


def test_sizes_and_shares_select_without_starting_ranks(project):
    project.tests(
        """
        def test_any(world): pass
        @pytest.mark.world(size=[1, 5])
        def test_pinned(world): pass
        @pytest.mark.world(multiple_of=2)
        def test_even(world): pass
        @pytest.mark.world(size=2)
        @pytest.mark.parametrize("case", ["a", pytest.param("b", marks=pytest.mark.world(size=6))])
        def test_cases(world, case): pass
        """
    )

    def collected(*options):
        output = project.dry_pytest("--collect-only", "-q", "--world-sizes=3,4", *options).output
        return {line.partition("::test_")[2] for line in output.splitlines() if "::" in line}

    halves = collected("--world-split=1/2"), collected("--world-split=2/2")
    assert halves[0] | halves[1] == {
        "any[cpu-ws3]",
        "any[cpu-ws4]",
        "pinned[cpu-ws1]",
        "pinned[cpu-ws5]",
        "even[cpu-ws4]",
        "cases[cpu-ws2-a]",
        "cases[cpu-ws6-b]",
    }
    assert (len(halves[0]), len(halves[1])) == (4, 3)


def test_coverage_reruns_shuffling_and_xdist_together(project):
    project.write("pytest.ini", "[pytest]\npython_functions = test_* check_*")
    results = project.write("../elsewhere/pytest.ini", "").with_name("r.json")
    project.write("library.py", "def sign(rank):\n    if rank:\n        return 1\n    return 0\n")
    project.tests(
        """
        import library
        @pytest.mark.parametrize("turn", range(4))
        def check_lines(world, turn, worker_id):
            assert library.sign(world.rank) == world.rank and worker_id.startswith("gw")
        @pytest.mark.flaky(reruns=1)
        def test_flaky(world):
            if world.rank and not os.path.exists("tried"):
                open("tried", "w").close()
                os.abort()
        """
    )

    run = project.pytest(
        "-n2", "--cov=library", "--cov-report=json", "--world-results", results, shuffles=True
    )

    assert run.status == 0 and "5 passed, 1 rerun" in run.output, run.output
    assert "over gloo" in run.output and "cpu      5 " in run.output
    assert (
        json.loads((project.folder / "coverage.json").read_text())["totals"]["percent_covered"]
        == 100
    )
    assert len(json.loads(results.read_text())["tests"]) == 5


def test_the_debugger_opens_on_the_rank_that_failed(project):
    project.tests(
        """
        @pytest.mark.world(timeout=2)
        def test_pauses(world):
            if world.rank == 0:
                breakpoint()
            dist.barrier()
        def test_torchs_breakpoint(world):
            secret = 20 + world.rank
            dist.breakpoint(rank=1)
        def test_fails(world):
            secret = 41 + world.rank
            assert world.rank == 0
            dist.barrier()
        """
    )
    arguments = ["-m", "pytest", "--pdb", "--color=no", "-pno:randomly", "--world-backends=cpu"]
    terminal = pexpect.spawn(
        sys.executable, arguments, cwd=project.folder, env=project.environment, timeout=120
    )

    terminal.expect_exact("(Pdb rank 0)")
    terminal.sendline("import time; time.sleep(3)")
    terminal.expect_exact("(Pdb rank 0)")
    terminal.sendline("continue")
    for command in ("up", "p secret * 3", "continue"):
        terminal.expect_exact("(Pdb rank 1)")
        assert command != "continue" or b"63" in terminal.before
        terminal.sendline(command)
    terminal.expect_exact("(Pdb rank 1)")
    terminal.sendline("p secret * 2")
    terminal.expect_exact("84")
    terminal.sendline("continue")
    terminal.expect_exact("1 failed, 2 passed")
    terminal.expect(pexpect.EOF)


def test_pasted_rerun_lines_find_their_tests_whatever_the_options_say(project):
    project.tests(
        """
        def test_a(world): assert (str(world.backend), world.size) == ("cpu", 2)
        class TestB:
            @pytest.mark.parametrize("n", [1, 2])
            def test_b(self, world, n): assert (str(world.backend), world.size) == ("cpu", 4)
        def test_c(world): assert (str(world.backend), world.size) == ("sim", 1)
        """
    )
    ids = ["test_a[cpu-ws2]", "TestB::test_b[cpu-ws4-2]", "test_c[sim-ws1]"]

    run = project.pytest(*(f"test_it.py::{name}" for name in ids), "--world-sizes", "4")

    run.assert_all_passed(3)


def test_an_id_adds_its_world_to_its_own_test_only(project):
    for name in ("test_a.py", "test_b.py"):
        project.tests("def test_it(world): pass\ndef test_other(world): pass", name)

    run = project.dry_pytest("--collect-only", "-q", "test_a.py::test_it[sim-ws3]", "test_b.py")
    unknown = project.dry_pytest("test_a.py::test_it[cdua-ws3]")

    assert [line for line in run.output.splitlines() if "::" in line] == [
        "test_a.py::test_it[sim-ws3]",
        "test_b.py::test_it[cpu-ws2]",
        "test_b.py::test_other[cpu-ws2]",
    ]
    assert unknown.status == pytest.ExitCode.USAGE_ERROR and "mean 'cuda'?" in unknown.output


def test_fresh_interpreters_can_stand_in_for_forks(project):
    project.tests("def test_it(world): dist.barrier()")

    project.pytest(SHARDCHECK_SPAWN="1").assert_all_passed(1)
