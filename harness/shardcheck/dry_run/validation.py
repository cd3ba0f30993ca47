"""The checks of a collective's arguments that NCCL and gloo make, and a dry run would skip."""

from typing import Any

import torch


def validate(
    op: str,
    arguments: dict[str, Any],
    inputs: list[torch.Tensor],
    outputs: list[torch.Tensor],
    size: int,
) -> None:
    for name in ("root_rank", "dst", "src"):
        if not 0 <= arguments.get(name, 0) < size:
            raise ValueError(f"{op}: there is no rank {arguments[name]} in a group of {size}")
    if op == "all_to_all" and "input" in arguments:
        for side in ("input", "output"):
            _validate_split(side, len(arguments[side]), arguments[f"{side}_split_sizes"], size)
    elif op in ("all_gather", "gather", "reduce_scatter", "scatter") and inputs and outputs:
        parts, whole = (outputs, inputs) if op.endswith("scatter") else (inputs, outputs)
        part, total = (sum(tensor.numel() for tensor in each) for each in (parts, whole))
        is_listed = len(whole) != len(parts)  # Then the ranks' parts may differ in size.
        if is_listed and len(whole) != size * len(parts):
            raise ValueError(f"{op}: the list has {len(whole)} tensors for {size} ranks")
        if not is_listed and total != size * part:
            raise ValueError(
                f"{op}: the whole has {total} elements, and {size} ranks with {part} each make "
                f"{size * part}"
            )
    if len({tensor.dtype for tensor in (*inputs[:1], *outputs[:1])}) > 1:
        raise TypeError(f"{op}: the input is {inputs[0].dtype}, and the output {outputs[0].dtype}")


def _validate_split(side: str, rows: int, splits: list[int], size: int) -> None:
    if not splits and rows % size:
        raise ValueError(
            f"all_to_all: the {rows} rows of its {side} do not divide among {size} ranks"
        )
    if splits and (len(splits), sum(splits)) != (size, rows):
        raise ValueError(
            f"all_to_all: its {side} has {rows} rows for {size} ranks, and its {len(splits)} split "
            f"sizes add up to {sum(splits)}"
        )
