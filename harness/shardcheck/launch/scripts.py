"""Runs a training script on new ranks, as torchrun does, and watches it."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardcheck.launch import stopping
from shardcheck.launch.fork_server import ForkServer
from shardcheck.launch.job import Job
from shardcheck.launch.node import Node
from shardcheck.launch.pool import Pool
from shardcheck.launch.pools import Placement
from shardcheck.protection import Protection
from shardcheck.protection.refusals import Refusal
from shardcheck.protocol.capabilities import SHARING, backend_for, is_shared, why_devices_do_not_fit
from shardcheck.protocol.messages import (
    BackendInfo,
    Exited,
    Inheritance,
    Message,
    RankSpec,
    Report,
    Signal,
    Start,
)
from shardcheck.protocol.scripts import (
    Epoch,
    Evaluated,
    Heading,
    KeptToHost,
    MayBeOurs,
    MeansToTrain,
    Noted,
    Paused,
    Proceed,
    Resize,
    RunScript,
    Spawn,
    Spawned,
    Stepped,
)
from shardcheck.protocol.whole_job import Reached
from shardcheck.protocol.wording import first_line, no_room
from shardcheck.verdict import stacks
from shardcheck.verdict.judge import Cause, Verdict, judge
from shardcheck.verdict.phase import Phase
from shardcheck.watch.cross_rank import CrossRankChecks
from shardcheck.watch.epochs import EpochCheck
from shardcheck.watch.run import ScriptRun

_PATIENCE = 5.0
"""A script may mean to catch a time-out that is shorter."""
_PAST_THE_BUDGET = 30.0


class _NoConsole:
    """A script's ranks print for themselves."""

    def printed(self, rank: int, stream: str, text: str) -> None: ...
    def still_running(self, seconds: float, ranks: list[int], collectives: int) -> None: ...
    def prompt(self, text: str, wants_input: bool) -> str:
        return ""


@dataclass
class ScriptLauncher:
    """Starts the runs of one command."""

    server: ForkServer
    node: Node
    timeout: float = math.inf
    shutdown_timeout: float = 30.0
    placement: Placement | None = None
    """The machine of each rank, if the job has several nodes."""
    is_fresh: bool = True
    """Whether each rank gets a new interpreter, as under torchrun, or is forked."""
    may_resize: bool = False
    """Whether the script's own number of ranks counts, as the user gave none."""
    on_message: Callable[[int, Message], Message | None] = lambda rank, message: None
    """What it returns is sent to every rank."""
    choose_ranks: Callable[[int], list[int]] | None = None
    """Given the world's size, the ranks that run, if not all do."""
    local_size: int | None = None
    """The number of ranks on a node that the ranks are told of, if it is not the true one."""
    signalled: tuple[int, float] | None = None
    """The signal that has asked for an end, and when."""

    def __post_init__(self) -> None:
        self.server.inheritance = self.node.inheritance

    def forward(self, number: int) -> None:
        """Passes a signal on to the ranks.

        On several nodes, each forwards to its own ranks, as torchrun does.
        """
        self.server.send(Signal(number))
        if number not in (signal.SIGUSR1, signal.SIGUSR2):
            self.signalled = self.signalled or (number, time.monotonic())

    def run(
        self,
        backend: BackendInfo,
        size: int,
        request: RunScript,
        protection: Protection | None = None,
        attempt: int = 0,
    ) -> ScriptRun:
        """Unless it is under `protection`, it is ended with care."""

        def inheritance(start: Start) -> Inheritance:
            inherited = self.node.inheritance(start)
            if backend.simulated:  # torch warns that it cannot time such a device, and the like.
                inherited.environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
            return replace(inherited, protection=protection.settings.encode() if protection else "")

        self.server.inheritance = inheritance
        return _RunMonitor(self, backend, size, request, protection, attempt).run()


@dataclass
class _RunMonitor:
    """Starts one set of ranks, follows their messages, and ends them."""

    launcher: ScriptLauncher
    backend: BackendInfo
    size: int
    request: RunScript
    protection: Protection | None
    attempt: int
    _asked: Resize | Spawn | None = None
    _deadline: float = math.inf
    _stepped: float = 0.0

    def run(self) -> ScriptRun:
        launcher, began = self.launcher, time.monotonic()
        placement = launcher.placement or Placement.on(
            launcher.server, self.size, launcher.local_size
        )
        most_local = max(local_size for _, local_size in placement.local)
        backend = backend_for(self.backend, max(most_local, self.request.devices))
        request = replace(self.request, lacks=backend.lacks)
        self._run = run = ScriptRun(backend, self.size, CrossRankChecks(self.size, request.ignored))
        if not launcher.choose_ranks and (problem := why_devices_do_not_fit(backend, most_local)):
            run.verdict = Verdict("skipped", f"the script's world of {self.size} ranks {problem}")
            return run
        if is_shared(backend.name):
            run.notes[Heading.CHANGED] = [SHARING]
        self._samples, self._finished = EpochCheck(self.size), set[int]()
        self._limits, self._waiting, self._ended = Counter[int](), set[int](), set[int]()
        self._pool = pool = self._start(backend, placement, most_local)
        phase = pool.run(request, launcher.timeout, _PATIENCE, self._is_decisive)
        while isinstance(asked := self._asked, Spawn):
            self._asked, spawned = None, replace(request, spawned=asked.call)
            children = replace(self, size=asked.size, request=spawned).run()
            if children.fault or children.verdict.outcome != "passed" or request.steps:
                self._end(pool, set(), is_done=False)
                return children
            self._run = run = children
            phase = pool.run(Spawned(), launcher.timeout, _PATIENCE, self._is_decisive)
        if isinstance(asked, Resize):
            self._end(pool, set(phase.reports()), is_done=False)
            return replace(self, size=asked.size, _asked=None).run()
        if refused := self.protection and self.protection.refused():
            run.verdict = Verdict("skipped", why := _why_stopped(refused[0], phase))
            if run.reached.is_past_first and not phase.failed_ranks:  # As to upload its result.
                gap = f"anything after step {run.reached.step:,}: {first_line(why)}"
                run.notes.setdefault(Heading.NOT_CHECKED, []).append(gap)
                run.verdict, run.reached.has_stopped = Verdict("passed"), True
        elif not (launcher.signalled or self._ends_at_its_fault()):
            run.verdict = judge(phase)
            run.invariants.finish()
            if run.verdict.kind == Cause.TIME_OUT and self._is_at_limit():
                run.verdict = Verdict("passed")
            elif run.verdict.kind == Cause.TIME_OUT:
                run.verdict.evidence[-1] = "if it is only slow, raise --timeout"
            if self._is_long_over_budget():
                run.take(replace(run.reached, has_stopped=True, is_over_budget=True))
                run.verdict = run.verdict if phase.failed_ranks else Verdict("passed")
            if len(self._finished) == self.size or run.reached.has_stopped:
                run.allow_unmatched_collectives()
            if run.verdict.outcome != "passed" and self._ran_out_of_room():
                run.verdict = Verdict("skipped", no_room())
        run.seconds = time.monotonic() - began
        run.collectives += pool.matcher.completed
        run.output = next(filter(None, ("".join(r.output.values()) for r in phase.ranks)), "")
        self._end(pool, set(phase.reports()), is_done=not (phase.working() or phase.failed_ranks))
        return run

    def _start(self, backend: BackendInfo, placement: Placement, most_local: int) -> Pool:
        launcher, size = self.launcher, self.size
        devices = list(range(min(most_local, backend.devices or most_local)))
        store = launcher.node.store(self.attempt)
        running = launcher.choose_ranks(size) if launcher.choose_ranks else None
        specs = [
            [RankSpec(backend.name, rank, size, *local, devices, False, store, running=running)]
            if running is None or rank in running
            else None
            for rank, local in enumerate(placement.local)
        ]
        pool = Pool(
            Job(placement.servers, self.request.entry, specs, spawn=launcher.is_fresh), _NoConsole()
        )
        pool.kills_the_stuck, pool.matcher.running = False, running
        return pool

    def _is_decisive(self, rank: int, message: Message) -> bool:
        launcher, run = self.launcher, self._run
        if answer := launcher.on_message(rank, message):
            self._pool.job.send(answer)
        match message:
            case Stepped():
                run.invariants.take(rank, message)
                if message.step == self.request.steps and not self.request.whole_job:
                    self._finished.add(rank)
            case Evaluated():
                run.invariants.take_evaluation(rank, message)
            case Reached():
                self._follow(rank, message)
            case MeansToTrain():
                run.means_to_train = True
            case MayBeOurs():
                run.in_doubt.add(rank)
            case KeptToHost():
                run.kept_to_host = True
            case Paused(None):
                self._limits[rank] += 1
                self._waiting.add(rank)
            case Report() | Exited():
                self._ended.add(rank)
            case Noted(heading, text):
                run.notes.setdefault(heading, []).append(text)
            case Epoch():
                for text in self._samples.take(rank, message):
                    self._is_decisive(rank, Noted(Heading.WARNING, text))
            case Spawn() if not (rank or launcher.placement):
                self._asked = message
            case Resize() if launcher.may_resize:
                self._asked = message
        if self._is_at_limit():
            return True
        self._release_if_needed()
        is_overdue = (
            launcher.signalled
            and time.monotonic() - launcher.signalled[1] > launcher.shutdown_timeout
        )
        is_faulty = self._ends_at_its_fault() and not launcher.signalled
        self._ran_out_of_room()
        is_refused = self.protection and self.protection.refused()
        is_overdue = is_overdue or self._is_long_over_budget()
        return bool(self._asked or is_overdue or is_faulty or is_refused)

    def _follow(self, rank: int, reached: Reached) -> None:
        run, now, job = self._run, time.monotonic(), self.request.whole_job
        if reached.in_full > run.reached.in_full:
            if reached.step == run.reached.step + 1 > 1:
                run.seconds_of_a_step = min(run.seconds_of_a_step or math.inf, now - self._stepped)
            self._stepped = now
        if job and reached.is_past_first:
            self._deadline = min(self._deadline, now + job.budget + _PAST_THE_BUDGET)
        run.take(reached)

    def _is_long_over_budget(self) -> bool:
        """The ranks stop by themselves, unless the script does something that no hook sees."""
        return time.monotonic() > self._deadline + 3 * self._run.seconds_of_a_step

    def _ends_at_its_fault(self) -> bool:
        """A check takes its first steps in any case, as they may show the fault's cause."""
        run, job = self._run, self.request.whole_job
        is_later = job and run.reached.step > job.first_steps
        return bool(run.invariants.fault and (self.request.ends_at_a_fault or is_later))

    def _ran_out_of_room(self) -> bool:
        return bool(self.protection and self.protection.ran_out_of_room())

    def _is_at_limit(self) -> bool:
        """Whether all ranks have taken their steps, or one has gone a whole step past its limit.

        The second case is for a job in which some rank takes no steps at all.
        """
        times = max(self._limits.values(), default=0)
        return times > 1 or (times == 1 and self._pool.job.alive <= {*self._limits, *self._ended})

    def _release_if_needed(self) -> None:
        """A pipeline's later stage receives before its forward, and ranks wait for one's eval."""
        waiting = self._waiting
        calls = self._pool.matcher.pending() if waiting else []
        if any(call.rank not in waiting and call.missing & waiting for call in calls):
            self._pool.job.send(Proceed(), waiting)
            self._waiting = set()

    def _end(self, pool: Pool, ended: set[int], is_done: bool) -> None:
        launcher = self.launcher
        if self.protection:
            pool.kill()
        elif is_done:
            stopping.release(pool, launcher.shutdown_timeout)
        else:
            waited = time.monotonic() - launcher.signalled[1] if launcher.signalled else 0
            stopping.stop(pool, ended, launcher.shutdown_timeout - waited, bool(launcher.signalled))


def _why_stopped(refusal: Refusal, phase: Phase) -> str:
    """The guard holds the call, so the rank's stack still shows its line."""
    threads = stacks.parse(phase.ranks[refusal.rank].stack)
    frames = [frame for thread in threads[: 1 if refusal.on_main_thread else 2] for frame in thread]
    return str(replace(refusal, where=refusal.where or stacks.own_line(frames)))
