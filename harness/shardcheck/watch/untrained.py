"""The parameters that take part in a step and get no gradient, as a teacher's do."""

import torch
from torch import nn

from shardcheck.oracle import shards
from shardcheck.protocol.scripts import LONGEST_INTERVAL
from shardcheck.scripts.hooks import Step
from shardcheck.scripts.models import LocalParameter

_FIRST_STEPS, _PARAMETERS, _ELEMENTS = 3, 8, 4096
"""Untrained parameters may be most of a large model, so only a sample of them is read."""


class UntrainedParameters:
    """Learns of the modules that ran for the next step, if that is one of those it looks at."""

    def __init__(self) -> None:
        self.is_on = True
        self._ran: dict[nn.Module, str] = {}

    def note(self, module: nn.Module, name: str) -> None:
        if self.is_on:
            self._ran.setdefault(module, name)

    def note_whole(self, outermost: nn.Module) -> None:
        for name, module in outermost.named_modules(prefix="") if self.is_on else ():
            self.note(module, f"{type(outermost).__name__}.{name}".rstrip("."))

    def take(self, step: Step) -> list[LocalParameter]:
        ran, self._ran, following = self._ran, {}, step.number + 1
        self.is_on = following <= _FIRST_STEPS or not following % LONGEST_INTERVAL
        if not ran:
            return []
        trained = (each for each in step.params() if each.tensor.requires_grad)
        known = {id(tensor) for each in trained for tensor in (each.tensor, each.working)}
        named = (each for m, name in ran.items() for each in m.named_parameters(name, False))
        found = sorted((name, p) for name, p in dict(named).items() if id(p) not in known)
        found = [(name, p) for name, p in found if not nn.parameter.is_lazy(p)]
        parts = ((name, shards.local(p)) for name, p in found[:: len(found) // _PARAMETERS + 1])
        return [
            LocalParameter(name, part.view(-1)[:_ELEMENTS])  # type: ignore[arg-type]
            for name, part in parts
            if _can_be_read(part)
        ]


def _can_be_read(part: torch.Tensor) -> bool:
    is_plain = type(part) is torch.Tensor and part.layout == torch.strided and not part.is_meta
    is_plain = is_plain and part.is_floating_point() and part.is_contiguous()
    return (
        is_plain and 0 < part.nbytes <= part.untyped_storage().nbytes()
    )  # FSDP frees it in place.
