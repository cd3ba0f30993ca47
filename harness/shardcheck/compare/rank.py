"""The listener that a rank of a comparison has beside those of `watch`."""

from typing import Any

from shardcheck.compare.recording import RankRecorder
from shardcheck.compare.reference import ReferenceRecorder
from shardcheck.protocol.messages import RankSpec
from shardcheck.scripts.hooks import Listener
from shardcheck.scripts.reporter import Reporter


def listener(spec: RankSpec, reporter: Reporter, folder: str, **options: Any) -> Listener:
    return (ReferenceRecorder if "name" in options else RankRecorder)(
        spec, reporter, folder, **options
    )
