"""The three ways in which a name of torch's is given another meaning."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper, wraps
from types import MethodType, ModuleType
from typing import Any

_SEE_THE_TRUTH = ("torch.", "triton.", "shardcheck.", "shardcheck_backends.", "shardcheck_sim.")
vendors: list[str] = []
"""More packages that must know which device they are on, each with a final dot."""


def is_read_by_a_user() -> bool:
    """In a property's getter. If torch believed in CUDA, it would take CUDA's paths."""
    reader = f"{sys._getframe(2).f_globals.get('__name__')}."
    return reader.startswith("torch.testing.") or not reader.startswith((*_SEE_THE_TRUTH, *vendors))


def _overlaid(module: ModuleType, name: str, value: Any) -> property:
    """What a test assigns, as by `mock.patch`, holds for everyone."""
    real, original = vars(module), vars(module).get(name)

    def read(_: object) -> Any:
        if real.get(name) is original and is_read_by_a_user():
            return value
        if name not in real:
            raise AttributeError(name)
        return real[name]

    return property(read, lambda _, new: real.update({name: new}), lambda _: real.pop(name))


def overlay(module: ModuleType, values: Mapping[str, Any]) -> None:
    """Give these attributes other values for users' code than for torch's own."""
    attributes = {name: _overlaid(module, name, value) for name, value in values.items()}
    module.__class__ = type("module", (type(module),), attributes)


class Replacement:
    """Takes a built-in function's place, and equals it, since torch's tables are keyed by those."""

    def __init__(self, original: Callable[..., Any], call: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self._original, self._call = original, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._original, *args, **kwargs)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        is_method = owner is not None and inspect.ismethoddescriptor(self._original)
        return MethodType(self, owner) if is_method else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> str:
        return self._original.__name__


def stand_in(original: type, make: Callable[..., Any]) -> type:
    """The same for a built-in class, whose constructor cannot be replaced."""
    behaviour = {
        "__call__": staticmethod(make),
        "__instancecheck__": staticmethod(original.__instancecheck__),
        "__subclasscheck__": lambda cls, other: other is cls or issubclass(other, original),
        "__getattr__": staticmethod(partial(getattr, original)),
        "__eq__": lambda cls, other: other is cls or other is original,
        "__hash__": lambda cls: hash(original),
    }
    metaclass = type("type", (type,), behaviour)
    return metaclass(original.__name__, (), {"__module__": original.__module__})


def converting(function: Callable[..., Any], **converters: Callable[[Any], Any]) -> Any:
    """The function, with each named argument or its default passed through a converter."""
    signature = inspect.signature(function)

    @wraps(function)
    def converted(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        bound = signature.bind(*args, **kwargs)
        for name, convert in converters.items():
            default = signature.parameters[name].default
            bound.arguments[name] = convert(bound.arguments.get(name, default))
        return function(*bound.args, **bound.kwargs)

    return converted
