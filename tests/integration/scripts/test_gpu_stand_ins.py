"""What only a machine with a GPU would show, against stand-ins. test_watch_and_compare.py has more."""

from importlib.util import find_spec

import pytest
import torch

from paths import TESTS
from shardcheck.compat import torch_state
from shardcheck.protocol.journal import Call
from shardcheck.translation import Devices, NoCounterpart
from shardcheck_backends.cuda import Cuda
from shardcheck_backends.hpu import Gaudi


def test_tf32_is_off_however_it_was_set():
    if not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("this torch has no fp32_precision")
    before = torch_state.precision()
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
    try:
        assert torch_state.turn_tf32_off()
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    finally:
        torch_state.set_precision(before)


def devices_of(backend, monkeypatch, **lacks):
    monkeypatch.setattr(backend, "missing", lambda: lacks)
    monkeypatch.setattr(backend, "device_count", lambda: 8)
    return Devices(backend, torch.device(backend.device_type, 0), 8, "H100")


@pytest.mark.parametrize(
    "call", [Call("send", "", []), Call("all_gather", "", [], needs="coalesced_gather")]
)
def test_what_gloo_cannot_do_on_a_gpu_is_refused(call, monkeypatch):
    lacks = dict.fromkeys(("send_recv", "coalesced_gather"), "gloo does not have it")
    devices = devices_of(Cuda("cuda:gloo"), monkeypatch, **lacks)

    devices.refuse_what_is_lacking(Call("all_gather", "", []))
    with pytest.raises(NoCounterpart, match="gloo does not have it"):
        devices.refuse_what_is_lacking(call)


def test_every_index_is_0_on_gaudi(monkeypatch):
    devices = devices_of(Gaudi("hpu"), monkeypatch)

    assert [devices.translate(each) for each in (3, "cuda:3")] == [0, "hpu:0"]


VENDOR = """
import os, torch, torch.distributed as dist
from shardcheck_sim import Sim

class Acme(Sim):
    compiler, lacks = "eager", {}

    def load(self):
        super().load()
        torch.sim.get_device_capability = lambda device=None: {"name": "no pair"}
        original = dist.new_group
        dist.new_group = lambda *args, **more: print("the vendor's") or original(*args, **more)

class Card(Sim):
    def load(self):
        self.device_type, self.collectives = "cuda", "gloo"
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
        torch.cuda.get_device_name = lambda index: "a card"
        torch.cuda._lazy_init = torch.cuda.set_device = lambda *_: os._exit(7)

    def group_backend(self): return "gloo"
    def raise_faults(self): ...
"""


def watch(project, backend, source):
    project.write("site/vendor.py", VENDOR)
    project.install("vendor", "[shardcheck.backends]\nacme = vendor:Acme\ncard = vendor:Card")
    project.write("train.py", f"import torch, torch.distributed as dist\n{source}")
    run = project.command("watch", f"--backend={backend}", "train.py")
    assert run.status == 0, run.output
    return run.output


def test_a_vendors_wrappers_and_compiler_are_kept(project):
    source = """
dist.init_process_group("nccl")
dist.new_group(backend="nccl")
assert torch.cuda.get_device_capability()[0] >= 7
assert torch.compile(lambda x: x + 1)(torch.ones(1).cuda()) == 2
"""
    assert watch(project, "acme", source).count("the vendor's") == 2


def test_cuda_does_not_start_before_the_script_starts_it(project):
    assert "passed" in watch(project, "card", "dist.init_process_group()")


def test_the_host_gets_gloo_on_a_build_for_cuda(project):
    source = """
torch.accelerator.current_accelerator = lambda **_: __import__("types").SimpleNamespace(type="cuda")
dist.device_mesh.init_process_group()
assert dist.get_backend() == "gloo"
"""
    watch(project, "cpu", source)


@pytest.mark.parametrize(("fault", "status"), [([], 0), (["scaled"], 1)])
@pytest.mark.parametrize(
    "how", ["deepspeed 1 float32", "deepspeed 3 bfloat16", "megatron 1 float32"]
)
def test_optimizers_with_flat_buffers_are_compared(project, how, fault, status):
    if not find_spec(library := how.split()[0]):
        pytest.skip(f"{library} is not installed")
    script = TESTS / "scripts" / "flat_buffers.py"

    run = project.command("compare", "--backend=cpu", script, *how.split(), *fault)

    assert run.status == status, run.output
