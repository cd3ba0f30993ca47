"""`shardcheck dry-run`, on `scripts/at_scale.py`."""

import re
import socket
import time
from contextlib import suppress

import psutil
import pytest

from paths import TESTS
from shardcheck.results import files

SCRIPT = TESTS / "scripts" / "at_scale.py"


@pytest.fixture
def dry_run(project):
    def run(words, *options, size=512):
        return project.command("dry-run", f"--world-size={size}", *options, "t.py", *words.split())

    project.write("t.py", SCRIPT.read_text())
    return run


def peak_of(run):
    found = re.search(r"^shardcheck: peak memory: \d+\.\d\d GiB \(([\d,]+) bytes", run.output, re.M)
    return int(found[1].replace(",", ""))


def tensors_of(run):
    """A real run on sim has no workspaces."""
    found = re.search(r"cuBLAS's workspaces +(\d+)", run.output)
    return peak_of(run) - int(found[1]) * 2**20


@pytest.mark.parametrize(
    ("size", "words"),
    [(2, "ddp autocast scaler"), (4, "hsdp bf16 checkpointing"), (4, "tp"), (2, "pp")],
)
def test_the_peak_is_that_of_a_real_run(project, dry_run, size, words):
    options = "--backend=sim", f"--world-size={size}", "--ignore=replicas"
    real = project.command("watch", *options, "t.py", *words.split())

    dry = dry_run(words, size=size)

    dry.assert_says(0, "Numbers were not checked")
    peaks = list(map(int, re.findall(r"peaks at (\d+)", real.output)))
    assert len(peaks) == size and tensors_of(dry) == pytest.approx(max(peaks), rel=0.02)


def test_a_large_job_is_measured_in_little_memory_and_leaves_only_its_result(project):
    project.write("t.py", SCRIPT.read_text())
    project.write("weights.pt", "mine")
    words = "large", "branches", "masks", "saves", "exchanges", "container"
    process, most = project.start("shardcheck", "dry-run", "--nnodes=64", "t.py", *words), 0
    while process.poll() is None:
        for pid in project.processes():
            with suppress(psutil.Error):
                most = max(most, psutil.Process(pid).memory_info().rss)
        time.sleep(0.2)

    run = project.finish(process)

    weights = 3 * (11 * 8192**2 + 9 * 8192) * 4
    run.assert_says(
        0,
        r"ranks run: 6 of 512, on 64 nodes of 8: .*rank 37 .*rank 256 \(the root of a broadcast",
        rf"parameters +{weights / 2**30:.2f} GiB\n +gradients +{weights / 2**30:.2f} GiB",
        rf"optimizer state +{2 * weights / 2**30:.2f} GiB",
        rf"communication buffers +{weights / 2**30:.2f} GiB",
        rf"all_reduce +ranks 0-511 on 64 nodes +\d+ +{weights / 2**30:.2f} GiB",
        r"does 1\.146e\+14 FLOPs",
        f"(?s)not computed.*  {project.line('# branch', 't.py')}\n",
        f"upper bound, as aten::index at {project.line('# masked', 't.py')}",
        r"CUDA's context +839.68 MiB\n +NCCL, with 1 communicator",
    )
    assert 0 < most < weights / 4
    assert {path.name for path in project.folder.iterdir()} == {
        *("t.py", "weights.pt", "shardcheck-dry-run.json")
    }
    assert (project.folder / "weights.pt").read_text() == "mine"
    fullest = files.read(project.folder / "shardcheck-dry-run.json").memory[0]
    assert max(map(sum, fullest.points)) == peak_of(run)
    project.assert_nothing_is_left()


def test_running_out_of_memory_names_the_line(project, dry_run):
    run = dry_run("large", "--device-memory=24GiB", "--steps=1", size=2)

    line = project.line("return x + self.down", "t.py")
    run.assert_says(1, f"out of memory: rank 0 would run out of the 24.00 GiB .* step 1, at {line}")


@pytest.mark.parametrize(
    ("word", "status", "message", "line"),
    [
        ("last_rank_reduces", 1, r"do not match.*rank 511 +all_reduce", "# extra"),
        ("one_rank_leaves", 1, "rank 37 finished while .*rank 37 exited", "sys.exit(0)"),
        ("node_leaders_meet", 1, r"rank 504 +barrier", "# node leaders"),
        (
            "divides",
            1,
            "FAILED: ranks? [-, 0-9]+ of 512 failed(?=.*1953 each)",
            "# does not divide",
        ),
        ("asserts", 2, "branches on a value that a dry run does not compute", "value = "),
        ("converts", 2, "branches on a value that a dry run does not compute", "mean = "),
        ("unique", 2, "not checked: .*aten::unique_consecutive", "unique_consecutive"),
    ],
)
def test_a_fault_or_a_limit_is_named_with_its_line(project, dry_run, word, status, message, line):
    dry_run(word).assert_says(status, f"(?s){message}.*at {project.line(line, 't.py')}\\b")


def test_a_condition_in_an_imported_module_gets_its_rank(project):
    project.write(
        "t.py", "import torch.distributed as d, logs\nd.init_process_group()\nlogs.log(d)"
    )
    project.write("logs.py", "def log(d):\n    if d.get_rank() != 37:\n        d.barrier()")

    run = project.command("dry-run", "--world-size=64", "t.py")

    run.assert_says(1, "rank 37 finished while .* waited in barrier, at logs.py:3")


def test_the_allocator_follows_a_setting_that_the_script_makes(project):
    source = """
        import os, torch
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        for mebibytes in (30, 50):
            torch.empty(mebibytes * 2**20, dtype=torch.uint8, device="cuda")
        """
    project.write("t.py", source)

    run = project.command("dry-run", "--world-size=1", "t.py")

    assert "would reserve up to 60.00 MiB, with expandable segments" in run.output


def test_a_checkpoint_is_saved_over_itself_and_backward_may_select_by_a_mask(project):
    source = """
        import torch
        torch.save({"rows": torch.arange(9999)}, "last.pt")
        torch.save(state := torch.load("last.pt"), "last.pt")
        assert state["rows"][-1] == 9998
        x = torch.empty(2**20, device="cuda").requires_grad_()
        x.register_hook(lambda gradient: gradient[gradient.nonzero()[:, 0]])
        (x[None] @ x[:, None]).sum().backward()
        """
    project.write("t.py", source)

    project.command("dry-run", "--world-size=1", "t.py").assert_says(0)


def test_every_stage_of_a_pipeline_runs(project):
    project.write("t.py", SCRIPT.read_text().replace("rank == 37", "False"))

    run = project.command("dry-run", "--nnodes=8", "--nproc-per-node=1", "t.py", "pp", "large")

    run.assert_says(0, "ranks run: all 8", r"send +ranks [\d, ]+ on 4 nodes", "the peak of ranks")


@pytest.mark.parametrize("words", ["pp", "one_rank_evaluates"])
def test_a_rank_may_wait_for_one_that_is_past_the_last_step(dry_run, words):
    dry_run(words, "--steps=1", size=3).assert_says(0, "through 1 step")


def test_a_run_ends_though_one_rank_takes_no_steps(project):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        model = torch.nn.Linear(2, 2).cuda()
        optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(2).cuda()
        while True:
            dist.broadcast(x, 1)
            if dist.get_rank() == 0:
                model(x).sum().backward()
                optimizer.step()
        """
    project.write("t.py", source)

    run = project.command("dry-run", "--world-size=2", "--budget=1", "t.py")

    run.assert_says(2, "not checked: the memory of rank 1", "peak memory: .* on rank 0")


def test_a_fault_just_after_the_last_step_is_found(project, dry_run):
    line = project.line("# meets alone", "t.py")

    dry_run("one_rank_meets", "--steps=1", size=2).assert_says(1, f"rank 0 +barrier.* at {line}")


def test_a_mixture_of_experts_spreads_its_tokens_evenly(project):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("nccl")
        router = torch.nn.Linear(64, 16).cuda()
        for tokens in (2**13, 2**22):  # The choices of the second have no values either.
            x = torch.randn(tokens, 64, device="cuda")
            chosen = router(x).topk(1).indices.flatten()
            for counts in (chosen.histc(16, 0, 16), chosen.bincount(minlength=16)):
                dist.all_to_all_single(theirs := torch.empty_like(counts), counts)
                received = x.new_empty(int(theirs.sum()), 64)
                dist.all_to_all_single(received, x, theirs.tolist(), counts.tolist())
        """
    project.write("t.py", source)

    project.command("dry-run", "--world-size=16", "t.py").assert_says(0, "all_to_all")


def test_flex_attention_takes_the_memory_of_a_fused_kernel(project):
    source = """
        import torch
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, 2**15, 2**15, device="cuda")
        q, k, v = (torch.empty(1, h, 2**15, 128, device="cuda").requires_grad_() for h in (8, 2, 2))
        attend = torch.compile(flex_attention)
        out, lse = attend(q, k, v, block_mask=mask, enable_gqa=True, return_lse=True)
        torch.autograd.grad(out, (q, k, v), out.detach())
        assert lse.shape == q.shape[:3]
        """
    project.write("t.py", source)

    run = project.command("dry-run", "--world-size=1", "t.py")

    run.assert_says(0, "changed: FlexAttention ran as fused attention")
    inputs, output = 12 * 2**24, 8 * 2**24
    assert "could not be" not in run.output
    assert peak_of(run) == pytest.approx(2 * inputs + output, rel=0.02)


def test_a_triton_kernel_is_not_launched_and_its_result_is_not_trusted(project):
    project.write("stand_in/triton/runtime/jit.py", "class KernelInterface: ...")
    source = """
        import sys, torch
        sys.path.append("stand_in")  # For a build of torch that comes with no Triton.
        from triton.runtime.jit import KernelInterface
        KernelInterface()[(1,)](out=(result := torch.zeros(1, device="cuda")), BLOCK=128)
        assert result.item() == 7
        """
    project.write("t.py", source)

    run = project.command("dry-run", "--world-size=1", "t.py")

    run.assert_says(2, "branches on a value that a dry run does not compute, at t.py:5")


def test_a_group_that_is_started_with_the_local_rank_is_a_fault(project):
    source = """
        import os, torch.distributed as dist
        dist.init_process_group("nccl", rank=int(os.environ["LOCAL_RANK"]), world_size=16)
        """
    project.write("t.py", source)

    project.command("dry-run", "--nnodes=2", "t.py").assert_says(1, "t.py:2: .*its LOCAL_RANK")


def test_a_compiled_model_takes_what_inductor_plans(project):
    source = """
        import copy, sys, torch
        if "compiled" in sys.argv:
            copy.deepcopy(torch.compile(torch.nn.ReLU()))  # As for an average of the weights.
        def chain(x):
            return x.sin().cos().exp().tanh().sum()
        x = torch.empty(2**28, device="cuda").requires_grad_()
        (torch.compile(chain) if "compiled" in sys.argv else chain)(x).backward()
        """
    project.write("t.py", source)

    eager, compiled = (
        peak_of(project.command("dry-run", "--world-size=1", "t.py", word))
        for word in ("eager", "compiled")
    )

    assert eager > 5 * 2**30 and compiled == pytest.approx(2 * 2**30, rel=0.01)


def test_a_node_that_would_run_out_of_host_memory_fails(project):
    project.write("t.py", "import torch\nx = torch.randn(2**32)\nx[:9].cuda() @ x[:9].cuda()")

    run = project.command("dry-run", "--nnodes=2", "--host-memory=100GiB", "t.py")

    run.assert_says(1, "out of host memory", "large tensors +128.00 GiB")


def test_a_card_holds_less_than_its_name_says(project):
    project.write("t.py", "import torch\ntorch.empty(79 * 2**28, device='cuda')")

    run = project.command("dry-run", "--world-size=1", "--device-memory=h100", "t.py")

    run.assert_says(1, "would run out of the 79.18 GiB")


@pytest.mark.parametrize("words", ["ddp", "fsdp"])
def test_gradients_that_are_reduced_twice_in_a_step_get_a_warning(dry_run, words):
    dry_run(f"{words} accumulates", size=2).assert_says(0, r"reduced 2 times .* at t.py:\d")


FSDP1 = """
import sys, torch, torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8)))
model = FSDP(layers, device_id=dist.get_rank(), use_orig_params=True)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(2, 8).cuda()).sum().backward()
if sys.argv[1] == "steps":
    optimizer.step()
    FSDP.optim_state_dict(model, optimizer)
"""


@pytest.mark.parametrize(
    ("word", "status", "says"),
    [("steps", 0, "FSDP1 did not gather"), ("accumulates", 2, "before its optimizer stepped")],
)
def test_a_job_must_step_and_may_then_save_under_fsdp1(project, dry_run, word, status, says):
    project.write("t.py", FSDP1)

    dry_run(word, size=8).assert_says(status, says)


def test_a_job_that_is_stopped_at_its_upload_keeps_its_figures(project, dry_run):
    steps = "for _ in range(5):\n    model(torch.ones(2, 8).cuda()).sum().backward(), optimizer.step()\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        upload = f"import socket; socket.create_connection({server.getsockname()})"
        project.write("t.py", FSDP1 + steps + upload)

        dry_run("uploads", size=8).assert_says(0, "peak memory", "stopped before it reached")
