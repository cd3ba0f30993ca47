"""Notices patched attributes of torch's modules and of `nn.Module` classes."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()

_UNWATCHED = ("torch.ao", "torch.onnx", "torch.fx", "torch.export", "torch.testing._internal")
_FSDP = "torch.distributed.fsdp."


class Patches:
    """Keeps a copy of each watched namespace. Comparing two dicts is quick enough for every test."""

    def __init__(self) -> None:
        self._copies: dict[Any, dict[str, Any]] = {}
        self._modules_seen = 0
        self.watch_new()

    def watch_new(self) -> None:
        """Start watching what was imported since the last call."""
        if len(sys.modules) == self._modules_seen:
            return
        self._modules_seen = len(sys.modules)
        modules = [m for name, m in list(sys.modules.items()) if _is_watched(name, m)]
        classes = [torch.Tensor, torch.optim.Optimizer, *_module_classes()]
        for module in modules:
            if module.__name__.startswith(f"{_FSDP}_fully_shard"):
                classes += [value for value in vars(module).values() if _defined_in(module, value)]
        for owner in (*modules, *classes):
            if owner not in self._copies:
                self._copies[owner] = dict(vars(owner))

    def changes(self) -> dict[tuple[Any, str], tuple[Any, Any]]:
        """The old and new value of what was patched since the last call."""
        found = {}
        for owner, copy in self._copies.items():
            now = owner.__dict__
            try:
                if now == copy:
                    continue
            except Exception:  # A tensor, for one, has no plain equality.
                pass
            for name in now.keys() | copy.keys():
                old, new = copy.get(name, ABSENT), now.get(name, ABSENT)
                if old is not new and _is_patch(owner, name, old, new):
                    found[owner, name] = old, new
            self._copies[owner] = dict(now)
        return found


def _is_watched(name: str, module: Any) -> bool:
    if type(module) is not ModuleType or name.partition(".")[0] != "torch":
        return False
    if name.startswith(_FSDP) or name == "torch.distributed._functional_collectives":
        return True
    return "._" not in name and not name.startswith(_UNWATCHED)


def _defined_in(module: ModuleType, value: Any) -> bool:
    return isinstance(value, type) and value.__module__ == module.__name__


def _module_classes() -> list[type]:
    found, queue = [], [nn.Module]
    while queue:
        found.append(cls := queue.pop())
        queue += type.__subclasses__(cls)
    lasting = (cls for cls in found if "<locals>" not in cls.__qualname__)
    return [
        cls for cls in lasting if not cls.__module__.startswith((*_UNWATCHED, _FSDP + "_fully"))
    ]


def _is_patch(owner: Any, name: str, old: Any, new: Any) -> bool:
    """Not a submodule's import, a private cache or a counter."""
    if old is ABSENT and isinstance(new, ModuleType):
        return False
    is_module = isinstance(owner, ModuleType)
    if is_module and name.startswith("_") and (old is ABSENT or old is None):
        return False
    if any(callable(value) or hasattr(type(value), "__get__") for value in (old, new)):
        return True
    return not name.startswith("_") and (is_module or owner.__module__.startswith("torch."))
