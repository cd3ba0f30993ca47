"""Switches off the trackers that we know, so that a script goes on. Any other one is stopped."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason

_TRACKIOS_TARGETS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
_wrap, _convert = partial(patches.wrap, Reason.TRACKERS), partial(patches.convert, Reason.TRACKERS)


class Sandbox(NamedTuple):
    """What the protection lends to a tracker."""

    folder: Path
    refuse: Callable[[str], object]
    """Stops the script, since it asks for this."""


@dataclass(frozen=True)
class Tracker:
    """How one is switched off."""

    package: str
    variables: dict[str, str] = field(default_factory=dict)
    adapt: Callable[[Sandbox, Any], None] = lambda sandbox, module: None
    """A script's own arguments would override the variables, so this overrides those in turn."""

    def switch_off(self, sandbox: Sandbox) -> None:
        os.environ.update(self.variables)
        register_post_import_hook(partial(self.adapt, sandbox), self.package)


def _with(**overrides: object) -> Callable[..., Any]:
    return lambda original, *args, **options: original(*args, **options | overrides)


def _wandb(sandbox: Sandbox, module: Any) -> None:
    def refuse(name: str, *_: Any, **__: Any) -> None:
        sandbox.refuse(f"wandb's {name}")

    def init(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        run = original(*args, **options | {"mode": "disabled"})
        for name in ("use_artifact", "use_model"):  # They would return None.
            for owner in (run, module):
                setattr(owner, name, partial(refuse, name))
        return run

    _wrap(module, "init", init)
    _wrap(module, "login", lambda *_, **__: True)


def _mlflow(sandbox: Sandbox, module: Any) -> None:
    """Gives MLflow a store in a temporary folder, since it cannot be switched off."""
    store = (sandbox.folder / "mlflow").as_uri()
    names = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
    os.environ.update(dict.fromkeys(names, store), MLFLOW_ALLOW_FILE_STORE="true")
    for setter in ("set_tracking_uri", "set_registry_uri"):
        getattr(module, setter)(store)
        _convert(module, setter, uri=lambda _: store)
    ours = dict.fromkeys(("tracking_uri", "registry_uri"), lambda _: store)
    _convert(module.MlflowClient, "__init__", **ours)


def _comet(sandbox: Sandbox, module: Any) -> None:
    _convert(module, "start", online=lambda _: False)
    _convert(module.Experiment, "__init__", disabled=lambda _: True)
    _wrap(module, "login", lambda *_, **__: None)


def _swanlab(sandbox: Sandbox, module: Any) -> None:
    _wrap(module, "init", _with(mode="disabled"))
    _wrap(module, "login", lambda *_, **__: True)


def _trackio(sandbox: Sandbox, module: Any) -> None:
    """Takes Trackio's targets away.

    With no target it keeps to local files. An empty variable would count as a target.
    """

    def init(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        for name in _TRACKIOS_TARGETS:
            os.environ.pop(f"TRACKIO_{name.upper()}", None)
            options.pop(name, None)
        return original(*args[:3], **options)

    _wrap(module, "init", init)


def _neptune(sandbox: Sandbox, module: Any) -> None:
    if hasattr(module, "Run"):
        _convert(module.Run, "__init__", mode=lambda _: "debug")


_COMET_OFF = {
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "COMET_START_ONLINE": "0",
}
TRACKERS = (
    Tracker("clearml", {"CLEARML_OFFLINE_MODE": "1"}),
    Tracker("comet_ml", _COMET_OFF, _comet),
    Tracker("mlflow", {"MLFLOW_DISABLE_TELEMETRY": "true"}, _mlflow),
    Tracker("neptune", {"NEPTUNE_MODE": "debug"}, _neptune),
    Tracker("swanlab", {"SWANLAB_MODE": "disabled"}, _swanlab),
    Tracker("trackio", {}, _trackio),
    Tracker("wandb", {"WANDB_ERROR_REPORTING": "false", "WANDB_MODE": "disabled"}, _wandb),
)
