"""Tensors inside lists, tuples, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch


def _fields(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return []


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, MutableMapping | list | tuple):
        for item in value.values() if isinstance(value, MutableMapping) else value:
            yield from tensors_in(item)
    else:
        for name in _fields(value):
            yield from tensors_in(getattr(value, name))


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = map_tensors(change, item)
        return result
    if names := _fields(value):
        value = copy.copy(value)  # Not `dataclasses.replace`, which runs `__init__` again.
        for name in names:
            object.__setattr__(value, name, map_tensors(change, getattr(value, name)))
    return value
