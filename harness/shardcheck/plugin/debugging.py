"""`--pdb`: a distributed test's exception is on a rank, so the debugger opens there."""

from typing import Any

from shardcheck.plugin.attempt import ATTEMPT
from shardcheck.plugin.console import Terminal
from shardcheck.plugin.items import PLAN


class PostMortems:
    """Takes the place of pytest's own plugin, and leaves the ordinary tests to it."""

    def __init__(self, pytests: Any, terminal: Terminal) -> None:
        self._pytests, self._terminal = pytests, terminal

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        if PLAN not in node.stash:
            self._pytests.pytest_exception_interact(node, call, report)
            return
        writer, rank = node.config.get_terminal_writer(), report.world["raising_rank"]
        writer.line()
        report.toterminal(writer)
        if rank is None or ATTEMPT not in node.stash:
            writer.sep(">", "no rank has an exception to debug")
            return
        writer.sep(">", f"entering PDB on rank {rank}")
        test, self._terminal.test = self._terminal.test, ""  # Between phases nothing is captured.
        node.stash[ATTEMPT].session.pool.debug(rank)
        self._terminal.test = test
