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


class Overlay:
    """An attribute that has another value for users' code than for torch's own.

    Were torch to believe in CUDA, it would take paths that only CUDA has.
    """

    def __init__(self, real: Callable[[Any], Any], translated: Callable[[Any], Any]) -> None:
        self._real, self._translated = real, translated

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None:
            return self
        caller = f"{sys._getframe(1).f_globals.get('__name__')}."
        is_user = caller.startswith("torch.testing.") or not (
            caller.startswith(_SEE_THE_TRUTH) or caller.startswith(tuple(vendors))
        )
        return (self._translated if is_user else self._real)(owner)


class _ModuleOverlay(Overlay):
    """What a test assigns, as by `mock.patch`, holds for everyone."""

    def __init__(self, module: ModuleType, name: str, value: Any) -> None:
        original = vars(module).get(name)

        def real(_: object) -> Any:
            if name not in vars(module):
                raise AttributeError(name)
            return vars(module)[name]

        super().__init__(real, lambda _: value if vars(module).get(name) is original else real(_))
        self._name = name

    def __set__(self, module: ModuleType, value: Any) -> None:
        vars(module)[self._name] = value

    def __delete__(self, module: ModuleType) -> None:
        del vars(module)[self._name]


def overlay(module: ModuleType, values: Mapping[str, Any]) -> None:
    attributes = {name: _ModuleOverlay(module, name, value) for name, value in values.items()}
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
        bound = signature.bind(*args, **kwargs)
        for name, convert in converters.items():
            default = signature.parameters[name].default
            bound.arguments[name] = convert(bound.arguments.get(name, default))
        return function(*bound.args, **bound.kwargs)

    return converted
