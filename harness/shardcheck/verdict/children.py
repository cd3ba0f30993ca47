"""The verdict on a test that starts its own processes, from what they have logged.

The test's own outcome stands, as it may expect a child to fail. Only a mismatch, a wait that cannot
end, a fault of the device or an assertion that nobody looked at turns a pass into a failure.
"""

import re
from dataclasses import dataclass, field, replace

from shardcheck.protocol import journal
from shardcheck.protocol.children import (
    Blocked,
    DeviceFault,
    DeviceUsed,
    ExitCodeRead,
    Joined,
    Started,
    TaskStarted,
)
from shardcheck.protocol.messages import Exited, Message, Report
from shardcheck.protocol.wording import first_line
from shardcheck.verdict import stacks
from shardcheck.verdict.judge import WRONG_CALLS, Cause, Verdict, judge
from shardcheck.verdict.matching import Matcher
from shardcheck.verdict.phase import Phase, RankState, lost_its_peer

PATIENCE = 30.0
"""A test may mean to catch a collective's time-out that is shorter."""
_CRASH = re.compile(r"Fatal Python error: (.*)")
_OF_A_LAUNCHER = re.compile("Process(Raised|Exited)Exception|ChildFailedError")
_ASSERTIONS = ("AssertionError", "Failed")


@dataclass(eq=False)
class Group:
    """The processes of one default process group."""

    store: str
    size: int
    members: dict[int, "Process"] = field(default_factory=dict)
    reports: dict[int, Report] = field(default_factory=dict)
    matcher: Matcher = field(default_factory=Matcher)
    abandoned: Verdict | None = None
    """Why a wait could not end, as seen just before the library gave it up."""

    def phase(self) -> Phase:
        phase = Phase([RankState() for _ in range(self.size)], self.matcher, PATIENCE)
        for rank, report in self.reports.items():
            phase.reported(rank, report)
        has_cause = not phase.has_only_induced_failures()
        for rank, process in self.members.items():
            phase.ranks[rank].stack = process.stack
            if rank not in self.reports and (how := process.death(has_cause)):
                phase.exited(rank, how, process.stack)
        return phase


@dataclass(eq=False)
class Process:
    """A process that a test has started, or the test's own."""

    started: Started | None = None
    group: Group | None = None
    rank: int | None = None
    report: Report | None = None
    blocked_on: str = ""
    exit: str = ""
    is_alive: bool = True
    exit_code_was_read: bool = False
    stack: str = ""

    def death(self, has_another_cause: bool) -> str:
        """Says how the process died, unless its launcher ended it.

        SIGTERM leaves a stack, and SIGKILL nothing.
        """
        if self.exit or self.is_alive:
            return self.exit
        if crash := _CRASH.search(self.stack):
            return f"crashed ({crash[1]})"
        return "" if self.stack or has_another_cause else "was killed"


class Children:
    """The state of one pool's descendants. Those of a wide fixture last from test to test."""

    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}
        self._groups: list[Group] = []
        self.begin_phase()

    def begin_phase(self) -> None:
        self.processes = {pid: each for pid, each in self.processes.items() if each.is_alive}
        living = [each.group for each in self.processes.values()]
        self._groups = [group for group in self._groups if group in living]
        self._new: list[Process] = []
        self._active: dict[Group, None] = {}
        self._reports: list[tuple[Process, Report]] = []
        self._fault: Verdict | None = None
        self.touched_device = False

    def take_event(self, pid: int, line: str) -> None:
        process = self.processes.get(pid)
        if not (process and (group := process.group)) or process.rank is None:
            return
        self._active[group] = None
        [event] = journal.decode(line)
        if isinstance(event, journal.Issued):
            group.reports.pop(process.rank, None)
        elif isinstance(event, journal.GaveUp) and (phase := group.phase()).deadlocked():
            group.abandoned = group.abandoned or judge(phase)
        group.matcher.read(process.rank, line)

    def take(self, pid: int, message: Message) -> None:
        process = self.processes.setdefault(pid, Process())
        match message:
            case Started(rank):
                if not process.is_alive:  # Its id has been used again.
                    process = self.processes[pid] = Process()
                process.started, process.rank = message, rank
                self._new += [] if process in self._new else [process]
            case Joined():
                self._join(process, message)
            case Report() as report:
                process.report = report
                self._reports.append((process, report))
                if process.group and process.rank is not None:
                    process.group.reports[process.rank] = report
                    self._active[process.group] = None
            case TaskStarted():
                process.report = None
                if process.group and process.rank is not None:
                    process.group.reports.pop(process.rank, None)
            case Exited(how):
                process.exit = how
            case Blocked(on):
                process.blocked_on = on
            case DeviceUsed():
                self.touched_device = True
            case ExitCodeRead(other) if other in self.processes:
                self.processes[other].exit_code_was_read = True
            case DeviceFault(text) if not self._fault:
                cause, *evidence = text.splitlines()
                self._fault = Verdict("failed", f"{_name(process)} failed: {cause}", "", evidence)

    def _join(self, process: Process, joined: Joined) -> None:
        def has_room(group: Group) -> bool:
            is_alike = (group.store, group.size) == (joined.store, joined.size)
            return is_alike and joined.rank not in group.members

        group = next(filter(has_room, self._groups), None)
        if group is None:
            self._groups.append(group := Group(joined.store, joined.size))
        if process.group and process.rank is not None:
            process.group.reports.setdefault(process.rank, Report("passed"))
        group.members[joined.rank], self._active[group] = process, None
        process.group, process.rank, process.report = group, joined.rank, None

    def ended(self, pid: int) -> None:
        process = self.processes[pid]
        process.is_alive = False
        if (group := process.group) and not any(p.is_alive for p in group.members.values()):
            group.store = f"{group.store}, which has ended"  # A later launch starts another.

    def has_ranks_left(self) -> bool:
        """Whether some that this phase has used are alive, in a state that is not known."""
        return any(p.is_alive and p.started for g in self._active for p in g.members.values())

    def stall(self) -> tuple[object, bool]:
        """What stays equal while the test cannot end, and whether its launcher might yet end it."""
        if self._fault:
            return self._fault, False
        for group in self._active:
            phase = group.phase()
            stuck = [wait for wait in phase.deadlocked() if group.members[wait.rank].is_alive]
            if found := phase.matcher.fault() or stuck:
                return found, bool(phase.gone())
        return self._waiting_for_the_dead(), True

    def _waiting_for_the_dead(self) -> list[Process]:
        """The test's own on a queue, or ranks for one that failed before it came."""
        living = [process for process in self._new if process.is_alive]
        has_failed = any(self._failure_of(p) for p in self._new if not p.is_alive)
        if not has_failed or not all(map(_is_starting_its_group, living)):
            return []
        return living or [p for p in self.processes.values() if p.blocked_on and not p.started]

    def judge(self, own: Verdict, is_stuck: bool) -> tuple[Verdict, list[str]]:
        """Returns the verdict on a test's children, and the failures that the test has let pass.

        `own` is the verdict on its process.
        """
        if self._fault:
            return self._fault, []
        found = [verdict for group in self._active if (verdict := _judge_group(group))]
        if mismatch := next((verdict for verdict in found if verdict.kind in WRONG_CALLS), None):
            return mismatch, []
        for _, report in self._reports:
            if report.skips_all and not any(
                v.kind in (Cause.EXCEPTION, Cause.CRASH) for v in found
            ):
                return Verdict("skipped", report.message, own.where), []
        is_a_childs = is_stuck or _OF_A_LAUNCHER.search(own.message)
        alone = (p for p in self._new if not p.group and (p.rank is not None or is_a_childs))
        found += filter(None, map(self._failure_of, alone))
        found.sort(key=lambda verdict: verdict.kind == Cause.TIME_OUT)
        if own.outcome == "failed":
            return _explained(own, found, is_stuck), []
        if own.outcome != "passed":
            return own, []
        for group in self._active:
            if (
                not (phase := group.phase()).working()
                and judge(phase).kind == Cause.MISSING_PARTNER
            ):
                return judge(phase), []
        return self._unseen_assertion() or own, [
            v.message for v in found if v.kind != Cause.TIME_OUT
        ]

    def _unseen_assertion(self) -> Verdict | None:
        for process in self._new:
            is_unseen = process.started and process.started.is_multiprocessing
            is_unseen = is_unseen and not (process.is_alive or process.exit_code_was_read)
            if is_unseen and process.report and process.report.message.startswith(_ASSERTIONS):
                verdict = self._failure_of(process)
                assert verdict
                verdict.evidence.append("the test would have passed: it never reads the exit code")
                return verdict
        return None

    def _failure_of(self, process: Process) -> Verdict | None:
        if (report := process.report) and report.outcome != "passed":
            at = f", at {report.where}" if report.where else ""
            message = f"{_name(process)} failed{at}: {first_line(report.message)}"
            return Verdict(
                "failed", message, report.where, [report.traceback], kind=Cause.EXCEPTION
            )
        if not report and (how := process.death(has_another_cause=bool(self._reports))):
            where, evidence = stacks.innermost(process.stack), stacks.render(process.stack)
            message = f"{_name(process)} {how}{f', at {where}' if where else ''}"
            return Verdict("failed", message, where, evidence, kind=Cause.CRASH)
        return None


def _is_starting_its_group(process: Process) -> bool:
    group = process.group
    return bool(process.blocked_on or (group and len(group.members) < group.size))


def _name(process: Process) -> str:
    if process.rank is None:
        return "a process that the test started"
    return f"rank {process.rank}{f' of {process.group.size}' if process.group else ''}"


def _judge_group(group: Group) -> Verdict | None:
    phase = group.phase()
    verdict = judge(phase) if phase.failed_ranks or phase.working() or phase.reports() else None
    causes = [report for report in group.reports.values() if report.outcome == "failed"]
    if group.abandoned and all(map(lost_its_peer, causes)) and not phase.matcher.fault():
        is_crash = verdict and verdict.kind == Cause.CRASH
        return verdict if is_crash else group.abandoned
    return verdict if verdict and verdict.outcome == "failed" else None


def _explained(own: Verdict, found: list[Verdict], is_stuck: bool) -> Verdict:
    """Ranks that are merely alive explain only a time-out."""
    if not found or (found[0].kind == Cause.TIME_OUT and own.kind != Cause.TIME_OUT):
        return own
    if found[0].kind == Cause.TIME_OUT:
        return replace(found[0], message=own.message.removesuffix(own.detail) + found[0].detail)
    then = [] if is_stuck else [f"and then the test failed{own.detail}"]
    if then and not _OF_A_LAUNCHER.search(own.message):
        then += own.evidence
    return replace(found[0], evidence=[*found[0].evidence, *then], raising_rank=own.raising_rank)
