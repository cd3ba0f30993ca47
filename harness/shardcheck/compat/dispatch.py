"""A dispatch mode is the one hook that sees each operator, and all of it is private."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import TorchDispatchMode

Operator = torch._ops.OpOverload


class Mode(TorchDispatchMode):
    """Sees each operator on plain tensors: below autograd, DTensor and other subclasses."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        has_no_values = any(issubclass(kind, FakeTensor | FunctionalTensor) for kind in types)
        is_tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if has_no_values or is_tracing or not isinstance(op, Operator):
            return op(*args, **(kwargs or {}))
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        return self.on_operator(op, args, kwargs or {})

    def on_operator(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def look_inside(self, op: Operator, device: torch.device, *args: Any, **kwargs: Any) -> Any:
        """Run its kernel so that this mode sees the operators which that calls."""
        key: Any = torch._C._parse_dispatch_key(torch._C._dispatch_key_for_device(device.type))
        keys = torch._C.DispatchKeySet(key)
        if op.has_kernel_for_dispatch_key(first := torch.DispatchKey.BackendSelect):
            keys = keys.add(first)
        with self:
            return op.redispatch(keys, *args, **kwargs)


def name_of(op: Operator) -> str:
    """`aten.mul`, whichever the overload."""
    return op._schema.name.replace("::", ".")


def by_name(op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs


def defaults_of(op: Operator) -> dict[str, Any]:
    return {each.name: each.default_value for each in op._schema.arguments}
