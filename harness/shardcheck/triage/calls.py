"""One call of an operator, with its inputs kept on the host, so that it can run anywhere again."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardcheck.compat import dispatch
from shardcheck.compat.tensors import storage_id, tree_leaves, tree_map

HOST = torch.device("cpu")
_ALIGNMENT = 16
"""A copy keeps its offset modulo so many elements, as a kernel may fail only at an odd one."""
Results = dict[str, torch.Tensor]
"""A call's outputs, and its arguments afterwards, on the host and by `labelled` names."""


@dataclass(eq=False)
class Operand:
    """A tensor argument, copied to the host."""

    tensor: torch.Tensor
    is_on_device: bool


def end_of(tensor: torch.Tensor) -> int:
    """Returns the index in a tensor's storage at which its elements end."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + last + 1 if tensor.numel() else 0


def buffers(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[torch.Tensor, int, list[int]]]:
    """Yields the part of each storage that tensors use, its start, and which tensors use it."""
    sharing = defaultdict(list)
    for at, tensor in enumerate(tensors):
        sharing[(storage_id(tensor), tensor.dtype) if tensor.numel() else at].append(at)
    for places in sharing.values():
        own = [tensors[at] for at in places]
        start = min(int(each.storage_offset()) for each in own)
        start -= start % _ALIGNMENT
        length = max(max(map(end_of, own)) - start, 0)
        yield own[0].as_strided((length,), (1,), start), start, places


def relocated(
    tensors: Sequence[torch.Tensor], copy: Callable[[torch.Tensor, int], torch.Tensor]
) -> list[torch.Tensor]:
    """Copies tensors, and keeps their strides and aliasing.

    `copy` gets each buffer, and its first user's index.
    """
    moved = list(tensors)
    for flat, start, places in buffers(tensors):
        new = copy(flat, places[0])
        for at in places:
            old = tensors[at]
            moved[at] = new.as_strided(old.shape, old.stride(), old.storage_offset() - start)
    return moved


def widened(dtype: torch.dtype) -> torch.dtype:
    return (
        torch.complex128
        if dtype.is_complex
        else torch.float64
        if dtype.is_floating_point
        else dtype
    )


def labelled(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields each item in nested lists, with the expression that picks it."""
    if isinstance(value, list | tuple):
        for at, item in enumerate(value):
            yield from labelled(f"{name}[{at}]", item)
    else:
        yield name, value


def results_of(output: Any, arguments: dict[str, Any]) -> Results:
    """The arguments count too, since a schema may hide a write, and a kernel may stray."""
    given = {
        label: tensor
        for name, value in arguments.items()
        for label, tensor in labelled(name, value)
        if isinstance(tensor, torch.Tensor)
    }
    made = {
        label: torch.tensor(value, dtype=_NUMBERS[type(value)], device=HOST)
        if type(value) in _NUMBERS
        else value
        for label, value in labelled("result", output)
        if not any(value is tensor for tensor in given.values())
    }
    made = {label: value for label, value in made.items() if isinstance(value, torch.Tensor)}
    tensors = relocated([*made.values(), *given.values()], lambda flat, _: flat.to(HOST))
    return dict(zip([*made, *given], tensors, strict=True))


_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@dataclass(frozen=True)
class OperatorCall:
    """One call of an operator.

    `arguments` are by name, and the first `positional` of them were passed by position.
    """

    op: dispatch.Operator
    arguments: dict[str, Any]
    positional: int
    device: torch.device

    @classmethod
    def capture(
        cls, op: dispatch.Operator, arguments: dict[str, Any], positional: int, device: torch.device
    ) -> "OperatorCall":
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
        copies = iter(relocated(tensors, lambda flat, _: flat.to(HOST, copy=True)))

        def operand(value: Any) -> Any:
            is_tensor = isinstance(value, torch.Tensor)
            return Operand(next(copies), not value.is_cpu) if is_tensor else value

        return cls(op, tree_map(operand, arguments), positional, device)

    @property
    def name(self) -> str:
        return dispatch.name_of(self.op)

    @property
    def operands(self) -> list[Operand]:
        return [each for each in tree_leaves(self.arguments) if isinstance(each, Operand)]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [operand.tensor for operand in self.operands]

    def get(self, name: str) -> Any:
        value = self.arguments.get(name, dispatch.defaults_of(self.op).get(name))
        return tree_map(lambda each: each.tensor if isinstance(each, Operand) else each, value)

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "OperatorCall":
        new = iter(tensors)

        def operand(value: Any) -> Any:
            return replace(value, tensor=next(new)) if isinstance(value, Operand) else value

        return replace(self, arguments=tree_map(operand, self.arguments))

    def placed(self, device: torch.device, is_wide: bool = False) -> dict[str, Any]:
        """New copies of its arguments, for a run on that device."""
        operands = self.operands

        def copy(flat: torch.Tensor, at: int) -> torch.Tensor:
            place = device if operands[at].is_on_device else HOST
            return flat.to(place, widened(flat.dtype) if is_wide else flat.dtype, copy=True)

        copies = iter(relocated(self.tensors, copy))

        def place(value: Any) -> Any:
            if isinstance(value, torch.device) and value.type == self.device.type:
                return device
            if isinstance(value, torch.dtype) and is_wide:
                return widened(value)
            return next(copies) if isinstance(value, Operand) else value

        return tree_map(place, self.arguments)  # type: ignore[no-any-return]

    def invoke(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        items = list(arguments.items())
        args, kwargs = items[: self.positional], items[self.positional :]
        return function(*(value for _, value in args), **dict(kwargs))

    def on_device(self) -> Results:
        arguments = self.placed(self.device)
        return results_of(self.invoke(self.op, arguments), arguments)

    def __str__(self) -> str:
        return ", ".join(f"{name}={_described(value)}" for name, value in self.arguments.items())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _described(value: Any) -> str:
    if isinstance(value, list | tuple):
        more = [f"and {len(value) - 4} more"] if len(value) > 4 else []
        return f"[{', '.join([*map(_described, value[:4]), *more])}]"
    if not isinstance(value, Operand):
        return str(value)
    tensor = value.tensor
    parts = [f"{dtype_name(tensor.dtype)} {tuple(tensor.shape)}", f"strides {tensor.stride()}"]
    parts += [f"offset {tensor.storage_offset()}"] if tensor.storage_offset() else []
    parts += [] if value.is_on_device else ["on the host"]
    return f"<{', '.join(parts)}>"
