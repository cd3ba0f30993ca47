"""Which backends this machine has: one throwaway process asks each."""

import time
from collections.abc import Callable, Sequence

from shardcheck.backend.registry import base_name, declared
from shardcheck.launch.fork_server import ForkServer
from shardcheck.launch.job import Job
from shardcheck.protocol.messages import BackendInfo, Exited, Printed
from shardcheck.protocol.wording import unknown

UNDECLARED = "accelerator"
"""Stands for the device that `torch.accelerator` reports, until its name is known."""
_TIMEOUT = 600  # A backend may have to build itself.


class BackendError(Exception):
    """A backend was asked for that cannot run."""


class Probes:
    """Probes the backends that `requested` may mean. `auto` means every real one."""

    def __init__(
        self, server: ForkServer, requested: Sequence[str], say: Callable[[str], None]
    ) -> None:
        """`say` is given what a named backend prints as it loads, such as a build's progress."""
        self._say = say
        self._requested = requested
        implied = [*declared(), UNDECLARED] if "auto" in requested else []
        self._names = list(dict.fromkeys([*implied, *(n for n in requested if n != "auto")]))
        arguments = [[name, name in requested] for name in self._names]
        self._job = Job([server] * len(arguments), "shardcheck.backend.probe", arguments, True)
        self._found: dict[str, BackendInfo] | None = None
        self.autoload_is_broken = False
        """Whether a plain `import torch` would raise or end the process."""

    def found(self) -> dict[str, BackendInfo]:
        """Every backend that was probed, available or not."""
        if self._found is None:
            self._found = self._wait()
            if other := self._found.pop(UNDECLARED, None):
                self.autoload_is_broken = other.broken
                taken = {*declared(), *(info.device_type for info in self._found.values())}
                if other.broken or (other.device_type and other.device_type not in taken):
                    other.name = other.device_type or UNDECLARED
                    self._found.setdefault(other.name, other)
        return self._found

    def _wait(self) -> dict[str, BackendInfo]:
        answers: dict[int, BackendInfo] = {}
        output = [""] * len(self._names)
        deadline = time.monotonic() + _TIMEOUT
        while len(answers) < len(self._names):
            received = self._job.receive(deadline - time.monotonic())
            if received is None:
                break
            index = received.index
            match received.message:
                case BackendInfo() as info:
                    answers[index] = info
                case Printed(stream, text):
                    output[index] = (output[index] + text)[-500:]
                    if stream == "stdout" and self._names[index] in self._requested:
                        self._say(text)
                case Exited(how):
                    printed = output[index].strip()
                    problem = f"the process that loaded it {how}"
                    problem += f", after printing: {printed}" if printed else ""
                    answers.setdefault(index, self._failed(index, problem))
        self._job.kill()
        late = f"loading it took more than {_TIMEOUT} s"
        return {n: answers.get(i) or self._failed(i, late) for i, n in enumerate(self._names)}

    def _failed(self, index: int, problem: str) -> BackendInfo:
        return BackendInfo(self._names[index], problem=problem, broken=True)


def choose(requested: Sequence[str], found: dict[str, BackendInfo]) -> list[BackendInfo]:
    """The backends to run on. Raises if one that was named cannot run."""
    for name in requested:
        if name == "auto":
            continue
        info, base = found[name], base_name(name)
        if base not in declared() and info.device_type != base and not info.broken:
            names = {"auto", *declared(), *filter(None, [info.device_type])}
            raise BackendError(unknown("backend", base, names))
        if info.problem:
            raise BackendError(f"the backend {name} is unavailable: {info.problem}")
    usable = [info for info in found.values() if not info.problem]
    chosen = [info for info in usable if not info.simulated or info.name in requested]
    if not chosen:
        problems = "".join(f"\n  {info.name}: {info.problem}" for info in found.values())
        raise BackendError(f"no backend is available:{problems}")
    return chosen
