"""Measure each collective's latency and bus bandwidth by size, and check its values.

Exits with 0, with 1 if a collective is wrong or slower than in the baseline by more than the noise,
and with 2 if nothing could be measured or compared.

example:
  shardcheck bench --backend cuda --world-size 8 --max-bytes 1GiB
"""

import argparse
import json
import math
import os
import re
import shlex
import tempfile
from pathlib import Path

import pytest

from shardcheck.bench import collectives
from shardcheck.cli import scripts
from shardcheck.cli.common import CommandError, add_world_arguments, world_options
from shardcheck.plugin.failure import COMMAND
from shardcheck.protocol.wording import count
from shardcheck.results import files
from shardcheck.results.timings import as_table, slowdowns, unmeasured

_TESTS = Path(collectives.__file__).with_name("bandwidth.py")
_BUFFERS, _SMALLEST_CARD = 3, 2**32
"""A rank has an input, an output, and its library's copy."""


def configure(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "; default: %(default)s"
    add_world_arguments(parser, "the numbers of ranks; default: 2")
    about = f"one of {', '.join(collectives.COLLECTIVES)}; may be repeated; default: all"
    add(
        "--collective", action="append", choices=collectives.COLLECTIVES, metavar="NAME", help=about
    )
    add(
        "--dtype",
        default="float32",
        choices=["float32", "bfloat16", "float16"],
        help=f"of the elements{default}",
    )
    add(
        "--min-bytes",
        type=_bytes,
        default="64",
        metavar="SIZE",
        help=f"the smallest buffer{default}",
    )
    add(
        "--max-bytes",
        type=_bytes,
        default="64MiB",
        metavar="SIZE",
        help=f"the largest buffer{default}",
    )
    add(
        "--results",
        type=Path,
        default="shardcheck-bench.json",
        metavar="FILE",
        help=f"where the result goes{default}",
    )
    about = "an earlier run on the same machine; repeat it to widen the noise"
    add("--baseline", action="append", default=[], type=Path, metavar="FILE.json", help=about)


def _bytes(text: str) -> int:
    if not (found := re.fullmatch(r"([1-9]\d{0,11}) ?(?:([KMG])i?)?B?", text.strip(), re.I)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64KiB or 1GiB")
    return int(found[1]) << 10 * " KMG".index((found[2] or " ").upper())


def main(options: argparse.Namespace) -> int:
    if options.min_bytes > options.max_bytes:
        raise CommandError("--min-bytes is larger than --max-bytes")
    if options.results.resolve() in {path.resolve() for path in options.baseline}:
        raise CommandError(
            f"this run would replace its baseline, {options.results}; pass --results"
        )
    baseline = [timing for path in options.baseline for timing in files.read(path).timings]
    if options.baseline and not baseline:
        raise CommandError("the baseline has no timings; name the results of `shardcheck bench`")
    writer = files.Writer(options.results)
    _require_room(options)
    status, run = _measure(options, options.collective or collectives.COLLECTIVES)
    if run is None:  # Under torchrun, only the first worker reports.
        return 2 if status else 0
    # New ranks may be placed otherwise, so a slowdown must show on those too.
    if (slower := slowdowns(run.timings, baseline)) and "TORCHELASTIC_RUN_ID" not in os.environ:
        again = _measure(options, tuple(dict.fromkeys(point[2] for point in slower)))[1]
        slower = slowdowns([*run.timings, *(again.timings if again else ())], baseline)
    writer.write(run)
    print("\n".join(as_table(run.timings)))
    for text in slower.values():
        print(f"shardcheck: SLOWER: {text}")
    if missed := unmeasured(run.timings, baseline):
        print(f"shardcheck: not compared: {missed} of these, as the baseline lacks them")
    results = shlex.quote(str(options.results))
    print(f"shardcheck: to plot them: shardcheck report {results} --html bench.html")
    if status or slower:
        return 1
    return 2 if not run.timings or missed == len(run.timings) else 0


def _require_room(options: argparse.Namespace) -> None:
    """Asking the devices takes seconds, so small buffers go without."""
    from shardcheck.launch.limits import available_memory

    words = " ".join(options.world_size).replace(",", " ").split()
    ranks = max((int(word) for word in words if word.isdecimal()), default=2)
    needed, host = _BUFFERS * options.max_bytes, available_memory()
    if needed * ranks <= host and needed <= _SMALLEST_CARD:
        return
    names = " ".join(options.backend).replace(",", " ").split() or ["auto"]
    with scripts.serving() as (server, _):
        backends = scripts.backends_of(server, *names)
    for info in backends:
        sharers = math.ceil(ranks / (info.devices or 1)) if info.device_memory else ranks
        if (wanted := needed * sharers) > (room := info.device_memory or host):
            raise CommandError(
                f"--max-bytes does not fit on {info.name}: {count(sharers, 'rank')} x {_BUFFERS} "
                f"buffers take {wanted / 2**30:,.1f} GiB, and there are {room / 2**30:,.1f} GiB"
            )


def _measure(options: argparse.Namespace, names: tuple[str, ...]) -> tuple[int, files.Run | None]:
    lengths = [n for k in range(20) if (n := options.min_bytes * 4**k) < options.max_bytes]
    settings = {
        "collectives": names,
        "dtype": options.dtype,
        "bytes": [*lengths, options.max_bytes],
    }
    os.environ |= {collectives.SETTINGS: json.dumps(settings), COMMAND: "shardcheck bench #"}
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        alone = ["--config-file", os.devnull, f"--rootdir={_TESTS.parent}", "--noconftest"]
        alone += ["-q", "-p", "no:cacheprovider", "-p", "no:randomly", "--tb=short"]
        status = pytest.main(
            [str(_TESTS), *alone, *world_options(options), f"--world-results={results}"]
        )
        return int(status), files.read(results) if results.exists() else None
