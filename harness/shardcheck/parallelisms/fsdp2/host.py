"""Makes an unsharded copy on the host answer as FSDP2's units do."""

from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle


def add_fsdp_methods(module: nn.Module) -> None:
    """So that a loss may call `set_requires_gradient_sync` and the like on any copy."""
    for method in vars(FSDPModule):
        if not method.startswith("_"):
            vars(module).setdefault(method, lambda *args, **kwargs: UnshardHandle())
