"""Each private name does what `compat/` relies on. A failure here is a change upstream."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.utils.flop_counter
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as funcol
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard

from shardcheck import record_collectives
from shardcheck.compat import (
    builtins,
    c10d,
    ddp,
    default_group,
    dtensor,
    dynamo,
    fsdp,
    loaders,
    modules,
    pipelining,
    python,
    tensors,
    torch_state,
)
from shardcheck.compat import pytest as pytest_internals
from shardcheck.world import recorder as collective_recorder
from shardcheck_sim import compat as sim


def test_groups_are_listed_with_their_ranks_and_announced_as_they_are_made(world):
    seen = []

    @contextmanager
    def watch(op, name, ranks):
        seen.append((op, name, ranks))
        yield

    with c10d.around_new_groups(watch):
        group = dist.new_group([0, 1], timeout=timedelta(seconds=90))

    assert list(c10d.groups()) == [world.group, group] and c10d.ranks_of(group) == [0, 1]
    assert c10d.has_default_group()
    assert c10d.timeout_of(group, world.device) == 90
    assert seen == [("new_group", group.group_name, [0, 1])]


def test_new_groups_get_the_names_and_the_store_that_they_are_given(world, world_tmp_path):
    store = dist.FileStore(str(world_tmp_path / "store"), -1)
    before = store.num_keys()
    dist.barrier()

    c10d.name_new_groups_apart(store, 77)

    assert dist.new_group([0, 1]).group_name == "77000" and store.num_keys() > before


def test_ops_have_named_arguments_and_a_readable_reduce_op(world):
    with record_collectives() as trace:
        dist.all_reduce(torch.ones(1, device=world.device), dist.ReduceOp.MAX)

    assert trace[0].options == "MAX"
    assert c10d.argument_names(torch.ops.c10d.send.default)[:2] == ["tensors", "process_group"]
    assert hasattr(getattr(torch.ops, c10d.FUNCTIONAL_OPS), "wait_tensor")
    assert hasattr(sys.modules[c10d.FUNCTIONAL_MODULE], "all_reduce")


def test_a_units_parameters_policy_settings_and_collectives_can_be_read(world):
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    model = nn.Sequential(modules.checkpoint_wrapper(nn.Linear(4, 4, False))).to(world.device)
    fully_shard(model[0], mesh=world.mesh(), mp_policy=policy)
    fully_shard(model, mesh=world.mesh()).set_reshard_after_backward(False)

    with record_collectives() as trace:
        model(torch.ones(4, device=world.device)).sum().backward()

    root, unit = fsdp.units(model)
    assert (root.parameters, unit.parameters, unit.policy) == ([], ["0.weight"], policy)
    assert unit.setting("reshard_after_backward") is False and unit.mesh_dimensions == 1
    assert [(name, t.numel()) for name, t in fsdp.gathered_parameters(unit)] == [("0.weight", 16)]
    assert {(call.op, call.unit) for call in trace} == {
        ("all_gather", "0"),
        ("reduce_scatter", "0"),
    }


def test_fsdp2_hooks_the_outputs_that_need_a_gradient():
    wanted = torch.ones(1, requires_grad=True)

    assert fsdp.hookable_tensors({"a": [wanted, torch.ones(1)], "b": 3}) == [wanted]


def test_fsdp2s_casts_go_through_the_function_that_the_reference_uses():
    state, shared = sys.modules[f"{fsdp.IMPLEMENTATION}._fsdp_state"], {"a": [torch.ones(1)]}

    assert state._apply_to_tensors is fsdp._apply_to_tensors
    assert fsdp.map_as_casts_do(torch.Tensor.item, shared) == {"a": [1]}


def test_wrappers_leave_no_trace_in_a_clean_name():
    model = torch.compile(
        nn.Sequential(modules.checkpoint_wrapper(nn.InstanceNorm1d(2, affine=True)))
    )

    assert [modules.clean_name(name) for name, _ in model.named_parameters()] == [
        "0.weight",
        "0.bias",
    ]
    assert sum(isinstance(module, modules.NormBase) for module in model.modules()) == 1


def test_dtensor_works_a_sharding_out_again_once_its_caches_are_cleared(world, monkeypatch):
    x = DTensor.from_local(torch.ones(2, device=world.device), world.mesh(), [Shard(0)])
    propagator, asked = DTensor._op_dispatcher.sharding_propagator, []

    class Counting(dict):
        def get(self, op, *default):
            asked.append(op)
            return super().get(op, *default)

        def __contains__(self, op):
            return self.get(op) is not None

    monkeypatch.setattr(propagator, "op_strategy_funcs", Counting(propagator.op_strategy_funcs))

    def is_worked_out():
        asked.clear()
        x.detach()
        return bool(asked)

    before = is_worked_out(), is_worked_out()
    dtensor.clear_caches(world.device)

    assert (*before, is_worked_out()) == (True, False, True)


def test_nothing_holds_a_destroyed_group_once_meshes_have_let_go(world):
    mesh = world.mesh(a=1, b=2)
    group = mesh["a"].get_group()
    dist.destroy_process_group(group)

    dtensor.forget_meshes()
    dtensor.release_destroyed_groups([mesh, 3])

    assert sys.getrefcount(group) == 2  # Ours, and the argument.


def test_dynamo_is_reset_and_its_first_use_can_be_told_from_a_patch(world):
    compilations = []

    def function(x):
        return x + 1

    def compile_and_run():
        torch.compile(function, backend=backend)(torch.ones(1))

    def backend(graph, _):
        compilations.append(graph)
        return graph

    compile_and_run()
    compile_and_run()
    dynamo.reset()
    compile_and_run()

    assert len(compilations) == 2 and not torch_state.validates_distributions()
    assert dynamo.is_first_use_patch(nn.Module.__init__) and dynamo.is_first_use_patch(
        torch.jit.trace
    )
    assert not any(map(dynamo.is_first_use_patch, [nn.Module.apply, torch.compile(function)]))


@pytest.mark.parametrize("name", dynamo.CONFIG_MODULES)
def test_a_compilers_overrides_can_be_put_back(name):
    read, write = dynamo.overrides(name)
    config, before = sys.modules[name], read()
    key, value = next((k, v) for k, v in config.get_config_copy().items() if v is False)
    setattr(config, key, True)

    write(before)

    assert getattr(config, key) is value


def test_what_torch_knows_of_a_tensor():
    leaf, during = torch.ones(4, requires_grad=True), []
    assert not tensors.has_gradient_hooks(leaf) and not tensors.in_backward()
    leaf.register_post_accumulate_grad_hook(lambda _: during.append(tensors.in_backward()))
    whole = leaf * 2
    view, before = whole[:2], tensors.version(whole)

    view.add_(1).sum().backward()

    assert tensors.has_gradient_hooks(leaf) and during == [True]
    assert tensors.base(view) is tensors.base(whole) is whole and tensors.version(whole) > before
    assert tensors.storage_id(view) == tensors.storage_id(whole) != tensors.storage_id(leaf)
    assert tensors.tree_leaves(tensors.tree_map(str, {"a": [1]})) == ["1"]


def test_a_tracers_tensors_hold_no_data():
    with FakeTensorMode():
        fake = torch.ones(1)

    assert list(map(builtins.holds_data, [torch.ones(1), fake, 1])) == [True, False, False]


def test_a_freed_tensor_can_be_printed(world):
    (x := torch.ones(3)).untyped_storage().resize_(0)

    assert repr(x).startswith("tensor(<freed storage>")


def test_global_hooks_and_modes_are_listed():
    with (
        nn.modules.module.register_module_forward_hook(print),
        torch.overrides.BaseTorchFunctionMode(),
        torch.utils.flop_counter.FlopCounterMode(display=False),
        torch.autograd.graph.saved_tensors_hooks(print, print),
    ):
        assert print in torch_state.global_hooks()["global forward hooks"].values()
        function, dispatch, saved = torch_state.active_modes()

    assert (function, saved) == (
        "BaseTorchFunctionMode",
        "saved_tensors_hooks",
    ) and "Flop" in dispatch
    assert (
        "global optimizer pre hooks" in torch_state.global_hooks()
        and not torch_state.active_modes()
    )


def test_settings_with_no_reader_can_be_read_and_put_back(world):
    before = torch_state.precision()
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.allow_tf32 = False
    torch.set_printoptions(precision=9)
    torch.set_default_device("meta")
    assert torch_state.default_device().type == "meta" and not torch_state.active_modes()
    assert torch_state.print_options()["precision"] == 9

    torch_state.set_precision(before)
    torch_state.set_default_device(None)

    assert (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32) == (
        "highest",
        True,
    )
    assert torch_state.default_device() is None and torch.get_default_device().type == "cpu"


def test_vendors_are_loaded_from_their_entry_points(project, monkeypatch):
    project.write("site/acme_autoload.py", "def load(): raise KeyError('loaded')")
    project.install("acme", "[torch.backends]\nacme = acme_autoload:load")
    monkeypatch.syspath_prepend(project.folder / "site")

    with pytest.raises(RuntimeError, match="acme"):
        torch_state.autoload_vendors()


def test_a_fork_of_a_process_that_started_no_device_inherits_none(world):
    assert torch_state.inherited_a_device() == (world.device.type == "sim")


def test_the_slot_for_an_outside_device_can_be_asked_about():
    with sim.without_autocast():
        assert sim.outside_device() is None
    with pytest.raises(RuntimeError, match="already been registered"):
        sim.register_device_module("cuda", sys)


def test_only_a_childs_own_exit_handlers_run_and_flags_are_passed_on():
    program = """if True:
        import atexit, os, weakref
        from shardcheck.compat import python
        atexit.register(print, "inherited"), weakref.finalize(os, print, "inherited")
        python.forget_exit_handlers()
        atexit.register(print, "handler"), weakref.finalize(os, print, "finalizer")
        python.run_exit_handlers()
        print(*python.interpreter_flags(), flush=True)
        os._exit(0)
    """

    output = subprocess.check_output([sys.executable, "-O", "-c", program], text=True)

    assert output.split()[:3] == ["finalizer", "handler", "-O"]


def test_threads_can_be_told_apart(wait):
    foreign = []
    python.start_unlisted_thread(lambda: foreign.append(threading.current_thread()))
    with ThreadPoolExecutor(1) as executor:
        worker = executor.submit(threading.current_thread).result()
        wait(lambda: python.is_idle_executor(sys._current_frames()[worker.ident]), seconds=10)
        assert python.thread_module(worker) == "concurrent.futures.thread"

    wait(lambda: foreign)
    assert python.is_foreign(foreign[0]) and not python.is_foreign(worker)


def test_fixtures_can_be_found_by_name(request, tmp_path, wait):
    plugin = SimpleNamespace(planet=pytest.fixture(name="world")(lambda: None), other=print)
    [builtin] = pytest_internals.fixture_definitions(request.node, "tmp_path")
    [ours] = pytest_internals.fixture_definitions(request.node, "wait")

    assert list(pytest_internals.fixture_names(plugin)) == ["world"]
    assert pytest_internals.is_builtin(builtin) and not pytest_internals.is_builtin(ours)
    assert set(pytest_internals.BUILTIN_MODULES) <= sys.modules.keys()


@pytest.mark.skipif("False", reason="never")
@pytest.mark.xfail("False", reason="never")
def test_marks_can_be_evaluated_and_a_new_function_has_its_parameters_in_its_id(request, wait):
    node = request.node
    new = pytest_internals.new_function(pytest.Function, node.parent, "test_a[b-1]", lambda: None)
    new.add_marker(pytest.mark.skipif("True", reason="why"))
    new.add_marker(pytest.mark.xfail("True", reason="known", strict=True))

    assert (new.nodeid, new.originalname) == (f"{node.parent.nodeid}::test_a[b-1]", "test_a")
    assert list(map(pytest_internals.reason_to_skip, [node, new])) == [None, "why"]
    assert list(map(pytest_internals.expected_failure, [node, new])) == [
        None,
        {"reason": "known", "run": True, "strict": True, "raises": None},
    ]
    assert "wait" in [each.argname for each in pytest_internals.all_fixture_definitions(node)]


PYTEST_PLUGIN = """
import json, pytest
from shardcheck.compat.pytest import *

def pytest_addoption(parser): parser.addoption("--flavour")

@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc):
    yield
    seen["marks"] = [mark.name for mark in marks_of_cases(metafunc)]
    parametrize_each_case(metafunc, "ours", lambda marks: ["x", "y"] if marks else [])

def pytest_runtestloop(session):
    config, item = session.config, session.items[0]
    for _ in range(2):
        prepare_to_run(item)
        item.ihook.pytest_runtest_setup(item=item)
        seen["events"].append(item.funcargs["wide"])
        tear_down_until(session, None)
        forget_run(item)
    run_from_elsewhere(config, ["other"])
    seen.update(
        ids=[item.name for item in session.items], freed=item.funcargs is None,
        option=ungrouped_options(config)["--flavour"], junit=len(junit_writers(config)),
        folder=temporary_folders(config).getbasetemp().name, source=coverage_settings(config)["source"],
        arguments=config.invocation_params.args, plugin=config.pluginmanager.has_plugin(COVERAGE_PLUGIN),
    )
    print(json.dumps(seen))
    mute_terminal(config)
    return True

seen = {"events": []}

@pytest.fixture(scope="session")
def wide():
    yield "up"
    seen["events"].append("down")
"""


def test_pytest_can_be_driven_one_phase_at_a_time(project):
    project.write("conftest.py", PYTEST_PLUGIN)
    project.write(
        "test_it.py",
        """
        import pytest
        @pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.skip)])
        def test_it(wide, n): pass
        """,
    )

    run = project.dry_pytest("-s", "-q", "--cov=test_it")

    assert json.loads(run.output.splitlines()[-1]) == {
        "events": ["up", "down", "up", "down"],
        "marks": ["skip"],
        "ids": ["test_it[1]", "test_it[x-2]", "test_it[y-2]"],
        "freed": True,
        "option": "flavour",
        "junit": 1,
        "folder": "base",
        "source": ["test_it"],
        "arguments": ["other"],
        "plugin": True,
    }


def test_a_group_can_stand_in_for_the_default_one(world):
    first = dist.new_group([0])
    if world.rank == 0:
        with default_group.as_default(first):
            assert dist.get_world_size() == 1 and dist.new_group().size() == 1

    assert len({*world.exchange(dist.new_group().group_name)}) == 1 and dist.get_world_size() == 2


def test_a_process_alone_finds_every_group_to_be_itself(world):
    group, x = dist.new_group([0, 1]), torch.ones(2)

    with default_group.alone(world.device) as reduced:
        dist.all_reduce(x, group=group)
        dist.barrier()
        gathered = funcol.all_gather_tensor(x, 0, group).tolist()
        places = dist.get_rank(), dist.get_rank(group), dist.get_world_size(group)

    assert (gathered, places, reduced) == ([1, 1], (0, 0, 1), {tensors.storage_id(x): 2})
    assert (
        funcol.all_reduce(x, "sum", group).tolist() == [2, 2] and dist.get_rank(group) == world.rank
    )


def test_ddp_tells_of_its_hook_and_a_rank_can_add_zeros(world):
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), find_unused_parameters=True)
    assert not ddp.has_communication_hook(model)
    model.register_comm_hook(None, default_hooks.allreduce_hook)

    output = model(torch.ones(1))
    ddp.reduce_zeros(model) if world.rank else output.backward()

    assert ddp.has_communication_hook(model) and (world.rank or model.module.bias.grad == 0.5)


def test_a_schedules_stages_are_found_and_their_trial_pass_is_told_apart(world):
    layer, trials = nn.Linear(1, 1), []
    layer.register_forward_hook(lambda *_: trials.append(pipelining.is_inferring_shapes()))
    schedule = ScheduleGPipe(stage := PipelineStage(layer, world.rank, 2, world.device), 2)

    schedule.step(*[torch.ones(2, 1)] * (world.rank == 0))

    assert list(map(pipelining.stages_of, [schedule, stage, layer])) == [[stage], [stage], []]
    assert trials == [True, False, False]


def test_both_ways_to_compile_a_module_are_seen():
    (in_place := nn.ReLU()).compile()

    assert list(map(modules.is_compiled, [torch.compile(nn.ReLU()), in_place, nn.ReLU()])) == [
        1,
        1,
        0,
    ]


def test_a_units_shards_can_be_listed_while_it_is_gathered(world):
    model = fully_shard(nn.Linear(3, 4), mesh=world.mesh())
    sharded, [unit] = list(model.parameters()), fsdp.units(model)
    model.unshard()
    found = list(fsdp.sharded_parameters(unit))
    assert [(module, name) for module, name, _ in found] == [(model, "weight"), (model, "bias")]
    assert all(a is b for (*_, a), b in zip(found, sharded, strict=True))
    assert (fsdp.shards_of(unit), fsdp.averaging_ranks(unit)) == (2, [0, 1])


def test_fsdp1_says_which_elements_its_flat_shard_has(world):
    from torch.distributed.fsdp import FullyShardedDataParallel

    from shardcheck.compat import fsdp1

    wrapper = FullyShardedDataParallel(nn.Linear(3, 4), device_id=world.device)
    spans = {name: span[1:] for _, name, _, span in fsdp1.spans(wrapper) if span.length}
    assert spans == [{"weight": (0, 8, 0)}, {"weight": (8, 4, 0), "bias": (0, 4, 4)}][world.rank]
    assert fsdp1.ranks(wrapper) == ([world.rank], [0, 1])


def test_ddp_tells_whether_it_is_under_join(world):
    wrapper = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(world.device))
    assert not ddp.is_under_join(wrapper)
    with wrapper.join():
        assert ddp.is_under_join(wrapper)


def test_ddp_tells_which_wrapper_is_running(world):
    wrapper, seen = nn.parallel.DistributedDataParallel(nn.Linear(2, 2).to(world.device)), []
    wrapper.module.register_forward_hook(lambda *_: seen.append(ddp.running_wrapper()))
    for call in (wrapper.forward, wrapper.module):
        call(torch.ones(2, device=world.device))
    assert seen == [wrapper, None]


def test_a_scripted_function_runs_as_its_source():
    def is_scripting() -> bool:
        return torch.jit.is_scripting()

    scripted, calls = torch.jit.script(is_scripting), []
    with builtins.run_scripted_functions_as_python(lambda: calls.append(1)):
        assert (scripted(), calls) == (False, [1])
    assert scripted()


def test_threads_are_joined_as_at_exit():
    program = (
        "import os, threading; from shardcheck.compat.python import join_threads;"
        "threading.Timer(0.2, os._exit, [7]).start(); join_threads(); os._exit(0)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 7


def test_each_batch_of_a_streams_workers_is_seen():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([7])

    def around(fetch, iterator):
        batch = fetch(iterator)
        seen.append((loaders.workers_of_a_stream(iterator), int(batch)))
        return batch

    seen = []
    with loaders.around_batches(around):
        for data in (Stream(), [1]):
            list(torch.utils.data.DataLoader(data, num_workers=2))
    assert seen == [(2, 7), (2, 7), (0, 1)]


def test_a_loaders_indices_and_their_source_are_seen():
    def around(draw, iterator):
        seen.append((draw(iterator), *loaders.source_of(iterator)))
        return seen[-1][0]

    seen, loader = [], torch.utils.data.DataLoader([5, 6], batch_size=2)
    with loaders.around_indices(around):
        list(loader)
    assert seen == [([0, 1], loader.dataset, loader.sampler, 2)]


def test_dynamo_breaks_its_graph_where_it_would_try_a_patch():
    @torch.compiler.allow_in_graph
    def needs_values(x):
        tensors.break_graph_if_fake(x)
        return x + torch.compiler.disable(lambda: len(x.numpy()))()

    assert torch.compile(lambda x: needs_values(x * 2), backend="eager")(torch.ones(1)) == 3


def test_a_send_knows_its_batch(world):
    def note(call):
        seen.append(c10d.batching_of_this_call())

    def exchange():
        return [dist.P2POp(op, torch.ones(1), world.rank ^ 1) for op in (dist.isend, dist.irecv)]

    seen, [recorder] = [], collective_recorder._recorders
    with mock.patch.object(recorder, "on_call", note):
        works = dist.batch_isend_irecv(exchange())
        works += [each.op(each.tensor, each.peer) for each in exchange()]
    assert all(work.wait() for work in works)

    assert [each.name for each in seen] == ["FIRST", "LATER", "NONE", "NONE"]


def test_torchs_python_finds_a_devices_index_in_one_way():
    from torch.nn.parallel import distributed

    assert torch.cuda._get_device_index("cuda:3") == distributed._get_device_index("cuda:3") == 3
    assert "_get_device_index" in torch.cuda.set_device.__code__.co_names
    assert "_get_device_index" in torch.cuda.current_stream.__code__.co_names
