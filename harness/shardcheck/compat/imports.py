"""Hooks that run once a module has been imported whole, whenever they are registered."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt


def register_post_import_hook(hook: Callable[[ModuleType], object], name: str) -> None:
    """wrapt's function, which by itself would call the hook on a module that is half imported.

    A script that imports Lightning before torch brings that about: we start inside Lightning's
    `import torch`. Python tells of the end of a running import only by resetting a flag.
    """
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if not (module and spec and getattr(spec, "_initializing", False)):
        return wrapt.register_post_import_hook(hook, name)
    kind: Any = type(spec)

    def notice_the_end(spec: Any, attribute: str, value: Any) -> None:
        kind.__setattr__(spec, attribute, value)
        if attribute == "_initializing" and not value:
            object.__setattr__(spec, "__class__", type(spec).__base__)
            if name in sys.modules:  # Otherwise the import has failed.
                hook(sys.modules[name])

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": notice_the_end})
