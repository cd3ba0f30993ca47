"""`nn.Module`s: the wrappers that rename their children, and classes with no public name."""

from functools import lru_cache

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

__all__ = ["NormBase", "checkpoint_wrapper", "clean_name", "is_compiled"]

NormBase = nn.modules.batchnorm._NormBase
"""Every layer that keeps running statistics."""
_WRAPPERS = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_orig_mod")


@lru_cache(2**16)
def clean_name(name: str) -> str:
    """A module's or parameter's name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def is_compiled(module: nn.Module) -> bool:
    """Whether the compiler runs a module's forward, so that hooks inside it see nothing."""
    is_wrapped = "_orig_mod" in module._modules or module._compiled_call_impl is not None
    return is_wrapped and torch._dynamo.eval_frame._stance.stance != "force_eager"


def unsaved_buffers(module: nn.Module, prefix: str) -> set[str]:
    """Returns the names of a module's own buffers that have `persistent=False`.

    Asking `state_dict` would run hooks and collectives.
    """
    return {f"{prefix}.{name}".lstrip(".") for name in module._non_persistent_buffers_set}
