"""A test's result never depends on what ran before it."""

import pytest

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

SOURCE = """
import pickle, threading, torch
import torch.distributed as dist
import helpers
from torch import nn
from torch.distributed.tensor import DTensor, Shard

def state():
    return (
        torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"), torch.are_deterministic_algorithms_enabled(),
        torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32, torch.is_anomaly_enabled(),
        os.environ.get("ADDED"), os.environ.get("MARK"), os.getcwd(), torch.get_num_threads(),
        len(dist.distributed_c10d._world.pg_map), torch._dynamo.config.suppress_errors,
        len(torch._dynamo.convert_frame.input_codes.seen), torch.distributions.Distribution._validate_args,
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache_info().currsize,
    )

SEEN = []

def test_first(world):
    SEEN.append(state())

def test_mess(world, tmp_path):
    DTensor.from_local(torch.ones(2), world.mesh(a=1, b=2)["b"], [Shard(0)]).sin()
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    if world.rank == 0:
        dist.new_group([0])
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    torch.set_grad_enabled(False)
    torch.autocast("cpu").__enter__()
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_anomaly_enabled(True)
    torch.set_num_threads(2)
    torch._dynamo.config.suppress_errors = True
    torch._dynamo.config.save_config()
    os.environ["ADDED"] = "1"
    del os.environ["MARK"]
    os.chdir(tmp_path)

def test_restored_on_the_same_ranks(world):
    assert [state()] == SEEN
    assert not pickle.loads(torch._dynamo.config.save_config())["suppress_errors"]
    dist.barrier(dist.new_group([0, 1]))

@pytest.mark.parametrize("turn", range(2))
def test_each_first_compilation_turns_validation_off(world, turn):
    with pytest.raises(ValueError):
        torch.distributions.Normal(0.0, -1.0)
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    torch.distributions.Normal(0.0, -1.0)

def test_libraries_change_themselves_on_import_and_first_use(world):
    import patching_library
    helpers.build()

def test_their_changes_stay_on_the_same_ranks(world):
    assert SEEN and nn.Module.visit and nn.Module.apply.__name__ == "traced" and helpers.Layer.forward.__closure__

@pytest.fixture(scope="class")
def owner(world):
    torch.set_default_dtype(torch.float64)
    torch._dynamo.config.suppress_errors = True
    os.environ["ADDED"] = "owned"
    with pytest.MonkeyPatch.context() as patch, nn.modules.module.register_module_forward_hook(print):
        patch.setattr(nn.Linear, "forward", None)
        yield dist.new_group([0, 1])

class TestOwned:
    @pytest.mark.parametrize("turn", range(2))
    def test_a_wide_fixtures_state_is_left_alone(self, owner, turn):
        assert (torch.get_default_dtype(), os.environ["ADDED"], nn.Linear.forward) == (torch.float64, "owned", None)
        assert torch._dynamo.config.suppress_errors
        dist.barrier(owner)
        torch.set_default_dtype(torch.float16)
        torch._dynamo.config.suppress_errors = False

def test_restored_once_the_fixture_is_gone(world):
    assert [state()] == SEEN

DESTROYED = []

@pytest.fixture(scope="class")
def destruction_noted():
    original = dist.destroy_process_group
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "destroy_process_group", lambda g: (DESTROYED.append(int(g.group_name)), original(g)))
        yield

@pytest.mark.usefixtures("destruction_noted")
class TestOrder:
    def test_makes_groups(self, world): [dist.new_group([0, 1]) for _ in range(6)]
    def test_they_end_newest_first(self, world): assert len(DESTROYED) == 6 and DESTROYED == sorted(DESTROYED)[::-1]

class Plain:
    def __init__(self):
        super().__init__()
        self.ready = True

class Child(Plain, nn.Module):
    pass

LEAKS = {
    "group": dist.destroy_process_group,
    "hook": lambda: nn.modules.module.register_module_forward_hook(lambda *_: torch.zeros(1)),
    "function": lambda: setattr(nn.functional, "relu", torch.sigmoid),
    "method": lambda: setattr(nn.ReLU, "forward", lambda self, x: x),
    "inherited": lambda: setattr(Child, "__init__", nn.Module.__init__),
    "helper": helpers.break_gelu,
    "decorator": lambda: setattr(nn.Tanh, "forward", torch.no_grad()(nn.Tanh.forward)),
    "addition": lambda: setattr(nn.Module, "mine", lambda self: None),
    "mode": lambda: torch.overrides.BaseTorchFunctionMode().__enter__(),
    "thread": lambda: threading.Thread(target=time.sleep, args=[60], name="lingerer").start(),
}

@pytest.mark.parametrize("leak", [*LEAKS, "nothing"])
def test_leak(world, leak):
    assert nn.ReLU()(-torch.ones(2)).tolist() == [0, 0] and Child().ready
    dist.barrier()
    if world.rank == 1:
        LEAKS.get(leak, dict)()

@pytest.mark.world(fresh=True)
@pytest.mark.parametrize("turn", range(2))
def test_fresh(world, turn):
    assert not SEEN
    SEEN.append(turn)
"""
HELPERS = """
from torch import nn

class Layer(nn.Module):
    def forward(self, x): return x

def build():
    original = Layer.forward
    Layer.forward = lambda self, x: original(self, x)
    nn.Module.visit = lambda self: None

def break_gelu():
    nn.functional.gelu = lambda x: x
"""
PATCHING_LIBRARY = """
from torch import nn

original = nn.Module.apply
def traced(self, function): return original(self, function)
nn.Module.apply = traced
nn.modules.module.register_module_forward_pre_hook(lambda *_: None)
"""


@pytest.fixture(scope="module")
def run(shared_project):
    shared_project.tests(SOURCE)
    shared_project.write("helpers.py", HELPERS)
    shared_project.write("patching_library.py", PATCHING_LIBRARY)
    shared_project.tests(
        "import torch\ntorch.set_default_dtype(torch.float64)\ndef test_own(world): assert torch.ones(1).itemsize == 8",
        "test_a.py",
    )
    return shared_project.pytest()


def test_every_test_starts_clean(run):
    run.assert_all_passed(26)


def test_exactly_the_leaking_tests_are_named(run):
    leaks = [
        line.removeprefix("LEAK: test_it.py::test_leak[cpu-ws2-")
        for line in run.output.splitlines()
        if "LEAK: " in line
    ]

    assert [leak.partition(";")[0] for leak in leaks] == [
        "group] destroyed the default process group",
        "hook] left one of torch's global forward hooks registered",
        "function] patched torch.nn.functional.relu",
        "method] patched ReLU.forward",
        "inherited] patched Child.__init__",
        "helper] patched torch.nn.functional.gelu",
        "decorator] patched Tanh.forward",
        "addition] patched Module.mine",
        "mode] left BaseTorchFunctionMode active",
        "thread] left the thread lingerer running",
    ]


def test_undoing_a_patch_does_not_give_a_child_its_parents_method():
    class Parent:
        def __init__(self):
            self.calls = ["parent"]

    class Other(Parent):
        def __init__(self):
            super().__init__()
            self.calls.append("other")

    class Middle(Parent):
        pass

    class Child(Middle, Other):
        pass

    own = Other.__init__
    with (
        patches.replace(Reason.RECORD, Middle, "__init__", None),
        patches.replace(Reason.RECORD, Other, "__init__", None),
    ):
        assert Child.__init__ is None

    assert "__init__" not in vars(Middle) and Other.__init__ is own
    assert Child().calls == ["parent", "other"]


def test_resources_stay_flat_and_idle_pools_are_capped_and_asleep(project):
    project.tests(
        """
        import pathlib
        def usage():
            pages = int(open("/proc/self/statm").read().split()[1])
            return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), pages * 4096 / 2**20

        SEEN = {}

        @pytest.mark.parametrize("turn", range(1000))
        def test_many(world, turn):
            SEEN[turn] = usage() if turn in (73, 975) else None
            if turn % 50 == 0:
                model = torch.distributed.fsdp.fully_shard(torch.nn.Linear(512, 512), mesh=world.mesh(a=1, b=2))
                model(torch.ones(1, 512)).sum().backward()
                SEEN["mesh", turn] = model.weight.device_mesh  # As torch 2.12 keeps it.
            if turn == 975:
                assert SEEN[turn][:2] == SEEN[73][:2] and SEEN[turn][2] < SEEN[73][2] + 15

        @pytest.mark.world(size=[1, 3, 4, 5])
        def test_sizes(world):
            open(f"pid{os.getpid()}", "w").close()

        def test_idle():
            stats = [pathlib.Path(f"/proc/{path.name[3:]}/stat") for path in pathlib.Path().glob("pid*")]
            stats = [stat for stat in stats if stat.exists()]
            ticks = lambda: sum(int(n) for stat in stats for n in stat.read_text().split()[13:15])
            before = ticks()
            time.sleep(4)  # Ticks are coarse, and gloo's own poller takes half of this allowance.
            assert len(stats) == 3 + 4 + 5 and (ticks() - before) / 4 <= len(stats)
        """
    )

    project.pytest("-q").assert_all_passed(1005)
