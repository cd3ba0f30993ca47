"""torch's global state, where it has a public way to set it and none to read it."""

import sys
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_PRECISIONS = [
    ("generic", "all"),
    *(("cuda", op) for op in ("all", "matmul", "conv", "rnn")),
    *(("mkldnn", op) for op in ("all", "matmul", "conv", "rnn")),
]


def autoload_vendors() -> None:
    """What `import torch` does last, and the fork server puts off."""
    torch._import_device_backends()


def inherited_a_device() -> bool:
    """Whether the parent of this fork had started a device's runtime, or loaded a vendor's."""
    is_taken = torch._C._get_privateuse1_backend_name() != "privateuseone"
    return is_taken or torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork()


def global_hooks() -> dict[str, dict[Any, Any]]:
    modules = (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    return {
        name.strip("_").replace("_", " "): value
        for module in modules
        for name, value in vars(module).items()
        if name.startswith("_global_") and name.endswith("_hooks")
    }


def active_modes() -> list[str]:
    """Contexts that were entered and not left."""
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    names = [type(mode).__name__ for mode in modes if mode is not _default_device_context()]
    names += ["inference_mode"] if torch.is_inference_mode_enabled() else []
    names += (
        ["saved_tensors_hooks"] if torch._C._autograd._top_saved_tensors_default_hooks(True) else []
    )
    return names


def _default_device_context() -> Any:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def default_device() -> torch.device | None:
    """Returns the default device, or None if none was set. torch would then say the CPU."""
    context = _default_device_context()
    return context.device if context else None


def set_default_device(device: torch.device | None) -> None:
    torch.set_default_device(device)
    if device is None:  # In torch 2.8, `get_default_device` raises on the None that this leaves.
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


def print_options() -> dict[str, Any]:
    """The live values behind `torch.set_printoptions`."""
    return vars(torch._tensor_str.PRINT_OPTS)


def validates_distributions() -> bool:
    return torch.distributions.Distribution._validate_args


def precision() -> tuple[Any, ...]:
    """The flags of torch 2.8, and the finer ones that came later. Mixing them makes reads raise."""
    old: list[Any] = []
    for read in (torch.get_float32_matmul_precision, torch._C._get_cudnn_allow_tf32):
        try:
            old.append(read())
        except RuntimeError:
            old.append(None)
    read_fine = getattr(torch._C, "_get_fp32_precision_getter", None)
    return (*old, [read_fine(*key) for key in _PRECISIONS] if read_fine else [])


def uses_tf32(device_type: str, in_convolutions: bool) -> bool:
    """A flag that cannot be read may be on."""
    matmul, cudnn, _ = precision()
    return device_type == "cuda" and cudnn is not False if in_convolutions else matmul != "highest"


def turn_tf32_off() -> bool:
    """Turns TF32 off, by both of torch's sets of flags.

    Returns whether it was on for matrix products.
    """
    matmul, _, fine = precision()
    set_precision(("highest", False, ["ieee"] * len(fine)))
    return matmul != "highest"


def set_precision(flags: tuple[Any, ...]) -> None:
    matmul, cudnn, fine = flags
    if matmul is not None:
        torch.set_float32_matmul_precision(matmul)
    if cudnn is not None:
        torch._C._set_cudnn_allow_tf32(cudnn)
    for key, value in zip(_PRECISIONS, fine, strict=False):
        torch._C._set_fp32_precision_setter(*key, value)
