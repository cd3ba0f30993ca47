"""Makes an unsharded copy on the host answer as FSDP2's units do."""

from torch import nn
from torch.distributed.fsdp import FSDPModule, UnshardHandle


def add_fsdp_methods(module: nn.Module) -> None:
    """Gives an unsharded copy FSDP2's methods, such as `set_requires_gradient_sync`.

    A loss may then call them on any copy of the model.
    """
    for method in vars(FSDPModule):
        if not method.startswith("_"):
            vars(module).setdefault(method, lambda *args, **kwargs: UnshardHandle())
