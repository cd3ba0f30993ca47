"""What a script gets in CUDA's place, and whose fault it is when that script raises."""

import re
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import pytest

from paths import TESTS
from shardcheck import cli

START = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
torch.cuda.set_device(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4).cuda())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
x = torch.full((2, 4), rank + 1.0).cuda()
"""
TRAIN = """
for step in range(3):
    model(x + step).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
"""


def run(project, command, source, *options):
    project.write("train.py", source)
    return project.command(command, *options, "train.py")


@pytest.mark.parametrize("backend", ["sim", "cpu"])
def test_each_public_name_of_cudas_is_answered_or_refused(project, backend):
    script = TESTS / "scripts/cuda_names.py"

    done = project.command("watch", f"--backend={backend}", "--world-size=1", script)

    done.assert_says(0, r"\d{3} names were answered")


def test_a_name_is_the_same_however_it_is_read(project):
    checks = """
for name, cudas in (x.device.type, "cuda"), (dist.get_backend(), "nccl"):
    assert name == cudas and cudas in name and name in {cudas} and f"{name}" == cudas
assert str(x.device) == f"{x.device}" == f"cuda:{rank}" and x.to(str(x.device)) is x
with torch.autocast(x.device.type):
    assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.float16
with torch.random.fork_rng(device_type="cuda"):
    assert torch.version.cuda
"""
    run(project, "watch", START + checks + TRAIN).assert_says(0, "2 ranks of sim")


@pytest.mark.parametrize("command", ["watch", "compare", "resume", "dry-run"])
def test_an_error_that_one_rank_has_too_is_not_blamed_on_distribution(project, command):
    done = run(project, command, START + "torch.cuda.current_stream().cuda_stream" + TRAIN)

    done.assert_says(2, "at the same line on a single rank", "train.py:8", "shardcheck_stubs.py")


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("x.view(size * 4, 2)[:, 0].view(2, 2)", "on a single rank, the script does not fail"),
        ("dist.all_reduce(x.t())", "Tensors must be contiguous"),
        ("x.long() @ x.long().t()", "not implemented for 'Long'"),
    ],
    ids=["by-size", "as-nccl", "as-cuda"],
)
def test_an_error_that_a_gpu_would_have_is_a_fault(project, line, says):
    run(project, "watch", START + line + TRAIN).assert_says(1, re.escape(says))


def test_a_stub_supplies_what_is_lacking(project):
    source = START + "torch.cuda.current_blas_handle()" + TRAIN
    run(project, "compare", source).assert_says(2, "current_blas_handle has no counterpart")
    project.write("shardcheck_stubs.py", "import torch\ntorch.cuda.current_blas_handle = int")

    run(project, "compare", source).assert_says(0, "shardcheck_stubs.py supplied stubs")


def test_the_reference_casts_as_cuda_does_and_has_futures(project):
    loop = """
for step in range(3):
    with torch.autocast("cuda"):
        y = model(x + step)
        dtypes = y.dtype, y.softmax(0).dtype, torch.nn.functional.pad(y, (1, 1), "reflect").dtype
        assert dtypes == (torch.float16, torch.float32, torch.float16)
    y.float().square().mean().backward()
    dist.reduce_scatter_tensor(x.new_empty(8 // size), x, async_op=True).get_future().wait()
    optimizer.step(), optimizer.zero_grad()
"""
    run(project, "compare", START + loop).assert_says(0)


@pytest.mark.skipif(not find_spec("lightning"), reason="lightning is not installed")
def test_a_library_may_be_imported_before_torch(project):
    run(project, "watch", "import lightning, torch", "--world-size=1").assert_says(0)


def test_scripts_run_on_cpu_where_sim_cannot_be_built(project):
    project.environment |= {"CXX": "none", "SHARDCHECK_CACHE": str(project.folder / "cache")}

    run(project, "watch", START + TRAIN).assert_says(0, "sim is unavailable", "2 ranks of cpu")


def test_a_package_that_is_missing_here_is_no_fault_of_the_script(project):
    run(project, "compare", "import torch, not_here").assert_says(2, "an import fails", "not_here")


def test_a_download_with_no_network_is_no_fault_of_the_script(project):
    source = "import socket, torch\nraise socket.gaierror(socket.EAI_NONAME, 'no such name')"

    run(project, "compare", source).assert_says(2, "a server that this machine cannot reach")


def test_an_error_of_our_own_is_not_a_verdict(monkeypatch, capsys):
    monkeypatch.setattr(cli.compare, "run", lambda arguments: 1 / 0)

    assert cli.main(["compare", "train.py"]) == 2
    assert "a bug in shardcheck" in capsys.readouterr().err


def test_only_installed_packages_keep_the_bytecode_of_a_protected_run(project):
    base = project.folder / "base"
    installed = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": base}))
    project.write(installed / "library.py", ""), project.write("beside.py", "")
    project.environment |= {"PYTHONUSERBASE": str(base), "PYTHONDONTWRITEBYTECODE": ""}
    source = f"import sys; sys.path.append({str(installed)!r}); import library, beside, torch"

    run(project, "compare", source).assert_says(2, "never steps")

    assert [path.name.partition(".")[0] for path in project.folder.rglob("*.pyc")] == ["library"]


def test_transformers_finds_no_triton_on_sim_even_if_it_came_before_torch(project):
    project.write("transformers/utils/import_utils.py", "is_triton_available = lambda: True")
    project.write("transformers/utils/__init__.py", "from .import_utils import *")
    project.write("transformers/__init__.py", "")
    check = "assert not transformers.utils.is_triton_available()"

    run(project, "watch", "import transformers.utils" + START + check + TRAIN).assert_says(0)


def test_products_and_integers_take_what_cuda_takes(project):
    checks = """
if size > 1:  # The reference runs on the host.
    import pytest
    half, total = x.bfloat16(), torch.ones(2, 2, device="cuda")
    torch.addmm(total, half, half.T, out_dtype=torch.float32, out=total)
    assert total.eq(1 + 4 * (rank + 1) ** 2).all() and (half @ half.T).dtype == torch.bfloat16
    assert torch.randint(0, x.long().max(), size=(x.long().max(),)).is_cpu
    pytest.raises(RuntimeError, torch.mm, half, x.T)
"""
    run(project, "compare", START + checks + TRAIN, "--steps=1").assert_says(0)


@pytest.mark.parametrize("condition", ["size > 1", "True"])
def test_the_reference_gets_a_group_if_the_script_starts_none_on_one_rank(project, condition):
    start = f"""
import contextlib, os
size = int(os.environ["WORLD_SIZE"])
with contextlib.suppress(ValueError):
    dist.get_rank()
if {condition}:
    dist.init_process_group("nccl")"""
    source = START.replace('\ndist.init_process_group("nccl")', start) + TRAIN

    run(project, "compare", source, "--steps=1").assert_says(0)


def test_a_drawn_time_does_not_hide_that_ranks_read_the_same_batch(project):
    steps = """
torch.manual_seed(0)
model.module.forward = lambda x, times: x @ model.module.weight * times[:, None] + model.module.bias
for step in range(3):
    model(torch.randn(64, 4).cuda(), torch.rand(64, device="cuda")).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
"""
    run(project, "watch", START + steps).assert_says(1, "read the same batch")


def test_ranks_that_the_script_starts_by_hand_are_refused_at_once(project):
    source = """
import multiprocessing, torch.distributed as dist
def main(rank):
    dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=2)
if __name__ == "__main__":
    for rank in range(2):
        multiprocessing.get_context("spawn").Process(target=main, args=[rank]).start()
"""
    run(project, "compare", source).assert_says(2, "train.py:3", "torch.multiprocessing.spawn")


def test_an_error_that_a_launcher_turns_into_an_exit_keeps_its_line(project):
    source = START + "try:\n    import not_here\nexcept ImportError:\n    raise SystemExit(1)"

    run(project, "compare", source).assert_says(2, "an import fails", "train.py:9")
