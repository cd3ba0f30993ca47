"""Notices patched attributes of torch's modules and of `nn.Module` classes."""

import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from shardcheck.compat import c10d, fsdp

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()

_UNWATCHED = ("torch.ao", "torch.onnx", "torch.fx", "torch.export", "torch.testing.")
_FSDP = "torch.distributed.fsdp."
# The first follows the default dtype, and the others are filled when a device is first used.
_SET_BY_TORCH = {(torch, "Storage"), *((d, "default_generators") for d in (torch.cuda, torch.xpu))}


class PatchWatcher:
    """Keeps a copy of each watched namespace, to compare it with."""

    def __init__(self) -> None:
        self._copies: dict[Any, dict[str, Any]] = {}
        self._modules_seen = 0
        self._known: set[str] = set()

    def watch_new(self) -> None:
        """Start watching what was imported since the last call."""
        if len(sys.modules) == self._modules_seen:
            return
        self._modules_seen = len(sys.modules)
        names = sys.modules.keys() - self._known
        self._known |= names
        modules = [sys.modules[name] for name in names if _is_watched(name, sys.modules[name])]
        classes = [torch.Tensor, torch.optim.Optimizer, *_module_classes()]
        for module in modules:
            if module.__name__.startswith(fsdp.IMPLEMENTATION):
                classes += [value for value in vars(module).values() if _defined_in(module, value)]
        for owner in (*modules, *classes):
            if owner not in self._copies:
                self._copies[owner] = dict(vars(owner))

    def changes(self) -> dict[tuple[Any, str], tuple[Any, Any]]:
        """The old and new value of what was patched since the last call."""
        found = {}
        for owner, copy in self._copies.items():
            if not _differs(vars(owner), copy):
                continue
            now = dict(vars(owner))
            assigned = [name for name, value in now.items() if copy.get(name, ABSENT) is not value]
            for name in (*assigned, *copy.keys() - now.keys()):
                old, new = copy.get(name, ABSENT), now.get(name, ABSENT)
                if _is_patch(owner, name, old, new):
                    found[owner, name] = old, new
            self._copies[owner] = now
        return found


def _differs(namespace: Any, copy: dict[str, Any]) -> bool:
    try:
        return bool(namespace != copy)
    except Exception:  # A tensor, for one, has no plain equality.
        return True


watcher = PatchWatcher()


def _is_watched(name: str, module: Any) -> bool:
    if type(module) is not ModuleType or name.partition(".")[0] != "torch":
        return False
    if name.startswith(_FSDP) or name == c10d.FUNCTIONAL_MODULE:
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
        cls for cls in lasting if not cls.__module__.startswith((*_UNWATCHED, fsdp.IMPLEMENTATION))
    ]


def _is_patch(owner: Any, name: str, old: Any, new: Any) -> bool:
    """Whether a changed attribute is a patch, and not an import, a cache or a counter."""
    if old is ABSENT and isinstance(new, ModuleType):
        return False
    if (owner, name) in _SET_BY_TORCH:
        return False
    is_module = isinstance(owner, ModuleType)
    if is_module and name.startswith("__"):  # dynamo keeps its code among a module's globals.
        return False
    if is_module and name.startswith("_") and (old is ABSENT or old is None):
        return False
    if any(callable(value) or hasattr(type(value), "__get__") for value in (old, new)):
        return True
    return not name.startswith("_") and (is_module or owner.__module__.startswith("torch."))
