"""Readable outlines of when a model communicates and computes, for snapshots."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from shardcheck import World, record_collectives


@contextmanager
def scheduled(model: Any) -> Iterator[Any]:
    """Record collectives, with a note where each block starts to compute."""
    with record_collectives() as trace, ExitStack() as hooks:

        def note(name: str, module: nn.Module, args: Any, output: torch.Tensor) -> None:
            if output.requires_grad:  # After FSDP2's own hook, so after its prefetch.
                output.register_hook(lambda _: trace.note(f"backward of {name}"))

        for index, block in enumerate(getattr(model, "blocks", ())):
            name = f"blocks.{index}"
            begin = partial(lambda name, *_: trace.note(f"forward of {name}"), name)
            hooks.enter_context(block.register_forward_pre_hook(begin))
            hooks.enter_context(block.register_forward_hook(partial(note, name)))
        yield trace


def outline(trace: Any) -> str:
    """Without sizes and reduce ops, which other tests check and which differ by library."""
    return "".join(f"{call.op} {call.unit}".rstrip() + "\n" for call in trace)


def schedule(world: World, model: Any) -> str:
    with scheduled(model) as trace:
        loss = model.loss(model.example().to(world.device))
        trace.note("backward")
        loss.backward()
    return outline(trace)


def halves(trace: Any) -> tuple[Any, Any]:
    """A step's collectives before and after the start of backward."""
    middle = [call.op for call in trace].index("-- backward")
    return type(trace)(trace[:middle]), type(trace)(trace[middle + 1 :])


def tally(trace: Any) -> dict[str, int]:
    return dict(Counter(call.op for call in trace if call.members))
