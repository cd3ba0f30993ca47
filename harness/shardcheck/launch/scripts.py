"""Runs a training script on new ranks, as torchrun does, and watches it."""

import math
import sys
from dataclasses import dataclass, field
from functools import partial

from shardcheck.launch.fork_server import ForkServer
from shardcheck.launch.pools import CannotStart, Placement, Pools
from shardcheck.oracle.findings import Findings
from shardcheck.oracle.invariants import Invariants
from shardcheck.protocol.messages import BackendInfo, Message
from shardcheck.protocol.scripts import RANK_MODULE, Noted, RunScript, Stepped
from shardcheck.verdict.judge import Verdict, judge

_START_TIMEOUT = 300.0
_PATIENCE = 5.0
"""A script may mean to catch a time-out that is shorter."""


@dataclass
class ScriptRun:
    """How one run went."""

    invariants: Invariants
    verdict: Verdict = field(default_factory=lambda: Verdict("passed"))
    """On crashes and collectives."""
    findings: list[Findings] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)
    collectives: int = 0
    output: str = ""
    """That of one rank, unless it was shown as it came."""

    def has_taken(self, steps: int | None, size: int) -> bool:
        return sum(found.step == steps for found in self.findings) == size

    @property
    def fault(self) -> str:
        """A step's fault comes first, as it may be the cause of a later crash."""
        failure = self.verdict.text if self.verdict.outcome == "failed" else ""
        return "\nand then: ".join(filter(None, [self.invariants.fault, failure]))


class _Passthrough:
    """The console of a pool, which adds nothing to the script's output."""

    def printed(self, rank: int, stream: str, text: str) -> None:
        file = getattr(sys, stream)
        file.buffer.write(text.encode(errors="surrogateescape"))
        file.buffer.flush()

    def still_running(self, seconds: float, ranks: list[int], collectives: int) -> None: ...
    def prompt(self, text: str, wants_input: bool) -> str:
        return ""


def run_script(
    server: ForkServer,
    backend: BackendInfo,
    size: int,
    request: RunScript,
    timeout: float = math.inf,
    rank_module: str = RANK_MODULE,
) -> ScriptRun:
    """A watched script's output is shown, and it is ended at the first fault of a step."""
    run, is_watched = ScriptRun(Invariants(size, request.ignored)), rank_module == RANK_MODULE

    def is_decisive(rank: int, message: Message) -> bool:
        match message:
            case Stepped():
                run.invariants.take(rank, message)
            case Findings():
                run.findings.append(message)
            case Noted(text, is_a_change):
                (run.changes if is_a_change else run.notes).append(text)
        return is_watched and bool(run.invariants.fault)

    streams = is_watched and request.steps is None
    pools = Pools(partial(Placement.on, server), _Passthrough(), streams)
    try:
        pool = pools.start(rank_module, backend, size, _START_TIMEOUT, init_group=False)
    except CannotStart as error:
        run.verdict = Verdict("skipped", f"the ranks did not start: {error.verdict.text}")
        return run
    phase = pool.run(request, timeout, _PATIENCE, is_decisive)
    if not (is_watched and run.invariants.fault):
        run.verdict = judge(phase)
        run.invariants.finish()
        if run.verdict.kind == "time_out":
            run.verdict.evidence[-1] = "if it is only slow, raise --timeout"
        if run.verdict.kind == "missing_partner" and run.has_taken(request.steps, size):
            run.verdict = Verdict("passed")  # We stopped its partner.
    run.collectives = pool.matcher.completed
    run.output = next(filter(None, ("".join(rank.output.values()) for rank in phase.ranks)), "")
    pools.kill(pool)
    return run
