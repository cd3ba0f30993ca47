"""Tensor subclasses that take over their own all-gather."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from shardcheck import record_collectives
from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP, Stack
from shardcheck_suites.support.training import (
    BF16,
    hybrid,
    shard_blocks,
    step,
    train,
)

aten = torch.ops.aten
KEEPS_THE_WRAPPER = {
    *(aten.detach, aten.alias, aten.view, aten.slice, aten.split, aten.as_strided, aten.clone),
    *(aten.new_zeros, aten.empty_like, aten._to_copy, aten._pin_memory),
}


class Halves(torch.Tensor):
    """A value stored as two inner tensors that add up to it."""

    @staticmethod
    def __new__(cls, a, b):
        layout = {"strides": a.stride(), "storage_offset": a.storage_offset()}
        return internals.wrapper_subclass(cls, a.shape, dtype=a.dtype, device=a.device, **layout)

    def __init__(self, a, b):
        self.a, self.b = a, b

    def __repr__(self):
        return f"Halves({self.a}, {self.b})"

    def __tensor_flatten__(self):
        return ["a", "b"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, *_):
        return cls(inner["a"], inner["b"])

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with internals.plain_dispatch():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        def run(pick):
            picked_args, picked_kwargs = internals.tree_map_only(Halves, pick, (args, kwargs or {}))
            return func(*picked_args, **picked_kwargs)

        if func.overloadpacket in KEEPS_THE_WRAPPER:
            a, b = run(lambda t: t.a), run(lambda t: t.b)
            return [*map(cls, a, b)] if isinstance(a, list) else cls(a, b)
        values = {}
        result = run(lambda t: values.setdefault(id(t), t.a + t.b))
        if not func.overloadpacket.__name__.endswith("_"):
            return result
        for target in internals.tree_leaves(args[0]):
            for half in (target.a, target.b) if isinstance(target, Halves) else ():
                half.copy_(values[id(target)] / 2)
        return None if result is None else args[0]

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        a, b = gathered
        assert metadata == "note" and a.dtype == param_dtype
        if out is None:
            return type(self)(a, b), (a, b)
        assert isinstance(out, Halves) and out.dtype == param_dtype
        assert (out.a.data_ptr(), out.b.data_ptr()) == (a.data_ptr(), b.data_ptr())
        return None


class ByMesh(Halves):
    """The old signature, which cannot pad and does not know the policy."""

    compute_dtype = torch.float32

    def fsdp_pre_all_gather(self, mesh):
        return (self.a.to(self.compute_dtype), self.b.to(self.compute_dtype)), "note"


class Padding(Halves):
    def fsdp_pre_all_gather(self, mesh, outer_size, outer_stride, module, mp_policy):
        assert isinstance(module, nn.Linear) and tuple(outer_stride) == (outer_size[1], 1)
        missing = -(-outer_size[0] // mesh.size()) - len(self)
        padded = (nn.functional.pad(half, (0, 0, 0, missing)) for half in (self.a, self.b))
        return tuple(half.to(mp_policy.param_dtype or self.dtype) for half in padded), "note"


def wrapping(kind, **options):
    def shard(model, mesh):
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight = nn.Parameter(
                    kind(layer.weight.detach() / 2, layer.weight.detach() / 2)
                )
        return shard_blocks(model, mesh, **options)

    return shard


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiProcess::test_all_gather_extensions_train_parity"
)
@pytest.mark.parametrize("kind", [ByMesh, Padding], ids=["one_argument", "five_arguments"])
@pytest.mark.parametrize("reshard", [True, False])
def test_a_subclass_gathers_its_inner_tensors(world, kind, reshard):
    shard = wrapping(kind, reshard_after_forward=reshard)

    trace = train(world, partial(Stack, 4, 6, 2, bias=False), shard).traces[-1]

    assert trace.of("all_gather")[1].shapes == [[2 * 2 * 24 // world.size]]


@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiThread::test_all_gather_extensions_end_to_end"
)
@pytest.mark.world(min_size=2, needs="bf16")
@pytest.mark.parametrize("kind", [ByMesh, Padding], ids=["one_argument", "five_arguments"])
@pytest.mark.parametrize("reshard", [True, False])
def test_a_subclass_built_on_meta_gathers_in_the_compute_dtype(world, kind, reshard, monkeypatch):
    monkeypatch.setattr(ByMesh, "compute_dtype", torch.bfloat16)

    def build():
        with torch.device("meta"):
            return Stack(4, 6, 2, bias=False)

    def shard(model, mesh):
        wrapping(kind, reshard_after_forward=reshard, mp_policy=BF16)(model, mesh)
        generator = torch.Generator().manual_seed(world.rank)
        for parameter in model.to_empty(device=world.device).parameters():
            part = parameter.to_local().detach()
            part.copy_((torch.randn(part.shape, generator=generator) / 3).to(world.device))

    trace = train(world, build, shard).traces[-1]

    assert {call.dtype for call in trace.of("all_gather")} == {"bfloat16"}


@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiThread::test_all_gather_extension_outer_size_stride"
)
@pytest.mark.world(size=4, needs="bf16")
@pytest.mark.parametrize("offloads", [False, True], ids=["resident", "offloaded"])
def test_a_subclass_pads_uneven_and_empty_shards_itself(world, offloads):
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offloads else {}
    shard = wrapping(Padding, reshard_after_forward=False, mp_policy=BF16, **options)

    train(world, partial(Stack, 3, 9, 1, bias=False), shard)


@pytest.mark.world(min_size=2, needs="device_memory")
def test_an_offloaded_subclass_is_uploaded_before_it_prepares_its_gather(world):
    class Watched(ByMesh):
        def fsdp_pre_all_gather(self, mesh):
            seen.add(self.a.device)
            return super().fsdp_pre_all_gather(mesh)

    model, seen = Stack(4, 6, 1, bias=False), set()
    wrapping(Watched, offload_policy=CPUOffloadPolicy(pin_memory=False))(model, world.mesh())

    step(world, model)

    assert seen == {world.device}


def attach(model, before, after):
    for parameter in model.parameters():
        shard = internals.local_object(parameter)
        if before:
            shard.fsdp_pre_all_gather = before.__get__(shard)
        if after:
            shard.fsdp_post_all_gather = after.__get__(shard)


def widen(self, gathered, metadata, param_dtype, *, out=None):
    """Gives FSDP2 a tensor of its own making, which it must free and allocate again."""
    if out is None:
        wide = gathered[0].to(param_dtype, copy=True)
        return wide, (wide,)
    out.data.copy_(gathered[0])
    return None


@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiThread::test_all_gather_extensions_monkey_patch"
)
@pytest.mark.world(min_size=2, needs="bf16")
def test_hooks_attached_to_a_plain_shard_are_honoured(world):
    model = fully_shard(MLP(4, 6), mesh=world.mesh(), reshard_after_forward=True)
    attach(model, lambda self, mesh: ((self.bfloat16(),), None), widen)
    seen = []
    model.up.register_forward_pre_hook(
        lambda layer, _: seen.append((layer.weight, layer.weight.cpu() * 1))
    )

    with record_collectives() as trace:
        for _ in range(2):
            step(world, model)

    assert {call.dtype for call in trace.of("all_gather")} == {"bfloat16"}
    for gathered, values in seen:
        assert values.dtype == torch.float32 and gathered.untyped_storage().nbytes() == 0
        assert torch.equal(
            values.chunk(2)[world.rank], model.up.weight.to_local().bfloat16().float().cpu()
        )


@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiThread::test_all_gather_extension_hsdp_mesh"
)
@pytest.mark.world(size=4)
def test_the_hook_is_given_the_shard_mesh(world):
    def before(self, mesh):
        meshes.append((mesh.ndim, mesh.mesh.tolist()))
        return (self,), None

    def shard(model, _):
        attach(fully_shard(model, mesh=hybrid(world)), before, widen)

    meshes = []

    train(world, partial(MLP, 4, 6), shard, steps=1)

    assert meshes == [(1, [0, 1] if world.rank < 2 else [2, 3])] * 4


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (
            lambda self, mesh: ((self,), None),
            None,
            "Both fsdp_pre_all_gather and fsdp_post_all_gather",
        ),
        (None, widen, "Both fsdp_pre_all_gather and fsdp_post_all_gather"),
        (lambda self, mesh, extra: ((self,), None), widen, "Invalid fsdp_pre_all_gather"),
    ],
    ids=["no_post", "no_pre", "bad_signature"],
)
def test_incomplete_hooks_are_refused(world, before, after, message):
    model = fully_shard(MLP(4, 6), mesh=world.mesh())
    attach(model, before, after)

    with pytest.raises(AssertionError, match=message):
        step(world, model)


@pytest.mark.world(min_size=2)
def test_a_hook_that_does_not_pad_is_refused_on_the_short_rank(world):
    def before(self, mesh, outer_size, outer_stride, module, mp_policy):
        if len(self) == 2:
            raise ZeroDivisionError  # So that the full rank does not enter the gather alone.
        return (self,), None

    model = fully_shard(nn.Linear(2, 3, bias=False), mesh=world.mesh())
    attach(model, before, widen)

    with (
        pytest.raises(AssertionError, match="padded sharded size")
        if world.rank
        else pytest.raises(ZeroDivisionError)
    ):
        model.unshard()


@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiThread::test_all_gather_extension_hsdp_mesh"
)
@pytest.mark.world(size=4)
def test_the_five_argument_hook_is_given_the_shard_mesh_and_the_whole_size(world):
    def before(self, mesh, outer_size, outer_stride, module, mp_policy):
        seen.append(
            (mesh.mesh.tolist(), tuple(outer_size), tuple(outer_stride), module.in_features)
        )
        return (self,), None

    def shard(model, _):
        attach(fully_shard(model, mesh=hybrid(world)), before, widen)

    seen, ranks = [], [0, 1] if world.rank < 2 else [2, 3]

    train(world, partial(MLP, 4, 6, bias=False), shard, steps=1)

    assert seen == [(ranks, (6, 4), (4, 1), 4), (ranks, (4, 6), (6, 1), 6)]


@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiThread::test_all_gather_extensions_monkey_patch"
)
def test_hooks_attached_after_materialising_last_through_the_steps(world):
    def build():
        with torch.device("meta"):
            return MLP(4, 6, bias=False)

    def shard(model, mesh):
        fully_shard(model, mesh=mesh).to_empty(device=world.device)
        for part in (parameter.to_local().detach() for parameter in model.parameters()):
            part.copy_(torch.arange(part.numel()).view(part.shape).add(world.rank).sin())
        attach(model, lambda self, mesh: (calls.append(mesh) or (self,), None), widen)

    calls = []

    train(world, build, shard, optimizer=partial(torch.optim.Adam, lr=1e-2, foreach=False))

    assert len(calls) == 2 * 3


@pytest.mark.world(min_size=2)
@pytest.mark.covers(
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiProcess::test_all_gather_extensions_train_parity",
    "test_fully_shard_extensions.py::TestFullyShardAllGatherExtensionsMultiThread::test_all_gather_extension_outer_size_stride",
)
@pytest.mark.parametrize("kernel", ["foreach", "fused"])
def test_optimizers_that_take_lists_update_a_subclass(world, kernel):
    adam = partial(torch.optim.AdamW, lr=0.01, **{kernel: True})

    train(world, partial(Stack, 3, 9, 1, bias=False), wrapping(Padding), optimizer=adam, steps=2)
