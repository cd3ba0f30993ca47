"""Finds a script's models, and says what their parameters are called and who else holds them."""

import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.modules import module as hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from shardcheck.compat import fsdp, fsdp1
from shardcheck.compat.modules import clean_name
from shardcheck.integrations import INTEGRATIONS
from shardcheck.oracle import shards
from shardcheck.oracle.shards import Piece
from shardcheck.protocol.scripts import PRESUMED

_WRAPPERS = (DistributedDataParallel, nn.DataParallel)


@dataclass(eq=False)
class LocalParameter:
    """This rank's part of one parameter."""

    name: str
    tensor: nn.Parameter
    """The one that an optimizer should hold."""
    peers: str = PRESUMED
    """The ranks over which a wrapper or a mesh lays it out."""
    span: fsdp1.Span | None = None
    working: torch.Tensor | None = None
    """What forward computes with, if the optimizer steps a copy."""

    @property
    def shape(self) -> torch.Size:
        return self.span.shape if self.span else self.tensor.shape

    @cached_property
    def part(self) -> str:
        """The same on peers that hold the same elements."""
        if isinstance(self.tensor, DTensor):
            return str(shards.bounds(self.tensor))
        return str(list(self.tensor.shape)) if self.peers == PRESUMED else ""

    def piece(self) -> Piece:
        """Returns where this rank's elements lie in the whole parameter."""
        if not self.span:
            return Piece(self.tensor)
        _, start, length, offset = self.span
        places = None if offset is None else range(offset, offset + length)
        return Piece(self.tensor, range(start, start + length), places)


@dataclass(eq=False)
class Model:
    """A module that is no other's child, as it is now."""

    names: dict[nn.Module, str]
    params: list[LocalParameter] = field(default_factory=list)
    mirrors: list[LocalParameter] = field(default_factory=list)
    """The replicated parameters of which an optimizer steps only a copy."""
    wrappers: list[DistributedDataParallel] = field(default_factory=list)
    units: list[fsdp.Unit] = field(default_factory=list)
    data_parallel: set[int] = field(default_factory=set)

    @cached_property
    def only_wrapping(self) -> set[nn.Module]:
        """The modules that share their name with a child."""
        named = self.names.items()
        return {m for m, name in named if name in map(self.names.get, m.children())}


class Models:
    """Learns of every module as it gets a child or a parameter."""

    def __init__(self) -> None:
        # By identity, since `==` on one of torchmetrics' modules makes another module.
        self._parents, self._owners, self._prefixes = (WeakIdKeyDictionary() for _ in range(3))
        self._taken: set[str] = set()
        self._described: dict[nn.Module, Model] = {}
        hooks.register_module_module_registration_hook(self._note_child)
        hooks.register_module_parameter_registration_hook(self._note_parameter)

    def _note_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and not torch.compiler.is_compiling():
            alive = [each for each in self._parents.get(child, ()) if each() is not None]
            self._parents[child] = [*alive, weakref.ref(parent)]
            self.forget()

    def _note_parameter(self, module: nn.Module, name: str, parameter: object) -> None:
        if not torch.compiler.is_compiling():
            self._owners[module] = None
            self.forget()

    def forget(self) -> None:
        self._described = {}

    def around(self, module: nn.Module) -> Model:
        """A script may call only the children of its model, as Lightning does."""
        if module not in self._described:
            model = self._describe(self._top(module))
            self._described |= dict.fromkeys(model.names if model.params else (), model)
            return model
        return self._described[module]

    def holding(self, parameters: set[torch.Tensor]) -> list[Model]:
        """Finds the models with these parameters, if no hook sees their calls, as when compiled."""
        owners = [m for m in self._owners if not parameters.isdisjoint(m.parameters(recurse=False))]
        models = dict.fromkeys(map(self.around, owners))
        return sorted(models, key=lambda model: model.params[0].name)

    def _top(self, module: nn.Module) -> nn.Module:
        path = [module]
        while parents := [
            parent
            for reference in self._parents.get(path[-1], ())
            if (parent := reference()) is not None
            and id(parent) not in map(id, path)
            and id(path[-1]) in map(id, parent.children())
        ]:
            path.append(max(reversed(parents), key=_rank_as_parent))
        return path[-1]

    def _describe(self, top: nn.Module) -> Model:
        model = Model(dict(_named_modules(top, "", set())))
        model.params = list(_params(top, model))
        prefix = self._prefix(model)
        model.names = {module: prefix + name for module, name in model.names.items()}
        for param in model.params:
            param.name = prefix + param.name
        return model

    def _prefix(self, model: Model) -> str:
        """Empty, unless an earlier model has parameters of the same names."""
        core = [module for module, name in model.names.items() if not name][-1]
        if not model.params:
            return f"{type(core).__name__}:"
        if core not in self._prefixes:
            prefix, number = "", 1
            while not self._taken.isdisjoint(names := [prefix + h.name for h in model.params]):
                prefix = f"model {(number := number + 1)}:"
            self._prefixes[core] = prefix
            self._taken.update(names)
        return str(self._prefixes[core])


def _rank_as_parent(module: nn.Module) -> bool:
    """A slice of a `ModuleList` is a parent too, and lives on in a reference cycle at times."""
    return not isinstance(module, nn.ModuleList | nn.ModuleDict)


def _named_modules(
    module: nn.Module, name: str, seen: set[nn.Module]
) -> Iterator[tuple[nn.Module, str]]:
    """A wrapper has the name of what it wraps."""
    seen.add(module)
    yield module, name
    for attribute, child in module.named_children():
        if child not in seen:
            place = name if isinstance(module, _WRAPPERS) else clean_name(f"{name}.{attribute}")
            yield from _named_modules(child, place.lstrip("."), seen)


def _params(top: nn.Module, model: Model) -> Iterable[LocalParameter]:
    tensors: dict[nn.Module, dict[str, nn.Parameter]] = {
        module: dict(module.named_parameters(recurse=False)) for module in model.names
    }
    groups: dict[torch.Tensor, str] = {}
    spans: dict[tuple[nn.Module, str], fsdp1.Span] = {}
    model.units = fsdp.units(top, model.names)
    for unit in model.units:
        model.data_parallel.update(fsdp.averaging_ranks(unit))
        for module, attribute, tensor in fsdp.sharded_parameters(unit):
            tensors.get(module, {})[attribute] = tensor
    for wrapper in model.names:
        if isinstance(wrapper, DistributedDataParallel):
            ranks = dist.get_process_group_ranks(wrapper.process_group)
            model.wrappers.append(wrapper)
            model.data_parallel.update(ranks)
            for name, tensor in wrapper.module.named_parameters():
                groups[tensor] = "" if name in wrapper.parameters_to_ignore else str(ranks)
        elif isinstance(wrapper, FullyShardedDataParallel):
            replicas, ranks = fsdp1.ranks(wrapper)
            model.data_parallel.update(ranks)
            for module, attribute, tensor, part in fsdp1.spans(wrapper):
                tensors[module][attribute], spans[module, attribute] = tensor, part
                groups[tensor] = str(replicas)
    found: dict[object, LocalParameter] = {}
    every = [each for own in tensors.values() for each in own.values()]
    masters = dict(pair for integration in INTEGRATIONS for pair in integration.masters(every))
    for module, own in tensors.items():
        for attribute, tensor in own.items():
            span = spans.get((module, attribute))
            is_flat = span is None and tensor in groups and attribute == fsdp1.FLAT_NAME
            if not is_flat and not nn.parameter.is_lazy(tensor):
                name = f"{model.names[module]}.{attribute}".lstrip(".")
                key = (module, attribute) if span and span.offset is not None else tensor
                group = _mesh_ranks(tensor) or groups.get(tensor, PRESUMED)
                found.setdefault(key, LocalParameter(name, tensor, group, span))
    for param in found.values():
        if not (master := masters.get(param.tensor)):
            yield param
            continue
        model.data_parallel.update(master.ranks)
        if master.working is param.tensor:
            group = str(master.ranks) if master.ranks else PRESUMED
            model.mirrors.append(LocalParameter(f"the model's {param.name}", param.tensor, group))
        if master.tensor is not None:
            yield LocalParameter(param.name, master.tensor, "", master.span, master.working)  # type: ignore[arg-type]


def _mesh_ranks(tensor: torch.Tensor) -> str:
    return str(tensor.device_mesh.mesh.tolist()) if isinstance(tensor, DTensor) else ""
