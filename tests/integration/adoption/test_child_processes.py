"""Adopted tests that use no harness: those that start processes, and those meant for torchrun."""

import pytest

from shardcheck.adoption.under_torchrun import expects_torchrun
from shardcheck.results import files

ADOPT = ["--world-adopt", "--world-backends=sim", "-p", "no:randomly"]
THEIR_OWN_FILES = ("tmp", "pymp-", "pytorch-errorfile")


@pytest.fixture(scope="module")
def spawned(new_project):
    project = new_project()
    project.adopt("spawns")
    return project, project.pytest(*ADOPT, "--world-results=r.json", "-k", "not time_out")


def test_each_test_has_the_outcome_in_its_name(spawned):
    project, run = spawned

    assert run.outcomes() == {name: name.split("_")[1] for name in run.cases}, run.output
    assert len(run.cases) == 28
    project.assert_nothing_is_left(but=THEIR_OWN_FILES)


@pytest.mark.parametrize(
    ("test", "start", "line", "more"),
    [
        ("assertion", "rank 1 of 2 failed first", "# differs", "ProcessRaisedException"),
        ("assertion_that_nobody_reads", "rank 1 of 2 failed", "# differs", "never reads the exit"),
        ("while_the_test_waits_on_a_queue", "rank 1 of 2 failed first", "# differs", ""),
        ("before_its_group", "a process that the test started failed", "# never comes", ""),
        ("on_a_lasting_pool", "rank 1 of 2 failed first", "# differs", "waiting for rank 1"),
        ("mismatch", "ranks entered all_reduce with arguments", "# mismatches", "float32[2]"),
        ("deadlock", "deadlock", "# never arrives", "rank 0 -> rank 1 -> rank 0"),
        ("command", "deadlock", "# never arrives", "rank 0 -> rank 1 -> rank 0"),
        ("early_return", "rank 1 finished while rank 0 waited", "# is left alone", ""),
        ("crash", "rank 1 of 2 crashed (Segmentation fault)", "# crashes", ""),
        ("race", "rank", "# races", "Race: nothing orders"),
    ],
)
def test_a_childs_fault_gets_its_rank_and_line(spawned, test, start, line, more):
    project, run = spawned
    case = run[f"test_failed_{test}"]

    assert case.message.startswith(start) and "timed out" not in case.text, case.text
    assert more in case.text and project.line(line, "test_spawns.py") in case.text
    assert "shardcheck/compat" not in case.text


def test_what_passed_unseen_is_named(spawned):
    project, run = spawned
    on_host = [r.id for r in files.read(project.folder / "r.json").tests if r.passed_on_host]

    assert on_host == ["test_spawns.py::test_passed_on_the_host"]
    assert "test_passed_with_an_expected_error[sim-ws1]: rank 1 of 2 failed first" in run.output
    assert run["test_skipped_for_what_one_rank_lacks"].message.startswith(
        "torch.cuda.CUDAGraph has"
    )


def test_the_host_runs_them_too(project):
    project.adopt("spawns")

    run = project.pytest("--world-adopt", "--world-backends=cpu", "-k", "spawn-spawn or executor")

    assert run.cases and {*run.outcomes().values()} == {"passed"}, run.output


def test_a_time_out_shows_the_childs_stack(project):
    project.adopt("spawns")
    chosen = ["-k", "time_out or ws1-fork and not server"]

    run = project.pytest("--world-adopt", "--world-backends=cpu", "--world-timeout=8", *chosen)

    assert run.outcomes() == {name: name.split("_")[1] for name in run.cases}, run.output
    sleeping = project.line("# sleeps", "test_spawns.py")
    assert run["test_failed_time_out"].message.endswith(f"rank 1 still running, at {sleeping}")
    project.assert_nothing_is_left(but=THEIR_OWN_FILES)


UNDER_TORCHRUN = """
import os, pytest, torch, torch.distributed as dist
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

def total():
    x = torch.ones(1, device=f"cuda:{os.environ['LOCAL_RANK']}")
    dist.all_reduce(x)
    return x.item()

@pytest.fixture
def group():
    dist.init_process_group("nccl")
    yield
    dist.destroy_process_group()

@pytest.mark.parametrize("turn", range(3))
def test_passed_in_a_new_group(group, turn):
    assert total() == SIZE == torch.cuda.device_count()

def test_failed_on_the_last(group):
    assert RANK < SIZE - 1  # differs

def test_failed_mismatch(group):
    total() if RANK else dist.barrier()

@pytest.mark.skipif(RANK == 0, reason="for the others")
def test_failed_on_those_that_do_not_skip():
    assert RANK == 0

@pytest.mark.skipif(RANK > 0, reason="for the first")
def test_passed_on_the_first():
    assert RANK == 0

def test_skipped_on_all():
    pytest.skip("not today")

def test_passed_1_in_a_group_that_stays():
    dist.init_process_group("nccl", "tcp://localhost:29500", rank=RANK, world_size=SIZE)

def test_passed_2_in_that_group():
    assert total() == SIZE
"""


def test_a_suite_for_torchrun_runs_on_every_rank(project):
    project.write("test_ranks.py", UNDER_TORCHRUN)

    run = project.pytest(*ADOPT, "--world-sizes=3")

    assert run.outcomes() == {name: name.split("_")[1] for name in run.cases}, run.output
    assert len(run.cases) == 10
    assert run["test_failed_on_the_last[sim-ws3]"].message.startswith(
        f"rank 2 of 3 failed first, at {project.line('# differs', 'test_ranks.py')}"
    )
    assert run["test_failed_mismatch"].message.startswith("ranks entered different collectives")
    project.assert_nothing_is_left()


def test_a_conftest_may_start_the_group_and_ask_for_a_gpu(project):
    project.write(
        "tests/conftest.py",
        """
        import os, torch, torch.distributed as dist
        def pytest_sessionstart():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl")
        """,
    )
    test = "import torch.distributed as dist\ndef test_it(): assert dist.get_world_size() == 2"
    project.write("tests/test_ranks.py", test)

    run = project.pytest(*ADOPT)

    assert run.outcomes() == {"test_it[sim-ws2]": "passed"}, run.output


GATES = """
import pytest, torch
if torch.version.cuda is None or torch.cuda.get_device_capability() < (8, 9):
    pytest.skip("needs float8", allow_module_level=True)

@pytest.mark.gpu
def test_gates():
    assert torch.cuda.get_device_properties(0).major == 9 and "H100" in torch.cuda.get_device_name()
    assert torch.cuda.is_bf16_supported() and torch.cuda.nccl.version() >= (2, 21)
    kind = (x := torch.ones(1).cuda()).device.type
    assert kind == "cuda" and kind in ("cuda", "xpu") and not kind != "cuda"
    assert x.cpu().device.type != "cuda" and torch.ones(1, device=kind).device == x.device
    assert x.type(x.type()).device == x.device

def test_needs_a_vendors_kernels():
    import flash_attn
"""
SKIPS_WITH_NO_GPU = """
import pytest, torch
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
def pytest_runtest_setup(item):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
"""


def test_gates_answer_as_the_stated_card_and_a_file_that_skips_itself_is_named(project):
    project.write("test_gates.py", GATES)
    project.write("conftest.py", SKIPS_WITH_NO_GPU)
    project.write("test_more.py", "def test_more(): pass")

    new, old = project.pytest(*ADOPT), project.pytest(*ADOPT, "--world-card=a100")

    assert new["test_gates"].outcome == "passed", new.output
    assert new["test_needs_a_vendors_kernels"].message == "flash_attn has no counterpart on sim"
    assert "sim skipped the file test_gates.py: needs float8" in old.output
    assert "sim passed 1 that never touched the device:\n  test_more.py::test_more" in old.output


def test_a_rank_outlives_a_failure_and_a_file_with_world_keeps_its_other_tests(project):
    project.write(
        "test_order.py",
        "seen = []\ndef test_1(): assert seen.append(1)\ndef test_2(): assert seen == [1]",
    )
    project.tests("def test_ours(world): pass\ndef test_here(): assert not shardcheck.on_rank()")

    run = project.pytest(*ADOPT)

    assert run.outcomes() == {
        "test_1[sim-ws1]": "failed",
        "test_2[sim-ws1]": "passed",
        "test_ours[sim-ws2]": "passed",
        "test_here": "passed",
    }, run.output
    assert "1 that were not adopted, and so had no device:\n  test_it.py::test_here" in run.output


READS = "import os\ndef test_it(): os.environ['RANK']"
STARTS = "def start(): dist.init_process_group('nccl')"


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ({"": READS}, True),
        ({"": "def test_it(): os.getenv('WORLD_SIZE', 1)"}, True),
        ({"": "def test_it(): dist.init_process_group('nccl')"}, True),
        ({"": "def test_it(): dist.init_process_group('nccl', rank=0, world_size=1)"}, False),
        ({"": f"{READS}; mp.spawn(work)"}, False),
        ({"": f"{READS}; os.environ['RANK'] = '0'"}, False),
        ({"": f"{READS}; monkeypatch.setenv('RANK', '0')"}, False),
        ({"": f"{READS}; os.environ.update(RANK='0')"}, False),
        ({"": f"{READS}; run(['torchrun', __file__])"}, False),
        ({"": "def test_it(start): pass", "tests/conftest.py": STARTS}, True),
        ({"": "def test_it(): pass", "tests/conftest.py": STARTS}, False),
        ({"": "", "conftest.py": f"@pytest.fixture(autouse=True)\n{STARTS}"}, True),
        ({"": "from own.ranks import start\nstart()", "own/ranks.py": STARTS}, True),
        ({"": "import own.log", "own/log.py": "rank = os.getenv('RANK')"}, False),
        ({"": "from . import aid\nmp.Pool", "tests/aid.py": "rank = os.getenv('RANK')"}, True),
        ({"": "def broken(:"}, False),
    ],
)
def test_which_files_are_meant_for_torchrun(tmp_path, sources, expected):
    for name, source in sources.items():
        (path := tmp_path / (name or "tests/test_a.py")).parent.mkdir(exist_ok=True)
        path.write_text(source)

    assert expects_torchrun(tmp_path / "tests/test_a.py", tmp_path) == expected
