"""Where a rank of `shardcheck compare` starts. It imports torch only once the script has."""

from typing import Any, NoReturn

import shardcheck.protocol.compare  # noqa: F401  The first message holds one of these.
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import RankSpec
from shardcheck.scripts.main import run_script


def main(endpoints: Endpoints, spec: RankSpec) -> NoReturn:
    def new_session(*arguments: Any) -> Any:
        from shardcheck.compare.session import CompareSession

        return CompareSession(*arguments)

    run_script(endpoints, spec, new_session)
