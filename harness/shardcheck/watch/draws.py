"""The random tensors that a script draws, as far as `watch` has a question about them."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardcheck.compat import builtins, patches
from shardcheck.compat.patches import Reason
from shardcheck.scripts.loaders import LoaderTap
from shardcheck.world.journal import caller

_FACTORIES = ("rand", "randn", "randint")
_MOST_DRAWS, _ELEMENTS = 16, 16


class Draws:
    """Keeps the first elements of each draw, for as long as it `is_on`."""

    def __init__(self, loaders: LoaderTap) -> None:
        self.is_on, self._loaders = False, loaders
        self._on_a_device = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._drawn: dict[str, tuple[int, torch.Tensor]] = {}
        for name in (*_FACTORIES, *(f"{name}_like" for name in _FACTORIES)):
            original = getattr(torch, name)
            patches.wrap(Reason.DATA, torch, name, self._draw)
            builtins.script_as(getattr(torch, name), original)

    def _draw(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        made = original(*args, **options)
        if torch.compiler.is_compiling():
            return made
        if options.get("device") is not None and options.get("generator") is None:
            self._on_a_device[id(made)] = made
        is_kept = self.is_on and len(self._drawn) < _MOST_DRAWS and not self._loaders.is_fetching
        if is_kept and type(made) is torch.Tensor and made.numel() > 1 and not made.is_meta:
            self._drawn[caller()] = len(made), made.detach().flatten()[:_ELEMENTS].clone()
        return made

    def is_placeholder(self, data: torch.Tensor) -> bool:
        """Examples and benchmarks feed a model what they have just drawn on the device.

        One number for each sample, such as a diffusion model's time, is drawn for real data too.
        """
        return data.ndim > 1 and self._on_a_device.get(id(data)) is data

    def take(self, samples: int) -> dict[str, torch.Tensor]:
        """Returns each line's draws since the last call, if they have a row for every sample."""
        drawn, self._drawn = self._drawn, {}
        return {line: start for line, (rows, start) in drawn.items() if rows == samples}
