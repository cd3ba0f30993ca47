"""One outcome for all ranks. A failure gives the cause, then the evidence, then what followed."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from shardcheck.protocol import Report
from shardcheck.verdict import stacks, waits
from shardcheck.verdict.ledger import Pending
from shardcheck.verdict.stacks import short_path
from shardcheck.verdict.step import Step
from shardcheck.wording import first_line, name_ranks, table

_Key = TypeVar("_Key", bound=Hashable)
_INDUCED = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")
_MOST_TRACEBACKS = 3


@dataclass
class Verdict:
    outcome: str
    message: str = ""
    """One line: the cause of a failure, or the reason for a skip."""
    where: str = ""
    evidence: list[str] = field(default_factory=list)
    culprit: int | None = None
    """The rank whose exception is the cause."""

    @property
    def text(self) -> str:
        return "\n".join([self.message, *self.evidence])


def judge(step: Step) -> Verdict:
    for rule in (
        _uncollected,
        _mismatch,
        _death,
        _exception,
        _desertion,
        _deadlock,
        _time_out,
        _split_skip,
    ):
        if verdict := rule(step):
            return verdict
    reports = list(step.reports().values())
    report = next((report for report in reports if report.outcome != "passed"), reports[0])
    return Verdict(report.outcome, report.message, report.where)


def _uncollected(step: Step) -> Verdict | None:
    lacking = {r: report for r, report in step.reports().items() if report.outcome == "uncollected"}
    if not lacking:
        return None
    cause, *details = next(iter(lacking.values())).message.splitlines()
    return Verdict("uncollected", f"{_of(step, list(lacking))}: {cause}", evidence=details)


def _mismatch(step: Step) -> Verdict | None:
    calls = step.ledger.mismatch()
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
    return Verdict("failed", message, first.where, [*table(rows), *_aftermath(step, waiters=False)])


def _death(step: Step) -> Verdict | None:
    dead = [rank for rank in step.troubled if step.ranks[rank].exit]
    if not dead:
        return None
    state = step.ranks[dead[0]]
    where = stacks.innermost(state.stack)
    alike = [
        r
        for r in dead
        if (step.ranks[r].exit, stacks.innermost(step.ranks[r].stack)) == (state.exit, where)
    ]
    how, _, details = state.exit.partition("\n")
    how = how.replace("was ", "were ", 1) if len(alike) > 1 else how
    evidence = details.splitlines()
    if where:
        evidence += ["its last Python stack:", *stacks.render(state.stack)]
    elif last := step.ledger.last.get(dead[0]):
        evidence.append(
            f"it left no Python stack; its last collective was {last} {_at(last.where)}"
        )
    else:
        evidence.append("it left no Python stack")
    if printed := "".join(state.output.values()).strip().splitlines():
        evidence += ["its last output:", *(f"  {line[-500:]}" for line in printed[-10:])]
    message = f"{_of(step, alike)} {how}{', ' + _at(where) if where else ''}"
    return Verdict("failed", message, where, evidence + _aftermath(step, told=alike))


def _exception(step: Step) -> Verdict | None:
    reports = step.reports()
    failed = [rank for rank in step.troubled if reports[rank].outcome == "failed"]
    if not failed:
        if step.troubled:
            report = reports[step.troubled[0]]
            return Verdict("xfailed", report.message, report.where)
        return None
    first = reports[failed[0]]
    alike = [rank for rank in failed if _identity(reports[rank]) == _identity(first)]
    verb = "failed" if len(alike) == len(step.ranks) else "failed first"
    at = f", {_at(first.where)}" if first.where else ""
    message = f"{_of(step, alike)} {verb}{at}: {first_line(first.message)}"
    evidence = [first.traceback, *_aftermath(step, told=alike, shown={first.where})]
    return Verdict("failed", message, first.where, evidence, culprit=failed[0])


def _desertion(step: Step) -> Verdict | None:
    if not step.ledger.pending():
        return None
    gone = step.gone()
    calls = [wait for wait in step.stuck() if wait.missing & gone] or step.abandoned()
    if not calls:
        return None
    first = calls[0]
    left = sorted(first.missing - {*step.working()})
    who = name_ranks(sorted({call.rank for call in calls if call.call.op == first.call.op}))
    report = step.ranks[left[0]].report
    skipped = report is not None and report.outcome == "skipped"
    did = f"skipped ({report.message})" if report and skipped else "finished"
    if first.rank in step.working():
        message = f"{name_ranks(left)} {did} while {who} waited in {first.call.op}"
    else:
        message = f"{who} left an unmatched {first.call.op} that {name_ranks(left)} never joined"
    evidence = _waiting(step.stuck() or calls)
    return Verdict("failed", f"{message}, {_at(first.call.where)}", first.call.where, evidence)


def _deadlock(step: Step) -> Verdict | None:
    ring = waits.cycle(step.stuck())
    if not ring:
        return None
    message = f"deadlock: ranks wait for each other in a cycle, {_ring(ring)}"
    return Verdict("failed", message, ring[0].call.where, _waiting(step.stuck()))


def _time_out(step: Step) -> Verdict | None:
    if not step.working():
        return None
    odd = _by_stack(step)[0]
    where = stacks.innermost(step.ranks[odd[0]].stack)
    doing = "stopped by a signal" if step.ranks[odd[0]].stopped else "still running"
    message = f"timed out after {step.timeout:g} s: {name_ranks(odd)} {doing}"
    message += f", {_at(where)}" if where else ""
    if ring := waits.cycle(step.ledger.pending()):
        message += f"; the unmatched collectives form a cycle, {_ring(ring)}"
    advice = "if it is only slow, raise --world-timeout or mark it world(timeout=SECONDS)"
    return Verdict("failed", message, where, [*whereabouts(step), advice])


def whereabouts(step: Step) -> list[str]:
    """Every stack, grouped, with the odd rank first."""
    lines = []
    for ranks in _by_stack(step):
        frames = stacks.render(step.ranks[ranks[0]].stack) or ["  no Python stack could be had"]
        lines += [f"{name_ranks(ranks)}:", *frames]
    lines += _waiting(step.ledger.pending())
    return lines + ([f"{name_ranks(step.reports())} had finished"] if step.reports() else [])


def _by_stack(step: Step) -> list[list[int]]:
    """The odd one out is a rank that waits for nobody, and then the one least like the others."""
    waiting = {call.rank for call in step.ledger.pending()}

    def state(rank: int) -> Hashable:
        return step.ranks[rank].stopped, stacks.parse(step.ranks[rank].stack)

    groups = _grouped(step.working(), state).values()
    return sorted(groups, key=lambda r: (not step.ranks[r[0]].stopped, r[0] in waiting, len(r)))


def _split_skip(step: Step) -> Verdict | None:
    reports = step.reports()
    skipped = [rank for rank, report in reports.items() if report.outcome == "skipped"]
    if len(skipped) in (0, len(reports)):
        return None
    first = reports[skipped[0]]
    message = (
        f"ranks disagree on skipping: {name_ranks(skipped)} skipped ({first.message}) "
        f"{_at(first.where)}, and {name_ranks(reports.keys() - skipped)} did not"
    )
    return Verdict("failed", message, first.where)


def _aftermath(
    step: Step, told: Iterable[int] = (), shown: Iterable[str] = (), waiters: bool = True
) -> list[str]:
    """What became of the ranks that are not the cause."""
    lines, shown = [], set(shown)
    others = [rank for rank in step.troubled if rank not in told]
    dead = [rank for rank in others if step.ranks[rank].exit]
    for how, ranks in _grouped(dead, lambda rank: step.ranks[rank].exit).items():
        lines.append(f"then {name_ranks(ranks)} {first_line(how)}")
    failed = {r: report for r, report in step.reports().items() if r in others and r not in dead}
    induced = [rank for rank, report in failed.items() if _INDUCED.search(report.message)]
    if induced:
        lines.append(
            f"then {name_ranks(induced)} lost the connection, {_at(failed[induced[0]].where)}"
        )
    for ranks in _grouped(failed.keys() - induced, lambda rank: _identity(failed[rank])).values():
        report = failed[ranks[0]]
        lines.append(
            f"{name_ranks(ranks)} also failed, {_at(report.where)}: {first_line(report.message)}"
        )
        if report.where not in shown and len(shown) < _MOST_TRACEBACKS:
            shown.add(report.where)
            lines.append(report.traceback)
    if waiters:
        blocked = [call for call in step.ledger.pending() if call.rank in step.working()]
        lines += _waiting(blocked, "stopped while waiting")
        busy = {*step.working()} - {call.rank for call in blocked}
        for where, ranks in _grouped(busy, lambda r: stacks.innermost(step.ranks[r].stack)).items():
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


def _of(step: Step, ranks: list[int]) -> str:
    return f"{name_ranks(ranks)} of {len(step.ranks)}"


def _at(where: str) -> str:
    return f"at {short_path(where)}" if where else ""


def _during(exception: str) -> str:
    return f", while handling {exception}" if exception else ""
