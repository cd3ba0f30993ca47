"""The compiler's caches and settings, and the patches that it makes to torch on first use."""

from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from importlib import import_module
from typing import Any

import torch._dynamo
from torch._dynamo import eval_frame, mutation_guard

CONFIG_MODULES = ("torch._dynamo.config", "torch._inductor.config", "torch._functorch.config")


def reset() -> None:
    """`torch.compiler.reset` takes milliseconds even where nothing was compiled."""
    if torch._dynamo.convert_frame.input_codes.seen:
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
    # Its first use turns off the distributions' validation, which is put back after each test.
    eval_frame.TorchPatcher.patch.cache_clear()


def is_first_use_patch(value: object) -> bool:
    """Whether this is one of the patches that dynamo makes when it is first used.

    dynamo tags every new module, and keeps itself out of tracers and optimizers.
    """
    tags_modules = getattr(value, "__module__", None) == mutation_guard.__name__
    return tags_modules or getattr(value, "_torchdynamo_disable", None) is True


def overrides(module_name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """How to read and write all overrides of a config module. Its own reader copies each value."""
    config: Any = import_module(module_name)
    entries = list(config._config.values())

    def forget_summaries() -> None:
        """The module caches a hash and a dict of its settings."""
        if hasattr(config, "_hash_dirty_var"):
            config._hash_dirty_var.set(True)
            config._get_dict_dirty_keys_var.set(None)
        else:
            config._is_dirty = True

    if isinstance(entries[0].user_override, ContextVar):
        unset = {entry.user_override: Context().run(entry.user_override.get) for entry in entries}

        def read_variables() -> dict[Any, Any]:
            """A context lists the few that were ever set, of many hundreds."""
            ever_set = copy_context().items()
            return {key: value for key, value in ever_set if unset.get(key, value) is not value}

        def write_variables(values: dict[Any, Any]) -> None:
            for variable in read_variables() | values:
                variable.set(values.get(variable, unset[variable]))
            forget_summaries()

        return read_variables, write_variables

    def write_entries(values: list[Any]) -> None:
        for entry, value in zip(entries, values, strict=True):
            entry.user_override = value
        forget_summaries()

    return lambda: [entry.user_override for entry in entries], write_entries
