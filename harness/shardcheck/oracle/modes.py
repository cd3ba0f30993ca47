"""Which modules compute something else in training mode than in evaluation mode."""

import inspect
from functools import lru_cache
from types import CodeType

from torch import nn


def reads_mode(module: nn.Module) -> bool:
    if isinstance(module, nn.Dropout):
        return module.p > 0
    kind: type = type(module)
    own = vars(module).get("forward")
    return _class_reads_mode(kind) or (own is not None and _reads_mode(own))


@lru_cache(1024)
def _class_reads_mode(kind: type) -> bool:
    bases = (base for base in kind.__mro__ if base not in nn.Module.__mro__)
    return any(_reads_mode(member) for base in bases for member in vars(base).values())


def _reads_mode(member: object) -> bool:
    member = member.fget if isinstance(member, property) else member
    function = inspect.unwrap(member) if inspect.isroutine(member) else None  # type: ignore[arg-type]
    return _names_mode(getattr(function, "__code__", None))


def _names_mode(code: object) -> bool:
    if not isinstance(code, CodeType):
        return False
    return "training" in code.co_names or any(map(_names_mode, code.co_consts))
