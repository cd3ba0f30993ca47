"""xdist's workers share devices, and torchrun's share a world."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import uuid

import pytest

from shardcheck.launch.leases import Lease

EIGHT_CARDS = """
from shardcheck_backends.cpu import Cpu

class Cards(Cpu):
    visible_devices = "CARDS_VISIBLE"
    def device_count(self): return len(self.visible())
"""


def test_workers_lease_disjoint_devices_among_the_visible_ones(project):
    project.write("site/cards.py", EIGHT_CARDS)
    project.install("cards", "[shardcheck.backends]\ncards = cards:Cards")
    project.tests(
        """
        import glob
        def claim(world):
            os.mkdir(card := "card" + os.environ["CARDS_VISIBLE"].split(",")[world.local_rank])
            return card
        @pytest.mark.parametrize("turn", range(4))
        def test_small(world, turn):
            card = claim(world)
            while len(glob.glob("card1*")) < 8 and not os.path.exists("all"):  # All at once.
                time.sleep(0.05)
            open("all", "w").close()
            os.rmdir(card)
        @pytest.mark.world(size=8)
        def test_large(world):
            card = claim(world)
            dist.barrier()
            os.rmdir(card)
        """
    )

    project.environment["CARDS_VISIBLE"] = "10,11,12,13,14,15,16,17"

    project.pytest("-n4", "--world-backends=cards").assert_all_passed(5)


def test_a_large_world_is_not_starved_and_a_dead_holders_lease_is_freed(tmp_path, wait):
    program = f"import time; from shardcheck.launch.leases import Lease, Path; lease = Lease(Path({str(tmp_path)!r}), 'card', 2, 4); print(flush=True); time.sleep(600)"
    holder = subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE)
    holder.stdout.readline()
    order = []

    def take(wanted):
        lease = Lease(tmp_path, "card", wanted, 4)
        order.append(wanted)
        lease.release()

    large, small = (threading.Thread(target=take, args=[wanted], daemon=True) for wanted in (4, 1))
    large.start()
    wait((tmp_path / "card.3").exists)
    small.start()
    small.join(0.3)
    assert order == []
    holder.kill()
    holder.communicate()

    wait(lambda: order == [4, 1])


def test_an_aligned_lease_takes_a_whole_block(tmp_path):
    one = Lease(tmp_path, "card", 1, 8)

    four, two = (Lease(tmp_path, "card", wanted, 8, aligned=True) for wanted in (4, 2))

    assert (one.devices, four.devices, two.devices) == ([0], [4, 5, 6, 7], [2, 3])


def test_n_auto_counts_ranks(project):
    project.write("test_it.py", "def test_it(world): pass")

    run = project.dry_pytest("-n", "auto", "--world-sizes", "2", "-k", "nothing")

    assert (
        f"created: {(workers := max(1, len(os.sched_getaffinity(0)) // 2))}/{workers} worker"
        in run.output
    )


def test_the_time_out_factor_scales_markers_and_two_runs_do_not_collide(project):
    project.tests(
        "@pytest.mark.world(timeout=0.5, init_group=False)\ndef test_it(world):\n    dist.init_process_group('gloo'); time.sleep(2); dist.barrier()"
    )

    runs = [
        project.start("pytest", "--world-backends=cpu", "--world-timeout-scale=60")
        for _ in range(2)
    ]

    assert [project.finish(run).status for run in runs] == [0, 0]


LAUNCHED = """
def test_sum(world):
    dist.all_reduce(x := torch.ones(1))
    assert x.item() == world.size == int(os.environ["SIZE"])
    assert world.local_rank == world.rank % int(os.environ["LOCAL_WORLD_SIZE"])
def test_crash(world):
    world.rank == 1 and os.abort()
    dist.barrier()
def test_lone_barrier(world):
    world.rank == 1 and dist.barrier()
@pytest.mark.world(size=7)
def test_pinned(world): pass
def test_parity(world):
    shardcheck.check_parity(world, lambda: torch.nn.Linear(3, 5), lambda rank: torch.randn(2, 3), lambda m, x: m(x).square().mean())
def test_ordinary():
    open(f"ordinary{os.getpid()}", "w").close()
"""
PYTEST = [
    "-m",
    "pytest",
    "-pno:randomly",
    "--world-backends=cpu",
    "--junitxml=junit.xml",
    "--world-results=r.json",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def check_launched(project, run, size):
    assert {
        name.partition("[")[0]: outcome
        for name, outcome in run.outcomes().items()
        if outcome != "passed"
    } == {
        "test_crash": "failed",
        "test_lone_barrier": "failed",
        "test_pinned": "skipped",
    }, run.output
    assert run["test_crash"].message.startswith(f"rank 1 of {size} was killed by SIGABRT")
    assert run["test_pinned"].message == f"needs size=[7], and torchrun launched {size} ranks"
    assert run.status != 0 and run.output.count("= shardcheck =") == 1
    assert len(json.loads((project.folder / "r.json").read_text())["tests"]) == 5
    assert len(list(project.folder.glob("ordinary*"))) == 1


def test_torchrun_on_one_node(project):
    project.tests(LAUNCHED)
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]

    check_launched(project, project.finish(project.start(*launcher, *PYTEST, SIZE="2")), 2)
    project.assert_nothing_is_left()


@pytest.fixture
def nodes(project):
    """Starts torchrun on two nodes: network namespaces where this machine allows, else loopback."""
    names = [f"shardcheck-{uuid.uuid4().hex[:8]}" for _ in range(2)]

    def ip(*words):
        return subprocess.run(["ip", *words], capture_output=True).returncode == 0

    isolated = bool(shutil.which("ip")) and all(ip("netns", "add", name) for name in names)
    isolated = isolated and ip(
        "link",
        "add",
        "wire",
        "netns",
        names[0],
        "type",
        "veth",
        "peer",
        "name",
        "wire",
        "netns",
        names[1],
    )
    for number, name in enumerate(names if isolated else (), 1):
        assert ip("-n", name, "address", "add", f"198.18.0.{number}/30", "dev", "wire")
        assert ip("-n", name, "link", "set", "wire", "up") and ip(
            "-n", name, "link", "set", "lo", "up"
        )
    master = [
        "--master-addr=198.18.0.1" if isolated else "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    processes = []

    def start():
        for node, name in enumerate(names):
            inside = ["ip", "netns", "exec", name, sys.executable, "-m"] if isolated else []
            launcher = ["torch.distributed.run", "--nnodes=2", f"--node-rank={node}", *master]
            processes.append(
                project.start(
                    *inside,
                    *launcher,
                    *PYTEST,
                    SIZE="2",
                    GLOO_SOCKET_IFNAME="wire" if isolated else "lo",
                )
            )
        return processes

    start.unplug = lambda: isolated and ip("-n", names[1], "link", "set", "wire", "down")
    yield start
    for pid in project.processes():  # These descend from what this test started.
        os.kill(pid, signal.SIGKILL)
    for process in processes:
        process.communicate() if not process.stdout.closed else None
    for name in names if shutil.which("ip") else ():
        ip("netns", "delete", name)


def test_torchrun_on_two_nodes(project, nodes):
    project.tests(LAUNCHED)

    first, second = nodes()

    check_launched(project, project.finish(first), 2)
    assert project.finish(second).status != 0


def test_a_lost_node_is_a_failure_and_not_a_hang(project, nodes, wait):
    project.tests(
        """
        def test_long(world):
            open(f"up{world.rank}", "w").write(str(os.getppid()))
            time.sleep(600)
        def test_later(world): pass
        """
    )
    first, _ = nodes()
    wait(lambda: (project.folder / "up1").exists() and (project.folder / "up1").read_text())

    if not nodes.unplug():
        os.kill(int((project.folder / "up1").read_text()), signal.SIGKILL)

    run = project.finish(first)
    assert run["test_long"].message.startswith("rank 1 of 2 was lost")
    assert run["test_later"].outcome == "error"
