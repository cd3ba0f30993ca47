"""The tensors in a pytree. Batches and outputs also come in containers that nobody registered with
torch, so any dataclass, mutable mapping, list or tuple counts as a node too.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch

from shardcheck.compat.tensors import tree_leaves, tree_map


def tensors_in(tree: Any) -> Iterator[torch.Tensor]:
    for leaf in [tree] if isinstance(tree, torch.Tensor) else tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif children := _children(leaf):
            yield from tensors_in(children)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    return tree_map(partial(_map_leaf, change), tree)


def _map_leaf(change: Callable[[torch.Tensor], torch.Tensor], leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return change(leaf)
    if not (children := _children(leaf)):
        return leaf
    children = map_tensors(change, children)
    if isinstance(leaf, list | tuple):
        return type(leaf)(children.values())
    leaf = copy.copy(leaf)  # Not `dataclasses.replace`, which runs `__init__` again.
    for key, child in children.items():
        if isinstance(leaf, MutableMapping):
            leaf[key] = child
        else:
            object.__setattr__(leaf, key, child)
    return leaf


def _children(leaf: Any) -> dict[Any, Any]:
    if isinstance(leaf, MutableMapping):
        return dict(leaf)
    if isinstance(leaf, list | tuple):
        return dict(enumerate(leaf))
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        names = (field.name for field in dataclasses.fields(leaf))
        return {name: getattr(leaf, name) for name in names if hasattr(leaf, name)}
    return {}
