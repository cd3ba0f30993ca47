"""`check_parity`: train a parallel model, and compare every step with an unsharded one."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from shardcheck.compat import torch_state
from shardcheck.oracle import randomness
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.parity.batches import Join
from shardcheck.parity.exchange import exchange_or_raise
from shardcheck.parity.program import Loss, Optimizer, Program, Shard
from shardcheck.parity.roundtrip import check_round_trip
from shardcheck.parity.training import Parity, Training
from shardcheck.world import World


def check_parity(
    world: World,
    model: Callable[[], nn.Module],
    batch: Callable[[int], Any],
    loss: Loss,
    shard: Shard | None = None,
    *,
    mesh: Mapping[str, int] | None = None,
    data_parallel: str | Sequence[str] | None = None,
    run: Callable[[Any, Any], object] | None = None,
    global_batch: bool | Join = False,
    optimizer: Optimizer | None = None,
    before_step: Callable[[Any], object] | None = None,
    divide_by: float | Callable[[str], float] | None = None,
    steps: int = 3,
    round_trip: bool = True,
    seed: int = 0,
) -> Parity:
    """Raise `ParityError` on every rank unless parallel training equals unsharded training.

    It is `NotChecked` if that cannot be told.

    Args:
        model: builds the model on the host. It is called several times, seeded alike on all ranks.
        batch: `batch(index)` gives the batch of one index along the data-parallel dimensions, as
            any pytree of host tensors.
        loss: `loss(model, batch)`, which defines the reference. If it leaves any gradient behind,
            it is taken to have run all of its own backward.
        shard: `shard(model, mesh)` parallelises the model in place, and may return anything. By
            default FSDP2 shards the repeated blocks and the root.
        mesh: the size of each of its dimensions, as in `{"dp": -1, "tp": 2}`. By default one.
        data_parallel: the dimensions whose ranks get different batches. By default all.
        run: `run(parallel, batch)` is the forward and backward of what `shard` returned, or else
            of the model. By default it is the loss's.
        global_batch: whether the reference is one loss on all batches joined along dimension 0,
            or a function that joins them. By default it is the mean of their losses.
        optimizer: `optimizer(parameters)` gives an optimizer, a scheduler, or a tuple of them. By
            default AdamW.
        before_step: `before_step(model)` runs between backward and the step, as clipping does.
        divide_by: what the sum of the batches' gradients is divided by, or a function from a
            parameter's name to that. By default the number of batches.
        round_trip: whether to save and load the state dict on the way.
    """
    __tracebackhide__ = True
    functions = model, batch, loss, shard, run, optimizer, before_step
    program = Program(*functions, mesh, data_parallel, global_batch, divide_by, seed)
    with checking(world, "check_parity", steps):
        training = Training(world, program)
        for step in range(1, steps + 1):
            training.step(step)
            training.require_parallelism(step)
            # Not sooner: a state dict reshards, which would hide stale weights.
            if round_trip and step == min(2, steps):
                problem = check_round_trip(training.parallel, training.reference.exact)
                found = Difference(Kind.STATE_DICT, problem) if problem else None
                exchange_or_raise(world, found, f"after step {step}")
        return training.finish()


@contextmanager
def checking(world: World, name: str, steps: int) -> Iterator[None]:
    """Leaves the generators and the settings as they were."""
    __tracebackhide__ = True
    if not isinstance(world, World):
        raise TypeError(f"the first argument of {name} is the `world` fixture")
    if steps < 1:
        raise ValueError(f"steps must be 1 or more, not {steps}")
    with randomness.preserved(world.device), torch.enable_grad(), ExitStack() as stack:
        stack.callback(torch_state.set_precision, torch_state.precision())
        torch_state.turn_tf32_off()  # TF32 would hide errors of 0.1%.
        stack.enter_context(warnings.catch_warnings())
        # torch warns of every view; the check tells the harmful ones.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        yield
