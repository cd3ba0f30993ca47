"""Finds what a script keeps beside its model, such as an average of the weights."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.compat.modules import clean_name
from shardcheck.compat.tensors import storage_id
from shardcheck.oracle import schedules, shards
from shardcheck.oracle.snapshot import Part, StateKey
from shardcheck.oracle.tensors import checksum
from shardcheck.resume.record import Holder, Schedule
from shardcheck.scripts.hooks import Step

Named = dict[str, torch.Tensor]


class ExtraState:
    """No hook sees a deep copy being made, so it asks the garbage collector."""

    def __init__(self) -> None:
        self._first = WeakIdKeyDictionary()
        self.changed: set[Holder] = set()
        """The modules that have changed since they were first found."""
        self._earlier_buffers = WeakKeyDictionary[nn.Module, Named]()

    def before_call(self, module: nn.Module) -> None:
        """Keeps a module's buffers as the step found them, since its forward may update them."""
        if module not in self._earlier_buffers and not torch.compiler.is_compiling():
            buffers = module.named_buffers()
            self._earlier_buffers[module] = {
                n: b.detach().clone() for n, b in buffers if _is_dense(b)
            }

    def forget_calls(self) -> None:
        self._earlier_buffers.clear()

    def find(self, step: Step, optimizers: Iterable[torch.optim.Optimizer]) -> dict[Holder, Named]:
        trained = [param.tensor for param in step.params()]
        states = (v for o in optimizers for own in o.state.values() for v in own.values())
        known: list[Any] = [*trained, *(p.grad for p in trained), *states]
        taken = {_storage(each) for each in known if _is_dense(each)}
        everything, found = gc.get_objects(), []
        for module in _outermost(everything, {m for model in step.models for m in model.names}):
            own = (*module.named_parameters(), *module.named_buffers())
            named = {clean_name(n): t for n, t in own if _is_dense(t) and _storage(t) not in taken}
            if named:
                taken |= set(map(_storage, named.values()))
                earlier = self._earlier_buffers.get(module, {}).items()
                named |= {clean_name(n): t for n, t in earlier if clean_name(n) in named}
                found.append((type(module).__name__, named, module))
        shapes = Counter(each.shape for each in trained if each.requires_grad)
        copies = [("", c, None) for c in _copies(everything, shapes, taken)]
        numbers, self.changed, by_holder = Counter[str](), set(), {}
        for kind, named, owner in found + copies:
            numbers[kind] += 1
            by_holder[holder := Holder(kind, numbers[kind])] = named
            now = checksum(*map(shards.local, named.values())) if owner is not None else ""
            if owner is not None and self._first.setdefault(owner, now) != now:
                self.changed.add(holder)
        return by_holder


def schedules_of(optimizers: Sequence[Any]) -> tuple[list[Schedule], dict[StateKey, float]]:
    """One that goes by a metric cannot be foreseen, and gives its counters instead."""
    every: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    groups_of = {id(each.param_groups) for each in optimizers}  # A wrapper shows its inner one's.
    own = [
        s for s in every if id(getattr(vars(s).get("optimizer"), "param_groups", 0)) in groups_of
    ]
    found, counters = [], {}
    for each in (s for s in own if not any(s in wrapped_by(other, LRScheduler) for other in own)):
        name, groups = type(each).__name__, each.optimizer.param_groups
        if isinstance(each, ReduceLROnPlateau):
            for key in ("best", "num_bad_epochs"):
                counters[StateKey(Part.SCHEDULER, name, key)] = float(getattr(each, key))
        else:
            with suppress(AttributeError):  # A subclass may keep no last rate.
                is_last = [*map(float, each.get_last_lr())] == [float(g["lr"]) for g in groups]
                found.append(Schedule(name, schedules.forecast(each), is_last))
    return found, counters


def wrapped_by(wrapper: object, kind: type) -> list[Any]:
    """The optimizers or schedulers that one holds, as ZeRO's and `SequentialLR` do."""
    values = (v if isinstance(v, list | tuple) else [v] for v in vars(wrapper).values())
    return [each for own in values for each in own if isinstance(each, kind)]


def _is_dense(value: object) -> bool:
    if not issubclass(type(value), torch.Tensor):
        return False
    assert isinstance(value, torch.Tensor)
    is_plain = not nn.parameter.is_lazy(value) and value.layout == torch.strided
    return is_plain and not value.is_meta and shards.local(value).numel() > 0 and _has_memory(value)


def _has_memory(tensor: torch.Tensor) -> bool:
    part = shards.local(tensor)
    return type(part) is torch.Tensor and part.untyped_storage().nbytes() >= part.nbytes


def _storage(tensor: torch.Tensor) -> int:
    return storage_id(shards.local(tensor))


def _outermost(everything: list[object], trained: set[nn.Module]) -> list[nn.Module]:
    modules = [each for each in everything if issubclass(type(each), nn.Module)]
    whole: list[nn.Module] = [m for m in modules if "_modules" in vars(m)]  # type: ignore[misc]
    children = {id(child) for module in whole for child in module.children()}
    return [module for module in whole if id(module) not in children and module not in trained]


def _copies(
    everything: list[object], shapes: Counter[torch.Size], taken: set[int]
) -> Iterator[Named]:
    """Yields each list or dict that has a tensor of its own for every trained parameter."""
    least = shapes.total()
    for kind in (dict, list) if least else ():
        # By the base class's methods, as a subclass's may do anything.
        sized: Iterable[Any] = (each for each in everything if issubclass(type(each), kind))
        for each in (each for each in sized if least <= kind.__len__(each) <= 4 * least + 16):
            items = list(dict.items(each) if kind is dict else enumerate(list.__iter__(each)))
            if all(issubclass(type(v), torch.Tensor) and type(k) in (str, int) for k, v in items):
                named = {str(k): v for k, v in items if _is_dense(v) and _storage(v) not in taken}
                if shapes <= Counter(tensor.shape for tensor in named.values()):
                    taken.update(map(_storage, named.values()))
                    yield named
