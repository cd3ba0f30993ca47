"""Vendor start-up, against stand-ins. None of this runs on real hardware."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import shardcheck_suites
from paths import ROOT, TESTS
from shardcheck.backend.registry import create
from shardcheck.results import expectations

START = """
import json, os, sys, torch, torch.distributed as dist, vendor
from shardcheck.backend.registry import create
from shardcheck.protocol.messages import RankSpec
from shardcheck.rank.join import join

{prepare}
torch.empty = lambda *args, device: vendor.note(f"first tensor on {{device}}")
def init_process_group(backend, **options):
    vendor.note(f"group {{backend}}")
    sys.exit(print(json.dumps(backends[0].missing())))
dist.init_process_group = init_process_group
backends = []
sys.modules["shardcheck.rank.join"].create = lambda name: backends.append(create(name)) or backends[0]
join(RankSpec({name!r}, {rank}, len({devices}) * {sharing}, {rank}, len({devices}) * {sharing}, {devices}), ".")
"""


@pytest.fixture
def site(project):
    project.install("standins")
    shutil.copy(TESTS / "standins" / "vendor.py", project.folder / "site")
    return project


def start(project, name, devices, rank=1, prepare="", sharing=1, **variables):
    """A rank's real start-up, as far as the process group."""
    program = START.format(name=name, devices=devices, rank=rank, prepare=prepare, sharing=sharing)
    run = subprocess.run(
        [sys.executable, "-c", program],
        cwd=project.folder,
        env=project.environment | variables,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    events = [
        json.loads(line) for line in (project.folder / "events.jsonl").read_text().splitlines()
    ]
    return [event["event"] for event in events], events, json.loads(run.stdout)


def gaudi(project, count=2):
    project.write("site/habana_frameworks/__init__.py", "")
    project.write(
        "site/habana_frameworks/torch.py",
        f"import vendor\nvendor.note('bridge')\nvendor.provide('hpu', 'hccl', {count})",
    )


@pytest.mark.parametrize(
    ("devices", "rank", "modules", "card"), [([2, 3], 1, "6,7", None), ([1], 0, "5", "5")]
)
def test_gaudis_bridge_is_imported_after_its_variables_are_set(site, devices, rank, modules, card):
    gaudi(site)

    order, [bridge, *_], lacks = start(
        site, "hpu", devices, rank, HABANA_VISIBLE_MODULES="4,5,6,7", HLS_MODULE_ID="0"
    )

    assert order == ["bridge", "first tensor on hpu:0", "group hccl"]
    assert (bridge["PT_HPU_LAZY_MODE"], bridge["LOCAL_RANK"], bridge["WORLD_SIZE"]) == (
        "0",
        str(rank),
        str(len(devices)),
    )
    assert (bridge["HABANA_VISIBLE_MODULES"], bridge.get("HLS_MODULE_ID")) == (modules, card)
    assert {"reduce_avg", "reduce_premul_sum", "float64"} <= lacks.keys()


@pytest.mark.parametrize("has_xccl", [True, False], ids=["xccl", "oneccl"])
def test_xpu_falls_back_to_intels_packages_in_order(site, has_xccl):
    import torch

    site.install(
        "intel_extension_for_pytorch", version=".".join(torch.__version__.split(".")[:2]) + ".10"
    )
    for name in ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"):
        site.write(f"site/{name}.py", "import vendor\nvendor.note(__name__)")
    prepare = f"vendor.provide('xpu', '', 4); dist.is_xccl_available = lambda: {has_xccl}"

    order, events, lacks = start(site, "xpu", [2, 3], prepare=prepare)

    imports = [] if has_xccl else ["intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"]
    assert order == [
        *imports,
        "set_device 1",
        "first tensor on xpu:1",
        f"group {'xccl' if has_xccl else 'ccl'}",
    ]
    assert (events[0]["ZE_AFFINITY_MASK"], events[0]["LOCAL_WORLD_SIZE"]) == ("2,3", "2")
    assert "float64" in lacks and ("reduce_avg" in lacks) != has_xccl


@pytest.mark.parametrize(
    ("hip", "variables", "expected"),
    [
        (
            None,
            {"CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b,GPU-c"},
            {"CUDA_VISIBLE_DEVICES": "GPU-b,GPU-c"},
        ),
        ("6.4", {"ROCR_VISIBLE_DEVICES": "4,5,6"}, {"HIP_VISIBLE_DEVICES": "1,2"}),
    ],
    ids=["nvidia", "rocm"],
)
def test_cuda_narrows_the_visible_devices_to_its_lease(site, hip, variables, expected):
    prepare = f"vendor.provide('cuda', 'nccl', 3); torch.version.hip = {hip!r}"

    order, events, lacks = start(site, "cuda", [1, 2], prepare=prepare, **variables)

    assert order == ["set_device 1", "first tensor on cuda:1", "group nccl"]
    assert expected.items() <= events[0].items() and ("bf16" in lacks) == (hip is None)


def test_cuda_claims_no_symmetric_memory_without_peers_and_no_codegen_without_a_compiler(site):
    site.write("site/triton.py", "")
    hopper = "get_device_capability=lambda: (9, 0), can_device_access_peer=lambda a, b: b < 2"

    *_, lacks = start(
        site, "cuda", [0, 1], prepare=f"vendor.provide('cuda', 'nccl', 3, {hopper})", PATH=""
    )

    assert "peer access" in lacks["symmetric_memory"] and "group_allocator" not in lacks
    assert lacks["codegen"] == "triton needs a C compiler"


def test_over_gloo_ranks_share_one_card(site):
    order, _, lacks = start(
        site, "cuda:gloo", [0], prepare="vendor.provide('cuda', 'nccl', 1)", sharing=2
    )

    assert order == ["set_device 0", "first tensor on cuda:0", "group cpu:gloo,cuda:gloo"]
    assert {"send_recv", "coalesced_gather", "reduce_premul_sum"} <= lacks.keys()


def test_over_nccl_each_rank_that_shares_a_card_poses_as_a_host(site):
    prepare = "vendor.provide('cuda', 'nccl', 1)"

    starts = [start(site, "cuda:shared", [0], rank, prepare, sharing=2) for rank in (0, 1)]

    order, events, lacks = starts[1]
    assert order == ["set_device 0", "first tensor on cuda:0", "group nccl"] * 2
    assert len({event["NCCL_HOSTID"] for event in events}) == 2
    assert (events[0]["NCCL_SOCKET_IFNAME"], events[0]["NCCL_IB_DISABLE"]) == ("lo", "1")
    assert "symmetric_memory" in lacks and "send_recv" not in lacks


def test_too_few_devices_skip_with_the_numbers_and_a_wrong_extension_is_never_imported(site):
    gaudi(site, count=4)
    site.install("intel_extension_for_pytorch", version="1.13.0")
    site.write("site/intel_extension_for_pytorch.py", "import os\nos._exit(127)")
    site.write("test_it.py", "def test_it(world): pass")

    run = site.pytest("-o", "world_backends=auto", "--world-sizes=3,5", "-k", "not cpu")

    assert run["test_it[hpu-ws5]"].message == "needs 5 devices, and hpu has 4"
    assert run["test_it[hpu-ws3]"].message.endswith("hpu forms only those of 1, 2, 4")
    assert "4 devices (Gaudi)" in run.output  # Not the bridge's name, which would take a card.
    assert "no AVG, so gradients are reduced by sum" in run.output
    assert "intel-extension-for-pytorch 1.13.0 does not work with torch" in run.output


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("raise ImportError('libSynapse.so is missing')", "libSynapse.so is missing"),
        ("import os\nprint('bye')\nos._exit(127)", "exited with code 127, after printing: bye"),
    ],
    ids=["raises", "exits"],
)
def test_a_broken_vendor_package_takes_only_its_own_backend_down(site, source, shown):
    site.write("site/habana_frameworks/__init__.py", source)
    site.install("habana", "[torch.backends]\nhpu = habana_frameworks:autoload")
    site.write("test_it.py", "import torch\ndef test_it(world): pass")

    run = site.pytest("-o", "world_backends=auto")

    assert (run.status, run["test_it[cpu-ws2]"].outcome) == (0, "passed"), run.output
    assert any(
        line.startswith("hpu is unavailable") and shown in line for line in run.output.splitlines()
    )


def test_an_accelerator_that_nobody_declared_needs_no_code(project):
    import shardcheck_sim

    # The simulated device under another name, loaded as torch loads vendors' plugins.
    source = Path(shardcheck_sim.__file__).with_name("registration.py").read_text()
    project.write("site/acme.py", source.replace('"sim"', '"acme"') + "\ndef autoload(): pass\n")
    module = Path(shardcheck_sim.__file__).with_name("module.py").read_text()
    project.write("site/acme_module.py", module.replace('"sim"', '"acme"'))
    project.write(
        "site/acme.py",
        (project.folder / "site/acme.py")
        .read_text()
        .replace("shardcheck_sim.module", "acme_module"),
    )
    project.install("acme", "[torch.backends]\nacme = acme:autoload")
    project.write(
        "test_it.py",
        """
        def test_it(world):
            import shardcheck, torch
            shardcheck.check_parity(world, lambda: torch.nn.Linear(3, 5), lambda rank: torch.randn(2, 3), lambda m, x: m(x).square().mean())
            assert world.device.index == world.rank or world.device.type == "cpu"
        """,
    )

    run = project.pytest("-o", "world_backends=auto", "-k", "acme")

    run.assert_all_passed(1)
    assert "test_it[acme-ws2]" in run.cases


def test_cpu_ranks_see_no_gpu_and_are_not_forked_from_a_process_that_loaded_a_device(project):
    project.write("site/eager.py", "import torch\ntorch.utils.rename_privateuse1_backend('acme')")
    project.install("eager")
    project.tests(
        """
        @pytest.mark.world(size=1)
        def test_it(world): assert os.environ["CUDA_VISIBLE_DEVICES"] == "" and "eager" not in sys.modules
        """
    )

    project.pytest("--world-preload=eager", CUDA_VISIBLE_DEVICES="0").assert_all_passed(1)


def test_sim_ranks_and_their_scripts_see_no_gpu(project):
    hidden = "assert os.environ['CUDA_VISIBLE_DEVICES'] == os.environ['HIP_VISIBLE_DEVICES'] == ''"
    project.tests(f"@pytest.mark.world(size=1)\ndef test_it(world): {hidden}")
    project.write("train.py", f"import os, torch\n{hidden}")

    project.pytest("--world-backends=sim", CUDA_VISIBLE_DEVICES="0").assert_all_passed(1)
    watch = "watch", "--backend=sim", "--world-size=1", "train.py"
    project.command(*watch, CUDA_VISIBLE_DEVICES="0").assert_says(0)


def test_the_suites_do_not_run_on_cpu_alone_where_torch_cannot_use_the_machines_card(project):
    project.write("bin/hl-smi", "#!/bin/sh").chmod(0o755)
    shutil.copytree(ROOT / "ci", project.folder / "ci")
    project.write("ci/install.py", "")  # A test must not change the environment that runs it.
    variables = {"PYTHON": sys.executable, "PATH": f"{project.folder}/bin:{os.environ['PATH']}"}

    run = subprocess.run(
        [project.folder / "ci" / "run-suites", "--version"],
        env=project.environment | variables,
        capture_output=True,
        text=True,
    )

    assert run.returncode == 2 and "has a card for hpu. Set PYTHON" in run.stderr, run.stderr


@pytest.mark.parametrize(
    ("backend", "tests"), [("cuda", 4), ("cuda:shared", 4), ("cuda:gloo", 1), ("hpu", 1)]
)
def test_a_vendors_expectations_name_tests_that_exist(project, backend, tests):
    shipped = expectations.load(create(backend).expectations)
    [entry] = [each for each in shipped if each.applies(backend, "2.11.0+cu130")]
    file = Path(shardcheck_suites.__file__).parent / entry.pattern.partition("::")[0]

    listed = project.dry_pytest(file, "--collect-only", "-q").output

    ids = re.findall(r"\w+/\w+\.py::.*", re.sub(r"\[cpu-ws\d\]|cpu-ws\d-", "", listed))
    assert sum(map(entry.names, ids)) == tests and entry.applies(backend, "2.13.0+cu130")
