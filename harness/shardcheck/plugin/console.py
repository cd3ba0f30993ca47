"""What ranks say to the user while a test runs."""

import sys
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext

import pytest

from shardcheck.protocol.wording import count, name_ranks

_LONGEST_LINE = 1 << 16


class Terminal:
    """pytest's terminal, as the console of a pool."""

    def __init__(self, config: pytest.Config) -> None:
        self.test = ""
        self._config = config
        self._partial: dict[tuple[int, str], str] = defaultdict(str)

    def printed(self, rank: int, stream: str, text: str) -> None:
        *lines, rest = (self._partial.pop((rank, stream), "") + text).split("\n")
        if len(rest) > _LONGEST_LINE:
            lines.append(rest)
        elif rest:
            self._partial[rank, stream] = rest
        file = getattr(sys, stream)
        prefixed = "".join(f"[rank {rank}] {line}\n" for line in lines)
        raw = prefixed.encode(errors="surrogateescape")
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(raw.decode(errors="replace").encode(encoding, "replace").decode(encoding))
        file.flush()

    def finish_lines(self) -> None:
        for rank, stream in list(self._partial):
            self.printed(rank, stream, "\n")

    def still_running(self, seconds: float, ranks: list[int], collectives: int) -> None:
        self.say(
            f"\n{self.test}: {name_ranks(ranks)} still running after {seconds:.0f} s, "
            f"{count(collectives, 'collective')} so far\n"
        )

    def say(self, text: str) -> None:
        """Writes to standard error, which an xdist worker shares with the terminal."""
        with self._uncaptured():
            sys.stderr.write(text)
            sys.stderr.flush()

    def prompt(self, text: str, wants_input: bool) -> str:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture:
            capture.suspend_global_capture(in_=True)
        try:
            sys.stdout.write(text)
            sys.stdout.flush()
            if not wants_input:
                return ""
            # This stops pytest-timeout.
            self._config.hook.pytest_enter_pdb(config=self._config, pdb=None)
            return sys.stdin.readline()
        finally:
            if capture and self.test:
                capture.resume_global_capture()

    def _uncaptured(self) -> AbstractContextManager[None]:
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        return capture.global_and_fixture_disabled() if capture else nullcontext()
