"""Gives the runs of a comparison the same random numbers, whatever their device and layout."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn import functional

from shardcheck.oracle import randomness
from shardcheck.oracle.batches import checksum
from shardcheck.oracle.layout import Piece
from shardcheck.scripts.reporter import Reporter
from shardcheck.translation.wrapping import stand_in
from shardcheck.world.journal import caller

_COUNTED = (
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "multinomial", "normal"),
)


class Draws:
    """Its patches last for the life of the process."""

    def __init__(self, reporter: Reporter, switched_off: list[str]) -> None:
        self._reporter = reporter
        self.masks: randomness.Masks | None = None
        """With none, dropout is off."""
        self.counts = Counter[str]()
        """How many numbers each line has drawn, other than for dropout and initial values."""
        self.shuffles: list[str] = []
        self.is_training = False
        self._patches = ExitStack()
        self.left_out = self._patches.enter_context(randomness.drawn_on_the_host(self._kept))
        generator = torch.Generator
        torch.Generator = stand_in(generator, lambda device="cpu": generator())  # type: ignore[misc, assignment]
        for name in _COUNTED:
            setattr(torch, name, self._counting(getattr(torch, name)))
        for name in randomness.FILLS:
            setattr(torch.Tensor, name, self._filling(getattr(torch.Tensor, name)))
        for name in randomness.DROPOUTS if "dropout" in switched_off else ():
            setattr(functional, name, _no_dropout)
        torch.randperm = self._permuting(torch.randperm, "shuffling" in switched_off)  # type: ignore[assignment]

    @torch.compiler.disable
    def _kept(self, input: torch.Tensor, draw: randomness.Draw) -> torch.Tensor:
        """The script's own generator stays as it was, since a mask's size depends on the batch."""
        if not self.masks or not self.is_training:
            return torch.ones_like(input, dtype=torch.bool)
        with randomness.preserved(input.device):
            return self.masks(input, draw)

    def _counting(self, original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def draw(*args: Any, **options: Any) -> torch.Tensor:
            drawn = original(*args, **options)
            if not torch.compiler.is_compiling():
                self.counts[caller()] += drawn.numel()
            return drawn

        return draw

    def _permuting(self, original: Callable[..., torch.Tensor], is_off: bool) -> Callable[..., Any]:
        @torch.compiler.disable
        def permute(*args: Any, **options: Any) -> torch.Tensor:
            drawn = original(*args, **options)
            if is_off:
                return drawn.sort().values
            self.shuffles.append(checksum(drawn)[:16])
            return drawn

        return permute

    def _filling(self, original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @torch.compiler.disable
        def fill(tensor: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
            if self.is_training:
                self.counts[caller()] += tensor.numel()
            if not isinstance(tensor, DTensor) or tensor.is_meta:
                return original(tensor, *args, **options)
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            Piece(tensor).overwrite(tensor, original(whole, *args, **options))  # type: ignore[arg-type]
            self._reporter.note("how shards draw their initial values, which were drawn whole")
            return tensor

        return fill


def _no_dropout(input: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
    return input
