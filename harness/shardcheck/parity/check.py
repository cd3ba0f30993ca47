"""`check_parity`: train a sharded model, and compare every step with an unsharded one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardcheck.compat import torch_state
from shardcheck.oracle import randomness
from shardcheck.oracle.copies import ModelCopies
from shardcheck.oracle.passes import Loss
from shardcheck.oracle.reference import Reference
from shardcheck.parallelisms.fsdp2.wrapping import choose_blocks, shard_blocks
from shardcheck.parity.errors import exchange_or_raise
from shardcheck.parity.parallel_model import ParallelModel, Shard
from shardcheck.parity.roundtrip import check_round_trip
from shardcheck.parity.training import Optimizer, Training
from shardcheck.world import Trace, World


@dataclass
class Parity:
    """What a successful check leaves, for further assertions."""

    model: Any
    """The sharded model after its last step, gradients included."""
    losses: list[float]
    """This rank's loss at each step."""
    traces: list[Trace]
    """The collectives of each step's forward and backward."""


def check_parity(
    world: World,
    model: Callable[[], nn.Module],
    batch: Callable[[int], Any],
    loss: Loss,
    shard: Shard | None = None,
    *,
    optimizer: Optimizer | None = None,
    before_step: Callable[[Any], object] | None = None,
    divide_by: float | Callable[[str], float] | None = None,
    steps: int = 3,
    round_trip: bool = True,
    seed: int = 0,
) -> Parity:
    """Raise `ParityError` on every rank unless sharded training equals unsharded training.

    Args:
        model: builds the model on the host. It is called several times, seeded alike on all ranks.
        batch: gives a rank's batch, as any pytree of host tensors. It is called once for each step.
        loss: `loss(model, batch)`. If it leaves any gradient behind, it is taken to have run all
            of its own backward.
        shard: `shard(model, mesh)`, with a mesh of all ranks. By default the repeated blocks
            and the root are sharded.
        optimizer: `optimizer(parameters)`. By default AdamW.
        before_step: `before_step(model)` runs between backward and the step, as clipping does.
        divide_by: what the sum of the ranks' gradients is divided by, or a function from a
            parameter's name to that. By default the number of ranks.
        round_trip: whether to save and load the state dict on the way.
    """
    __tracebackhide__ = True
    if not isinstance(world, World):
        raise TypeError("the first argument of check_parity is the `world` fixture")
    if steps < 1:
        raise ValueError(f"steps must be 1 or more, not {steps}")

    def draw(step: int) -> Any:
        randomness.seed_host(_seed(seed, step, world.rank, 0))
        return batch(world.rank)

    def divisor(name: str) -> float:
        return divide_by(name) if callable(divide_by) else divide_by or world.size

    with randomness.preserved(world.device), _full_precision(), torch.enable_grad():
        copies, first = ModelCopies(model, seed), draw(1)
        shard = shard or shard_blocks(choose_blocks(world, copies, first, loss))
        sharded = ParallelModel(world, copies, shard, seed)
        reference = Reference(copies, sharded.model, sharded.parallelism, loss)
        training = Training(
            world, sharded, reference, loss, optimizer or _adamw, before_step, divisor
        )
        for step in range(1, steps + 1):
            training.step(
                step, first if step == 1 else draw(step), _seed(seed, step, world.rank, 1)
            )
            # Not sooner: a state dict reshards, which would hide stale weights.
            if round_trip and step == min(2, steps):
                exchange_or_raise(
                    world, check_round_trip(sharded.model, reference.exact), f"after step {step}"
                )
    return Parity(sharded.model, training.losses, training.traces)


def _adamw(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    alike = len({isinstance(parameter, DTensor) for parameter in parameters}) == 1
    return torch.optim.AdamW(parameters, lr=1e-2, foreach=alike)


def _seed(seed: int, step: int, rank: int, purpose: int) -> int:
    return ((seed * 1009 + step) * 100_003 + rank) * 2 + purpose


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 would hide errors of 0.1%."""
    with ExitStack() as stack:
        stack.callback(torch_state.set_precision, torch_state.precision())
        torch_state.set_precision(("highest", False, []))
        stack.enter_context(warnings.catch_warnings())
        # torch warns of every view; the check tells the harmful ones.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        yield
