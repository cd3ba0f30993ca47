"""What a script was kept from doing. Any of its processes, or the guard, adds to one file."""

import json
import os
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import Enum
from pathlib import Path

from shardcheck.protection.settings import Settings
from shardcheck.verdict import stacks


class Harm(str, Enum):
    """The kinds, each with its message."""

    FILE = (
        "it changed {what}{where}, since this system gives no private view of that file. Point the "
        "script at a new folder, or pass --allow-writes."
    )
    UPLOAD = "it uploaded ({what}{where}). Switch its uploads off, or pass --allow-writes."
    CONNECTION = (
        "it reached {what}{where}. Only downloads through Python's HTTP clients are known to "
        "change nothing there. Switch that off, or pass --allow-writes."
    )
    UNREADABLE = "a system call that could not be checked{where}: {what}. Pass --allow-writes."
    OWN_RANKS = (
        "it started a process group over {what}{where}. Ranks that multiprocessing.Process or a "
        "command starts cannot be checked. Start them with torch.multiprocessing.spawn or torchrun."
    )
    TRACKER = (
        "it asked a tracker for data ({what}{where}), since trackers are switched off. Give it a "
        "copy of that data."
    )


@dataclass
class Refusal:
    """One thing that was not done."""

    harm: Harm
    what: str
    where: str = ""
    """The script's line. The guard knows only the rest."""
    rank: int = 0
    program: str = ""
    """The child process that tried, if it was one."""
    on_main_thread: bool = True

    def __str__(self) -> str:
        places = [self.program and f"in its child process {self.program}"]
        places.append(self.where and f"at {self.where}")
        where = "".join(f", {place}" for place in places if place)
        return (
            f"the script was stopped before {self.harm.value.format(what=self.what, where=where)}"
        )


class Refused(Exception):
    """The guard's rules do not allow a call."""

    def __init__(self, harm: Harm, what: str) -> None:
        super().__init__(what)
        self.refusal = Refusal(harm, what)


def stop_here(settings: Settings, harm: Harm, what: str) -> None:
    """Stops one of the script's processes at a refused call.

    It waits for the run's end, as an error could be caught.
    """
    program = "" if os.getpid() == settings.pid else Path(sys.executable).name
    add(Path(settings.refusals), Refusal(harm, what, stacks.running_line(), settings.rank, program))
    threading.Event().wait()


def add(file: Path, refusal: Refusal) -> None:
    with file.open("a") as log:
        log.write(f"{json.dumps(asdict(refusal))}\n")


def read(file: Path) -> list[Refusal]:
    found = []
    with suppress(OSError, ValueError):  # The last line may not be whole yet.
        for fields in map(json.loads, file.read_text().splitlines()):
            found.append(Refusal(**fields | {"harm": Harm(fields["harm"])}))
    return found
