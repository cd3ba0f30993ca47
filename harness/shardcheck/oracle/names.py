"""What the modules and tensors of a parallel model are called in the unsharded one."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from shardcheck.compat.modules import clean_name


class Names:
    """Remembers a model before it is sharded. That may wrap, replace, remove or renumber parts."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {module: clean_name(name) for name, module in model.named_modules()}
        self._module_names = set(self._modules.values())
        self._tensors: dict[torch.Tensor, str] = {}
        self._first: dict[str, str] = {}
        every: dict[str, Any] = {"remove_duplicate": False}
        for name, tensor in (*model.named_parameters(**every), *model.named_buffers(**every)):
            self._first[clean_name(name)] = self._tensors.setdefault(tensor, clean_name(name))

    def has(self, name: str) -> bool:
        return name in self._first or name in self._module_names

    def of_parameters(self) -> list[str]:
        return [name for t, name in self._tensors.items() if isinstance(t, nn.Parameter)]

    def aliases(self, name: str) -> list[str]:
        """The other names of a tied weight."""
        return [alias for alias, first in self._first.items() if first == name != alias]

    def modules(self, roots: Sequence[nn.Module]) -> dict[nn.Module, str]:
        """A new module is named by its place. A wrapper has the name of what it wraps."""
        found: dict[nn.Module, str] = {}

        def visit(module: nn.Module, place: str) -> None:
            if module not in found:
                found[module] = name = self._modules.get(module, clean_name(place))
                for attribute, child in module.named_children():
                    visit(child, f"{name}.{attribute}".lstrip("."))

        for root in roots:
            visit(root, "")
        return found

    def parameters(self, roots: Sequence[nn.Module]) -> dict[Any, str]:
        return dict(self._named(roots, nn.Module.named_parameters))

    def buffers(self, roots: Sequence[nn.Module]) -> dict[torch.Tensor, str]:
        return dict(self._named(roots, nn.Module.named_buffers))

    def _named(self, roots: Sequence[nn.Module], own: Any) -> Iterator[tuple[Any, str]]:
        for module, name in self.modules(roots).items():
            for attribute, tensor in own(module, recurse=False):
                place = f"{name}.{attribute}".lstrip(".")
                yield tensor, self._first.get(place) or self._tensors.get(tensor, place)
