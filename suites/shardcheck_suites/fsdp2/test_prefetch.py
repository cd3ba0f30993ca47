"""The order of gathers, computation and reductions. Rewrite with EXPECTTEST_ACCEPT=1."""

from functools import partial

import pytest
import torch
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

from shardcheck import record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Model, Stack, Transformer
from shardcheck_suites.support.releases import since
from shardcheck_suites.support.schedules import halves, outline, schedule
from shardcheck_suites.support.training import (
    by_block,
    by_child,
    recompute,
    shard_blocks,
    step,
    train,
)


def collectives(world, model):
    with record_collectives() as trace:
        step(world, model)
    return outline(trace)


def prefetch_neighbours(model, forward=0, backward=0):
    blocks = list(model.blocks)
    for index, block in enumerate(blocks):
        if forward:
            block.set_modules_to_forward_prefetch(blocks[index + 1 : index + 1 + forward])
        if backward:
            block.set_modules_to_backward_prefetch(blocks[max(index - backward, 0) : index][::-1])


@pytest.mark.world(min_size=2)
@pytest.mark.smoke
def test_backward_gathers_the_next_block_before_it_computes(world):
    model = shard_blocks(Stack(), world.mesh())

    for _ in range(2):
        assert_expected_inline(
            schedule(world, model),
            """\
all_gather root
all_gather blocks.0
-- forward of blocks.0
all_gather blocks.1
-- forward of blocks.1
all_gather blocks.2
-- forward of blocks.2
-- backward
all_gather blocks.2
all_gather blocks.1
-- backward of blocks.2
reduce_scatter blocks.2
all_gather blocks.0
-- backward of blocks.1
reduce_scatter blocks.1
-- backward of blocks.0
reduce_scatter blocks.0
reduce_scatter root
""",
        )


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_fully_shard_backward_prefetch"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, 2, None, False])
@pytest.mark.parametrize("how", ["none", "utils", "composable"])
def test_the_default_order_holds_under_checkpointing(world, reshard, how):
    model = Stack()
    recompute(model, how)
    shard_blocks(model, world.mesh(), reshard_after_forward=reshard)

    order = collectives(world, model)

    if reshard is False:
        assert_expected_inline(
            order,
            """\
all_gather root
all_gather blocks.0
all_gather blocks.1
all_gather blocks.2
reduce_scatter blocks.2
reduce_scatter blocks.1
reduce_scatter blocks.0
reduce_scatter root
""",
        )
    elif reshard is None:
        assert_expected_inline(
            order,
            """\
all_gather root
all_gather blocks.0
all_gather blocks.1
all_gather blocks.2
all_gather blocks.2
all_gather blocks.1
reduce_scatter blocks.2
all_gather blocks.0
reduce_scatter blocks.1
reduce_scatter blocks.0
reduce_scatter root
""",
        )
    else:
        assert_expected_inline(
            order,
            """\
all_gather root
all_gather blocks.0
all_gather blocks.1
all_gather blocks.2
all_gather root
all_gather blocks.2
all_gather blocks.1
reduce_scatter blocks.2
all_gather blocks.0
reduce_scatter blocks.1
reduce_scatter blocks.0
reduce_scatter root
""",
        )


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_fully_shard_backward_prefetch"
)
@pytest.mark.parametrize("reshard", [None, False])
def test_one_backward_after_two_forwards(world, reshard):
    def loss(model, batch):
        return model.loss(batch) + model.loss(batch * 2)

    parity = train(world, partial(Stack, depth=2), by_block(reshard_after_forward=reshard), loss)

    backward = outline(halves(parity.traces[-1])[1])
    if reshard is False:
        assert_expected_inline(
            backward,
            """\
all_gather blocks.1
all_gather blocks.0
reduce_scatter blocks.1
reduce_scatter blocks.0
reduce_scatter root
""",
        )
    else:
        assert_expected_inline(
            backward,
            """\
all_gather blocks.1
all_gather blocks.0
all_gather blocks.1
all_gather blocks.0
reduce_scatter blocks.1
reduce_scatter blocks.0
reduce_scatter root
""",
        )


class Branches(Model):
    def __init__(self):
        super().__init__()
        self.shared, self.early, self.late = (nn.Linear(5, 5) for _ in range(3))

    def forward(self, x):
        x = self.shared(x)
        return self.early(x), self.late(x)


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_fully_shard_backward_prefetch"
)
def test_a_needless_prefetch_serves_the_next_backward(world):
    def loss(model, batch):
        early, late = model(batch)
        model.set_is_last_backward(False)
        late.square().mean().backward(retain_graph=True)
        model.set_is_last_backward(True)
        early.square().mean().backward()
        return early.detach().mean()

    trace = train(world, Branches, by_child(), loss).traces[-1]

    assert_expected_inline(
        outline(trace),
        """\
all_gather shared
all_gather early
all_gather late
all_gather late
all_gather early
reduce_scatter late
all_gather shared
reduce_scatter shared
all_gather shared
reduce_scatter early
reduce_scatter shared
""",
    )


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_set_modules_to_forward_prefetch"
)
@pytest.mark.parametrize("ahead", [1, 2])
def test_forward_prefetch_gathers_ahead(world, ahead):
    model = shard_blocks(Stack(), world.mesh(), reshard_after_forward=True)
    prefetch_neighbours(model, forward=ahead)

    forward, backward = schedule(world, model).split("-- backward\n")

    if ahead == 1:
        assert_expected_inline(
            forward,
            """\
all_gather root
all_gather blocks.0
all_gather blocks.1
-- forward of blocks.0
all_gather blocks.2
-- forward of blocks.1
-- forward of blocks.2
""",
        )
    else:
        assert_expected_inline(
            forward,
            """\
all_gather root
all_gather blocks.0
all_gather blocks.1
all_gather blocks.2
-- forward of blocks.0
-- forward of blocks.1
-- forward of blocks.2
""",
        )
    assert_expected_inline(
        backward,
        """\
all_gather root
all_gather blocks.2
all_gather blocks.1
-- backward of blocks.2
reduce_scatter blocks.2
all_gather blocks.0
-- backward of blocks.1
reduce_scatter blocks.1
-- backward of blocks.0
reduce_scatter blocks.0
reduce_scatter root
""",
    )


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_set_modules_to_backward_prefetch"
)
@pytest.mark.parametrize("ahead", [1, 2])
def test_backward_prefetch_gathers_ahead(world, ahead):
    model = Stack(depth=4)
    recompute(model, "utils")
    shard_blocks(model, world.mesh(), reshard_after_forward=True)
    usual = collectives(world, model)
    prefetch_neighbours(model, backward=ahead)

    order = collectives(world, model)

    if ahead == 1:
        assert order == usual
    else:
        assert_expected_inline(
            order,
            """\
all_gather root
all_gather blocks.0
all_gather blocks.1
all_gather blocks.2
all_gather blocks.3
all_gather root
all_gather blocks.3
all_gather blocks.2
all_gather blocks.1
reduce_scatter blocks.3
all_gather blocks.0
reduce_scatter blocks.2
reduce_scatter blocks.1
reduce_scatter blocks.0
reduce_scatter root
""",
        )


@pytest.mark.world(min_size=2)
def test_explicit_backward_prefetch_replaces_the_default(world):
    model = shard_blocks(Stack(), world.mesh())
    model.blocks[2].set_modules_to_backward_prefetch([model.blocks[0]])

    assert_expected_inline(
        schedule(world, model).split("-- backward\n")[1],
        """\
all_gather blocks.2
all_gather blocks.0
-- backward of blocks.2
reduce_scatter blocks.2
all_gather blocks.1
-- backward of blocks.1
reduce_scatter blocks.1
-- backward of blocks.0
reduce_scatter blocks.0
reduce_scatter root
""",
    )


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_set_modules_to_backward_prefetch_inside_ac"
)
@pytest.mark.parametrize("explicit", [False, True], ids=["default", "explicit"])
def test_units_inside_checkpoints_are_gathered_once_in_backward(world, explicit):
    def shard(model, mesh):
        inner = [block.feed.up for block in model.blocks]
        for block in model.blocks:
            block.feed = checkpoint_wrapper(block.feed)
        recompute(model, "wrapper")
        for unit in (
            [model.embed, model.position],
            *inner,
            *model.blocks,
            [model.norm, model.head],
            model,
        ):
            fully_shard(unit, mesh=mesh)
        if explicit:
            model.head.set_modules_to_backward_prefetch([model.blocks[2]])
            for index in (2, 1):
                model.blocks[index].set_modules_to_backward_prefetch(
                    [model.blocks[index - 1], inner[index - 1]]
                )
            model.blocks[0].set_modules_to_backward_prefetch([model.embed])

    model = train(world, partial(Transformer, depth=3), shard, steps=2).model
    names = {
        module: name.replace("._checkpoint_wrapped_module", "")
        for name, module in model.named_modules()
    }
    loss = model.loss(model.example().to(world.device))

    with (
        record_collectives() as trace,
        internals.after_each_reshard(lambda module: trace.note(f"free {names[module]}")),
    ):
        loss.backward()

    events = outline(call for call in trace if call.op != "reduce_scatter")
    if explicit:
        assert_expected_inline(
            events,
            """\
all_gather norm, head
all_gather blocks.2
-- free norm
all_gather blocks.1
all_gather blocks.1.feed.up
all_gather blocks.2.feed.up
-- free blocks.2.feed.up
-- free blocks.2
all_gather blocks.0
all_gather blocks.0.feed.up
-- free blocks.1.feed.up
-- free blocks.1
all_gather embed, position
-- free blocks.0.feed.up
-- free blocks.0
-- free embed
""",
        )
    else:
        assert_expected_inline(
            events,
            """\
all_gather norm, head
all_gather blocks.2
-- free norm
all_gather blocks.2.feed.up
all_gather blocks.1
-- free blocks.2.feed.up
-- free blocks.2
all_gather blocks.1.feed.up
all_gather blocks.0
-- free blocks.1.feed.up
-- free blocks.1
all_gather blocks.0.feed.up
all_gather embed, position
-- free blocks.0.feed.up
-- free blocks.0
-- free embed
""",
        )


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_fully_shard_multi_module_backward_prefetch"
)
def test_lists_are_gathered_and_prefetched_as_one(world):
    def shard(model, mesh):
        recompute(model, "utils")
        blocks = list(model.blocks)
        for unit in ([model.embed, model.position], blocks[0], blocks[1:3], blocks[3:]):
            fully_shard(unit, mesh=mesh)
        fully_shard([model.norm, model.head], mesh=mesh, reshard_after_forward=False)
        fully_shard(model, mesh=mesh)

    for trace in train(world, partial(Transformer, depth=5), shard).traces:
        assert_expected_inline(
            outline(trace),
            """\
all_gather embed, position
all_gather blocks.0
all_gather blocks.1, blocks.2
all_gather blocks.3, blocks.4
all_gather norm, head
-- backward
all_gather blocks.3, blocks.4
reduce_scatter norm, head
all_gather blocks.1, blocks.2
reduce_scatter blocks.3, blocks.4
all_gather blocks.0
reduce_scatter blocks.1, blocks.2
all_gather embed, position
reduce_scatter blocks.0
reduce_scatter embed, position
""",
        )


class Idle(Model):
    def __init__(self):
        super().__init__()
        self.used, self.idle = (nn.ModuleList(nn.Linear(5, 5) for _ in range(2)) for _ in range(2))
        self.head = nn.Linear(5, 5)

    def forward(self, x):
        return self.head(self.used[1](self.used[0](x).tanh()))


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_fully_shard_multi_module_unused_module"
)
@since("2.13", "support for list units of which only some modules run")
def test_a_list_with_a_member_that_never_runs(world):
    def shard(model, mesh):
        for pair in zip(model.idle, model.used, strict=True):
            fully_shard(list(pair), mesh=mesh, reshard_after_forward=True)
        fully_shard(model, mesh=mesh)

    for trace in train(world, Idle, shard).traces:
        assert_expected_inline(
            outline(trace),
            """\
all_gather root
all_gather used.0, idle.0
all_gather used.1, idle.1
-- backward
all_gather used.1, idle.1
all_gather used.0, idle.0
reduce_scatter used.1, idle.1
reduce_scatter root
reduce_scatter used.0, idle.0
""",
        )


@pytest.mark.covers("test_fully_shard_comm.py::TestFullyShardPrefetch::test_backward_misprefetch")
def test_a_useless_prefetch_is_not_reused_after_the_step(world):
    def shard(model, mesh):
        by_child()(model, mesh)
        model.up.set_modules_to_backward_prefetch([model.down])

    train(world, MLP, shard)


@pytest.mark.covers(
    "test_fully_shard_training.py::TestFullyShard1DTrainingCore::test_explicit_prefetching"
)
@pytest.mark.world(size=[2, 3])
def test_prefetching_two_ahead_changes_no_number(world):
    train(
        world,
        partial(Stack, depth=5),
        lambda model, mesh: prefetch_neighbours(shard_blocks(model, mesh), 2, 2),
    )


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_only_fsdp_modules_can_be_prefetched(world, direction):
    model = shard_blocks(Stack(), world.mesh())

    with pytest.raises(ValueError, match="Expects FSDPModule"):
        getattr(model, f"set_modules_to_{direction}_prefetch")([model.blocks[0], model.stem])


def test_a_forward_without_gradients_leaves_the_next_step_alone(world):
    model = shard_blocks(Stack(), world.mesh(), reshard_after_forward=True)
    usual = schedule(world, model)

    with torch.no_grad():
        model(model.example().to(world.device))

    assert schedule(world, model) == usual


@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_fully_shard_backward_prefetch"
)
@pytest.mark.world(size=4)
@pytest.mark.parametrize("reshard", [True, 2, None, False])
@pytest.mark.parametrize("how", ["none", "utils", "composable"])
def test_the_order_after_two_forwards_holds_under_checkpointing(world, reshard, how):
    model = Stack()
    recompute(model, how)
    shard_blocks(model, world.mesh(), reshard_after_forward=reshard)

    with record_collectives() as trace:
        loss = sum(model.loss(model.example().to(world.device)) for _ in range(2))
        trace.note("backward")
        loss.backward()

    forward, backward = halves(trace)
    blocks = ["blocks.0", "blocks.1", "blocks.2"]
    root_again = ["root"] if reshard else []
    blocks_again = [] if reshard is False else blocks
    assert forward.units == ["root", *blocks, *root_again, *blocks_again]
    # Each forward's backward reshards the blocks, so the second gathers whatever the setting.
    assert backward.of("all_gather").units == [*root_again, *blocks_again[::-1], *blocks[::-1]]
    assert outline(backward).endswith(
        "reduce_scatter blocks.1\nreduce_scatter blocks.0\nreduce_scatter root\n"
    )
    assert backward.of("reduce_scatter").units[-4:] == [*blocks[::-1], "root"]
    assert backward.of("reduce_scatter").units.count("root") == 1


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_set_modules_to_forward_prefetch",
    "test_fully_shard_comm.py::TestFullyShardPrefetch::test_set_modules_to_backward_prefetch",
)
@pytest.mark.parametrize(("forward", "backward"), [(1, 0), (2, 0), (0, 1), (0, 2)])
def test_a_prefetch_is_issued_before_the_running_block_is_freed(world, forward, backward):
    def one_pass(order, ahead, *endings):
        yield "all_gather root"
        for place, index in enumerate(order):
            due = order[place + ahead if place else 0 : place + ahead + 1]
            yield from (f"all_gather blocks.{other}" for other in due)
            yield from (f"{ending} blocks.{index}" for ending in endings)
        yield from (f"{ending} root" for ending in endings)

    model = Stack(depth=4)
    recompute(model, "utils")
    shard_blocks(model, world.mesh(), reshard_after_forward=True)
    prefetch_neighbours(model, forward, backward)
    names = {module: name or "root" for name, module in model.named_modules()}

    with (
        record_collectives() as trace,
        internals.after_each_reshard(lambda module: trace.note(f"free {names[module]}")),
    ):
        step(world, model)

    assert outline(trace).splitlines() == [
        *one_pass([0, 1, 2, 3], forward, "-- free"),
        *one_pass([3, 2, 1, 0], backward or 1, "-- free", "reduce_scatter"),
    ]
