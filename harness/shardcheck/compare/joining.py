"""Joins the ranks' batches into the one that a single process would have read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from shardcheck.oracle.pytrees import map_tensors, tensors_in

_PADDING: dict[object, int] = {
    "input_ids": 0,
    "token_type_ids": 0,
    "attention_mask": 0,
    "labels": -100,
}


class CannotJoin(Exception):
    """The ranks' batches make no single batch. The message says why."""


def join(batches: list[Any], key: object = "") -> Any:
    """Tensors along dimension 0. What is no tensor is the first's, but for lists of samples."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return _tensors(_padded(batches, key))
    if isinstance(first, list | tuple) and not any(True for _ in tensors_in(first)):
        return [each for batch in batches for each in batch]
    if isinstance(first, Mapping) and all(batch.keys() == first.keys() for batch in batches):
        for key in first:
            first[key] = join([batch[key] for batch in batches], key)  # type: ignore[index]
        return first
    if type(first) in (list, tuple) and len(set(map(len, batches))) == 1:
        return type(first)(join(list(column)) for column in zip(*batches, strict=True))
    columns = [list(tensors_in(batch)) for batch in batches]
    if len(set(map(len, columns))) > 1 or not (
        columns[0] or callable(first) or isinstance(first, int | float | str | None)
    ):
        raise CannotJoin(f"a {type(first).__name__} in them has no form to be joined in")
    joined = (_tensors(list(column)) for column in zip(*columns, strict=True))
    return map_tensors(lambda _: next(joined), first)


def _padded(column: list[torch.Tensor], key: object) -> list[torch.Tensor]:
    """Pads a tokenizer's tensors to one length. Their mask and labels say what is padding."""
    if key not in _PADDING or any(each.ndim != 2 for each in column):
        return column
    length = max(each.size(1) for each in column)
    return [
        functional.pad(each, (0, length - each.size(1)), value=_PADDING[key]) for each in column
    ]


def _tensors(column: list[torch.Tensor]) -> torch.Tensor:
    if len({each.shape[1:] for each in column}) > 1:
        raise CannotJoin(
            f"they have the shapes {' and '.join(str(tuple(t.shape)) for t in column)}"
        )
    if column[0].ndim:
        return torch.cat(column)
    if not all(map(column[0].equal, column)):
        raise CannotJoin("a number in them differs")
    return column[0]
