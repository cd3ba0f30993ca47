"""Values for patches: those that only users' code sees, and those for a built-in class."""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

_SEE_THE_TRUTH = ("torch.", "triton.", "shardcheck.", "shardcheck_backends.", "shardcheck_sim.")
_TORCHS_USERS = ("torch.testing.", "torch.distributed.run.")
_CHECK_THEIR_BUILD = ("torchvision.extension.", "torchaudio._extension.")
vendors: list[str] = [*_CHECK_THEIR_BUILD]
"""More packages that must know which device they are on, each with a final dot."""
answered: set[str] = set()
"""The names for which users' code has got an answer of ours."""


def is_read_by_a_user() -> bool:
    """Whether the property whose getter calls this is being read by the user's code.

    If torch believed in CUDA, it would take CUDA's paths.
    """
    reader = f"{sys._getframe(2).f_globals.get('__name__')}."
    return reader.startswith(_TORCHS_USERS) or not reader.startswith((*_SEE_THE_TRUTH, *vendors))


def _overlaid(module: ModuleType, name: str, value: Any) -> property:
    """What a test assigns, as by `mock.patch`, holds for everyone."""
    real, original = vars(module), vars(module).get(name)

    def read(_: object) -> Any:
        if real.get(name) is original and is_read_by_a_user():
            answered.add(name)
            return value
        if name not in real:
            raise AttributeError(name)
        return real[name]

    return property(read, lambda _, new: real.update({name: new}), lambda _: real.pop(name))


def overlay(module: ModuleType, values: Mapping[str, Any]) -> None:
    """Give these attributes other values for users' code than for torch's own."""
    attributes = {name: _overlaid(module, name, value) for name, value in values.items()}
    patches.replace(Reason.CUDA, module, "__class__", type("module", (type(module),), attributes))


class CudaAlias(str):
    """A name that equals another too. Hashing, `in` and formatting go by its own spelling."""

    other: str

    def __new__(cls, spelling: str, other: str) -> "CudaAlias":
        (name := super().__new__(cls, spelling)).other = other
        return name

    def __eq__(self, given: object) -> bool:
        return isinstance(given, str) and str(given) in (str(self), self.other)

    def __ne__(self, given: object) -> bool:
        return not self == given

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)

    __hash__ = str.__hash__
