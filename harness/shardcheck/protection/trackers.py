"""Switches off the trackers that we know, so that a script goes on. Any other one is stopped."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protection import refusals
from shardcheck.protection.refusals import Harm
from shardcheck.protection.settings import Settings

_VARIABLES = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "COMET_START_ONLINE": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NEPTUNE_MODE": "debug",
    "SWANLAB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "disabled",
}
_TRACKIOS_TARGETS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
_wrap, _convert = partial(patches.wrap, Reason.TRACKERS), partial(patches.convert, Reason.TRACKERS)


def switch_off(settings: Settings) -> None:
    """A script's own arguments would override the variables, so those are overridden in turn."""
    os.environ.update(_VARIABLES)
    for name, adapt in _TRACKERS.items():
        register_post_import_hook(partial(adapt, settings), name)


def among(modules: Iterable[str]) -> str:
    """The first of these modules' packages that is switched off."""
    packages = (module.partition(".")[0] for module in modules)
    return next((package for package in packages if package in _TRACKERS), "")


def _with(**overrides: object) -> Callable[..., Any]:
    return lambda original, *args, **options: original(*args, **options | overrides)


def _wandb(settings: Settings, module: Any) -> None:
    def refuse(name: str, *_: Any, **__: Any) -> None:
        refusals.stop_here(settings, Harm.TRACKER, f"wandb's {name}")

    def init(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        run = original(*args, **options | {"mode": "disabled"})
        for name in ("use_artifact", "use_model"):  # They would return None.
            for owner in (run, module):
                setattr(owner, name, partial(refuse, name))
        return run

    _wrap(module, "init", init)
    _wrap(module, "login", lambda *_, **__: True)


def _mlflow(settings: Settings, module: Any) -> None:
    """It cannot be disabled, so it gets a store in a folder of ours."""
    store = (Path(settings.refusals).parent / "mlflow").as_uri()
    names = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
    os.environ.update(dict.fromkeys(names, store), MLFLOW_ALLOW_FILE_STORE="true")
    for setter in ("set_tracking_uri", "set_registry_uri"):
        getattr(module, setter)(store)
        _convert(module, setter, uri=lambda _: store)
    ours = dict.fromkeys(("tracking_uri", "registry_uri"), lambda _: store)
    _convert(module.MlflowClient, "__init__", **ours)


def _comet(settings: Settings, module: Any) -> None:
    _convert(module, "start", online=lambda _: False)
    _convert(module.Experiment, "__init__", disabled=lambda _: True)
    _wrap(module, "login", lambda *_, **__: None)


def _swanlab(settings: Settings, module: Any) -> None:
    _wrap(module, "init", _with(mode="disabled"))
    _wrap(module, "login", lambda *_, **__: True)


def _trackio(settings: Settings, module: Any) -> None:
    """With no target it keeps to local files. An empty variable would count as a target."""

    def init(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        for name in _TRACKIOS_TARGETS:
            os.environ.pop(f"TRACKIO_{name.upper()}", None)
            options.pop(name, None)
        return original(*args[:3], **options)

    _wrap(module, "init", init)


def _neptune(settings: Settings, module: Any) -> None:
    if hasattr(module, "Run"):
        _convert(module.Run, "__init__", mode=lambda _: "debug")


def _clearml(settings: Settings, module: Any) -> None:
    """Its variable is enough."""


_TRACKERS = {
    "clearml": _clearml,
    "comet_ml": _comet,
    "mlflow": _mlflow,
    "neptune": _neptune,
    "swanlab": _swanlab,
    "trackio": _trackio,
    "wandb": _wandb,
}
