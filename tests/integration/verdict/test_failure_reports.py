"""Every way to fail, in one run. A test that must pass follows each, on the next pool."""

from functools import partial

import pytest

FILE = "shardcheck/rank/test_it.py"  # Named like our folders, whose frames are left out of stacks.
SOURCE = """
import ctypes, subprocess, threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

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

@pytest.fixture
def bad_ending(world, how):
    yield
    if world.rank == 1:
        {"crash": os.abort, "hang": lambda: time.sleep(600), "raise": {}.popitem}[how]()

@pytest.mark.xfail(raises=AssertionError)
@pytest.mark.world(timeout=2)
@pytest.mark.parametrize("others", ["finish", "wait"])
@pytest.mark.parametrize("how", ["crash", "hang", "raise"])
def test_xfail_then_teardown(world, bad_ending, others):
    assert world.rank == 0, "expected"
    others == "wait" and dist.barrier()

@pytest.mark.xfail(raises=AssertionError)
@pytest.mark.world(timeout=2.5)
@pytest.mark.parametrize("seconds", [1.5, 600])
def test_xfail_then_another_rank(world, seconds):
    assert world.rank == 0
    time.sleep(seconds)
    raise KeyError("later")

@pytest.mark.xfail(raises=pytest.fail.Exception)
def test_xfail_of_a_verdict(world): raise KeyError("no verdict")

@pytest.mark.xfail
def test_xfail_without_its_fixture(world, no_such): pass

@pytest.fixture
def meets_at_the_end(world):
    yield
    dist.barrier()

@pytest.mark.xfail(raises=AssertionError)
def test_xfail_with_a_stranded_teardown(world, meets_at_the_end):
    assert world.rank == 0
    dist.all_reduce(ones())

def test_any_source(world):
    dist.send(ones(2), 0) if world.rank else dist.recv(ones(3))

def gather(x): dist.all_gather([x.clone(), x.clone()], x)

@pytest.mark.parametrize("other", ["transposed", "flat"])
@pytest.mark.parametrize("op", ["broadcast", "gather", "send"])
def test_shapes(world, op, other):
    x = ones(2, 3) if world.rank else ones(3, 2) if other == "transposed" else ones(6)
    pair = lambda x: (dist.send if world.rank else dist.recv)(x, 1 - world.rank)
    {"broadcast": lambda x: dist.broadcast(x, 0), "gather": gather, "send": pair}[op](x)

def test_premul_sum(world):
    from shardcheck_suites.support.releases import premul_sum
    dist.all_reduce(ones(), premul_sum(0.5))

CACHE = {}

@pytest.mark.parametrize(("what", "turn"), [(w, t) for w in ("group", "mesh") for t in range(2)])
def test_cached(world, turn, what):
    if not turn: CACHE.update(group=dist.new_group([0, 1]), mesh=world.mesh(a=2, b=1))
    dist.get_rank(CACHE["group"] if what == "group" else CACHE["mesh"].get_group("b"))

def test_leaves_a_silent_daemon(world):
    CACHE["wake"] = wake = threading.Event()
    world.rank and threading.Thread(target=lambda: wake.wait() and dist.barrier(), daemon=True).start()

def test_wakes_the_daemon(world):
    CACHE["wake"].set()
    time.sleep(0.3)
    dist.all_reduce(ones())

def test_leaves_a_talking_daemon(world):
    done = threading.Event()
    threading.Thread(target=lambda: (dist.barrier(), done.set(), time.sleep(600)), name="talker", daemon=True).start()
    done.wait()

@pytest.mark.parametrize("whose", ["group", "wait"])
def test_fine_expected_time_out(world, whose):
    second = timedelta(seconds=1)
    group = dist.new_group(timeout=second) if whose == "group" else None
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="(?i)timed out"):
            dist.all_reduce(ones(), group=group) if group else dist.all_reduce(ones(), async_op=True).wait(second)

def test_fine_after_a_time_out(world): dist.barrier()

def test_fine_executor(world):
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        time.sleep(0.1)
        sys.setswitchinterval(1)  # So that the worker is still idle as the wait begins.
        executor.submit(lambda: (time.sleep(1), dist.send(ones(), 1 - world.rank)))
        dist.recv(ones(), 1 - world.rank)
    sys.setswitchinterval(0.005)

@pytest.mark.world(size=3)
def test_fine_callback(world):
    pair = dist.new_group([0, 1])
    time.sleep(world.rank // 2)
    future = dist.all_reduce(ones(), async_op=True).get_future()
    if world.rank < 2:
        future = future.then(lambda _: (time.sleep(1), dist.send(ones(), 1 - world.rank, pair)))
        dist.recv(ones(), 1 - world.rank, pair)
    future.wait()

def listen(world):
    thread = threading.Thread(target=dist.recv, args=[ones(), 1 - world.rank], kwargs={"tag": 7})
    thread.start()
    yield
    dist.send(ones(), 1 - world.rank, tag=7)
    thread.join()

listener, wide_listener = pytest.fixture(listen), pytest.fixture(listen, scope="class")

def test_fine_listener(listener, world): time.sleep(world.rank)

class TestWide:
    def test_fine_wide_listener(self, wide_listener): pass
    def test_fine_wide_listener_again(self, wide_listener, world): time.sleep(world.rank)

@pytest.mark.world(timeout=20)
def test_fine_many_receives(world):
    calls = [dist.isend(ones(), 0, tag=tag) if world.rank else dist.irecv(ones(), tag=tag) for tag in range(4000)]
    for call in calls: call.wait()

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
        (
            "test_different_splits",
            "ranks entered all_to_all with",
            ["sends=[1, 2]", "rank 0 sends 2 elements to rank 1, which expects 1"],
        ),
        ("test_any_source", "ranks entered recv and send with", ["float32[2]", "float32[3]"]),
        *(
            (f"test_shapes[cpu-ws2-{op}-transposed]", "ranks entered", ["[2, 3]", "[3, 2]"])
            for op in ("broadcast", "gather", "send")
        ),
        ("test_xfail_then_another_rank[cpu-ws2-1.5]", "rank 0 of 2 failed", ["KeyError: 'later'"]),
        ("test_xfail_then_another_rank[cpu-ws2-600]", "timed out after 2.5 s: rank 0", []),
        ("test_xfail_of_a_verdict", "ranks 0-1 of 2 failed", ["KeyError"]),
        ("test_premul_sum", "ranks 0-1 of 2 failed", ["Hint: gloo has no PREMUL_SUM"]),
        *(
            (f"test_cached[cpu-ws2-{what}-1]", "rank", [f"test_cached[cpu-ws2-{what}-0] made when"])
            for what in ("group", "mesh")
        ),
        ("test_wakes_the_daemon", "rank", ["test_leaves_a_silent_daemon[cpu-ws2] left running"]),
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


@pytest.mark.parametrize("others", ["finish", "wait"])
@pytest.mark.parametrize(
    ("how", "cause"), [("crash", "SIGABRT"), ("hang", "timed out"), ("raise", "KeyError")]
)
def test_an_expected_failure_does_not_excuse_the_teardown(run, how, cause, others):
    case = run[f"test_xfail_then_teardown[cpu-ws2-{how}-{others}]"]

    assert case.outcome == "error" and cause in case.message, case.text


def test_it_excuses_a_teardown_that_it_stranded_but_not_a_missing_fixture(run):
    assert run["test_xfail_with_a_stranded_teardown"].outcome == "xfailed"
    assert run["test_xfail_without_its_fixture"].outcome == "error"
    assert "fixture 'no_such' not found" in run["test_xfail_without_its_fixture"].message


def test_what_is_legitimate_passes_after_all_those_failures(run):
    fine = {n: case for n, case in run.cases.items() if "_fine_" in n or n.endswith("-flat]")}

    assert {name: case.text for name, case in fine.items() if case.outcome != "passed"} == {}
    assert len(fine) == 17


def test_only_the_daemon_that_has_communicated_is_a_leak(run):
    [leak] = [line for line in run.output.splitlines() if line.startswith("LEAK")]

    assert "talking_daemon[cpu-ws2] left the thread talker running, which communicates" in leak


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
