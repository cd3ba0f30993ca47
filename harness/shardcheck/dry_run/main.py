"""Where a rank of `shardcheck dry-run` starts. It imports torch only once the script has."""

from typing import Any, NoReturn

import shardcheck.protocol.dry_run  # noqa: F401  The first message holds one of these.
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import RankSpec
from shardcheck.scripts.main import run_script


def main(endpoints: Endpoints, spec: RankSpec) -> NoReturn:
    def new_session(*arguments: Any) -> Any:
        from shardcheck.dry_run.session import DrySession

        return DrySession(*arguments)

    run_script(endpoints, spec, new_session)
