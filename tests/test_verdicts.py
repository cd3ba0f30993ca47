"""Every way to fail, in one run. A test that must pass follows each, on the next pool."""

from functools import partial

import pytest

FILE = "shardcheck/rank/test_it.py"  # Named like our folders, whose frames are left out of stacks.
SOURCE = """
import ctypes, subprocess, threading

def ones(*shape, **options):
    return torch.ones(*shape or (2,), **options)

@pytest.fixture
def bad_setup(world):
    assert world.rank == 0  # in set-up
    dist.barrier()

@pytest.fixture
def bad_teardown(world):
    yield
    assert world.rank == 0  # in teardown
    dist.barrier()

@pytest.fixture
def finalised(world):
    yield
    open(f"finalised{world.rank}", "w").close()

def test_assert_while_others_wait(world, finalised):
    value = [world.rank]
    assert value == [0]  # while waiting
    dist.barrier()  # waits for the failed rank

def test_raises_sees_nothing(world):
    with pytest.raises(ZeroDivisionError):  # sees nothing
        1 / world.rank

@pytest.mark.world(size=4)
def test_identical(world):
    raise KeyError("everywhere")

def test_setup(bad_setup): pass
def test_teardown(bad_teardown): pass

DEATHS = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: (os.kill(os.getpid(), signal.SIGTERM), time.sleep(9)),
    "os_exit": lambda: os._exit(0),
    "sys_exit": lambda: sys.exit(0),
}

@pytest.mark.parametrize("how", DEATHS)
def test_death(world, how):
    if world.rank == 1:
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        ctypes.CDLL(None).printf(b"last words from C")
        DEATHS[how]()  # dies here
    dist.barrier()

@pytest.mark.parametrize("how", ["finish", "skip"])
def test_leaves(world, how):
    if world.rank == 0:
        return pytest.skip("not today") if how == "skip" else None
    dist.all_reduce(ones())  # left alone

def test_leaves_functional(world):
    if world.rank == 1:
        dist._functional_collectives.all_reduce(ones(), "sum", world.group).wait()

def test_leaves_new_group(world):
    if world.rank == 1:
        dist.new_group([0, 1])

def test_split_skip(world):
    if world.rank == 1:
        pytest.skip("only me")

def test_different_collectives(world):
    if world.rank == 0:
        dist.all_reduce(ones())  # reduces
    else:
        dist.broadcast(ones(), 0)  # broadcasts

def test_different_shapes(world): dist.all_reduce(ones(2 + world.rank))
def test_different_dtypes(world): dist.all_reduce(ones(dtype=[torch.float32, torch.int32][world.rank]))
def test_different_ops(world): dist.all_reduce(ones(), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][world.rank])
def test_different_roots(world): dist.broadcast(ones(), world.rank)

def test_different_splits(world):
    dist.all_to_all_single(ones(3), ones(3), [1, 2], [1, 2])

@pytest.mark.world(size=4)
def test_mismatch_in_a_subgroup(world):
    dist.all_reduce(ones(2 + (world.rank == 3)), group=world.mesh(a=2, b=2).get_group("b"))

def test_barrier_in_finally(world):
    try:
        assert world.rank == 0, "the real cause"
        dist.all_reduce(ones())
    finally:
        dist.barrier()

@pytest.mark.world(size=3)
def test_cycle_of_groups(world):
    groups = [dist.new_group([rank, (rank + 1) % 3]) for rank in range(3)]
    dist.all_reduce(ones(), group=groups[world.rank])

def test_cycle_of_sends(world):
    dist.send(ones(), 1 - world.rank)

def test_unmatched_async(world):
    if world.rank == 0:
        dist.all_reduce(ones(), async_op=True)  # never joined

def spin():
    while True: pass

HANGS = {
    "sleep": lambda: time.sleep(600),
    "spin": spin,
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "gil": lambda: [ctypes.PyDLL(None).sleep(600) for _ in range(9)],
}

@pytest.mark.world(size=3, timeout=1.5)
@pytest.mark.parametrize("how", HANGS)
def test_hang(world, how):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if world.rank == 1:
        HANGS[how]()  # hangs here
    dist.barrier()

def test_flood(world):
    for _ in range(100):
        print("x" * 2**20)
    assert world.rank == 0

@pytest.mark.xfail(reason="known", strict=True)
@pytest.mark.parametrize("how", ["one_rank", "crash", "passes"])
def test_xfail(world, how):
    if how == "crash":
        os._exit(3)
    assert world.rank == 0 or how == "passes"
    dist.barrier()

@pytest.mark.xfail(raises=KeyError)
def test_xfail_of_another_error(world):
    raise ValueError

@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests need pytest 9")
def test_subtest(world, subtests):
    with subtests.test():
        assert world.rank == 0  # in a subtest

def use(weight):
    raise ValueError("the cause")

def test_freed_storage(world):
    weight = torch.ones(3, 5)
    assert "1., 1." in repr(weight) and "indices" in repr(weight.to_sparse())
    weight.untyped_storage().resize_(0)
    use(weight)

def test_crash_inside_torch(world):
    layer = torch.nn.Identity()
    layer.forward = os.abort
    world.rank and layer()  # calls torch
    dist.barrier()

def test_fine_slow_rank(world):
    time.sleep(1.5 * world.rank)
    dist.barrier()

def test_fine_thread(world):
    late = threading.Timer(1, dist.send, [ones(), 1 - world.rank])
    late.start()
    dist.recv(ones(), 1 - world.rank)
    late.join()

@pytest.mark.world(size=3)
def test_fine_uneven(world):
    rows = world.rank + 1
    dist.all_to_all_single(ones(6), ones(3 * rows), [1, 2, 3], [rows] * 3)
    dist.all_gather_object([None] * 3, "x" * 100 * world.rank)
    dist.gather(ones(), [ones() for _ in range(3)] if world.rank == 0 else None)
    for _ in range(2 if world.rank == 0 else 0):
        dist.recv(ones())
    if world.rank:
        time.sleep(world.rank * 0.6)
        dist.send(ones(), 0)

def test_fine_refused_call(world):
    if world.rank == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([ones(5), ones(5)], ones())
    dist.all_reduce(ones())

def test_fine_fake_group(world):
    fake = torch._C._distributed_c10d.FakeProcessGroup
    create = getattr(fake, "_create_internal", fake)
    dist.Backend.register_backend("fake", lambda store, rank, size, timeout: create(rank, size), devices=["cpu"])
    group = dist.new_group(backend="fake")
    if world.rank == 0: dist.all_reduce(ones(), group=group)
"""


@pytest.fixture(scope="module")
def run(shared_project):
    shared_project.tests(SOURCE, FILE)
    return shared_project.pytest()


@pytest.fixture
def line(shared_project):
    return partial(shared_project.line, name=FILE)


def test_one_ranks_assert_is_shown_with_introspection_and_who_waited(run, line, shared_project):
    case = run["test_assert_while_others_wait"]

    assert case.message.startswith(f"rank 1 of 2 failed first, at {line('# while waiting')}")
    assert "At index 0 diff: 1 != 0" in case.text
    assert (
        f"rank 0 stopped while waiting for rank 1 in barrier(), at {line('# waits for')}"
        in case.text
    )
    assert (shared_project.folder / "finalised1").exists()


def test_identical_failures_are_shown_once(run):
    assert run["test_identical"].message.startswith("ranks 0-3 of 4 failed, at")
    assert run["test_identical"].text.count('raise KeyError("everywhere")') == 1


@pytest.mark.parametrize("phase", ["set-up", "teardown"])
def test_a_fixtures_failure_is_an_error(run, line, phase):
    case = run[f"test_{phase.replace('-', '')}"]

    assert case.outcome == "error"
    assert case.message.startswith(f"rank 1 of 2 failed first, at {line(f'# in {phase}')}")


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("segfault", "was killed by SIGSEGV"),
        ("abort", "was killed by SIGABRT"),
        ("kill", "was killed by SIGKILL"),
        ("terminate", "was killed by SIGTERM"),
        ("os_exit", "exited with code 0"),
        ("sys_exit", "sys.exit(0)"),
    ],
)
def test_a_death_names_rank_cause_stack_and_output(run, line, how, cause):
    case = run[f"test_death[cpu-ws2-{how}]"]

    assert case.message.startswith("rank 1 of 2") and cause in case.message
    assert how == "kill" or line("# dies here") in case.text
    assert how == "sys_exit" or "last words from C" in case.text


@pytest.mark.parametrize(
    ("name", "opening", "evidence"),
    [
        ("test_raises_sees_nothing", "rank 1 of 2 failed first", ["DID NOT RAISE"]),
        (
            "test_leaves[cpu-ws2-finish]",
            "rank 0 finished while rank 1 waited in all_reduce",
            ["# left alone"],
        ),
        (
            "test_leaves[cpu-ws2-skip]",
            "rank 0 skipped (not today) while rank 1 waited",
            ["# left alone"],
        ),
        ("test_leaves_functional", "rank 0 finished while rank 1 waited in all_reduce", []),
        ("test_leaves_new_group", "rank 0 finished while rank 1 waited in new_group", []),
        ("test_split_skip", "ranks disagree on skipping: rank 1 skipped (only me)", []),
        (
            "test_different_collectives",
            "ranks entered different collectives",
            ["# reduces", "# broadcasts"],
        ),
        ("test_different_shapes", "ranks entered all_reduce with", ["float32[2]", "float32[3]"]),
        ("test_different_dtypes", "ranks entered all_reduce with", ["float32[2]", "int32[2]"]),
        ("test_different_ops", "ranks entered all_reduce with", ["SUM", "MAX"]),
        ("test_different_roots", "ranks entered broadcast with", ["root=0", "root=1"]),
        ("test_different_splits", "ranks entered all_to_all with", ["sends=[1, 2]"]),
        ("test_mismatch_in_a_subgroup", "ranks entered all_reduce with", ["group of ranks 2-3"]),
        (
            "test_barrier_in_finally",
            "ranks entered different",
            ["while handling AssertionError: the real cause"],
        ),
        ("test_cycle_of_groups", "deadlock", ["rank 0 -> rank 1 -> rank 2 -> rank 0"]),
        ("test_cycle_of_sends", "deadlock", ["rank 0 waiting for rank 1 in send"]),
        ("test_unmatched_async", "rank 0 left an unmatched all_reduce", ["# never joined"]),
        ("test_xfail_of_another_error", "ranks 0-1 of 2 failed", ["ValueError"]),
        ("test_xfail[cpu-ws2-passes]", "[XPASS(strict)] known", []),
        pytest.param(
            "test_subtest",
            "rank 1 of 2 failed",
            ["assert 1 == 0", "# in a subtest"],
            marks=pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests need pytest 9"),
        ),
    ],
)
def test_the_report_opens_with_the_cause(run, line, name, opening, evidence):
    case = run[name]

    assert case.outcome == "failed" and case.message.startswith(opening), case.text
    for text in evidence:
        assert (line(text) if text.startswith("#") else text) in case.text


@pytest.mark.parametrize("how", ["sleep", "spin", "stop", "gil"])
def test_a_hang_shows_every_stack_with_the_odd_rank_first(run, line, how):
    case = run[f"test_hang[cpu-ws3-{how}]"]

    assert case.message.startswith("timed out after 1.5 s: rank 1 ")
    assert ("stopped by a signal" in case.message) == (how == "stop")
    assert (
        case.text.index("rank 1:")
        < case.text.index(line("# hangs here") + ": in")
        < case.text.index("ranks 0, 2:")
    )


def test_a_flood_of_output_is_cut(run):
    assert run["test_flood"].outcome == "failed"
    assert "bytes left out]" in run.output and len(run.output) < 2**20


@pytest.mark.parametrize("how", ["one_rank", "crash"])
def test_an_expected_failure_may_be_one_ranks_or_a_crash(run, how):
    assert run[f"test_xfail[cpu-ws2-{how}]"].outcome == "xfailed"


@pytest.mark.parametrize("name", ["slow_rank", "thread", "uneven", "refused_call", "fake_group"])
def test_what_is_legitimate_passes_after_all_those_failures(run, name):
    assert run[f"test_fine_{name}"].outcome == "passed", run[f"test_fine_{name}"].text


def test_every_failure_ends_with_its_command(run, shared_project):
    for name, case in run.cases.items():
        if case.outcome in ("failed", "error"):
            assert case.text.endswith(f"rerun: pytest '{FILE}::{name}' --world-backends cpu"), (
                case.text
            )


def test_nothing_is_left(run, shared_project):
    shared_project.assert_nothing_is_left()


def test_a_traceback_can_show_a_tensor_whose_storage_is_freed(run):
    case = run["test_freed_storage"]

    assert "ValueError: the cause" in case.message
    assert "weight = tensor(<freed storage>, size=(3, 5), dtype=torch.float32)" in case.text


def test_a_crash_inside_torch_is_blamed_on_the_line_that_called_it(run, line):
    assert run["test_crash_inside_torch"].message.endswith(f"at {line('# calls torch')}")
