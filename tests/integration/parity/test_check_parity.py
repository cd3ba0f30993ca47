"""`check_parity` fails when it should, says why, and raises no false alarm. These run on ranks."""

import collections
import copy
import dataclasses
import math
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

from shardcheck import ParityError, assert_gradients_match, assert_matches, check_parity
from shardcheck.oracle import shards
from shardcheck.oracle.measures import add_products
from shardcheck.oracle.pytrees import map_tensors, tensors_in
from shardcheck.oracle.tolerance import wrong_slope
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Stack, Transformer
from shardcheck_suites.support.training import BF16, as_one, by_block, by_child, train, units


def check(
    world,
    model=Stack,
    shard=None,
    loss=lambda model, x: model(x).square().mean(),
    batch=lambda rank: torch.randn(4, 5),
    **options,
):
    return check_parity(world, model, batch, loss, shard, **options)


def fails(message):
    return pytest.raises(ParityError, match=f"(?s){message}")


def after_reduction(change, policy=None):
    def shard(model, mesh):
        by_block(**({"mp_policy": policy} if policy else {}))(model, mesh)
        model.blocks[1].set_all_reduce_hook(change)

    return shard


def test_a_sum_for_a_mean_is_named_with_step_parameter_rank_element_and_tolerance(
    world, monkeypatch
):
    sums = (None, None, dist.ReduceOp.SUM, dist.ReduceOp.SUM)
    monkeypatch.setattr(_fsdp_collectives, "_get_gradient_divide_factors", lambda *_: sums)

    with fails(
        r"step 1, rank 0: the gradient of stem.weight is wrong.*worst at \[\d, \d\] of \(5, 5\).*float32 allows.*is 2 times"
    ):
        check(world)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_gradient_a_tenth_of_a_percent_off_on_one_rank_fails(world, culprit):
    with fails(f"step 1, rank {culprit}: the gradient of blocks.1.up.weight is wrong"):
        check(
            world,
            shard=after_reduction(
                lambda output: output.mul_(1.001 if world.rank == culprit else 1)
            ),
        )


def test_a_bfloat16_gradient_a_fifth_off_fails(world):
    with fails("the gradient of blocks.1.*bfloat16 allows"):
        check(world, shard=after_reduction(lambda output: output.mul_(1.2), BF16))


def test_a_gradient_that_is_not_finite_fails(world):
    with fails("the gradient of blocks.1.up.weight is not finite"):
        check(world, shard=after_reduction(lambda output: output[:1].fill_(float("nan"))))


def test_a_loss_that_is_not_finite_on_both_sides_fails(world):
    with fails("the loss is not finite, in the unsharded model too"):
        check(world, loss=lambda model, x: model(x).sum() * float("inf"))


def test_a_wrong_shard_offset_on_one_rank_fails(world, monkeypatch):
    chunk = _fsdp_param._chunk_with_empty
    monkeypatch.setattr(
        _fsdp_param, "_chunk_with_empty", lambda t, n, dim: chunk(t.roll(world.rank, 0), n, dim)
    )

    with fails("before step 1, rank 1: the freshly sharded stem.weight is wrong"):
        check(world)


def test_a_missing_gradient_fails(world):
    with fails("the optimizer's blocks.2.down.weight has no gradient"):
        check(
            world,
            shard=lambda model, mesh: by_block()(model, mesh).set_requires_gradient_sync(False),
        )


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        (lambda model, mesh: None, "nothing was sharded"),
        (
            lambda model, mesh: fully_shard(model.blocks[0], mesh=mesh),
            "blocks.2.down.weight is in no unit",
        ),
    ],
    ids=["nothing", "not_the_root"],
)
def test_what_is_not_sharded_fails(world, shard, message):
    with fails(message):
        check(world, shard=shard)


def test_the_first_module_that_diverges_is_named_with_its_step(world):
    def shard(model, mesh):
        calls = []
        by_block()(model, mesh).blocks[1].down.register_forward_hook(
            lambda module, args, output: (
                calls.append(1) or output * (1.01 if len(calls) == 2 else 1)
            )
        )

    with fails("step 2, rank 0: output 0 of blocks.1.down is wrong"):
        check(world, shard=shard)


def test_a_wrong_update_fails(world):
    def optimizer(parameters):
        return torch.optim.SGD(
            parameters, lr=0.1 * (1.01 if hasattr(parameters[0], "placements") else 1)
        )

    with fails("step 1, rank 0: the updated stem.weight is wrong"):
        check(world, optimizer=optimizer)


@pytest.mark.parametrize("side", ["in the state dict", "after loading"])
def test_a_broken_checkpoint_fails(world, side):
    def shard(model, mesh):
        by_block()(model, mesh)
        if side == "after loading":
            model.register_load_state_dict_pre_hook(
                lambda _, state, *args: state["stem.bias"].neg_()
            )
        else:
            model.register_state_dict_post_hook(
                lambda _, state, *args: state.update({"stem.bias": -state["stem.bias"]})
            )

    with fails(f"stem.bias {side}"):
        check(world, shard=shard)


class Routed(Stack):
    def __init__(self, route):
        super().__init__(depth=2)
        self.route = route

    def forward(self, x):
        x = self.stem(x)
        for index in self.route[dist.get_rank()]:
            x = self.blocks[index](x)
        return x


@pytest.mark.parametrize(
    ("route", "shard", "message"),
    [
        (
            [[0], [1]],
            as_one(),
            "only some ranks use: blocks.0.up.weight gets a gradient on rank 0 only.*unused_params",
        ),
        ([[0], [0, 1]], by_block(), "only some ranks use: the unit blocks.1 runs on rank 1 only"),
        (
            [[0, 1], [1, 0]],
            by_block(),
            "different units: where rank 0 runs blocks.0, rank 1 runs blocks.1",
        ),
    ],
    ids=["in_one_unit", "as_units", "in_another_order"],
)
def test_a_branch_that_only_some_ranks_use(world, route, shard, message):
    with fails(message):
        check(world, partial(Routed, route), shard)


def test_equal_sized_collectives_of_different_units(world):
    def shard(model, mesh):
        by_block()(model, mesh).set_modules_to_forward_prefetch([model.blocks[world.rank]])

    with fails("the all_gather of blocks.0 on rank 0 met the all_gather of blocks.1 on rank 1"):
        check(world, shard=shard)


def test_weights_tied_across_units(world):
    def build():
        model = MLP(5, 5)
        model.down.weight = model.up.weight
        return model

    with fails(r"up.weight and down.weight are one tied weight.*fully_shard\(\[a, b\]\)"):
        check(world, build, by_child())


class Peeking(MLP):
    def forward(self, x):
        return self.down(nn.functional.linear(x, self.up.weight, self.up.bias))


def test_a_parameter_used_outside_its_units_forward(world):
    with fails("up.weight is used outside the forward of its unit, up.*Hint"):
        check(world, Peeking, by_child())


class Opaque:
    def __init__(self, tensor):
        self.tensor = tensor


class Wrapping(nn.LayerNorm):
    def forward(self, x):
        return Opaque(super().forward(x))


class Unwrapping(MLP):
    def __init__(self):
        super().__init__()
        self.norm = Wrapping(5)

    def forward(self, x):
        return self.norm(super().forward(x)).tensor * x


def test_an_output_that_cannot_be_hooked_is_named_before_it_can_crash(world):
    with fails(
        "cannot hook the output of norm.*in the Opaque.*backward needs norm.*storage of size 0"
    ):
        check(world, Unwrapping, by_child())


def test_a_view_changed_in_place(world):
    with fails(
        "cannot hook the output of the root: it is a view, and the caller changes it in place"
    ):
        check(world, MLP, as_one(), lambda model, x: model(x.view(2, 2, 5)).add_(1).square().mean())


def test_torchs_anonymous_error_gets_a_name(world):
    def loss(model, x):
        output = model(x)
        output.register_hook(lambda _: None)
        hidden[-1].register_hook(lambda _: model.blocks[2].reshard() and None)
        return output.square().mean()

    def build():
        model = Stack()
        model.blocks[2].down.register_forward_pre_hook(lambda _, args: hidden.append(args[0]))
        return model

    hidden = []
    with fails(r"read after FSDP2 freed it: .*blocks.2.up.weight \(unit blocks.2\)"):
        check(world, build, by_block(), loss)


def test_a_forward_between_backward_and_the_step(world):
    def loss(model, x):
        (value := model(x).square().mean()).backward()
        with torch.no_grad():
            model(x)
        return value

    with fails(r"stem.weight is not sharded again after backward.*call reshard\(\)"):
        check(world, shard=by_block(), loss=loss)


def test_arguments_changed_by_the_cast(world):
    class Timed(MLP):
        def forward(self, x):
            return super().forward(x.double().sin().to(self.up.weight.dtype))

    with fails(
        "an input of the root is changed by the cast to bfloat16.*cast_forward_inputs=False"
    ):
        check(world, Timed, as_one(mp_policy=BF16), batch=lambda rank: torch.rand(4, 5) * 900)


def on_meta(**options):
    with torch.device("meta"):
        return MLP(6, 6, **options)


def initialise(world, model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        part = parameter.to_local().detach()
        part.copy_(torch.randn(part.shape))


@pytest.mark.parametrize("fault", ["left_on_meta", "never_filled", "repeated", "replicas_differ"])
def test_faults_of_meta_initialisation(world, fault):
    def shard(model, mesh):
        fully_shard(
            model, mesh=world.mesh(replicate=2, shard=1) if fault == "replicas_differ" else mesh
        )
        for module in model.children() if fault == "left_on_meta" else [model]:
            module.to_empty(device=world.device)
        initialise(world, model, 0 if fault == "repeated" else world.rank)

    messages = {
        "left_on_meta": "the buffer shift was left on the meta device",
        "never_filled": "shift came from the meta device and was never given a value",
        "repeated": "initialisation repeats across shards: ranks 0-1 drew the same values",
        "replicas_differ": "ranks 0-1 are replicas, but hold different values",
    }
    with fails(messages[fault]):
        check(world, partial(on_meta, buffer=True), shard, batch=lambda rank: torch.randn(4, 6))


def test_initialisation_that_differs_between_ranks(world):
    with fails(
        "initialisation differs between ranks: rank 0 and rank 1 built different values for up.weight"
    ):
        check(world, lambda: (torch.manual_seed(world.rank), MLP())[1])


def test_randomness_that_cannot_be_replayed(world):
    with fails("randomness that cannot be replayed"):
        check(
            world,
            loss=lambda model, x: model(x * random.SystemRandom().random()).square().mean(),
            shard=as_one(),
        )


def test_draws_that_differ_by_dtype_do_not_pass_for_rounding(world):
    with fails("cannot be replayed: what the model draws depends on its dtype"):
        check(world, loss=lambda model, x: (model(x) * torch.ops.aten.rand_like(x)).mean())


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: torch.empty_like(x).uniform_(0.5, 1.5),
        lambda x: torch.distributions.Normal(x, 1.0).rsample(),
        lambda x: torch.normal(x, 1.0),
        lambda x: nn.functional.gumbel_softmax(x),
        lambda x: x.sigmoid().bernoulli() + x.softmax(1).multinomial(1),
    ],
    ids=["jitter", "rsample", "normal", "gumbel", "samples"],
)
def test_noise_is_replayed_and_hides_no_small_error(world, noise):
    def loss(model, x):
        return (model(x) * noise(x)).square().mean()

    check(world, loss=loss, steps=1)
    with fails("the gradient of blocks.1.* is 1.001 times"):
        check(world, loss=loss, shard=after_reduction(lambda output: output.mul_(1.001)))


def hooked():
    model = MLP()
    model.up.weight.register_hook(lambda gradient: gradient * 2)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (partial(nn.Embedding, 7, 4, max_norm=1.0), "forward changes weight in place"),
        (partial(nn.Embedding, 7, 4, sparse=True), "weight gets a sparse gradient"),
        (hooked, "up.weight has a gradient hook"),
    ],
    ids=["changed", "sparse", "hooked"],
)
def test_what_sharding_drops_from_a_parameter(world, model, message):
    words = model is not hooked
    with fails(message):
        check(world, model, batch=lambda _: torch.arange(4) if words else torch.randn(4, 5))


class Rotary(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("turns", torch.polar(torch.ones(2), torch.rand(2)))

    def forward(self, x):
        pairs = torch.view_as_complex(super().forward(x).float().view(-1, 2, 2))
        return torch.view_as_real(pairs * self.turns).flatten(1).type_as(x)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = nn.ModuleList(kind(5, 5, 2, batch_first=True, dropout=0.2) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)[0]
        return x


class Noisy(Stack):
    def forward(self, x):
        scale = 1 + random.random()  # Outside the checkpoint, which replays only torch's draws.

        def block(x):
            return self.blocks[0](nn.functional.dropout(x + torch.randn_like(x) * scale, 0.3))

        return checkpoint(block, self.stem(x), use_reentrant=False)


class Float32Inside(MLP):
    def forward(self, x):
        return super().forward(x.float())


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)


def convolutions():
    stages = [
        nn.Conv2d(3, 5, 3),
        nn.BatchNorm2d(5),
        nn.ReLU(inplace=True),
        nn.Dropout2d(),
        nn.MaxPool2d(2),
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(20, 1))


ORDINARY = {
    "transformer_layers": (encoder, lambda: torch.randn(2, 3, 8)),
    "convolutions": (convolutions, lambda: torch.randn(4, 3, 6, 6)),
    "lstm": (partial(Recurrent, nn.LSTM), lambda: torch.randn(2, 3, 5)),
    "gru": (partial(Recurrent, nn.GRU), lambda: torch.randn(2, 3, 5)),
    "tied_embedding": (partial(Transformer, tied=True), lambda: torch.randint(11, (2, 6))),
    "in_place_on_a_view": (
        lambda: nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5), nn.ReLU(True), nn.Linear(5, 2)),
        lambda: torch.randn(2, 3, 5),
    ),
    "noise_in_a_checkpoint": (Noisy, lambda: torch.randn(4, 5)),
    "complex_buffer": (lambda: nn.Sequential(Rotary(), Rotary()), lambda: torch.randn(3, 4)),
    "float32_inside": (Float32Inside, lambda: torch.randn(4, 5)),
    "weights_read_directly": (
        lambda: nn.Sequential(Peeking(), Peeking()),
        lambda: torch.randn(4, 5),
    ),
}


@pytest.mark.world(size=3)
@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_models_raise_no_alarm(world, name):
    build, batch = ORDINARY[name]

    def loss(model, x):
        output = model(x)
        return (output - torch.arange(output.shape[-1], device=output.device)).square().mean()

    parity = check(world, build, loss=loss, batch=lambda rank: batch())

    assert len(units(parity.model)) > 1 or name == "float32_inside"


def test_the_users_model_and_random_state_are_left_as_they_were(world):
    model = convolutions()
    before = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        random.getstate(),
        nn.functional.dropout,
    )
    torch.set_float32_matmul_precision("high")

    check(world, lambda: model, batch=lambda rank: torch.randn(4, 3, 6, 6))

    torch.testing.assert_close(
        (model.state_dict(), torch.get_rng_state()), before[:2], rtol=0, atol=0
    )
    assert (random.getstate(), nn.functional.dropout) == before[2:]
    assert not units(model) and all(parameter.grad is None for parameter in model.parameters())
    assert torch.get_float32_matmul_precision() == "high"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": MLP()}, "model must be a function"),
        ({"model": dict}, "must return an nn.Module"),
        ({"loss": lambda model, x: model(x)}, "a tensor of one element, not one of shape"),
        ({"loss": lambda model, x: x.sum()}, "does not depend on any trainable parameter"),
        ({"steps": 0}, "steps must be 1 or more"),
    ],
    ids=["instance", "not_a_module", "not_a_scalar", "constant", "no_steps"],
)
def test_bad_arguments_are_explained(world, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check(world, **arguments)


def test_the_plain_assertions_can_fail(world):
    model = MLP()
    reference = copy.deepcopy(model)
    fully_shard(model, mesh=world.mesh())
    assert_matches(model.up.weight, reference.up.weight, exact=True)

    with fails("is wrong"):
        assert_matches(model.up.weight, reference.up.weight * 1.001)
    with fails("has the shape"):
        assert_matches(model.up.weight, reference.down.weight)
    with fails("the reference has no gradients"):
        assert_gradients_match(model, reference)
    reference.loss(reference.example()).backward()
    with fails("up.weight has no gradient"):
        assert_gradients_match(model, reference)


@dataclasses.dataclass(frozen=True)
class Batch:
    tokens: object
    made: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.made.append(1)


def test_tensors_are_found_and_replaced_in_containers_that_torch_does_not_know():
    class Rows(list):
        pass

    pair = collections.namedtuple("Pair", "a b")
    one = torch.ones(1)
    tree = Batch(
        collections.UserDict(x=Rows([one, "text"]), y=pair(collections.deque([one]), one.shape))
    )

    doubled = map_tensors(lambda tensor: tensor * 2, tree)

    assert [[t.item() for t in tensors_in(each)] for each in (tree, doubled)] == [[1, 1], [2, 2]]
    assert (type(doubled.tokens["x"]), doubled.tokens["y"].b, doubled.made) == (Rows, (1,), [1])


class Sharing(nn.Module):
    """Each block leaves its output in a container, from which the next one and the root read."""

    class Block(nn.Linear):
        def forward(self, x, shared):
            x = super().forward(x).tanh() + sum(shared.values())
            shared[len(shared)] = x
            return x

    def __init__(self, kind):
        super().__init__()
        self.kind, self.blocks = kind, nn.ModuleList(self.Block(5, 5) for _ in range(2))

    def forward(self, x):
        shared = self.kind()
        for block in self.blocks:
            x = block(x, shared)
        return x


@pytest.mark.parametrize(
    "policy", [BF16, MixedPrecisionPolicy(torch.float32)], ids=["bf16", "fp32"]
)
def test_layers_that_share_a_container_which_the_cast_copies(world, policy):
    with fails("the mixed-precision cast changes .* by more than rounding: it copies each list"):
        check(world, partial(Sharing, dict), by_block(mp_policy=policy))

    check(world, partial(Sharing, collections.UserDict), by_block(mp_policy=policy), steps=1)


def test_a_model_whose_meaning_depends_on_the_dtype_gets_no_tolerance_from_that(world):
    def loss(model, x):
        output = model(x)
        return output.square().mean() * output.itemsize

    with fails("own gradients move by 50% between float32 and float64, which is more than"):
        check(world, loss=loss)


def scaled_by(factor):
    def shard(model, mesh):
        for unit in units(by_block(mp_policy=BF16)(model, mesh)):
            unit.set_all_reduce_hook(lambda output: output.mul_(factor))

    return shard


@pytest.mark.parametrize("factor", [1.02, 0.98])
@pytest.mark.parametrize("seed", range(3))
def test_bfloat16_gradients_that_are_all_two_percent_off_fail(world, factor, seed):
    with fails(r"the gradients? (of|are on the whole (1.02|1.019|0.98|0.979))"):
        train(world, Transformer, scaled_by(factor), seed=seed, steps=1)


@pytest.mark.parametrize(("factor", "fails"), [(1, False), (1.02, True), (0.98, True)])
def test_a_wrong_scale_shows_on_a_device_that_rounds_otherwise_than_the_host(factor, fails):
    chance = torch.Generator().manual_seed(0)
    exact, host, device = torch.randn(3, 1000, generator=chance)
    observed, native = (exact + device / 70) * factor, exact + host / 70

    add_products(products := [0.0] * 6, exact, native, observed)
    assert bool(wrong_slope(products, 0)) == fails


@pytest.mark.parametrize("fault", ["none", "cleared", "zeroed", "removed"])
def test_a_buffer_that_sharding_destroys(world, fault):
    def build():
        model = MLP()
        del model.shift
        model.register_buffer("shift", torch.arange(5.0), persistent=False)
        return model

    def shard(model, mesh):
        state = fully_shard(model, mesh=mesh).state_dict()
        model.to_empty(device=world.device).load_state_dict(state)
        if fault != "cleared":
            values = torch.arange(5.0, device=world.device) * (fault == "none")
            model.shift = None if fault == "removed" else values

    with (
        nullcontext()
        if fault == "none"
        else fails("lost what the constructor set: the buffer shift")
    ):
        check(world, build, shard, steps=1)


def test_a_trial_forward_may_change_running_statistics(world):
    def shard(model, mesh):
        with torch.no_grad():
            model(torch.randn(4, 3, 6, 6, device=world.device))
        fully_shard(model, mesh=mesh)

    check(world, convolutions, shard, batch=lambda rank: torch.randn(4, 3, 6, 6), steps=1)


class Biased(MLP):
    def __init__(self):
        super().__init__()
        self.mask = nn.Parameter(torch.tensor([0, 1, 2, 3, -math.inf]))

    def forward(self, x):
        return (super().forward(x) + self.mask).softmax(-1)


def test_an_infinite_bias_is_ordinary_and_hides_no_wrong_update(world):
    def nudge(model):
        if isinstance(model.mask, DTensor):
            model.mask.to_local().detach().add_(0.01)

    check(world, Biased)
    with fails("the updated mask is wrong"):
        check(world, Biased, before_step=nudge)


@pytest.mark.world(size=3)
@pytest.mark.parametrize(("rows", "stride"), [(12, 2), (12, 4), (7, 2), (2, 2)])
def test_a_lone_strided_shard_is_compared_with_its_own_rows(world, rows, stride):
    whole = torch.arange(rows * 2.0).view(rows, 2)
    blocks = [block.split(-(-len(block) // 3)) for block in whole.chunk(stride)]
    ours = torch.cat([whole[:0], *(b[world.rank] for b in blocks if world.rank < len(b))])
    placements = [internals.StridedShard(0, split_factor=stride)]
    tensor = DTensor.from_local(
        ours.to(world.device), world.mesh(), placements, shape=whole.shape, stride=whole.stride()
    )

    assert_matches(tensor, whole, exact=True)
    assert shards.assemble(world.exchange(shards.local_shard(tensor)), whole.shape).equal(whole)
    whole[-1, 1] += 1
    holds_it = ours.eq(rows * 2 - 1).any()
    with fails(rf"worst at \[{rows - 1}, 1\]") if holds_it else nullcontext():
        assert_matches(tensor, whole)


@pytest.mark.world(size=3)
def test_a_rank_outside_the_mesh_holds_nothing(world):
    whole = torch.arange(4.0)
    tensor = distribute_tensor(whole, DeviceMesh(world.device.type, [0, 1]), [Shard(0)])

    assert_matches(tensor, whole)
    with fails("is wrong") if world.rank < 2 else nullcontext():
        assert_matches(tensor, whole + 1)
