"""Runs the ranks of a dry run, again with more of them if they ask, and reaches the verdict."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from shardcheck.dry_run.branches import depends_on_a_read
from shardcheck.dry_run.report import DryRunResult, conclude
from shardcheck.dry_run.roles import Roles
from shardcheck.dry_run.sources import project_sources
from shardcheck.launch.limits import available_memory
from shardcheck.launch.scripts import ScriptLauncher, ScriptRun
from shardcheck.protection import protected
from shardcheck.protocol.dry_run import NeedsRanks, StepTaken, Usage
from shardcheck.protocol.messages import BackendInfo, Message
from shardcheck.protocol.scripts import RunScript
from shardcheck.protocol.wording import name_ranks
from shardcheck.verdict.judge import WRONG_CALLS
from shardcheck.verdict.outcome import Outcome
from shardcheck.verdict.stacks import short_path

_MOST_RESTARTS, _MOST_RANKS, _BYTES_PER_RANK = 4, 64, 2**30
_UNLIMITED = 2**62
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


@dataclass
class DryRuns:
    """Runs the chosen ranks, more than once if needed. `usages` and `size` are the last run's."""

    launcher: ScriptLauncher
    request: RunScript
    backend: BackendInfo
    size: int
    say: Callable[[str], object]
    usages: dict[int, Usage] = field(default_factory=dict)
    _roles: dict[int, Roles] = field(default_factory=dict)
    """By size, since a script may start a number of ranks of its own."""

    def check(self) -> Outcome:
        for _ in range(_MOST_RESTARTS):
            run = self._run(may_ask=True)
            if not self._needs:
                return self._conclude(run)
            if not self._roles[run.size].extend(self._needs):
                break
        return self._conclude(self._run(may_ask=False))

    def _local_size(self, size: int) -> int:
        return min(self.launcher.local_size or size, size)

    def _choose(self, size: int) -> list[int]:
        if size not in self._roles:
            sources = project_sources(self.request.target, self.request.is_module)
            most = min(max(available_memory() // _BYTES_PER_RANK, 2), _MOST_RANKS)
            self._roles[size] = Roles(size, self._local_size(size), sources, most)
        ranks = sorted(self._roles[size].reasons)
        self.usages, self._step = {}, 0
        self.say(f"running {name_ranks(ranks)} of {size}")
        return ranks

    def _hear(self, rank: int, message: Message) -> None:
        match message:
            case NeedsRanks():
                self._needs[rank] = message
            case Usage():
                self.usages[rank] = message
            case StepTaken(number) if self._step < number <= (self.request.steps or 0):
                self._step = number
                self.say(f"step {number} of {self.request.steps}")

    def _run(self, may_ask: bool) -> ScriptRun:
        self._needs: dict[int, NeedsRanks] = {}
        observes = {"capacity": self.request.memory or _UNLIMITED, "may_ask": may_ask}
        request = replace(self.request, observes=observes, observer="shardcheck.dry_run.rank")
        launcher = replace(self.launcher, on_message=self._hear, choose_ranks=self._choose)
        with protected([launcher.server.scratch], request.allows_writes) as protection:  # type: ignore[attr-defined]
            return launcher.run(self.backend, self.size, request, protection)

    def _conclude(self, run: ScriptRun) -> Outcome:
        self.size, reasons = run.size, self._roles[run.size].reasons
        if run.verdict.outcome == "failed" and (cause := self._our_part_in(run)):
            return Outcome("skipped", f"{cause}, so this may be no fault: {run.verdict.text}")
        if ending := run.ending():
            return ending
        layout = run.size, self._local_size(run.size)
        return conclude(DryRunResult(*layout, reasons, self.usages, self.request.memory, run.notes))

    def _our_part_in(self, run: ScriptRun) -> str:
        """What the dry run made up, if that may have caused the failure."""
        if run.verdict.kind not in ("exception", "missing_partner", *WRONG_CALLS):
            return ""
        reads = [read for usage in self.usages.values() for read in usage.reads]
        frames = [":".join(f) for f in _FRAME.findall(run.verdict.text) if "/torch/" not in f[0]]
        for where in (run.verdict.where, *frames[-1:]):
            if read := depends_on_a_read(short_path(where), reads):
                return f"the script branches on a value that a dry run does not compute, at {read}"
        if run.verdict.kind == "exception":
            for bound in (bound for usage in self.usages.values() for bound in usage.bounds):
                return f"the result of {bound} has a shape that depends on values"
            for gap in (gap for gap in run.notes.get("not checked", ()) if "was not run" in gap):
                return f"there were no values for {gap}"
        return ""
