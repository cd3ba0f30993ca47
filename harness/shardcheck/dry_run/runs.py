"""Runs the ranks of a dry run, again with more of them if they ask, and reaches the verdict."""

import re
from dataclasses import dataclass, field, replace

from shardcheck.dry_run.branches import depends_on_a_read
from shardcheck.dry_run.report import DryRunResult, conclude
from shardcheck.dry_run.roles import Roles
from shardcheck.launch.control import try_on_one_rank
from shardcheck.launch.driver import Driver, Follower
from shardcheck.launch.limits import available_memory
from shardcheck.launch.whole_job import run_until_sure, say_how_far
from shardcheck.oracle.outcome import Outcome, Status
from shardcheck.protocol.dry_run import NeedsRanks, RecordUsage, StepTaken, Usage, UsesCompiler
from shardcheck.protocol.messages import Message
from shardcheck.protocol.scripts import Heading, RunConfig, RunScript
from shardcheck.protocol.sources import project_sources
from shardcheck.protocol.wording import first_line, name_ranks
from shardcheck.verdict.judge import WRONG_CALLS, Cause
from shardcheck.verdict.stacks import short_path
from shardcheck.watch.run import ScriptRun

_MOST_RESTARTS, _MOST_RANKS, _BYTES_PER_RANK = 4, 64, 2**30
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


@dataclass
class DryRuns(Follower):
    """Runs the chosen ranks, more than once if needed. `usages` and `side` are the last run's."""

    driver: Driver
    request: RunScript
    side: RunConfig
    order: RecordUsage
    host_capacity: int | None
    usages: dict[int, Usage] = field(default_factory=dict)
    _roles: dict[int, Roles] = field(default_factory=dict)
    """The ranks to run for each world size, since a script may start a number of its own."""
    _uses_compiler: bool = False

    def check(self) -> Outcome:
        run = self._run_enough_ranks()
        if self._uses_compiler and run.verdict.kind in (Cause.EXCEPTION, Cause.UNSUPPORTED):
            self.request = replace(self.request, compiles=False)  # Tracing may be what failed.
            why, run = first_line(run.verdict.message)[:300], self._run_enough_ranks()
            run.notes.setdefault(Heading.NOTE, []).append(f"with torch.compile on, {why}")
        return self._conclude(run)

    def _run_enough_ranks(self) -> ScriptRun:
        for _ in range(_MOST_RESTARTS):
            run = self._run(may_ask=True)
            if not self._needs:
                return run
            if not self._roles[run.size].extend(self._needs):
                break
        return self._run(may_ask=False)

    def _local_size(self, size: int) -> int:
        return min(self.driver.launcher.local_size or size, size)

    def _choose(self, size: int) -> list[int]:
        if size not in self._roles:
            sources = project_sources(self.request.target, self.request.is_module)
            most = min(max(available_memory() // _BYTES_PER_RANK, 2), _MOST_RANKS)
            self._roles[size] = Roles(size, self._local_size(size), sources, most)
        ranks = sorted(self._roles[size].reasons)
        self.usages, self._step = {}, 0
        self.driver.say(f"running {name_ranks(ranks)} of {size}")
        return ranks

    def hear(self, rank: int, message: Message) -> None:
        match message:
            case NeedsRanks():
                self._needs[rank] = message
            case UsesCompiler():
                self._uses_compiler = True
            case Usage():
                self.usages[rank] = message
            case StepTaken(number) if self._step < number <= (self.request.steps or 0):
                self._step = number
                if not self.request.whole_job:
                    self.driver.say(f"step {number} of {self.request.steps}")

    def _run(self, may_ask: bool) -> ScriptRun:
        self._needs: dict[int, NeedsRanks] = {}
        request = replace(self.request, observes=replace(self.order, may_ask=may_ask))
        driver = self.driver.with_launcher(choose_ranks=self._choose)
        return run_until_sure(
            lambda each: driver.run("the dry run", self.side, each, self), request
        )

    def _conclude(self, run: ScriptRun) -> Outcome:
        self.side, reasons = replace(self.side, size=run.size), self._roles[run.size].reasons
        if run.verdict.outcome == "failed" and (cause := self._our_part_in(run)):
            return Outcome(
                Status.NOT_CHECKED, f"{cause}, so this may be no fault: {run.verdict.text}"
            )
        request = replace(self.request, observes=replace(self.order, may_ask=False))
        driver = self.driver.with_launcher(choose_ranks=self._choose)
        try_on_one_rank(driver, run, request, self.side.arguments)
        if ending := run.ending():
            return ending
        if run.means_to_train and not any(usage.steps for usage in self.usages.values()):
            text = "the script ended before its optimizer stepped. Has each rank enough batches?"
            return Outcome(Status.NOT_CHECKED, text)
        layout = run.size, self._local_size(run.size)
        found = DryRunResult(
            *layout, reasons, self.usages, self.order.capacity, run.notes, self.host_capacity
        )
        job = self.request.whole_job
        return say_how_far(conclude(found), run.reached, job.budget if job else None)

    def _our_part_in(self, run: ScriptRun) -> str:
        """What the dry run made up, if that may have caused the failure."""
        if run.verdict.kind not in (Cause.EXCEPTION, Cause.MISSING_PARTNER, *WRONG_CALLS):
            return ""
        reads = [read for usage in self.usages.values() for read in usage.reads]
        frames = [":".join(f) for f in _FRAME.findall(run.verdict.text) if "/torch/" not in f[0]]
        for where in (run.verdict.where, *frames[-1:]):
            if read := depends_on_a_read(short_path(where), reads):
                return f"the script branches on a value that a dry run does not compute, at {read}"
        if run.verdict.kind == Cause.EXCEPTION:
            for bound in (bound for usage in self.usages.values() for bound in usage.bounds):
                return f"the result of {bound} has a shape that depends on values"
            for gap in (gap for usage in self.usages.values() for gap in usage.unanswered):
                return f"there were no values for {gap}"
        return ""
