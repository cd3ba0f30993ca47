"""The listener that a rank of a comparison has beside those of `watch`."""

from typing import Any

from wrapt import register_post_import_hook

from shardcheck.compare.following import Following
from shardcheck.compare.recording import RanksRecording
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.messages import RankSpec
from shardcheck.scripts.hooks import Listener
from shardcheck.scripts.reporter import Reporter


def listener(spec: RankSpec, reporter: Reporter, folder: str, **options: Any) -> Listener:
    _keep_trackers_away()
    return (Following if "name" in options else RanksRecording)(spec, reporter, folder, **options)


def _keep_trackers_away() -> None:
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
