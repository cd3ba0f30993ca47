"""Run a few ranks of a large job on this machine, to see whether it fits and whether it hangs.

The script runs unchanged, at its real model and world size, on a device that holds and computes no
large tensor. A node has 8 ranks unless you say otherwise. No file is changed. Exits with 0 if all
is well, 1 if ranks disagree, fail or run out of memory, and 2 if it could not be checked.

example:
  shardcheck dry-run --world-size 512 --device-memory H100 train.py --model 8b
"""

import argparse
import re
import sys

from shardcheck.cli import scripts
from shardcheck.cli.common import CommandError
from shardcheck.protocol import cards
from shardcheck.protocol.dry_run import KINDS, RecordUsage
from shardcheck.protocol.scripts import RunConfig
from shardcheck.results.files import MemoryUse

_USUAL_NODE, _MOST_RANKS = 8, 2**17
_SIZE = re.compile(r"\s*(\d+\.?\d*)\s*([KMGT])(I?B)?\s*", re.IGNORECASE)


def configure(parser: argparse.ArgumentParser) -> None:
    about = "accepted as by the other commands; a dry run is always on sim"
    parser.add_argument("--backend", default="sim", metavar="NAME", help=about)
    about = "what the card has, as in 79GiB or 24GB, or its name, as in H100 or A100-40GB"
    parser.add_argument("--device-memory", type=card_or_size, metavar="SIZE", help=about)
    about = "what a node has, as in 1TiB"
    parser.add_argument("--host-memory", type=size_in_bytes, metavar="SIZE", help=about)
    scripts.add_length_options(parser, "run the first K steps and no more; default: the whole job")
    scripts.add_protection_options(parser, "dry-run")


def size_in_bytes(text: str) -> int:
    if not (found := _SIZE.fullmatch(text)) or not 0 < float(found[1]) < 2**20:
        raise argparse.ArgumentTypeError(f"{text!r} is no size with a unit, such as 80GiB")
    base = 1000 if str(found[3]).upper() == "B" else 1024
    return max(round(float(found[1]) * base ** ("KMGT".index(found[2].upper()) + 1)), 1)


def card_or_size(text: str) -> tuple[str, int]:
    """A size alone is taken for an H100's."""
    if _SIZE.fullmatch(text) or not re.search("[a-z].*[0-9]", text, re.IGNORECASE):
        return "H100", size_in_bytes(text)
    try:
        return (name := cards.parse(text)), cards.CARDS[name].memory
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def layout_of(options: argparse.Namespace) -> tuple[int, int]:
    """The number of ranks, and that of each node."""
    nodes, size, asked = (
        scripts.nodes_of(options),
        options.world_size,
        options.nproc_per_node,
    )
    if str(asked).isdecimal() and int(asked):
        local_size = int(asked)
    elif asked not in (None, "auto", "gpu", "xpu"):
        raise CommandError(f"--nproc-per-node: {asked!r} is no number of 1 or more, nor gpu")
    elif size and nodes > 1:
        local_size = max(size // nodes, 1)
    elif size:
        local_size = max(n for n in range(1, _USUAL_NODE + 1) if size % n == 0)
    else:
        local_size = _USUAL_NODE if asked or nodes > 1 else 2
    size = size or nodes * local_size
    if size % local_size or nodes not in (1, size // local_size):
        raise CommandError("--world-size must be --nnodes times --nproc-per-node")
    if size > _MOST_RANKS:
        raise CommandError(f"a dry run takes up to {_MOST_RANKS:,} ranks, not {size:,}")
    return size, local_size


def run(arguments: list[str]) -> int:
    from shardcheck.dry_run import main

    with scripts.checking(arguments, sys.modules[__name__], main) as check:
        options, request = check.options, check.request
        size, local_size = layout_of(options)
        is_sized = bool(options.world_size or options.nproc_per_node or size > 2)
        if options.backend not in ("auto", "sim"):
            scripts.say(f"shardcheck: a dry run is always on sim, in {options.backend}'s place")
        [backend] = scripts.backends_of(check.server, "sim")
        options.nnodes, options.world_size, options.nproc_per_node = "1", None, "2"
        driver = check.driver(backend)
        from shardcheck.dry_run.runs import DryRuns

        if request.devices:  # It starts its own ranks, and sees them all on one node.
            request.devices, local_size, size = size, size, 1
        driver = driver.with_launcher(local_size=local_size, may_resize=not is_sized)
        side = RunConfig(backend, size, request.arguments)
        card, capacity = options.device_memory or ("H100", None)
        order = RecordUsage(capacity, may_ask=True, card=card)
        outcome = (runs := DryRuns(driver, request, side, order, options.host_memory)).check()
    results = check.results(outcome, runs.side)
    [result] = results.tests
    results.memory = [
        MemoryUse(result.id, result.size, rank, capacity, [*KINDS], usage.timeline, usage.moment)
        for rank, usage in sorted(runs.usages.items(), key=lambda each: (-each[1].peak, each[0]))
        if usage.peak
    ]
    check.writer.write(results)
    if results.memory:
        check.offer_a_plot("the memory")
    return outcome.status.exit_code
