"""How many collectives FSDP2 issues, of what size, in which dtype and with which op."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.experimental import implicit_replication

from shardcheck import assert_gradients_match, assert_matches, record_collectives
from shardcheck_suites.support import comms, internals, releases
from shardcheck_suites.support.models import MLP, Model, Stack
from shardcheck_suites.support.releases import feature, known_bug
from shardcheck_suites.support.schedules import halves, tally
from shardcheck_suites.support.training import (
    BF16,
    ShardSGD,
    assert_parameters_match,
    by_block,
    by_child,
    hybrid,
    mesh_of,
    shard_blocks,
    step,
    train,
    units,
    with_reference,
)

UNITS = 4  # Three blocks and the root.


class Ragged(Model):
    """Parameters of one and two dimensions, some with fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        shapes = [(17, 3), (17,), (1, 6), (1,), (4, 4), (4,), (2, 5), (3,)]
        self.parts = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, scale):
        return sum(part.sum() for part in self.parts) * scale


@pytest.mark.covers("test_fully_shard_comm.py::TestFullyShardCollectiveOps::test_all_gather_fp32")
@pytest.mark.world(size=4)
@pytest.mark.parametrize("how", ["unshard", "async_unshard", "forward", "from_fewer_ranks"])
def test_gathering_restores_padded_and_empty_shards(world, how):
    model = Ragged()
    originals = [parameter.detach().clone() for parameter in model.parameters()]
    fully_shard(
        model, mesh=world.mesh(), reshard_after_forward=2 if how == "from_fewer_ranks" else False
    )

    with record_collectives() as trace, torch.no_grad():
        if how in ("forward", "from_fewer_ranks"):
            model(1.0)
        if handle := model.unshard(async_op=how == "async_unshard"):
            handle.wait()

    assert [len(call.members) for call in trace] == ([4, 2] if how == "from_fewer_ranks" else [4])
    for parameter, original in zip(model.parameters(), originals, strict=True):
        assert type(parameter) is nn.Parameter
        assert_matches(parameter, original, exact=True)


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCollectiveOps::test_reduce_scatter_fp32",
    "test_fully_shard_comm.py::TestFullyShardCollectiveOps::test_reduce_scatter_fp16",
)
@pytest.mark.world(size=[2, 3, 4])
@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("float16", marks=pytest.mark.world(needs="fp16"))]
)
def test_reduction_averages_padded_and_empty_shards(world, dtype):
    policy = MixedPrecisionPolicy(reduce_dtype=getattr(torch, dtype))
    model = fully_shard(Ragged(), mesh=world.mesh(), mp_policy=policy)

    with record_collectives() as trace:
        model(6.0 * world.rank).backward()

    assert [call.dtype for call in trace.of("reduce_scatter")] == [dtype]
    for parameter in model.parameters():
        assert parameter.grad.dtype == torch.float32
        assert_matches(parameter.grad, torch.full(parameter.shape, 3.0 * (world.size - 1)))


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCollectiveOps::test_reduce_scatter_fp16"
)
@pytest.mark.world(size=4, needs="fp16")
@pytest.mark.parametrize("value", [2.0**14 * 1.5, 2.0**-23], ids=["huge", "tiny"])
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_float16_is_divided_before_and_after_the_sum(world, value, layout):
    """All before would flush the tiny value to zero; all after would overflow the huge one."""
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float16)
    model = fully_shard(Ragged(), mesh=mesh_of(world, layout), mp_policy=policy)

    model(value).backward()

    assert_matches(model.parts[0].grad, torch.full((17, 3), value), exact=True)


@pytest.mark.world(size=4, needs=["bf16", "reduce_avg"])
def test_sizes_dtypes_and_ops_of_a_hybrid_step(world):
    model = shard_blocks(Stack(depth=1), hybrid(world), mp_policy=BF16)

    with record_collectives() as trace:
        step(world, model)

    assert_expected_inline(
        str(trace),
        """\
all_gather(bfloat16[18]) root
all_gather(bfloat16[48]) blocks.0
all_gather(bfloat16[48]) blocks.0
reduce_scatter(float32[96], AVG) blocks.0
all_reduce(float32[48], AVG) blocks.0
reduce_scatter(float32[36], AVG) root
all_reduce(float32[18], AVG) root
""",
    )
    assert [call.members for call in trace.of("all_reduce")] == [
        [world.rank % 2, world.rank % 2 + 2]
    ] * 2


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_fully_shard_communication_count"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize(
    ("reshard", "gathers"), [(True, 4), (2, 4), (None, 3), (False, 0), (1, 0), (4, 4)]
)
def test_collectives_in_a_step(world, reshard, gathers):
    for trace in train(world, Stack, by_block(reshard_after_forward=reshard), steps=2).traces:
        forward, backward = halves(trace)

        assert tally(forward) == {"all_gather": UNITS}
        assert tally(backward) == {"reduce_scatter": UNITS} | (
            {"all_gather": gathers} if gathers else {}
        )
        assert {len(call.members) for call in backward.of("all_gather")} <= {
            2 if reshard == 2 else 4
        }


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_manual_reshard_with_reshard_after_forward_false"
)
def test_resharding_by_hand_makes_backward_gather(world):
    def loss(model, batch):
        value = model.loss(batch)
        for unit in units(model):
            unit.reshard()
        return value

    forward, backward = halves(
        train(world, Stack, by_block(reshard_after_forward=False), loss).traces[-1]
    )

    assert tally(forward) == {"all_gather": UNITS}
    assert tally(backward) == {"all_gather": UNITS, "reduce_scatter": UNITS}


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_set_reshard_after_forward"
)
@pytest.mark.parametrize(
    ("initial", "setting", "recurse", "gathers"),
    [
        (False, True, True, 4),
        (False, True, False, 1),
        (True, False, True, 0),
        (True, False, False, 3),
        (None, True, False, 4),
    ],
)
def test_set_reshard_after_forward_overrides_the_argument(
    world, initial, setting, recurse, gathers
):
    def shard(model, mesh):
        shard_blocks(model, mesh, reshard_after_forward=initial)
        model.set_reshard_after_forward(setting, **({} if recurse else {"recurse": False}))

    forward, backward = halves(train(world, Stack, shard, steps=1).traces[0])

    assert (len(forward), len(backward.of("all_gather")), len(backward.of("reduce_scatter"))) == (
        UNITS,
        gathers,
        UNITS,
    )


def test_set_reshard_after_forward_takes_only_a_bool(world):
    with pytest.raises(ValueError, match="should be a bool"):
        fully_shard(MLP(), mesh=world.mesh()).set_reshard_after_forward(2)


@pytest.mark.world(min_size=2)
def test_set_unshard_in_backward_skips_the_gather(world):
    class Lookup(Model):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(7, 5), nn.Linear(5, 3)

        def forward(self, x):
            return self.head(self.table((x > 0).sum(1)))

    def shard(model, mesh):
        by_child()(model, mesh)
        model.table.set_unshard_in_backward(False)

    _, backward = halves(train(world, Lookup, shard).traces[-1])

    assert backward.of("all_gather").units == ["head"]


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardForceSumReduction::test_fully_shard_force_sum_reduce_scatter",
    "test_fully_shard_comm.py::TestFullyShardForceSumReduction::test_fully_shard_force_sum_both_reductions",
)
@pytest.mark.world(size=4, needs="reduce_avg")
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_forcing_sum_replaces_avg_and_can_be_undone(world, layout):
    model, batch, reference = with_reference(world, MLP())
    fully_shard(model, mesh=mesh_of(world, layout))

    for forced, op in [(None, "AVG"), (True, "SUM"), (False, "AVG")]:
        if forced is not None:
            model.set_force_sum_reduction_for_comms(forced)
        model.zero_grad()
        with record_collectives() as trace:
            model.loss(batch).backward()

        reductions = [call.options for call in trace if call.op != "all_gather"]
        assert reductions == [op] * (2 if layout == "hsdp" else 1)
        assert_gradients_match(model, reference)


@pytest.mark.usefixtures("default_reduction")
def test_fsdp2_works_with_its_default_reduce_op(world):
    """The one test that is not shielded from a library without AVG."""
    model, batch, reference = with_reference(world, MLP())

    fully_shard(model, mesh=world.mesh()).loss(batch).backward()

    assert_gradients_match(model, reference)


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_set_reduce_scatter_divide_factor"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
@pytest.mark.parametrize("factor", [4, 8, 3])
@pytest.mark.parametrize(
    "op",
    [
        "sum",
        pytest.param("premul", marks=pytest.mark.world(needs=["reduce_avg", "reduce_premul_sum"])),
    ],
)
def test_a_divide_factor_applies_to_its_own_unit(world, layout, factor, op):
    def shard(model, _):
        shard_blocks(model, mesh_of(world, layout))
        model.set_force_sum_reduction_for_comms(op == "sum")
        model.set_gradient_divide_factor(factor)

    train(
        world,
        partial(Stack, depth=1),
        shard,
        divide_by=lambda name: factor if "stem" in name else 4,
        steps=2,
    )


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_set_reduce_scatter_divide_factor"
)
@pytest.mark.world(size=4, needs="reduce_avg")
@pytest.mark.parametrize(
    ("layout", "factor", "policy"),
    [
        ("fsdp", 4, MixedPrecisionPolicy()),
        ("hsdp", 2, MixedPrecisionPolicy()),
        ("replicated", 1, MixedPrecisionPolicy()),
        pytest.param("fsdp", 4, BF16, marks=pytest.mark.world(needs="bf16")),
        pytest.param(
            "fsdp", 8, MixedPrecisionPolicy(torch.float16), marks=pytest.mark.world(needs="fp16")
        ),
    ],
    ids=["fsdp", "hsdp", "replicated", "bfloat16", "float16"],
)
def test_divide_factors_that_need_no_premultiplied_sum(world, layout, factor, policy):
    def shard(model, _):
        fully_shard(
            model, mesh=mesh_of(world, layout), mp_policy=policy
        ).set_gradient_divide_factor(factor)

    train(world, MLP, shard, divide_by=factor, steps=2)


@pytest.mark.world(min_size=2)
def test_the_old_name_of_the_divide_factor_still_works_and_warns(world):
    def shard(model, mesh):
        fully_shard(model, mesh=mesh).set_force_sum_reduction_for_comms(True)
        with pytest.warns(DeprecationWarning, match="set_gradient_divide_factor"):
            model.set_reduce_scatter_divide_factor(5)

    train(world, MLP, shard, divide_by=5, steps=1)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardUnshardMultiProcess::test_unshard_async"
)
def test_unshard_may_be_started_early_and_never_waited_for(world):
    class Early(Stack):
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                reduced = x.detach().clone()
                work = dist.all_reduce(reduced, async_op=True)
                if hasattr(block, "unshard"):
                    block.unshard(async_op=True)
                x = x + block(x)
                work.wait()
            return x

    model, batch, reference = with_reference(world, Stack())
    model.__class__ = Early
    for block in model.to(world.device).blocks:
        fully_shard(block, mesh=world.mesh(), reshard_after_forward=False)
    replicate(model)

    with record_collectives() as trace:
        model.loss(batch).backward()

    assert len([call for call in trace.of("all_gather") if call.unit]) == 3
    assert_gradients_match(model, reference)
    with implicit_replication():
        torch.optim.SGD(model.parameters(), lr=0.1, foreach=True).step()
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert_parameters_match(model, reference)


@pytest.mark.world(min_size=2)
@feature("set_custom_all_gather")
def test_custom_collectives_are_used_with_their_own_buffers(world):
    class Tagging(comms.Comm):
        def allocate(self, size, *, dtype, device):
            tensor = super().allocate(size, dtype=dtype, device=device)
            allocated.append(tensor.untyped_storage())
            return tensor

    def check(name, *tensors):
        calls.append(name)
        assert all(any(t.untyped_storage() is storage for storage in allocated) for t in tensors)

    def shard(model, mesh):
        shard_blocks(model, mesh)
        model.blocks[0].set_custom_all_gather(
            Tagging(releases.all_gather, partial(check, "gather"))
        )
        model.blocks[0].set_custom_reduce_scatter(
            Tagging(releases.reduce_scatter, partial(check, "reduce"))
        )

    allocated, calls = [], []

    train(world, Stack, shard, steps=2)

    assert calls == ["gather", "gather", "reduce"] * 2


@pytest.mark.world(min_size=2)
@feature("set_custom_all_gather")
@pytest.mark.parametrize("how", ["default", "unshard", "everywhere"])
def test_a_gather_is_asynchronous_only_when_asked(world, how):
    def gather(*tensors, async_op, **options):
        asked.append(async_op)
        return releases.all_gather(*tensors, async_op=async_op, **options)

    model, asked = shard_blocks(Stack(depth=2), world.mesh()), []
    model.blocks[0].set_custom_all_gather(comms.Comm(gather, lambda *_: None))
    if how == "everywhere":
        internals.gather_asynchronously(model)
    elif how == "unshard":
        model.blocks[0].unshard(async_op=True)

    step(world, model)

    assert asked == [how != "default", how == "everywhere"]


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardAllocFromPG::test_exception_when_used_together_with_comm_hooks"
)
@feature("set_custom_all_gather")
@pytest.mark.parametrize("collective", ["all_gather", "reduce_scatter"])
def test_group_allocation_is_refused_beside_a_custom_collective(world, collective):
    model = fully_shard(MLP(), mesh=world.mesh())
    model.set_allocate_memory_from_process_group_for_comm(True)
    getattr(comms, f"before_{collective}")(model, lambda *_: None)

    with pytest.raises(AssertionError, match=f"{collective.replace('_', ' ')} comm is custom"):
        model.set_allocate_memory_from_process_group_for_comm(True)


@feature("set_symm_mem_for_comm")
def test_symmetric_memory_is_refused_beside_a_custom_all_gather(world):
    model = fully_shard(MLP(), mesh=world.mesh())
    comms.before_all_gather(model, lambda *_: None)

    with pytest.raises(AssertionError, match="all gather comm is custom"):
        model.set_symm_mem_for_comm()


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("enabled", [True, False])
def test_group_allocation_asks_the_library_and_falls_back(world, enabled, monkeypatch):
    library, asked = type(internals.library_of(world.group, world.device)), []
    monkeypatch.setattr(library, "supports_tensor_alloc", lambda *_: bool(asked.append(True)))

    def shard(model, mesh):
        fully_shard(model, mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
        model.set_allocate_memory_from_process_group_for_comm(enabled)

    train(world, MLP, shard, steps=1)

    assert len(asked) == (3 if enabled else 0)  # One buffer to gather into, and two to reduce.


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_set_reduce_scatter_max_input_buffers"
)
@feature("set_reduce_scatter_max_input_buffers")
@pytest.mark.world(size=4, needs="bf16")
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
@pytest.mark.parametrize(("reshard", "buffers"), [(True, 1), (True, 2), (False, 2)])
def test_more_reduction_buffers_give_the_same_numbers(world, layout, reshard, buffers):
    def shard(model, _):
        policy = MixedPrecisionPolicy(torch.bfloat16)
        shard_blocks(model, mesh_of(world, layout), mp_policy=policy, reshard_after_forward=reshard)
        model.set_reduce_scatter_max_input_buffers(buffers)

    train(world, Stack, shard, steps=2)


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_set_reduce_scatter_max_input_buffers_validation"
)
@feature("set_reduce_scatter_max_input_buffers")
@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_the_number_of_reduction_buffers_is_a_positive_int(world, value, error):
    model = fully_shard(MLP(), mesh=world.mesh())
    model.set_reduce_scatter_max_input_buffers(2)

    with pytest.raises(error, match="max_input_buffers must be"):
        model.set_reduce_scatter_max_input_buffers(value)


@pytest.mark.covers(
    "test_fully_shard_overlap.py::TestFullyShardOverlap::test_set_separate_reduce_scatter_group",
    "test_fully_shard_overlap.py::TestFullyShardOverlap::test_fully_shard_backward_comm_overlap",
)
@feature("set_separate_reduce_scatter_group")
@pytest.mark.world(size=4)
@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_reductions_can_move_to_one_group_of_their_own(world, layout):
    def groups():
        model.zero_grad()
        with record_collectives() as trace:
            model.loss(batch).backward()
        assert_gradients_match(model, reference)
        [gathering] = {call.group for call in trace.of("all_gather")}
        return [call.group for call in trace.of("reduce_scatter") if call.group != gathering]

    model, batch, reference = with_reference(world, Stack())
    shard_blocks(model, mesh_of(world, layout), reshard_after_forward=True)
    assert groups() == []

    model.set_separate_reduce_scatter_group(recurse=False)
    [own] = groups()
    model.set_separate_reduce_scatter_group()
    assert groups() == [own] * UNITS
    model.set_separate_reduce_scatter_group(False)
    assert groups() == []


@pytest.mark.covers(
    "test_fully_shard_init.py::TestHSDPWithCustomHook::test_custom_hsdp_all_reduce_hook"
)
@pytest.mark.world(size=4)
def test_an_all_reduce_hook_can_build_hybrid_sharding_by_hand(world):
    def shard(model, _):
        mesh = hybrid(world)

        def average(output):
            dist.all_reduce(output, group=mesh.get_group("replicate"))
            output /= 2

        fully_shard(model, mesh=mesh["shard"]).set_all_reduce_hook(average)
        model.set_force_sum_reduction_for_comms(not world.backend.has("reduce_avg"))

    train(world, partial(MLP, bias=False), shard)


@pytest.mark.world(size=4)
def test_under_hybrid_sharding_the_hook_follows_the_all_reduce(world):
    def shard(model, _):
        def halve(output):
            reduced.append([call.op for call in trace][-1])
            output /= 2

        fully_shard(model, mesh=hybrid(world)).set_all_reduce_hook(halve)

    reduced = []
    with record_collectives() as trace:
        train(world, MLP, shard, divide_by=8)

    assert reduced == ["all_reduce"] * 3


@pytest.mark.covers(
    "test_fully_shard_init.py::TestHSDPWithCustomHook::test_custom_hook_custom_stream"
)
@pytest.mark.world(size=4)
def test_the_hook_runs_on_its_own_stream_except_under_hybrid_sharding(world):
    stream, seen = world.backend.stream(), []
    with pytest.raises(ValueError, match="stream cannot be set when using native HSDP"):
        fully_shard(MLP(), mesh=hybrid(world)).set_all_reduce_hook(seen.append, stream=stream)

    def shard(model, mesh):
        fully_shard(model, mesh=mesh)
        model.set_all_reduce_hook(
            lambda _: seen.append(world.backend.current_stream()), stream=stream
        )

    train(world, MLP, shard, steps=2)

    assert seen == [stream] * 2


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShardShareCommContext::test_share_comm_context"
)
@feature("share_comm_ctx")
def test_separate_roots_can_share_their_streams(world):
    gathering, reducing = [], []

    def shard(model, mesh):
        roots = [fully_shard(module, mesh=mesh) for module in (model.stem, *model.blocks)]
        fsdp.share_comm_ctx(roots)
        with torch.no_grad():  # Each root makes new streams at its first forward.
            model(model.example().to(world.device))
        for root in roots:
            root.reshard()
        comms.before_all_gather(model, lambda *_: gathering.append(world.backend.current_stream()))
        comms.before_reduce_scatter(
            model, lambda *_: reducing.append(world.backend.current_stream())
        )

    train(world, Stack, shard, steps=1)

    assert (gathering, reducing) == (gathering[:1] * len(gathering), reducing[:1] * UNITS)
    assert len({gathering[0], reducing[0], world.backend.current_stream()}) == 3


@feature("share_comm_ctx")
def test_only_fsdp_modules_can_share_streams(world):
    fsdp.share_comm_ctx([])

    with pytest.raises(ValueError, match="Expects list of FSDPModules"):
        fsdp.share_comm_ctx([fully_shard(MLP(), mesh=world.mesh()), MLP()])


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_set_reduce_scatter_divide_factor"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("factor", [4, 8])
@pytest.mark.parametrize(
    "op",
    [
        pytest.param("sum", marks=known_bug("divided-twice")),
        pytest.param("premul", marks=pytest.mark.world(needs=["reduce_avg", "reduce_premul_sum"])),
    ],
)
def test_a_divide_factor_applies_where_ranks_only_replicate(world, factor, op):
    test_a_divide_factor_applies_to_its_own_unit(world, "replicated", factor, op)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardUnshardMultiProcess::test_unshard_async"
)
def test_three_early_gathers_may_be_outstanding_at_every_step(world):
    class Parallel(Stack):
        def forward(self, x):
            x, works = self.stem(x), []
            for block in units(self.blocks):
                works.append(dist.all_reduce(x.detach().clone(), async_op=True))
                block.unshard(async_op=True)
            for work in works:
                work.wait()
            return sum(block(x) for block in self.blocks)

    shard = by_block(reshard_after_forward=False)

    for trace in train(world, Parallel, shard, steps=6).traces:
        forward, backward = halves(trace)
        assert forward.units == ["root", "", "blocks.0", "", "blocks.1", "", "blocks.2"]
        assert tally(backward) == {"reduce_scatter": UNITS}


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardCommunication::test_set_reduce_scatter_max_input_buffers"
)
@feature("set_reduce_scatter_max_input_buffers")
@pytest.mark.world(size=4, needs="bf16")
@pytest.mark.parametrize(("layout", "reshard"), [("fsdp", False), ("hsdp", True)])
def test_the_number_of_reduction_buffers_changes_no_bit(world, layout, reshard):
    original, mesh = Stack(), mesh_of(world, layout)
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "reshard_after_forward": reshard}
    usual, *others = (shard_blocks(copy.deepcopy(original), mesh, **options) for _ in range(3))
    for buffers, model in enumerate(others, 1):
        model.set_reduce_scatter_max_input_buffers(buffers)

    for model in (usual, *others):
        torch.manual_seed(world.rank)
        for _ in range(2):
            model.zero_grad()
            step(world, model)
            ShardSGD(list(model.parameters())).step()

    for ours, *theirs in zip(*(model.parameters() for model in (usual, *others)), strict=True):
        assert all(torch.equal(ours.to_local(), other.to_local()) for other in theirs)
        assert all(torch.equal(ours.grad.to_local(), other.grad.to_local()) for other in theirs)
