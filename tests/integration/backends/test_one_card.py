"""A machine with one card, whose collectives return at once. `standins/card.py` stands in for it."""

import re
import shutil

import pytest

from paths import TESTS
from shardcheck.results import files

TESTS_ON_THE_CARD = """
    def ones(world): return torch.ones(4, device=world.device)

    @pytest.mark.world(size=[1, 3])
    def test_sum(world):
        dist.all_reduce(x := ones(world))
        assert x[0].item() == world.size

    @pytest.mark.world(needs="symmetric_memory")
    def test_symmetric(world): ...

    def test_the_host_runs_ahead(world):
        host = dist.new_group(backend="gloo")
        if world.rank == 0:
            dist.all_reduce(x := ones(world))
            time.sleep(2)
        dist.all_reduce(torch.ones(1), group=host)
        if world.rank == 1:
            dist.all_reduce(x := ones(world))
        assert x[0].item() == 2

    def test_crossed_and_asynchronous(world):
        groups = [dist.new_group(), dist.new_group()][:: 1 - 2 * world.rank]
        works = [dist.all_reduce(ones(world), group=group, async_op=True) for group in groups]
        assert all(work.wait() for work in works)

    def test_a_batch_that_receives_first(world):
        operations = [dist.P2POp(op, ones(world), 1 - world.rank) for op in (dist.irecv, dist.isend)]
        assert all(work.wait() for work in dist.batch_isend_irecv(operations))

    def test_crossed_groups(world):
        x, groups = ones(world), [dist.new_group(), dist.new_group()]
        for group in groups[:: 1 - 2 * world.rank]:
            dist.all_reduce(x, group=group)  # Crossed.
        x.sum().item()

    def test_crossed_through_an_event(world):
        side, groups = world.backend.stream(), [dist.new_group(), dist.new_group()]
        first, second = groups[:: 1 - 2 * world.rank]
        dist.all_reduce(ones(world), group=first)
        side.wait_event(world.backend.current_stream().record_event())
        with world.backend.use_stream(side):
            dist.all_reduce(ones(world), group=second)

    @pytest.mark.world(size=3)
    def test_a_cycle_of_three(world):
        groups = [dist.new_group([n, (n + 1) % 3]) for n in range(3)]
        dist.all_reduce(ones(world), group=groups[world.rank])  # In a ring.

    def test_all_receive(world):
        dist.recv(x := ones(world), 1 - world.rank)  # From each other.
        x.sum().item()

    def test_both_receive_first(world):
        works = [call(ones(world), 1 - world.rank) for call in (dist.irecv, dist.isend)]
        assert all(work.wait() for work in works)

    def look_up(world):
        rows = torch.tensor([world.rank * 9], device=world.device)
        return torch.nn.functional.embedding(rows, torch.ones(4, 2, device=world.device))  # Wrong.

    def test_assert_at_a_read(world):
        dist.all_reduce(x := look_up(world))
        x.sum().item()  # Late.

    def test_assert_with_no_read(world):
        look_up(world)

    @pytest.mark.xfail(raises=RuntimeError, strict=True)
    def test_assert_that_is_expected(world):
        look_up(world)
    """


def with_a_card(project):
    project.install("card", "[shardcheck.backends]\ncard = card:Card")
    shutil.copy(TESTS / "standins" / "card.py", project.folder / "site")
    return project


def on_auto(project, *arguments, **variables):
    return project.pytest("-o", "world_backends=auto", "-k", "card", *arguments, **variables)


@pytest.fixture
def machine(project):
    return with_a_card(project)


@pytest.fixture(scope="module")
def run(shared_project):
    with_a_card(shared_project).tests(TESTS_ON_THE_CARD)
    return on_auto(shared_project, "--world-results=results.json", "--world-timeout=20")


def test_only_worlds_larger_than_the_machine_share_its_card(run, shared_project, capsys):
    from shardcheck.cli import main

    assert run["test_sum[card-ws1]"].outcome == run["test_sum[card:shared-ws3]"].outcome == "passed"
    assert "NVLink and peer access are not tested" in run["test_symmetric"].message
    assert re.search(r"card:shared +1 device .*NVLink and peer access are not tested", run.output)
    results = shared_project.folder / "results.json"
    assert "card:shared" in [info["name"] for info in files.read(results).backends]
    main(["report", str(results)])
    assert "card:shared: ranks share a card, so NVLink" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["the_host_runs_ahead", "crossed_and_asynchronous", "a_batch_that_receives_first"]
)
def test_what_ends_on_nccl_passes(run, name):
    assert run[f"test_{name}"].outcome == "passed", run.output


@pytest.mark.parametrize(
    ("name", "line", "said"),
    [
        ("crossed_groups", "Crossed.", "which is on another group"),
        ("crossed_through_an_event", "group=second", "which is on another group"),
        ("a_cycle_of_three", "In a ring.", "rank 0 -> rank 1 -> rank 2 -> rank 0"),
        ("all_receive", "From each other.", "rank 0 -> rank 1 -> rank 0"),
        ("both_receive_first", "for call in", "batch_isend_irecv"),
    ],
)
def test_a_deadlock_is_named_without_the_time_out(run, shared_project, name, line, said):
    case = run[f"test_{name}"]

    assert case.outcome == "failed" and case.message.startswith("deadlock"), case.text
    assert shared_project.line(line) in case.text and said in case.text, case.text


@pytest.mark.parametrize(
    ("name", "line"), [("at_a_read", "Late."), ("with_no_read", "def test_assert_with_no_read")]
)
def test_a_device_side_assert_gets_its_text_its_line_and_its_operator(
    run, shared_project, name, line
):
    case, at = run[f"test_assert_{name}"], shared_project.line

    assert case.message.startswith(f"rank 1 of 2 met a device-side assert, seen at {at(line)}")
    assert "Assertion `srcIndex < srcSelectDimSize` failed (Indexing.cu:1478)" in case.message
    assert f"`aten.embedding` raises in float32: rank 1, at {at('Wrong.')}" in case.text, case.text
    assert "the host refuses these arguments too" in case.text


def test_an_assert_that_is_expected_fails_nothing_afterwards(run):
    assert run["test_assert_that_is_expected"].outcome == "xfailed"
    assert " error" not in run.output.splitlines()[-1]


def test_the_first_error_outlives_the_watchdog(machine):
    machine.tests(TESTS_ON_THE_CARD)

    run = on_auto(machine, "test_it.py::test_assert_at_a_read", WATCHDOG="1")

    message = run["test_assert_at_a_read"].message
    assert f"device-side assert, seen at {machine.line('Late.')}: Assertion" in message, run.output


def test_a_backend_that_is_named_never_shares(machine):
    machine.tests(TESTS_ON_THE_CARD)

    run = machine.pytest("--world-backends=card", "test_it.py::test_sum", "--world-require=card=2")

    assert run["test_sum[card-ws3]"].message.startswith("needs 3 devices, and card has 1")
    assert run.status == 1 and not re.search(r"\[1[1-9]\d%\]", run.output), run.output


def test_under_xdist_and_where_the_contexts_do_not_fit(machine):
    machine.tests("@pytest.mark.world(size=[1, 2, 3])\ndef test_it(world): dist.barrier()")

    run = on_auto(machine, "-n", "2", CARD_MEMORY=str(3 * 2**30))

    assert run["test_it[card:shared-ws2]"].outcome == run["test_it[card-ws1]"].outcome == "passed"
    said = "needs 3.4 GiB for the contexts of 3 ranks on one card, which has 3.0 GiB"
    assert run["test_it[card:shared-ws3]"].message == said


WORK = """
    import os, sys, torch, torch.distributed as dist

    def work(rank, method="env://"):
        dist.init_process_group("nccl", method, rank=rank, world_size=2)
        mesh = dist.device_mesh.init_device_mesh("cuda", (2,))
        torch.cuda.set_device(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2).cuda(rank), [rank])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randn(8, 4).to(f"cuda:{rank}")).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        if "receive" in sys.argv:
            dist.recv(x := torch.ones(1, device=rank), 1 - rank)
            print(x.item())
        dist.destroy_process_group()

    def test_it(tmp_path):
        torch.multiprocessing.spawn(work, (f"file://{tmp_path}/store",), torch.cuda.device_count())

    if __name__ == "__main__":
        work(int(os.environ["LOCAL_RANK"]))
    """


def test_an_adopted_tests_children_share_the_card(machine):
    machine.write("test_work.py", WORK)

    run = on_auto(machine, "--world-adopt", "--world-sizes=2")

    assert run.outcomes() == {"test_it[card:shared-ws1]": "passed"}, run.output


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (
            "train.py",
            0,
            "on 2 ranks of card:shared\n(.*\n)*.*NVLink and peer access are not tested",
        ),
        ("train.py receive", 1, "deadlock.*\n.*in recv.*train.py:13"),
        ("--backend=card train.py", 2, "needs 2 devices, and card has 1; with cuda:shared"),
    ],
)
def test_a_script_that_chooses_its_card_by_its_rank(machine, arguments, status, said):
    machine.write("train.py", WORK)

    machine.command("watch", "--nproc-per-node=2", *arguments.split()).assert_says(status, said)


@pytest.mark.parametrize(("name", "world"), [("card", "card-ws1"), ("auto", "card:shared-ws2")])
def test_the_trial_works_on_one_card(machine, name, world):
    machine.command("backends", name, "--try").assert_says(0, f"all-reduce on .*{world}", "100%")
