"""The private names of torch that adding a device takes. torch's own guide to it uses them."""

from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch

_AUTOCAST = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("AutocastPrivateUse1"))
_AUTOCAST = _AUTOCAST.add(torch._C.DispatchKey.AutocastCPU)


def outside_device() -> str | None:
    """The name of the device that holds torch's one slot for outsiders."""
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def register_device_module(name: str, module: ModuleType) -> None:
    torch._register_device_module(name, module)


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def operator(namespace: str, name: str) -> Any:
    """`name` may have an overload, as "mm.dtype" has."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def signature_of(op: Any) -> str:
    """Returns an operator's schema, from the opening bracket on."""
    return "".join(str(op._schema).partition("(")[1:])
