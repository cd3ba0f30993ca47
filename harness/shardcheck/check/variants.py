"""The standard matrix, as a test file that `shardcheck check` runs."""

import inspect
import json
import os
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from shardcheck import World, check_parity, check_resume
from shardcheck.check import target, tensor_parallel
from shardcheck.compat import fsdp
from shardcheck.compat.modules import NormBase, checkpoint_wrapper
from shardcheck.integrations import huggingface_models
from shardcheck.oracle import tolerance
from shardcheck.parallelisms.fsdp2.host import add_fsdp_methods
from shardcheck.parity.copies import ModelCopies
from shardcheck.parity.default_shard import choose_blocks, shard_blocks
from shardcheck.parity.passes import run_on_host

ORDER = "SHARDCHECK_CHECK"


@pytest.fixture(scope="module")
def checked() -> target.Target:
    order = json.loads(os.environ[ORDER])
    is_config = isinstance(order, dict)
    return target.from_factory(
        huggingface_models.factory(order) if is_config else target.find_factory(order)
    )


@pytest.fixture(scope="module")
def wrapping(world: World, checked: target.Target) -> tuple[list[str], list[str]]:
    if checked.shard:
        return [], []
    copies = ModelCopies(checked.model, 0)
    return choose_blocks(world, copies, checked.batch(world.rank), checked.loss)


@pytest.fixture
def blocks(wrapping: tuple[list[str], list[str]]) -> list[str]:
    chosen, left = wrapping
    for text in left:
        tolerance.current().remark("not compared", text)
    return chosen


@pytest.fixture
def check(world: World, checked: target.Target, blocks: list[str]) -> Any:
    def run(
        mesh: Any = None, prepare: Any = None, loss: Any = None, batch: Any = None, **options: Any
    ) -> None:
        __tracebackhide__ = True
        if checked.shard and options:
            try:
                inspect.signature(checked.shard).bind(None, None, **options)
            except TypeError:
                pytest.skip(f"your shard() does not take {', '.join(options)}")
        shard = (
            partial(checked.shard, **options) if checked.shard else shard_blocks(blocks, **options)
        )

        def shard_on(model: Any, whole: Any) -> Any:
            if prepare:
                prepare(model)
            return shard(model, mesh or whole)

        batch, loss = batch or checked.batch, loss or checked.loss
        check_parity(
            world, checked.model, batch, loss, shard_on, optimizer=checked.optimizer, steps=2
        )

    return run


@pytest.fixture
def check_otherwise(world: World, checked: target.Target) -> Any:
    """Checks the model under a sharding function of ours, unless the user gave one."""
    if checked.shard:
        pytest.skip("your shard() decides")
    given = world, checked.model, checked.batch, checked.loss
    return partial(check_parity, *given, optimizer=checked.optimizer, steps=2)


def test_plain(check: Any) -> None:
    check()


def test_hsdp(world: World, check: Any) -> None:
    if world.size % 2:
        pytest.skip("needs an even number of ranks")
    check(mesh=world.mesh(replicate=2, shard=-1))


@pytest.mark.world(needs="bf16")
def test_mixed_precision(check: Any) -> None:
    check(mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))


def test_checkpointing(check: Any, blocks: list[str], checked: target.Target) -> None:
    def recompute(model: torch.nn.Module) -> None:
        for name in chosen:
            model.set_submodule(name, checkpoint_wrapper(model.get_submodule(name)))

    # Recomputing would update running statistics twice, sharded or not.
    sample = checked.model()
    chosen = [
        n
        for n in blocks
        if not any(isinstance(m, NormBase) for m in sample.get_submodule(n).modules())
    ]
    if not chosen:
        pytest.skip(
            "no block was found to recompute" if not checked.shard else "your shard() decides"
        )
    check(prepare=recompute)


def test_offload(world: World, check: Any) -> None:
    check(offload_policy=CPUOffloadPolicy(pin_memory=world.backend.has("pinned_memory")))


def test_accumulation(check: Any, checked: target.Target) -> None:
    def loss(model: Any, batches: list[Any]) -> torch.Tensor:
        for is_last, batch in enumerate(batches):
            for unit in fsdp.units(model):
                for module in unit.modules.values():
                    module.set_requires_gradient_sync(bool(is_last))
            part = checked.loss(model, batch)
            if not runs_own_backward:
                part.backward()
        return part

    sample = ModelCopies(checked.model, 0).make_on_host()
    add_fsdp_methods(sample)
    runs_own_backward = run_on_host(sample, checked.loss, checked.batch(0), ())[1]
    check(loss=loss, batch=lambda rank: [checked.batch(rank), checked.batch(rank)])


def test_ddp(check_otherwise: Any) -> None:
    check_otherwise(lambda model, mesh: DistributedDataParallel(model, find_unused_parameters=True))


def test_tensor_parallel(
    world: World, check_otherwise: Any, checked: target.Target, blocks: list[str]
) -> None:
    def shard(model: torch.nn.Module, mesh: Any) -> None:
        parallelize_module(model, mesh["tp"], plan)
        shard_blocks(blocks)(model, mesh["dp"])

    plan, unknown = tensor_parallel.plan_of(checked.model())
    if not plan:
        pytest.skip("its plan has no style that torch has" if unknown else "the model has no plan")
    if world.size % 2:
        pytest.skip("needs an even number of ranks")
    if unknown:
        tolerance.current().remark(
            "not compared", f"the plan's styles {', '.join(sorted(unknown))}"
        )
    check_otherwise(shard, mesh={"dp": -1, "tp": 2}, data_parallel="dp")


def test_resuming(world: World, checked: target.Target, blocks: list[str]) -> None:
    def save(model: Any, optimizer: Any, folder: Path) -> None:
        dcp.save(_state(model, optimizer), checkpoint_id=folder)

    def load(model: Any, optimizer: Any, folder: Path) -> None:
        # A parameter that never got a gradient has no optimizer state to load.
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(state := _state(model, optimizer), checkpoint_id=folder, planner=planner)
        set_state_dict(model, optimizer, **state)

    sample = checked.optimizer and checked.optimizer(list(checked.model().parameters()))
    if sample and not isinstance(sample, torch.optim.Optimizer):
        pytest.skip("only a lone optimizer is saved here; use check_resume")
    shard, fewer = checked.shard or shard_blocks(blocks), max(world.size - 1, 1)
    check_resume(
        world,
        checked.model,
        checked.batch,
        checked.loss,
        shard,
        save=save,
        load=load,
        resume_size=None if checked.shard else fewer,
        optimizer=checked.optimizer,
        steps=1,
    )


def _state(model: Any, optimizer: Any) -> dict[str, Any]:
    names = ("model_state_dict", "optim_state_dict")
    return dict(zip(names, get_state_dict(model, optimizer), strict=True))
