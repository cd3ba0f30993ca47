"""An experiment tracker must not get the runs of a check."""

from typing import Any

from wrapt import register_post_import_hook

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason


def keep_trackers_away() -> None:
    """Variables switch them off. These calls would override those."""

    def wandb(module: Any) -> None:
        patches.wrap(
            Reason.TRACKERS,
            module,
            "init",
            lambda init, *args, **options: init(*args, **options | {"mode": "disabled"}),
        )

    def mlflow(module: Any) -> None:
        patches.wrap(Reason.TRACKERS, module, "set_tracking_uri", lambda *_, **__: None)

    for adapt in (wandb, mlflow):
        register_post_import_hook(adapt, adapt.__name__)
