"""Works out the arguments with which a script runs on a single rank.

Many scripts take their number of devices, or their degrees of parallelism, as options or from a
config file. With `--tp 2` such a script cannot run in one process, so its reference gets `--tp 1`.
Only the names below are changed, and only if their value divides the number of ranks.
"""

import re
import tempfile
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

_KINDS = "data|tensor|pipeline|context|sequence|expert|model|ulysses|ring"
_SHORT_KINDS = "dp|tp|pp|cp|sp|ep|mp|fsdp|dp_shard|dp_replicate"
_UNITS = "gpus?|devices?|procs?|processes|ranks|nodes"
_COUNT = re.compile(
    rf"""
      ({_SHORT_KINDS}|({_KINDS})(_tensor|_model)?_parallel(ism)?(_shard|_replicate)?)
        (_world)?(_size|_degree)?
    | (n|num|number_of)_?({_UNITS})(_per_node)?
    | (gpus|nprocs?)(_per_node)? | devices | world_size | (gpu|device)_(count|num)
    """,
    re.VERBOSE,
)
"""The names of a number of ranks, as in `--tensor-parallel-size 2` or `trainer.devices=2`."""
_DEVICE_LIST = re.compile(r"gpus?|devices?|(gpu|device|cuda)_(ids|list|devices)")
"""The names of a list with a device for each rank, as in `--gpus 0,1`."""
_LIST = re.compile(r"(\[?\d+)((?:, ?\d+)+)(\]?)")
_ENTRY = re.compile(r"""(?P<name>\w+)["']?[ \t]*[:=][ \t]*(?P<value>\d+|\[[\d, ]+\])(?![\w.])""")
"""A setting in JSON, YAML, TOML or Python."""
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".py")
_LARGEST_CONFIG = 2**20


@dataclass
class OneRankArguments:
    """A script's arguments for a single rank, with a description of each change."""

    arguments: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


def for_one_rank(arguments: list[str], size: int, folder: Path) -> OneRankArguments:
    """Converts the arguments of a run on `size` ranks.

    A config file is never edited. A changed copy of it is put in `folder`.
    """
    result, rest = OneRankArguments(), list(arguments)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.rpartition("=")
        if not equals and result.arguments:
            name = result.arguments[-1]
        numbers = list(takewhile(str.isdecimal, rest)) if value.isdecimal() else []
        if len(numbers) + 1 == size > 1 and _DEVICE_LIST.fullmatch(_key(name)):
            result.changes.append(f"{name} {value}, for {' '.join([value, *numbers])}")
            del rest[: len(numbers)]
        elif (changed := _for_one_rank(name, value, size)) != value:
            result.changes.append(f"{name}{equals or ' '}{changed}, for {value}")
            word = word.removesuffix(value) + changed
        elif value.endswith(_CONFIG_SUFFIXES):
            word = word.removesuffix(value) + _config(value, size, folder, result.changes)
        result.arguments.append(word)
    return result


def _key(name: str) -> str:
    """Turns `--parallelism.tp-degree` into `tp_degree`."""
    return name.lstrip("-+").rpartition(".")[2].replace("-", "_").lower()


def _for_one_rank(name: str, value: str, size: int) -> str:
    """Returns the value that a setting has on one rank, which for most is the value itself."""
    if value.isdecimal() and int(value) and size % int(value) == 0 and _COUNT.fullmatch(_key(name)):
        return "1"
    listed = _LIST.fullmatch(value)
    if listed and value.count(",") + 1 == size and _DEVICE_LIST.fullmatch(_key(name)):
        return listed[1] + listed[3]
    return value


def _config(path: str, size: int, folder: Path, changes: list[str]) -> str:
    """Returns the path of a config for one rank, which is `path` if nothing in it must change."""
    file = Path(path)
    if not file.is_file() or file.stat().st_size > _LARGEST_CONFIG:
        return path

    def convert(entry: re.Match[str]) -> str:
        name, value = entry.group("name", "value")
        if (changed := _for_one_rank(name, value, size)) != value:
            changes.append(f"{name} = {changed} in a copy of {path}, for {value}")
        return entry[0].removesuffix(value) + changed

    text = file.read_bytes().decode("latin-1")  # Every byte is kept, whatever the file's encoding.
    if (converted := _ENTRY.sub(convert, text)) == text:
        return path
    # A config may include its neighbours by a relative path, so the copy has them too.
    copy = Path(tempfile.mkdtemp(dir=folder))
    for neighbour in file.absolute().parent.iterdir():
        if neighbour.name != file.name:
            (copy / neighbour.name).symlink_to(neighbour)
    (copy / file.name).write_bytes(converted.encode("latin-1"))
    return str(copy / file.name)
