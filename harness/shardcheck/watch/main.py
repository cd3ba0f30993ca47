"""Where a rank of `shardcheck watch` starts. It imports torch only once the script has."""

from typing import Any, NoReturn

from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import RankSpec
from shardcheck.scripts.main import run_script


def main(endpoints: Endpoints, spec: RankSpec) -> NoReturn:
    def new_session(*arguments: Any) -> Any:
        from shardcheck.watch.session import WatchSession

        return WatchSession(*arguments)

    run_script(endpoints, spec, new_session)
