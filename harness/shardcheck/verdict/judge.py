"""One outcome for all ranks. A failure gives the cause, then the evidence, then what followed."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeVar

from shardcheck.protocol.messages import Report
from shardcheck.protocol.wording import first_line, name_ranks, table
from shardcheck.verdict import asserts, stacks, waits
from shardcheck.verdict.matching import Pending, unequal_split
from shardcheck.verdict.phase import Phase, lost_its_peer
from shardcheck.verdict.stacks import short_path

_Key = TypeVar("_Key", bound=Hashable)
_MOST_TRACEBACKS = 3


class Cause(Enum):
    """Why a phase did not pass. Each has a rule of its name."""

    UNCOLLECTED = auto()
    DEVICE_ASSERT = auto()
    MISMATCH = auto()
    DEADLOCK_ON_DEVICES = auto()
    CROSSED = auto()
    CRASH = auto()
    UNSUPPORTED = auto()
    EXCEPTION = auto()
    MISSING_PARTNER = auto()
    DEADLOCK = auto()
    TIME_OUT = auto()
    SPLIT_SKIP = auto()
    SPLIT_SNAPSHOT = auto()


WRONG_CALLS = (Cause.MISMATCH, Cause.CROSSED, Cause.DEADLOCK_ON_DEVICES)
"""The kinds of failure that follow from the journals alone, even if every rank passes."""


@dataclass
class Verdict:
    """The outcome of one phase, for all ranks together."""

    outcome: str
    message: str = ""
    """One line: the cause of a failure, or the reason for a skip."""
    where: str = ""
    evidence: list[str] = field(default_factory=list)
    raising_rank: int | None = None
    """The rank whose exception is the cause."""
    kind: Cause | None = None
    detail: str = ""
    """The end of the message, after it has said who failed or that the time ran out."""

    @property
    def text(self) -> str:
        return "\n".join([self.message, *self.evidence])


def judge(phase: Phase) -> Verdict:
    for rule in (
        _uncollected,
        _device_assert,
        _mismatch,
        _deadlock_on_devices,
        _crossed,
        _crash,
        _unsupported,
        _exception,
        _missing_partner,
        _deadlock,
        _time_out,
        _split_skip,
        _split_snapshot,
    ):
        if verdict := rule(phase):
            verdict.kind = Cause[rule.__name__.removeprefix("_").upper()]
            if verdict.outcome == "failed":
                verdict.evidence += _leaked_calls(phase)
            return verdict
    reports = list(phase.reports().values())
    reports = [report for report in reports if not report.idle] or reports
    report = next((report for report in reports if report.outcome != "passed"), reports[0])
    return Verdict(report.outcome, report.message, report.where)


def _uncollected(phase: Phase) -> Verdict | None:
    lacking = {
        r: report for r, report in phase.reports().items() if report.outcome == "uncollected"
    }
    if not lacking:
        return None
    cause, *details = next(iter(lacking.values())).message.splitlines()
    return Verdict("uncollected", f"{_of(phase, list(lacking))}: {cause}", evidence=details)


def _device_assert(phase: Phase) -> Verdict | None:
    if not (poisoned := phase.poisoned()):
        return None
    rank, first = next(iter(poisoned.items()))
    state = phase.ranks[rank]
    if state.report and state.report.outcome == "xfailed":
        return Verdict("xfailed", state.report.message, first.where)
    text = asserts.text_in("".join(state.output.values())) or "its text is in the rank's output"
    seen = f", seen {_at(first.where)}" if first.where else ""
    message = f"{_of(phase, sorted(poisoned))} met a device-side assert{seen}: {text}"
    evidence = [
        state.report.traceback if state.report else first_line(first.message),
        "the device runs behind the host, so the operator may be on an earlier line",
        *_other_ranks(phase, told=poisoned),
    ]
    return Verdict("failed", message, first.where, evidence, rank if state.report else None)


def _mismatch(phase: Phase) -> Verdict | None:
    calls = phase.matcher.mismatch()
    if not calls:
        return None
    rows = [
        [
            f"  {name_ranks(ranks)}",
            str(call := calls[ranks[0]]),
            _at(call.where) + _during(call.handling),
        ]
        for ranks in _grouped(calls, lambda rank: f"{calls[rank]} {calls[rank].where}").values()
    ]
    ops = list(dict.fromkeys(call.op for call in calls.values()))
    first = next(iter(calls.values()))
    if len(ops) > 1 and {*ops} != {"send", "recv"}:
        message = f"ranks entered different collectives: {' and '.join(ops)}"
    else:
        message = f"ranks entered {' and '.join(ops)} with arguments that do not match"
    message += f", in the group of {name_ranks(first.members)}"
    evidence = [*table(rows), *_other_ranks(phase, waiters=False)]
    if len(ops) == 1 and (split := unequal_split(calls)):
        message += ": rank {0} sends {2} elements to rank {1}, which expects {3}".format(*split)
    if ops == ["all_gather"] and len({str(call.shapes) for call in calls.values()}) > 1:
        evidence.append("Hint: pad each rank's tensor to one size, or gather the sizes first.")
    return Verdict("failed", message, first.where, evidence)


def _deadlock_on_devices(phase: Phase) -> Verdict | None:
    if not (cycle := phase.matcher.cycle_on_devices()):
        return None
    cycle.sort(key=lambda pair: pair[0].rank)
    ranks = name_ranks({later.rank for later, _ in cycle})
    evidence = [
        f"rank {later.rank}: {later.call} {_at(later.call.where)} cannot start until "
        f"{first.call} {_at(first.call.where)} has ended"
        + (", which is on another group" if first.call.group != later.call.group else "")
        for later, first in cycle
    ]
    advice = "make the calls in the same order on every rank"
    if all(entry.call.op in ("send", "recv") for pair in cycle for entry in pair):
        advice = (
            "sends and receives between two ranks run one after another. Let one rank send "
            "first and the other receive first, or put them in one batch_isend_irecv"
        )
    message = f"deadlock: on their devices, the calls of {ranks} wait for each other in a cycle"
    return Verdict("failed", message, cycle[0][1].call.where, [*evidence, advice])


def _crossed(phase: Phase) -> Verdict | None:
    if not (orders := phase.matcher.crossed()):
        return None
    first, _ = next(iter(orders.values()))
    message = f"{name_ranks(orders)} made two calls of {first} in opposite orders"
    evidence = [
        f"  rank {rank}: first {_at(one.where)}, then {_at(other.where)}"
        for rank, (one, other) in orders.items()
    ]
    evidence.append("each was combined with the other's tensor; use one order on every rank")
    return Verdict("failed", message, first.where, evidence)


def _crash(phase: Phase) -> Verdict | None:
    dead = [rank for rank in phase.failed_ranks if phase.ranks[rank].exit]
    if not dead:
        return None
    state = phase.ranks[dead[0]]
    where = stacks.innermost(state.stack)
    alike = [
        r
        for r in dead
        if (phase.ranks[r].exit, stacks.innermost(phase.ranks[r].stack)) == (state.exit, where)
    ]
    how, _, details = state.exit.partition("\n")
    how = how.replace("was ", "were ", 1) if len(alike) > 1 else how
    evidence = details.splitlines()
    if where:
        evidence += ["its last Python stack:", *stacks.render(state.stack)]
    elif last := phase.matcher.last.get(dead[0]):
        evidence.append(
            f"it left no Python stack; its last collective was {last} {_at(last.where)}"
        )
    else:
        evidence.append("it left no Python stack")
    if printed := "".join(state.output.values()).strip().splitlines():
        evidence += ["its last output:", *(f"  {line[-500:]}" for line in printed[-10:])]
    message = f"{_of(phase, alike)} {how}{', ' + _at(where) if where else ''}"
    return Verdict("failed", message, where, evidence + _other_ranks(phase, told=alike))


def _unsupported(phase: Phase) -> Verdict | None:
    """One rank found that the backend lacks something, and the others were left without it."""
    reports = phase.reports().values()
    skip = next((report for report in reports if report.skips_all), None)
    if skip and phase.has_only_induced_failures():
        return Verdict("skipped", skip.message, skip.where)
    return None


def _exception(phase: Phase) -> Verdict | None:
    reports = phase.reports()
    failed = [rank for rank in phase.failed_ranks if reports[rank].outcome != "xfailed"]
    if not failed:
        # A rank that hangs with no partner to wait for is no part of the expected failure.
        hanging = {*phase.working()} - {call.rank for call in phase.matcher.pending()}
        if phase.failed_ranks and not (hanging and phase.timed_out):
            report = reports[phase.failed_ranks[0]]
            return Verdict("xfailed", report.message, report.where)
        return None
    failed.sort(key=lambda rank: lost_its_peer(reports[rank]))
    first = reports[failed[0]]
    alike = [rank for rank in failed if _identity(reports[rank]) == _identity(first)]
    verb = "failed" if len(alike) + len(phase.absent) == len(phase.ranks) else "failed first"
    at = f", {_at(first.where)}" if first.where else ""
    detail = f"{at}: {first_line(first.message)}"
    message = f"{first.thread or _of(phase, alike)} {verb}{detail}"
    evidence = [first.traceback, *_other_ranks(phase, told=alike, shown={first.where})]
    return Verdict(first.outcome, message, first.where, evidence, failed[0], detail=detail)


def _missing_partner(phase: Phase) -> Verdict | None:
    if not phase.matcher.pending():
        return None
    gone = phase.gone()
    calls = [wait for wait in phase.deadlocked() if wait.missing & gone] or phase.unmatchable()
    if not calls:
        return None
    first = calls[0]
    left = sorted(first.missing - {*phase.working()})
    who = name_ranks(sorted({call.rank for call in calls if call.call.op == first.call.op}))
    report = phase.ranks[left[0]].report
    skipped = report is not None and report.outcome == "skipped"
    did = f"skipped ({report.message})" if report and skipped else "finished"
    if first.rank in phase.working():
        message = f"{name_ranks(left)} {did} while {who} waited in {first.call.op}"
    else:
        message = f"{who} left an unmatched {first.call.op} that {name_ranks(left)} never joined"
    evidence = _waiting(phase.deadlocked() or calls)
    if report and report.outcome == "passed" and report.where:
        evidence.append(f"rank {left[0]} exited {_at(report.where)}")
    return Verdict("failed", f"{message}, {_at(first.call.where)}", first.call.where, evidence)


def _deadlock(phase: Phase) -> Verdict | None:
    ring = waits.cycle(phase.deadlocked())
    if not ring:
        return None
    message = f"deadlock: ranks wait for each other in a cycle, {_ring(ring)}"
    return Verdict("failed", message, ring[0].call.where, _waiting(phase.deadlocked()))


def _time_out(phase: Phase) -> Verdict | None:
    if not phase.working():
        return None
    odd = _by_stack(phase)[0]
    where = stacks.innermost(phase.ranks[odd[0]].stack)
    doing = "stopped by a signal" if phase.ranks[odd[0]].stopped else "still running"
    detail = f"{name_ranks(odd)} {doing}" + (f", {_at(where)}" if where else "")
    if ring := waits.cycle(phase.matcher.pending()):
        detail += f"; the unmatched collectives form a cycle, {_ring(ring)}"
    advice = "if it is only slow, raise --world-timeout or mark it world(timeout=SECONDS)"
    message = f"timed out after {phase.timeout:g} s: {detail}"
    return Verdict("failed", message, where, [*all_stacks(phase), advice], detail=detail)


def all_stacks(phase: Phase) -> list[str]:
    """Every stack, grouped, with the odd rank first."""
    lines = []
    for ranks in _by_stack(phase):
        frames = stacks.render(phase.ranks[ranks[0]].stack) or ["  no Python stack could be had"]
        lines += [f"{name_ranks(ranks)}:", *frames]
    lines += _waiting(phase.matcher.pending())
    return lines + ([f"{name_ranks(phase.reports())} had finished"] if phase.reports() else [])


def _by_stack(phase: Phase) -> list[list[int]]:
    """The odd one out is a rank that waits for nobody, and then the one least like the others."""
    waiting = {call.rank for call in phase.matcher.pending()}

    def state(rank: int) -> Hashable:
        return phase.ranks[rank].stopped, stacks.parse(phase.ranks[rank].stack)

    groups = _grouped(phase.working(), state).values()
    return sorted(groups, key=lambda r: (not phase.ranks[r[0]].stopped, r[0] in waiting, len(r)))


def _split_skip(phase: Phase) -> Verdict | None:
    reports = {rank: report for rank, report in phase.reports().items() if not report.idle}
    skipped = [rank for rank, report in reports.items() if report.outcome == "skipped"]
    if len(skipped) in (0, len(reports)):
        return None
    first = reports[skipped[0]]
    message = (
        f"ranks disagree on skipping: {name_ranks(skipped)} skipped ({first.message}) "
        f"{_at(first.where)}, and {name_ranks(reports.keys() - skipped)} did not"
    )
    return Verdict("failed", message, first.where)


def _split_snapshot(phase: Phase) -> Verdict | None:
    seen: dict[str, dict[str, set[int]]] = {}
    for rank, report in phase.reports().items():
        for snapshot in report.snapshots:
            values = seen.setdefault(f"{snapshot.path}:{snapshot.line}", {})
            values.setdefault(snapshot.actual, set()).add(rank)
    for where, values in seen.items():
        if len(values) > 1:
            message = f"the snapshot at {where} was not rewritten, because ranks disagree"
            evidence = [f"{name_ranks(ranks)} saw:\n{text}" for text, ranks in values.items()]
            return Verdict("failed", message, where, evidence)
    return None


def _leaked_calls(phase: Phase) -> list[str]:
    return [
        f"on rank {rank}, a thread that {call.left_by} left running called {call} {_at(call.where)}"
        for rank, call in sorted(phase.matcher.leaked_calls.items())
    ]


def _other_ranks(
    phase: Phase, told: Iterable[int] = (), shown: Iterable[str] = (), waiters: bool = True
) -> list[str]:
    """What became of the ranks that are not the cause."""
    lines, shown = [], set(shown)
    others = [rank for rank in phase.failed_ranks if rank not in told]
    dead = [rank for rank in others if phase.ranks[rank].exit]
    for how, ranks in _grouped(dead, lambda rank: phase.ranks[rank].exit).items():
        lines.append(f"then {name_ranks(ranks)} {first_line(how)}")
    failed = {r: report for r, report in phase.reports().items() if r in others and r not in dead}
    induced = [rank for rank, report in failed.items() if lost_its_peer(report)]
    if induced:
        lines.append(
            f"then {name_ranks(induced)} lost the connection, {_at(failed[induced[0]].where)}"
        )
    for ranks in _grouped(failed.keys() - induced, lambda rank: _identity(failed[rank])).values():
        report = failed[ranks[0]]
        at = f", {_at(report.where)}" if report.where else ""
        lines.append(f"{name_ranks(ranks)} also failed{at}: {first_line(report.message)}")
        if report.where not in shown and len(shown) < _MOST_TRACEBACKS:
            shown.add(report.where)
            lines.append(report.traceback)
    if waiters:
        blocked = [call for call in phase.matcher.pending() if call.rank in phase.working()]
        lines += _waiting(blocked, "stopped while waiting")
        busy = {*phase.working()} - {call.rank for call in blocked}
        for where, ranks in _grouped(
            busy, lambda r: stacks.innermost(phase.ranks[r].stack)
        ).items():
            lines.append(f"{name_ranks(ranks)} stopped while running {_at(where)}".rstrip())
    return lines


def _waiting(pending: Iterable[Pending], verb: str = "waiting") -> list[str]:
    calls: dict[int, Pending] = {}
    for call in pending:
        calls.setdefault(call.rank, call)

    def describe(rank: int) -> str:
        wait = calls[rank]
        doing = verb if wait.waits else "due to wait"
        return f"{doing} for {name_ranks(wait.missing)} in {wait.call}, {_at(wait.call.where)}"

    return [f"{name_ranks(ranks)} {text}" for text, ranks in _grouped(calls, describe).items()]


def _grouped(ranks: Iterable[int], key: Callable[[int], _Key]) -> dict[_Key, list[int]]:
    groups = defaultdict(list)
    for rank in sorted(ranks):
        groups[key(rank)].append(rank)
    return groups


def _identity(report: Report) -> tuple[str, str]:
    return report.where, re.sub(r"0x[0-9a-f]+", "", report.message)


def _ring(ring: list[Pending]) -> str:
    return " -> ".join(f"rank {wait.rank}" for wait in [*ring, ring[0]])


def _of(phase: Phase, ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} of {len(phase.ranks)}"


def _at(where: str) -> str:
    return f"at {short_path(where)}" if where else ""


def _during(exception: str) -> str:
    return f", while handling {exception}" if exception else ""
