"""Uses each public name of `torch.cuda` and its neighbours, and fails on any that merely raises."""

import fnmatch
import importlib
import inspect
import pkgutil
import types
import warnings

import torch
import torch.distributed as dist

from shardcheck.translation import NoCounterpart

NEIGHBOURS = ["torch.backends.cuda", "torch.backends.cudnn", "torch.version", "torch.accelerator"]
PARTS = [part.name for part in pkgutil.iter_modules(torch.cuda.__path__) if part.name[0] != "_"]
MODULES = ["torch.cuda", *(f"torch.cuda.{name}" for name in PARTS), *NEIGHBOURS]
"""Of `torch.distributed`, only the names with "nccl" in them know of CUDA."""

query = torch.ones(1, 1, 8, 8, device="cuda")
attention = torch.backends.cuda.SDPAParams(query, query, query, None, 0.0, False, False)
ARGUMENTS = {
    "enable_*": (True,),
    "allow_*": (False,),
    "can_use_*": (attention,),
    "manual_seed*": (0,),
    "set_rng_state": (torch.cuda.get_rng_state(),),
    "set_rng_state_all": (torch.cuda.get_rng_state_all(),),
    "set_stream": (torch.cuda.current_stream(),),
    "set_device*": (0,),
    "device_of": (query,),
    "is_acceptable": (query,),
    "custom_[fb]wd": (print,),
    "[sS]tream*": (None,),
    "device*": (0,),
    "check_error": (0,),
}


def use(name, value):
    """Calls a function, with no arguments if it needs none."""
    try:
        inspect.signature(value).bind()
    except TypeError:
        [given, *_] = (v for pattern, v in ARGUMENTS.items() if fnmatch.fnmatchcase(name, pattern))
        return value(*given)
    except ValueError:
        pass
    return value()


def is_its_own(module, name, value):
    """Not an import that the module happens to have, nor a class that only holds flags."""
    home = getattr(vars(module).get(name, value), "__module__", "") or ""
    is_error = isinstance(value, type) and issubclass(value, BaseException)
    is_plain_class = isinstance(value, type) and not module.__name__.startswith("torch.cuda")
    is_callable = callable(value) and not isinstance(value, types.ModuleType)
    return is_callable and home.startswith(tuple(MODULES)) and not (is_error or is_plain_class)


warnings.simplefilter("ignore")
used, refused, broken = 0, 0, []
for module in map(importlib.import_module, MODULES):
    for name in (name for name in dir(module) if name[0] != "_"):
        if is_its_own(module, name, value := getattr(module, name)):
            try:
                use(name, value)
                used += 1
            except NoCounterpart as error:
                assert name in str(error), error
                refused += 1
            except Exception as error:
                broken.append(f"{module.__name__}.{name}: {error!r}")
assert not broken, "\n".join(broken)
assert dist.is_nccl_available() and dist.is_backend_available("nccl")
dist.init_process_group("nccl", pg_options=dist.ProcessGroupNCCL.Options(True))
assert torch.backends.cudnn.version() and torch.backends.cuda.is_built() and torch.version.cuda
print(f"{used} names were answered, and {refused} refused")
