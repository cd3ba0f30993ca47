from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleInputOutput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from shardcheck import assert_matches, check_parity
from shardcheck_suites.support.layouts import Layout, check_layouts
from shardcheck_suites.support.models import MLP, Stack
from shardcheck_suites.support.releases import known_bug

pytestmark = pytest.mark.world(needs="coalesced_gather")
WHOLE = Replicate()


def check(world, model, plan, batch, part=lambda x: x, **options):
    """`part` cuts this rank's share out of the batch."""
    __tracebackhide__ = True

    def loss(model, x):
        output = model(x)
        return (output.full_tensor() if isinstance(output, DTensor) else output).sin().mean()

    return check_parity(
        world,
        model,
        lambda index: batch(),
        loss,
        lambda model, mesh: parallelize_module(model, mesh, plan),
        data_parallel=(),
        run=lambda model, x: loss(model, part(x)).backward(),
        **{"steps": 2, "optimizer": partial(torch.optim.SGD, lr=0.1)} | options,
    )


def ops(result):
    return [call.op for call in result.traces[-1]]


def placements(model):
    return {name: parameter.placements[0] for name, parameter in model.named_parameters()}


@pytest.mark.smoke
@pytest.mark.world(size=[2, 3])
def test_columns_and_then_rows_need_one_sum(world):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    result = check(world, partial(MLP, hidden=6), plan, partial(torch.randn, 4, 5))
    assert ops(result) == ["all_reduce"]
    assert [*placements(result.model).values()] == [Shard(0), Shard(0), Shard(1), WHOLE]


@pytest.mark.world(size=3)
@pytest.mark.parametrize("hidden", [7, 4], ids=["uneven", "empty"])
@pytest.mark.parametrize("bias", [True, False], ids=["bias", "no_bias"])
def test_a_width_that_does_not_divide_stays_a_dtensor(world, hidden, bias):
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    check(world, partial(MLP, hidden=hidden, bias=bias), plan, partial(torch.randn, 2, 4, 5))


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("given", [WHOLE, Shard(0), Shard(1), Shard(-1)], ids=str)
@pytest.mark.parametrize("wanted", [WHOLE, Shard(1), Shard(2)], ids=str)
def test_a_linear_layer_takes_and_returns_any_layout(world, style, given, wanted):
    def part(x):
        return x if given == WHOLE else x.chunk(2, given.dim)[world.rank].contiguous()

    plan = style(input_layouts=given, output_layouts=wanted, use_local_output=False)
    model = check(
        world, partial(nn.Linear, 4, 6), plan, partial(torch.randn, 2, 4, 4), part, steps=1
    ).model
    assert model(part(torch.ones(2, 4, 4, device=world.device))).placements == (wanted,)


@pytest.mark.world(size=3)
@pytest.mark.parametrize(("style", "dim"), [(ColwiseParallel, 1), (RowwiseParallel, 0)])
@pytest.mark.parametrize("wanted", [WHOLE, Shard(1)], ids=str)
def test_an_embedding_is_split_by_width_or_by_word(world, style, dim, wanted):
    plan = style(input_layouts=WHOLE, output_layouts=wanted, use_local_output=False)
    result = check(world, partial(nn.Embedding, 8, 5), plan, partial(torch.randint, 8, (4, 6)))
    assert placements(result.model) == {"weight": Shard(dim)}


@known_bug("empty-vocabulary-shard", RuntimeError)
@pytest.mark.world(size=3)
def test_an_embedding_of_which_one_rank_has_no_word(world):
    plan = RowwiseParallel(input_layouts=WHOLE)
    check(world, partial(nn.Embedding, 4, 5), plan, partial(torch.randint, 4, (4, 6)))


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_norm_runs_on_a_share_of_the_sequence(world, norm, dim):
    def model():
        return nn.Sequential(norm(4, eps=1e-5), nn.Linear(4, 6))

    def part(x):
        return x.chunk(2, dim)[world.rank].contiguous()

    plan = {
        "0": SequenceParallel(sequence_dim=dim, use_local_output=dim == 0),
        "1": ColwiseParallel(input_layouts=Shard(dim), output_layouts=WHOLE),
    }
    result = check(world, model, plan, partial(torch.randn, 2, 4, 4), part)
    output = result.model[0](part(torch.ones(2, 4, 4, device=world.device)))
    assert getattr(output, "placements", None) == [None, (Shard(1),)][dim]


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize(
    "length", [4, pytest.param(5, marks=known_bug("padded-gradient-view", RuntimeError))]
)
def test_a_dtensor_is_split_by_sequence_before_a_norm_and_dropout(world, length):
    def model():
        return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Dropout(0.3))

    plan = {
        "0": ColwiseParallel(use_local_output=False),
        "1": SequenceParallel(),
        "2": SequenceParallel(),
    }
    check(world, model, plan, partial(torch.randn, 2, length, 4))


@pytest.mark.parametrize(
    "style",
    [
        pytest.param(ColwiseParallel, id="columns"),
        pytest.param(RowwiseParallel, id="rows"),
        pytest.param(SequenceParallel, id="sequence", marks=known_bug("sequence-parallel-thaws")),
    ],
)
def test_a_frozen_parameter_stays_frozen(world, style):
    layer = nn.LayerNorm(4) if style is SequenceParallel else nn.Linear(4, 4)
    parallelize_module(layer.to(world.device).requires_grad_(False), world.mesh(), style())
    assert [parameter.requires_grad for parameter in layer.parameters()] == [False, False]


class Echo(nn.Module):
    def forward(self, *args, **kwargs):
        return (*args, *kwargs.values())


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("is_local", [False, True])
def test_inputs_are_prepared_by_position_and_by_name(world, is_local):
    whole = torch.randn(4, 6)
    rows, columns = (
        whole.chunk(2, dim)[world.rank].contiguous().to(world.device) for dim in (0, 1)
    )
    style = PrepareModuleInput(
        input_layouts=(Shard(0), None),
        desired_input_layouts=(Shard(1), None),
        input_kwarg_layouts={"key": Shard(1)},
        desired_input_kwarg_layouts={"key": WHOLE},
        use_local_output=is_local,
    )
    module = parallelize_module(Echo(), world.mesh(), style)

    first, second, key, other = module(rows, rows, key=columns, other=3)

    assert (second is rows, other, isinstance(first, DTensor)) == (True, 3, not is_local)
    assert_matches(first if is_local else first.to_local(), columns, exact=True)
    assert_matches(key if is_local else key.to_local(), whole, exact=True)
    with pytest.raises(ValueError, match="same length"):
        module(rows)


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("is_local", [False, True])
def test_outputs_are_prepared_by_position(world, is_local):
    whole = torch.randn(4, 6)
    rows = whole.chunk(2)[world.rank].to(world.device)
    style = PrepareModuleOutput(
        output_layouts=(None, Shard(0)),
        desired_output_layouts=(None, WHOLE),
        use_local_output=is_local,
    )
    module = parallelize_module(Echo(), world.mesh(), style)

    first, second = module(rows, rows)

    assert (first is rows, isinstance(second, DTensor)) == (True, not is_local)
    assert_matches(second if is_local else second.to_local(), whole, exact=True)
    with pytest.raises(ValueError, match="same length"):
        module(rows)


@pytest.mark.world(min_size=2)
def test_a_module_can_work_on_a_share_between_two_preparations(world):
    def model():
        return nn.Sequential(nn.Linear(4, 6), nn.Softmax(-1), nn.Linear(6, 2))

    around = PrepareModuleInputOutput(
        input_layouts=WHOLE,
        desired_input_layouts=Shard(0),
        use_local_input=True,
        output_layouts=Shard(0),
        desired_output_layouts=WHOLE,
    )
    assert ops(check(world, model, {"1": around}, partial(torch.randn, 4, 4))) == ["all_gather"] * 2


def test_a_plan_names_modules_by_path_and_pattern(world):
    model = Stack(width=4, hidden=6).to(world.device)
    plan = {"blocks.[02].up": ColwiseParallel(), "blocks.*.d*": RowwiseParallel()}
    assert parallelize_module(model, world.mesh(), plan) is model
    split = {n.rpartition(".")[0] for n, p in model.named_parameters() if isinstance(p, DTensor)}
    assert split == {"blocks.0.up", "blocks.2.up", *(f"blocks.{n}.down" for n in range(3))}


@pytest.mark.world(min_size=2)
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("source", [0, 1, None])
def test_weights_come_from_the_source_rank(world, style, source):
    layers = [nn.Linear(4, 6) for _ in range(2)]
    expected = layers[world.rank if source is None else source].weight.detach().clone()
    layer = parallelize_module(
        layers[world.rank].to(world.device), world.mesh(), style(), src_data_rank=source
    )
    assert_matches(layer.weight, expected, exact=True)


def test_misuse_is_refused(world):
    layer = nn.Conv1d(2, 2, 1).to(world.device)
    for style in (ColwiseParallel(), RowwiseParallel()):
        with pytest.raises(NotImplementedError, match="only support"):
            parallelize_module(layer, world.mesh(), style)
    with pytest.raises(ValueError):
        parallelize_module(
            nn.Linear(2, 2, device=world.device), world.mesh(a=1, b=2), ColwiseParallel()
        )
    with pytest.raises(TypeError, match="Expect Union"):
        parallelize_module(layer, world.mesh(), [ColwiseParallel()])


@pytest.mark.parametrize("splits_sequence", [False, True])
@pytest.mark.world(min_size=2, needs="bf16")
def test_a_decoder_in_half_precision_with_recomputation(world, splits_sequence):
    layout = Layout(tp=2, splits_sequence=splits_sequence, bf16=True)
    check_layouts(world, layout, has_experts=False, recomputes=True)
