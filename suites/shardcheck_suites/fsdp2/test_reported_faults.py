"""Faults that FSDP2's users have reported. Each test asserts the right result for its whole kind:
as a strict xfail where this torch gets it wrong, and beside it, the fix."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

from shardcheck import ParityError, assert_gradients_match, assert_matches
from shardcheck_suites.support.models import MLP, Model, Stack, Transformer
from shardcheck_suites.support.releases import feature, known_bug
from shardcheck_suites.support.training import (
    BF16,
    ShardSGD,
    as_one,
    assert_parameters_match,
    batches,
    by_block,
    by_child,
    mesh_of,
    shard_blocks,
    train,
    units,
    with_reference,
)

pytestmark = pytest.mark.world(size=3)
bf16 = pytest.mark.world(needs="bf16")
reduces_unused = feature("set_reduce_scatter_unused_params")


def buggy(value, name, *marks, raises=AssertionError):
    return pytest.param(value, marks=[known_bug(name, raises), *marks])


class Branches(Model):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(5, 6), nn.Linear(5, 6)

    def forward(self, x):
        return (self.right if torch.distributed.get_rank() else self.left)(x)


@pytest.mark.parametrize(
    "how",
    [
        buggy("one_unit", "rank-branches"),
        buggy("two_units", "rank-branches"),
        pytest.param("reduce_unused", marks=reduces_unused),
    ],
)
def test_a_rank_that_skips_a_layer_adds_zero_to_its_gradient(world, how):
    """pytorch/pytorch#158719. Not through `check_parity`, which refuses before FSDP2 runs."""
    model = Branches()
    reference, data = copy.deepcopy(model).double(), batches(world, model)
    for rank, batch in enumerate(data):
        output = (reference.right if rank else reference.left)(batch.double())
        ((output - 1).square().mean() / world.size).backward()
    (by_child() if how == "two_units" else as_one())(model, world.mesh())
    if how == "reduce_unused":
        model.set_reduce_scatter_unused_params(True)

    model.loss(data[world.rank].to(world.device)).backward()

    assert_gradients_match(model, reference)


class Viewing(MLP):
    """`up` returns a view, because its argument has three dimensions."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def forward(self, x):
        return self.down(self.change(self.up(x.view(2, 2, 5) * self.down.bias)).tanh())


CHANGES = {
    "add_": lambda x: x.add_(1),
    "relu_": lambda x: x.relu_(),
    "add": lambda x: x + 1,
    "clone": lambda x: x.clone().add_(1),
}


@pytest.mark.parametrize(
    "change", [buggy("add_", "view-changed"), buggy("relu_", "view-changed"), "add", "clone"]
)
@pytest.mark.parametrize("unit", ["inner", "root"])
def test_a_view_that_the_caller_changes_in_place(world, unit, change):
    """pytorch/pytorch#181832."""

    def shard(model, mesh):
        for module in (model.up, model) if unit == "inner" else (model,):
            fully_shard(module, mesh=mesh)

    inside, outside = (CHANGES[change], CHANGES["add"])[:: 1 if unit == "inner" else -1]
    train(
        world,
        partial(Viewing, inside),
        shard,
        lambda model, x: outside(model(x)).square().mean(),
        steps=2,
    )


class Keeping(MLP):
    def __init__(self, late, returns):
        super().__init__()
        self.late, self.returns = late, returns

    def forward(self, x):
        hidden = self.up(x * self.down.bias).tanh()
        output = self.down(hidden)
        self.kept = self.up(output) if self.late else hidden
        return (output, self.kept) if self.returns else (output,)


@pytest.mark.parametrize("way", [buggy("kept", "kept-tensor"), "returned"])
@pytest.mark.parametrize(("unit", "late"), [("inner", False), ("inner", True), ("root", False)])
def test_a_loss_on_a_tensor_that_the_module_keeps(world, unit, late, way):
    """pytorch/pytorch#173709."""

    class Outer(Model):
        def __init__(self):
            super().__init__()
            self.inner = Keeping(late, way == "returned")

        def forward(self, x):
            return self.inner(x)

    def loss(model, batch):
        output = model(batch)[0]
        return model.inner.kept.square().mean() + (output.mean() if late else 0)

    train(world, Outer, by_child() if unit == "inner" else as_one(), loss, steps=2)


@pytest.mark.parametrize("update", ["optimizer", "moving_average"])
@pytest.mark.parametrize("fix", [buggy("none", "stale-root"), "reshard", "reshard_after_forward"])
def test_an_update_after_a_forward_without_backward_reaches_the_next_forward(world, update, fix):
    """pytorch/pytorch#144289."""
    model, batch, reference = with_reference(world, MLP())
    fully_shard(
        model,
        mesh=world.mesh(),
        **({"reshard_after_forward": True} if fix == "reshard_after_forward" else {}),
    )
    shards = list(model.parameters())
    model.loss(batch).backward()
    with torch.no_grad():
        model(batch)
    if fix == "reshard":
        model.reshard()

    for parameters in (shards, list(reference.parameters())):
        if update == "optimizer":
            ShardSGD(parameters).step()
        else:
            with torch.no_grad():
                torch._foreach_mul_(parameters, 0.5)

    assert_matches(model(batch), reference(batch.cpu().double()))


@pytest.mark.parametrize(
    "layout", [pytest.param("fsdp", marks=pytest.mark.world(size=1)), "replicated"]
)
@pytest.mark.parametrize(
    "op",
    [
        pytest.param("default", marks=pytest.mark.world(needs="reduce_avg")),
        buggy("sum", "divided-twice"),
    ],
)
def test_a_divide_factor_with_one_shard(world, layout, op):
    """pytorch/pytorch#167178."""

    def shard(model, _):
        fully_shard(model, mesh=mesh_of(world, layout)).set_gradient_divide_factor(10)
        model.set_force_sum_reduction_for_comms(op == "sum")

    train(world, MLP, shard, divide_by=10, steps=1)


@pytest.mark.parametrize(
    ("order", "rows", "reading"),
    [
        (2, 6, "item"),
        (2, 4, "item"),
        (float("inf"), 6, "full_tensor"),
        pytest.param(float("inf"), 6, "item", marks=known_bug("local-infinity-norm")),
        pytest.param(float("inf"), 4, "full_tensor", marks=known_bug("empty-infinity-norm", None)),
    ],
)
def test_clipping_returns_the_global_norm(world, order, rows, reading):
    """pytorch/pytorch#170862. Four rows leave the last of three ranks with none."""
    model, batch, reference = with_reference(world, MLP(6, rows))
    fully_shard(model, mesh=world.mesh()).loss(batch).backward()

    norm = clip_grad_norm_(model.parameters(), 0.01, order)

    value = torch.tensor(norm.item()) if reading == "item" else norm.full_tensor()
    assert_matches(value, clip_grad_norm_(reference.parameters(), 0.01, order), "the norm")
    assert_gradients_match(model, reference)


@pytest.mark.parametrize("when", [buggy("never_stepped", "optimizer-read-steps"), "stepped"])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam], ids=["adamw", "adam"])
def test_reading_the_optimizers_state_changes_nothing(world, kind, when):
    """pytorch/pytorch#164929."""
    model, batch, reference = with_reference(world, MLP())
    fully_shard(model, mesh=world.mesh())
    optimizer, host_optimizer = (
        kind(each.parameters(), lr=0.01, eps=0.01) for each in (model, reference)
    )
    if when == "never_stepped":
        get_optimizer_state_dict(model, optimizer)
    model.loss(batch).backward()

    for _ in range(2):
        optimizer.step()
        host_optimizer.step()
        get_optimizer_state_dict(model, optimizer)

    assert_parameters_match(model, reference)


def materialised(world, build):
    with torch.device("meta"):
        layer = build()
    fully_shard(layer, mesh=world.mesh()).to_empty(device=world.device).reset_parameters()
    return torch.cat(world.exchange(layer.weight.to_local()))


@pytest.mark.parametrize(
    "layer", [partial(nn.Linear, 4, 6), partial(nn.Embedding, 6, 4)], ids=["linear", "embedding"]
)
@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_shards_initialised_from_one_seed_differ(world, layer, request):
    """pytorch/torchtitan#3106. DTensor offsets the generators of accelerators only."""
    if not world.backend.has("device_memory"):
        request.applymarker(known_bug("repeated-shards"))

    assert len(materialised(world, layer).unique(dim=0)) == 6


@known_bug("padding-row")
@pytest.mark.parametrize("row", [3, 6])
@pytest.mark.filterwarnings("ignore:DTensor random operators")
def test_resetting_an_embedding_zeroes_its_padding_row(world, row):
    """NVIDIA-NeMo/Automodel#3808."""
    weight = materialised(world, partial(nn.Embedding, 7, 4, padding_idx=row))

    assert (weight == 0).all(dim=1).tolist() == [index == row for index in range(7)]


class Rotary(MLP):
    def example(self):
        return torch.tensor([1001.0, 1003.0, 1005.0, 1007.0])

    def forward(self, positions):
        wide = torch.promote_types(self.up.weight.dtype, torch.float32)
        angles = positions.to(wide).cos().unsqueeze(1).expand(-1, 5)
        return super().forward(angles.to(self.up.weight.dtype))


@bf16
@pytest.mark.parametrize("fix", ["none", "no_cast", "integers"])
def test_positions_that_the_cast_would_round(world, fix):
    """pytorch/torchtitan#2881. The cast works as designed, so this is a pitfall and not a bug."""
    shard = as_one(
        mp_policy=MixedPrecisionPolicy(torch.bfloat16, cast_forward_inputs=fix != "no_cast")
    )
    check = partial(
        train,
        world,
        Rotary,
        shard,
        lambda model, x: model.loss(x.long() if fix == "integers" else x),
    )

    if fix == "none":
        with pytest.raises(ParityError, match="changed by the cast to bfloat16: 1001 becomes 1000"):
            check()
    else:
        check()


@pytest.mark.parametrize("fix", [buggy("none", "gradient-penalty"), "stay_gathered"])
@pytest.mark.parametrize(
    "shard", [by_block(), by_block(reshard_after_forward=False)], ids=["reshard", "keep"]
)
def test_a_gradient_penalty(world, shard, fix):
    """pytorch/pytorch#172543."""

    def loss(model, batch):
        model.set_reshard_after_backward(fix == "none")
        [slope] = torch.autograd.grad(model(batch.requires_grad_()).sum(), batch, create_graph=True)
        (penalty := slope.square().mean() + model.loss(batch)).backward()
        for unit in units(model):
            unit.reshard()
        return penalty

    # A device's autograd thread numbers its nodes apart, which reorders the second backward.
    with torch.autograd.set_multithreading_enabled(False):
        train(world, partial(Stack, depth=1), shard, loss, steps=2)


class SecondLoss(Model):
    class Extra(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(5, 5)

        def forward(self, x, head):
            self.kept = head(self.layer(x))
            return x

    def __init__(self):
        super().__init__()
        self.stem, self.norm, self.extra, self.head = (
            nn.Linear(5, 5),
            nn.LayerNorm(5),
            self.Extra(),
            nn.Linear(5, 3),
        )

    def forward(self, x):
        return self.head(self.extra(self.norm(self.stem(x)), self.head))


@pytest.mark.parametrize(
    "way", [buggy("one_list", "member-called-by-member"), "three_units", "no_second_term"]
)
def test_a_list_member_that_another_member_calls(world, way):
    """pytorch/pytorch#183702."""

    def shard(model, mesh):
        members = [model.norm, model.extra, model.head]
        for unit in (*(members[:1] + members[2:] if way == "three_units" else [members]), model):
            fully_shard(unit, mesh=mesh)

    def loss(model, batch):
        return model.loss(batch) + (
            0 if way == "no_second_term" else model.extra.kept.square().mean()
        )

    train(world, SecondLoss, shard, loss, steps=2)


POLICIES = {
    "none": MixedPrecisionPolicy(),
    "bfloat16": MixedPrecisionPolicy(torch.bfloat16),
    "wide": BF16,
}


@pytest.mark.covers(
    "test_fully_shard_mixed_precision.py::TestFullyShardMixedPrecisionTraining::test_reduce_dtype_after_frozen_first_forward"
)
@bf16
@pytest.mark.parametrize(
    "policy",
    [
        "none",
        buggy("bfloat16", "thawed-dtype", raises=RuntimeError),
        buggy("wide", "thawed-dtype", raises=RuntimeError),
    ],
)
def test_training_after_a_first_forward_with_everything_frozen(world, policy):
    """pytorch/pytorch#186998."""

    def shard(model, mesh):
        fully_shard(model.requires_grad_(False), mesh=mesh, mp_policy=POLICIES[policy])
        model(model.example().to(world.device))
        model.reshard()
        model.requires_grad_()

    trace = train(world, MLP, shard, steps=2).traces[-1]

    assert [call.dtype for call in trace.of("reduce_scatter")] == [
        "bfloat16" if policy == "bfloat16" else "float32"
    ]


class Sometimes(MLP):
    def __init__(self):
        super().__init__()
        self.extra = nn.Linear(5, 5)

    def forward(self, x, uses_extra):
        return super().forward(self.extra(x) if uses_extra else x)


@bf16
@pytest.mark.parametrize("policy", ["none", "bfloat16", buggy("wide", "mixed-gradient-dtypes")])
@pytest.mark.parametrize("use", ["second_microbatch", pytest.param("never", marks=reduces_unused)])
def test_a_layer_that_the_first_microbatch_skips(world, use, policy):
    """pytorch/pytorch#196996."""

    def loss(model, batch):
        if use == "never":
            model.set_reduce_scatter_unused_params(True)
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            (part := model(batch, is_last and use != "never").square().mean()).backward()
        return part

    train(world, Sometimes, as_one(mp_policy=POLICIES[policy]), loss, steps=2)


@pytest.mark.parametrize(
    ("layout", "first"),
    [
        ("fsdp", "training"),
        ("replicated", "training"),
        pytest.param("fsdp", "inference", marks=known_bug("inference-first", RuntimeError)),
        pytest.param(
            "replicated", "inference", marks=known_bug("inference-one-shard", RuntimeError)
        ),
    ],
)
def test_inference_mode_and_training_take_turns(world, layout, first):
    """pytorch/pytorch#197327."""
    model, batch, reference = with_reference(world, Stack(depth=1))
    shard_blocks(model, mesh_of(world, layout), reshard_after_forward=True)
    if first == "training":
        model.loss(batch).backward()
        model.zero_grad()

    with torch.inference_mode():
        assert_matches(model(batch), reference(batch.cpu().double()))
    model.loss(batch).backward()

    assert_gradients_match(model, reference)


@pytest.mark.parametrize("way", ["embedding_alone", "one_list"])
def test_a_head_tied_to_an_embedding(world, way):
    """huggingface/accelerate#4171. The refusal is on purpose."""

    def shard(model, mesh):
        fully_shard(
            model.embed if way == "embedding_alone" else [model.embed, model.head], mesh=mesh
        )
        fully_shard(model, mesh=mesh)

    check = partial(train, world, partial(Transformer, depth=0, tied=True), shard, steps=2)
    if way == "one_list":
        check()
    else:
        with pytest.raises(
            ParityError, match=r"embed\.weight and head\.weight are one tied weight"
        ):
            check()


@bf16
@pytest.mark.parametrize("frozen", [False, True], ids=["trainable", "frozen"])
def test_two_dtypes_in_one_unit(world, frozen):
    """huggingface/accelerate#3985. The refusal is on purpose."""

    class Mixed(MLP):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(5).bfloat16(), requires_grad=not frozen)

        def forward(self, x):
            return super().forward(x * self.scale)

    if frozen:
        train(world, Mixed, as_one(), steps=2)
    else:
        with pytest.raises(ParityError, match=r"different dtypes: .*scale is bfloat16"):
            train(world, Mixed, as_one())


@pytest.mark.parametrize(
    "layout", [torch.contiguous_format, torch.channels_last], ids=["contiguous", "channels_last"]
)
def test_a_convolution_in_either_memory_format(world, layout):
    """pytorch/torchtitan#1180. The refusal is on purpose."""

    class Image(Model):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(5, 4, 2).to(memory_format=layout)

        def forward(self, x):
            return self.layer(x.T.reshape(1, 5, 2, 2))

    if layout == torch.contiguous_format:
        train(world, Image, as_one(), steps=2)
    else:
        with pytest.raises(ParityError, match=r"layer\.weight is not contiguous"):
            train(world, Image, as_one())


@pytest.mark.world(size=4)
@pytest.mark.parametrize("replicas", [0, 1, 2], ids=["4", "1x4", "2x2"])
def test_one_divide_factor_means_the_same_on_every_mesh(world, replicas):
    """pytorch/pytorch#155903."""

    def shard(model, mesh):
        fully_shard(model, mesh=world.mesh(replicate=replicas, shard=-1) if replicas else mesh)
        model.set_gradient_divide_factor(10)
        model.set_force_sum_reduction_for_comms(True)

    train(world, MLP, shard, divide_by=10, steps=1)


@pytest.mark.parametrize("order", ["shard_first", "to_empty_first"])
def test_weights_tied_on_the_meta_device(world, order):
    """verl-project/verl#7834."""
    build = partial(Transformer, depth=0, tied=True)
    state = build().state_dict()

    def on_meta():
        with torch.device("meta"):
            return build()

    def shard(model, mesh):
        if order == "to_empty_first":
            model.to_empty(device=world.device)
        fully_shard(model, mesh=mesh).to_empty(device=world.device)
        set_model_state_dict(model, dict(state), options=StateDictOptions(full_state_dict=True))

    if order == "shard_first":
        model = train(world, on_meta, shard, steps=2).model
        assert model.head.weight is model.embed.weight
    else:
        with pytest.raises(ParityError, match="are one tied weight"):
            train(world, on_meta, shard)


@bf16
@pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])
def test_a_checkpoint_around_a_unit_that_casts(world, reentrant):
    """pytorch/pytorch#159359."""

    class Recomputing(Stack):
        def forward(self, x):
            return checkpoint(self.blocks[0], self.stem(x), use_reentrant=reentrant)

    def shard(model, mesh):
        fully_shard(model.blocks[0], mesh=mesh, mp_policy=BF16)
        fully_shard(model, mesh=mesh)

    train(world, partial(Recomputing, depth=1), shard, steps=2)


@pytest.mark.parametrize("ignored", [0, 1])
def test_a_unit_whose_output_the_loss_ignores(world, ignored):
    """pytorch/pytorch#137348."""

    class Ignoring(Stack):
        def forward(self, x):
            x = self.stem(x)
            for index, block in enumerate(self.blocks):
                output = block(x)
                x = x if index == ignored else x + output
            return x

    train(world, Ignoring, by_block())


@pytest.mark.parametrize("policy", ["none", pytest.param("wide", marks=bf16)])
def test_a_root_and_a_child_that_take_no_argument(world, policy):
    """pytorch/pytorch#183943. The code at fault runs only where the device is not the host."""

    class Constant(Model):
        def __init__(self, child=None):
            super().__init__()
            self.weight, self.child = nn.Parameter(torch.randn(4, 5)), child

        def forward(self):
            return self.weight.tanh() * (self.child() if self.child else 1)

    train(
        world,
        lambda: Constant(Constant()),
        by_child(mp_policy=POLICIES[policy]),
        lambda m, x: (m() * x).mean(),
        steps=2,
    )
