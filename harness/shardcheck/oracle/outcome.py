"""What a command concludes about a script. Its text is made last, and nothing reads it back."""

from dataclasses import dataclass, field
from typing import NamedTuple

from shardcheck.oracle.findings import Difference, Measure
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.rules import report
from shardcheck.protocol.messages import Choice
from shardcheck.protocol.scripts import Heading


class Status(Choice):
    """The verdict of a check. The members are in the order of their exit codes."""

    PASSED = "passed"
    FAILED = "FAILED"
    NOT_CHECKED = "not checked"

    @property
    def exit_code(self) -> int:
        return list(Status).index(self)


class Row(NamedTuple):
    """One tensor in one step, on the rank where it is furthest off."""

    step: int
    measure: Measure


@dataclass
class Outcome:
    """The verdict of `watch`, `compare`, `resume` or `dry-run`."""

    status: Status
    text: str
    found: list[object] = field(default_factory=list)
    """The enum members behind it, such as each difference's `Kind` or a failure's `Cause`."""
    lists: dict[Heading, list[str]] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    cause: str = ""
    """The operator that is wrong on the device, if triage found one."""
    reproduction: str = ""

    def add(self, heading: Heading, *texts: str) -> "Outcome":
        self.lists[heading] = list(dict.fromkeys([*self[heading], *filter(None, texts)]))
        return self

    def __getitem__(self, heading: Heading) -> list[str]:
        return self.lists.get(heading, [])

    def __str__(self) -> str:
        listed = ((heading, text) for heading in Heading for text in self[heading])
        lines = (self.status, self.text), *listed
        return "".join(
            f"shardcheck: {heading}{':' * (heading != Heading.REACHED)} {text}\n"
            for heading, text in lines
        )


def cannot_tell(kind: Kind, text: str) -> Outcome:
    return Outcome(Status.NOT_CHECKED, report(Difference(kind, text, is_fault=False)), [kind])
