"""Tests that start their own processes. Each has its outcome in its name."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.launcher import LaunchConfig, elastic_launch

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def in_a_group(rank, store, body, *args):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)
    try:
        return body(rank, *args)
    finally:
        dist.destroy_process_group()


def spawn(body, *args, start_method="fork", **options):
    """Most tests fork, as each new interpreter takes seconds to import torch."""
    given = tempfile.mktemp(), body, *args
    mp.start_processes(in_a_group, given, nprocs=2, start_method=start_method, **options)


def processes(body, *args, method="spawn"):
    start, store = multiprocessing.get_context(method).Process, tempfile.mktemp()
    started = [start(target=in_a_group, args=(rank, store, body, *args)) for rank in range(2)]
    for process in started:
        process.start()
    return started


def total(rank, queue=None):
    x = torch.tensor([rank + 1.0], device="cuda")
    dist.all_reduce(x)
    assert x.device.type == "cuda"
    assert x.is_cpu or dist.get_backend() == "nccl" == dist.group.WORLD.name()
    if queue:
        queue.put((x.item(), os.getppid(), os.environ.get("SET_LATE"), torch.initial_seed()))
    return x.item()


def fails_on_one(rank):
    assert rank == 0  # differs
    total(rank)


def raises_on_one(rank):
    if rank == 1:
        raise ValueError("meant")
    total(rank)


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_passed_spawn(method, monkeypatch):
    monkeypatch.setenv("SET_LATE", "yes")
    queue = mp.get_context(method).Queue()
    spawn(total, queue, start_method=method)
    first, second = queue.get(), queue.get()
    assert first[0] == second[0] == 3
    if method == "spawn":
        assert first[1:3] == (os.getpid(), "yes") and first[3] != second[3]


def test_passed_with_an_expected_error():
    with pytest.raises(mp.ProcessRaisedException, match=r"meant|peer"):
        spawn(raises_on_one)


def exits(rank, code):
    total(rank)
    dist.barrier()
    sys.exit(code)


def test_passed_with_exit_codes():
    started = processes(exits, 5)
    assert [process.join() or process.exitcode for process in started] == [5, 5]


def test_passed_on_an_executor():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        work = partial(in_a_group, store=tempfile.mktemp(), body=total)
        assert list(pool.map(work, range(2))) == [3, 3]


def launched():
    dist.init_process_group("nccl")
    return total(dist.get_rank())


def test_passed_elastic_launch():
    config = LaunchConfig(1, 1, 2, run_id="a", rdzv_backend="c10d", rdzv_endpoint="localhost:0")
    config.local_addr = "127.0.0.1"
    assert elastic_launch(config, launched)() == {0: 3, 1: 3}


def reads_at_import(rank):
    assert "pytest" in sys.modules and "shardcheck.adoption.session" not in sys.modules
    torch.ones(1).cuda()


def test_passed_in_a_new_interpreter_where_that_matters(monkeypatch):
    monkeypatch.setenv("TORCH_SHOW_CPP_STACKTRACES", "0")
    mp.spawn(reads_at_import)


def makes_groups(rank, port):
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=3)
    torch.ones(1).cuda()
    time.sleep(1 if rank else 0)
    dist.new_group([1, 2])


def test_passed_though_rank_0_ends_before_the_others_have_a_group():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    mp.spawn(makes_groups, (port,), 3)


def trains(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda())
    model(torch.ones(2, device="cuda")).sum().backward()
    assert threading.enumerate() == [threading.main_thread()]


def test_passed_with_no_thread_of_ours_in_sight():
    spawn(trains)


def test_passed_on_the_host():
    mp.spawn(int)


def captures(rank):
    torch.cuda.CUDAGraph() if rank else total(rank)


def test_skipped_for_what_one_rank_lacks():
    spawn(captures)


def test_failed_assertion():
    spawn(fails_on_one)


def test_failed_assertion_that_nobody_reads():
    for process in processes(fails_on_one):
        process.join()


def test_failed_while_the_test_waits_on_a_queue():
    processes(fails_on_one)
    mp.get_context("spawn").Queue().get()


def comes_late(rank, store):
    assert rank == 0  # never comes
    in_a_group(rank, store, total)


def test_failed_before_its_group():
    start, store = multiprocessing.get_context("spawn").Process, tempfile.mktemp()
    started = [start(target=comes_late, args=(rank, store)) for rank in range(2)]
    for process in started:
        process.start()
    started[0].join()


def mismatches(rank):
    dist.all_reduce(torch.ones(rank + 1, device="cuda"))  # mismatches


def test_failed_mismatch():
    spawn(mismatches)


def deadlocks(rank):
    dist.recv(torch.ones(1, device="cuda"), 1 - rank)  # never arrives


def test_failed_deadlock():
    spawn(deadlocks)


def leaves(rank):
    time.sleep(0.2) if rank else dist.all_reduce(torch.ones(1, device="cuda"))  # is left alone


def test_failed_early_return():
    spawn(leaves)


def crashes(rank):
    total(rank)
    os.kill(os.getpid(), signal.SIGSEGV) if rank else total(rank)  # crashes


def test_failed_crash():
    spawn(crashes)


def races(rank):
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.add_(1)  # races


def test_failed_race():
    spawn(races)


def sleeps(rank):
    time.sleep(60) if rank else total(rank)  # sleeps


def test_failed_time_out():
    spawn(sleeps)


def join(rank, store):
    dist.init_process_group("nccl", init_method=f"file://{store}", rank=rank, world_size=2)


def with_its_rank(body):
    dist.barrier()  # Otherwise one worker may take both tasks, if the first fails at once.
    return body(dist.get_rank())


@pytest.fixture(scope="module")
def pool():
    with multiprocessing.get_context("spawn").Pool(2) as workers:
        store = tempfile.mktemp()
        workers.starmap(join, [(0, store), (1, store)])
        yield workers


@pytest.mark.parametrize("turn", range(2))
def test_passed_on_a_lasting_pool(pool, turn):
    assert pool.map(with_its_rank, [total, total]) == [3, 3]


def test_failed_on_a_lasting_pool(pool):
    pool.map(with_its_rank, [fails_on_one, fails_on_one])


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", __file__, *arguments]
    return subprocess.run(command, env={"PATH": os.environ["PATH"], "MARK": os.environ["MARK"]})


def test_passed_command():
    assert torchrun("total").returncode == 0


def test_failed_command():
    torchrun("deadlocks").check_returncode()


def test_passed_by_running_pytest_again(tmp_path):
    if store := os.environ.get("SECOND_RANK"):
        assert in_a_group(1, store, total) == 3
        return
    variables = os.environ | {"SECOND_RANK": (store := str(tmp_path / "store"))}
    with subprocess.Popen([sys.executable, *sys.argv], env=variables) as second:
        assert in_a_group(0, store, total) == 3
    assert second.returncode == 0


def test_passed_with_no_card_visible():
    program = "import torch; assert not torch.cuda.is_available()"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    subprocess.run([sys.executable, "-c", program], env=hidden, check=True)
    torch.ones(1).cuda()


if __name__ == "__main__":
    dist.init_process_group("nccl")
    globals()[sys.argv[1]](dist.get_rank())
    dist.destroy_process_group()
