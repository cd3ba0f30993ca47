"""Programs that train wrongly, or show nothing, and that `check_parity` must not pass."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import shardcheck
from programs import FAULTY, check, check_split, ddp, fails, megatron, mlp, mse, summed
from shardcheck import NotChecked

JOINED = pytest.mark.parametrize("global_batch", [False, True], ids=["apart", "joined"])
WRAPPED = pytest.mark.parametrize("shard", [None, ddp()], ids=["fsdp2", "ddp"])


def not_checked(message):
    return pytest.raises(NotChecked, match=f"(?s)^not checked: .*{message}")


class Recomputed(nn.Sequential):
    def __init__(self, *layers, **options):
        super().__init__(*layers)
        self.options = options

    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), **self.options)


@FAULTY
@JOINED
@WRAPPED
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_with_new_masks(world, faulty, global_batch, shard, reentrant):
    def model():
        return Recomputed(*mlp(0.5), use_reentrant=reentrant, preserve_rng_state=not faulty)

    with fails("not the same when backward recomputes it.*preserve_rng_state", faulty):
        check(world, shard, model, global_batch=global_batch)


@FAULTY
def test_recomputation_that_reads_a_counter(world, faulty):
    class Annealed(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += faulty
            return x.tanh() / (1 + self.calls)

    def model():
        return Recomputed(nn.Linear(4, 4), Annealed(), nn.Linear(4, 4), use_reentrant=False)

    with fails("output 0 of 1 is not the same when backward recomputes it", faulty):
        check(world, ddp(), model)


@FAULTY
@JOINED
def test_peers_that_are_seeded_apart_in_shard(world, faulty, global_batch):
    def shard(model, mesh):
        megatron(model, mesh)
        torch.manual_seed(world.rank if faulty else 7)

    with fails("replicated along the mesh dimension 'tp'.*different masks", faulty):
        check_split(world, shard, model=partial(mlp, 0.5), global_batch=global_batch)


@JOINED
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.eval(), "rank 1: the module '1.3' is in eval mode.*call train"),
        (lambda layer: setattr(layer, "p", 0.1), "rank 1: the dropout rate of 1.3 is 0.1.* 0.5"),
        (lambda layer: setattr(layer, "p", 0.0), "rank 1: the dropout rate of 1.3 is 0,"),
    ],
    ids=["eval", "rate", "no-rate"],
)
def test_a_dropout_that_is_not_the_references(world, global_batch, change, message):
    def shard(model, mesh):
        if world.rank == 1:
            change(model[1][3])
        return ddp()(model, mesh)

    with fails(message):
        check(world, shard, partial(mlp, 0.5), global_batch=global_batch)


@FAULTY
@JOINED
@pytest.mark.parametrize("kind", ["attention", "lstm"])
def test_dropout_inside_a_fused_kernel_is_compared(world, faulty, global_batch, kind):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True)
            if kind == "attention":
                self.layer = nn.MultiheadAttention(4, 2, 0.5, batch_first=True)

        def forward(self, x):
            return (self.layer(x) if kind == "lstm" else self.layer(x, x, x, need_weights=False))[0]

    def shard(model, mesh):
        model.layer.dropout = 0.25 if faulty else 0.5
        return ddp()(model, mesh)

    with fails("the dropout rate of layer is 0.25", faulty):
        check(world, shard, Model, lambda _: [*torch.randn(2, 2, 3, 4)], global_batch=global_batch)


@FAULTY
def test_a_buffer_that_follows_one_ranks_data(world, faulty):
    class Centre(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("centre", torch.zeros(4))

        def forward(self, x):
            mean = x.mean(0)
            self.centre.lerp_(mean if faulty else summed(mean) / dist.get_world_size(), 0.1)
            return super().forward(x)

    with fails("the buffer centre is wrong.*replicas disagree", faulty):
        check(world, None, Centre, global_batch=True)


@FAULTY
@JOINED
def test_a_loss_that_is_wrong_while_its_gradients_are_right(world, faulty, global_batch):
    def run(model, batch):
        loss = mse(model, batch)
        loss.backward()
        return loss.detach() + faulty

    with fails("the loss is wrong.*what `run` returns", faulty):
        check(world, ddp(), run=run, global_batch=global_batch)


@JOINED
@WRAPPED
def test_gradients_that_are_all_zero_show_nothing(world, global_batch, shard):
    with not_checked("every gradient is zero"):
        check(world, shard, loss=lambda *given: mse(*given) * 0, global_batch=global_batch)


@JOINED
def test_a_model_that_is_never_updated_shows_nothing(world, global_batch):
    with not_checked("nothing was trained"):
        check(world, optimizer=partial(torch.optim.SGD, lr=0), global_batch=global_batch)


@JOINED
def test_a_model_that_is_its_own_reference_shows_nothing(world, global_batch):
    with fails("nothing was sharded"):
        check_split(world, lambda model, mesh: None, global_batch=global_batch)


def test_an_error_in_float64_does_not_demote_the_reference(world):
    def loss(model, batch):
        if batch[0].dtype == torch.float64:
            raise RuntimeError("out of memory")
        return mse(model, batch)

    with not_checked("not in float64: out of memory"):
        check(world, loss=loss)


def test_a_block_that_the_default_leaves_to_the_root_is_named(world):
    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + self[1][2].bias

    parity = check(world, model=lambda: Model(*mlp()))

    [left] = parity.not_compared
    assert left.startswith("1 as units") and "used outside its unit" in left
    assert check(world).not_compared == []


@pytest.mark.world(needs="reduce_avg")  # Without it, the reduction is changed too.
def test_a_pass_says_what_it_compared_and_changed(world):
    parity = check(world, model=partial(mlp, 0.5))

    assert {"activation", "loss", "gradient", "update"} <= set(parity.compared)
    assert parity.changed == ["dropout had the same masks in both runs"]


@FAULTY
def test_a_partial_gradient_that_is_taken_as_whole(world, faulty):
    class Scaled(nn.Linear):
        def forward(self, x):
            if not hasattr(self.weight, "placements"):
                return super().forward(x).square().sum()
            placements = None if faulty else [Partial()]
            weight = self.weight.to_local(grad_placements=placements)
            return (x.chunk(world.size)[world.rank] @ weight.T).square().sum()

    def shard(model, mesh):
        model.weight = nn.Parameter(distribute_tensor(model.weight, mesh, [Replicate()]))

    options = {"model": lambda: Scaled(4, 4, False), "loss": lambda model, batch: model(batch[0])}
    with fails(r"to_local\(\) at .*test_no_false_passes.py.* is partial.*grad_placements", faulty):
        check_split(world, shard, **options)


ODD = {
    "a scalar": lambda: torch.ones(()),
    "not contiguous": lambda: torch.ones(3, 2).T,
    "empty": lambda: torch.ones(0, 2),
    "bfloat16": lambda: torch.ones(2, dtype=torch.bfloat16),
    r"float32 of shape \(2, 3\)": lambda: torch.ones(2, 3),  # It cannot be split by columns.
}


@pytest.mark.parametrize("oddity", ODD)
def test_an_error_inside_fsdp2_names_its_parameter(world, oddity):
    def model():
        (layers := mlp())[1][2].odd = nn.Parameter(ODD[oddity]())
        return layers

    def shard(model, mesh):
        def place(parameter):
            return Shard(1) if parameter.shape == (2, 3) and "shape" in oddity else None

        for module in (*model, model):
            fully_shard(module, mesh=mesh, shard_placement_fn=place)

    def loss(model, batch):
        hook = model[1][2].register_forward_hook(lambda m, _, y: y + m.odd.sum().to(y.dtype))
        with hook:
            return mse(model, batch)

    with fails(rf"1\.2\.odd is {oddity}.*torch raised") as caught:
        check(world, shard, model, loss=loss)
    assert isinstance(caught.value, type(caught.value.__cause__))


@pytest.mark.world(size=4)
@FAULTY
@JOINED
@pytest.mark.parametrize("averaged_by", ["fsdp2", "dtensor"])
def test_a_partial_gradient_on_a_mesh_of_two_dimensions(world, faulty, global_batch, averaged_by):
    class Split(nn.Linear):
        def forward(self, x):
            if not hasattr(self.weight, "placements"):
                return super().forward(x).square().sum((1, 2))
            mesh, placements = self.weight.device_mesh, [Replicate() if faulty else Partial()]
            placements[:0] = [Partial("avg")] * (mesh.ndim - 1)
            weight = self.weight.to_local(grad_placements=placements)
            own = (x.chunk(2, 1)[mesh.get_local_rank("tp")] @ weight.T).square().sum((1, 2))
            return own + (summed(own.detach(), mesh.get_group("tp")) - own.detach())

    def shard(model, mesh):
        on = mesh["tp"] if averaged_by == "fsdp2" else mesh
        model.weight = nn.Parameter(distribute_tensor(model.weight, on, [Replicate()] * on.ndim))
        if averaged_by == "fsdp2":
            fully_shard(model, mesh=mesh["dp"])

    with fails(r"to_local\(\) at .*test_no_false_passes.py.* is partial.*grad_placements", faulty):
        shardcheck.check_parity(
            world,
            lambda: Split(4, 4, False),
            lambda index: torch.randn(3, 2, 4),
            lambda model, batch: model(batch).mean(),
            shard,
            mesh={"dp": 2, "tp": 2},
            data_parallel="dp",
            global_batch=global_batch,
        )
