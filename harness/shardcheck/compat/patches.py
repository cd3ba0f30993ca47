"""The registry of all that shardcheck patches in torch, Python and other libraries.

A target is patched once. Those who need it add layers, the newest outermost, and when the last is
removed the owner gets back exactly what it had. docs/patches.md lists them.
"""

import ctypes
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

_ABSENT = object()
_IMMUTABLE = 1 << 8
_FLAGS_OFFSET = object.__basicsize__ + 19 * ctypes.sizeof(ctypes.c_void_p)
"""The offset of `tp_flags` in a type object."""
_originals: dict[int, tuple[Any, Any]] = {}
"""Each wrapper with the function that it wraps, by its id. This keeps the wrapper alive."""


class Reason(Enum):
    """Why a patch is needed."""

    WAITS = "a rank that waits there would seem to be working"
    STREAMS = "a deadlock on a device follows from the order of its streams"
    EXIT = "the verdict names the line of the exit"
    FREED = "printing a tensor whose storage was freed crashes the rank"
    DEBUGGER = "a rank has no terminal, so it uses the controller's"
    SNAPSHOTS = "ranks would all rewrite one file"
    ONE_PROCESS = "the reference is what one process computes"
    RANDOM = "a run and its reference must get the same random numbers"
    RECORD = "torch has no hook there, and the record of a step needs it"
    PRECISION = "half precision may round so much that it hides a fault"
    TRIAGE = "a dispatch mode sees neither another thread nor the end of a receive"
    DATA = "torch has no hook on what a script reads"
    EMPTY = "a verdict must not depend on what new memory held"
    LAUNCH = "a script must start its group on the ranks that there are"
    SAVES = "torch has no hook that says when a script saves"
    SKIPPING = "a step that only repeats is skipped, to reach the end of the job"
    DRY_RUN = "a dry run has neither the values of large tensors nor most of the ranks"
    COMPILE = "a backend may have no compiler, and a reference uses none"
    TORCHSCRIPT = "TorchScript's fuser knows only CUDA and the CPU, and no patch sees its dropout"
    UPLOADS = "a check may download, and must send nothing else"
    SIGNALS = "a child's exit must not interrupt a call that waits for the guard"
    TRACKERS = "no tracker may get the runs of a check"
    CUDA = 'code that names "cuda" or "nccl" must run on any backend'
    CHILDREN = "the translation and the verdicts must follow into the processes that a test starts"
    HARNESS = "another harness's tests must run on our ranks"


@dataclass(eq=False)
class _Layer:
    """A value for the target or, if it `wraps`, a function of the one below and its arguments."""

    reason: Reason
    value: Any
    wraps: bool


class _Patch:
    """One target's layers."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name, self.layers = owner, name, list[_Layer]()
        # Not `getattr`: writing back an inherited attribute would bypass a class's other parents.
        self.installed = self._own = vars(owner).get(name, _ABSENT)
        self._original: Any = getattr(owner, name, None)
        self._call: Any = self._original

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return self._call(*args, **kwargs)

        # It stays the same object, so `from torch import randn` gets later layers too.
        original: Any = self._original
        is_python = inspect.isfunction(original)
        self._wrapper = wraps(original)(dispatch) if is_python else _Builtin(original, dispatch)
        _originals[id(self._wrapper)] = self._wrapper, original
        if is_python:  # TorchScript would look for the original's globals among ours.
            vars(self._wrapper)["__prepare_scriptable__"] = lambda: original

    def change(self, how: Callable[[_Layer], object], layer: _Layer) -> None:
        how(layer)
        self._call = self._original
        for each in self.layers:
            self._call = partial(each.value, self._call) if each.wraps else each.value
        if self.layers:
            _assign(self.owner, self.name, self._wrapper if self.layers[-1].wraps else self._call)
        elif self.name == "__class__":
            self.owner.__class__ = self._original
        elif self._own is _ABSENT:
            delattr(self.owner, self.name)
        else:
            _assign(self.owner, self.name, self._own)
        self.installed = vars(self.owner).get(self.name, _ABSENT)


def _assign(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type) and owner.__flags__ & _IMMUTABLE:  # As `torch.device` is.
        flags = ctypes.c_ulong.from_address(id(owner) + _FLAGS_OFFSET)
        if flags.value != owner.__flags__:
            raise NotImplementedError(f"{owner} cannot be patched in this build of Python")
        flags.value &= ~_IMMUTABLE  # Only `setattr` also updates a slot such as `__str__`.
        setattr(owner, name, value)
        flags.value |= _IMMUTABLE
    else:
        setattr(owner, name, value)


class _Builtin:
    """Takes a built-in function's place, and equals it, since torch's tables are keyed by those."""

    def __init__(self, original: Callable[..., Any], call: Callable[..., Any]) -> None:
        update_wrapper(self, original, updated=())
        self._original, self._call = original, call
        self._is_method = inspect.ismethoddescriptor(original)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return MethodType(self, owner) if owner is not None and self._is_method else self

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce__(self) -> str:
        return self._original.__name__


def stand_in(original: type, make: Callable[..., Any]) -> type:
    """Takes the place of a built-in class, whose constructor cannot be replaced, and equals it."""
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


_patches: dict[tuple[int, str], _Patch] = {}


def _install(owner: Any, name: str, layer: _Layer) -> ExitStack:
    patch = _patches.get(key := (id(owner), name))
    if not patch or vars(owner).get(name, _ABSENT) is not patch.installed:  # Others patch too.
        patch = _patches[key] = _Patch(owner, name)
    patch.change(patch.layers.append, layer)
    (removal := ExitStack()).callback(patch.change, patch.layers.remove, layer)
    return removal


def replace(reason: Reason, owner: Any, name: str, value: Any) -> ExitStack:
    """Sets an attribute to a value.

    Like every patch here, it stays until the result is closed, as by `with`.
    """
    return _install(owner, name, _Layer(reason, value, wraps=False))


def wrap(reason: Reason, owner: Any, name: str, around: Callable[..., Any]) -> ExitStack:
    """Calls go to `around(original, *args, **kwargs)`."""
    return _install(owner, name, _Layer(reason, around, wraps=True))


def convert(
    reason: Reason,
    owner: Any,
    name: str,
    like: inspect.Signature | None = None,
    /,
    **converters: Callable[[Any], Any],
) -> ExitStack:
    """Passes each named argument of a function, or its default, through a converter.

    `like` is for a target that hides its signature, as one that takes `*args` does.
    """
    signature = like or inspect.signature(getattr(owner, name))

    def converted(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        bound = signature.bind(*args, **kwargs)
        for argument, converter in converters.items():
            given = bound.arguments.get(argument, signature.parameters[argument].default)
            if (value := converter(given)) is not given:  # A vendor's wrapper may not know it.
                bound.arguments[argument] = value
        return original(*bound.args, **bound.kwargs)

    return wrap(reason, owner, name, converted)


def original_of(function: Any) -> Any:
    """A function mode is handed our wrapper, whose layers the call has been through already."""
    return _originals.get(id(function), (None, function))[1]


def installed() -> Iterator[tuple[str, Reason]]:
    """Yields each target that is patched now, as `owner.name`, with each of its reasons."""
    for patch in _patches.values():
        for layer in patch.layers:
            yield f"{patch.owner.__name__}.{patch.name}", layer.reason
