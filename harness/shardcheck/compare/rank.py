"""The listener that a rank of a comparison has beside those of `watch`."""

from typing import Any

from shardcheck.compare.following import Following
from shardcheck.compare.recording import RanksRecording
from shardcheck.protocol.messages import RankSpec
from shardcheck.scripts.hooks import Listener
from shardcheck.scripts.reporter import Reporter


def listener(spec: RankSpec, reporter: Reporter, folder: str, **options: Any) -> Listener:
    return (Following if "name" in options else RanksRecording)(spec, reporter, folder, **options)
