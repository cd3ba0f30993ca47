"""The verdict of a dry run whose ranks agreed, with its memory and traffic in words."""

import re
from dataclasses import dataclass

from shardcheck.oracle.outcome import Outcome, Status
from shardcheck.protocol.dry_run import Usage
from shardcheck.protocol.scripts import Heading
from shardcheck.protocol.wording import amount, count, name_ranks, table

_UNCOUNTED = (
    "CUDA's context and NCCL's own buffers (often 1 to 3 GiB together), and the workspaces of "
    "cuBLAS, cuDNN and other kernels"
)
_MOST_BOUNDS = 5
_PACKAGES = re.compile(r"\S*/(site|dist)-packages/")


@dataclass
class DryRunResult:
    """`reasons` has the ranks that ran, each with why."""

    size: int
    local_size: int
    reasons: dict[int, str]
    usages: dict[int, Usage]
    capacity: int | None
    notes: dict[Heading, list[str]]

    @property
    def fullest(self) -> int:
        return max(sorted(self.usages), key=lambda rank: self.usages[rank].peak)

    @property
    def reserved(self) -> int:
        return max(usage.reserved for usage in self.usages.values())


def conclude(found: DryRunResult) -> Outcome:
    if not found.usages:
        return Outcome(Status.NOT_CHECKED, "the script never imports torch")
    usage = found.usages[found.fullest]
    bounds = list(dict.fromkeys(b for each in found.usages.values() for b in each.bounds))
    lists = {
        Heading.RANKS_RUN: [_roles(found)],
        Heading.PEAK_MEMORY: [_memory(found)],
        Heading.TRAFFIC: [_traffic(found.fullest, usage)],
        Heading.NOT_COUNTED: [_UNCOUNTED],
        Heading.NOTE: _notes(found, bounds),
        **found.notes,
    }
    lists = {heading: [_PACKAGES.sub("", text) for text in each] for heading, each in lists.items()}
    return Outcome(*_verdict(found, bounds), lists=lists)


def _verdict(found: DryRunResult, bounds: list[str]) -> tuple[Status, str]:
    usage, capacity = found.usages[found.fullest], found.capacity
    if capacity and usage.overflow:
        limit = f"the {amount(capacity)} of its device {usage.overflow}"
        if bounds:
            why = f"The shape of {bounds[0]} depends on values, and was taken at its largest"
            return Status.NOT_CHECKED, f"rank {found.fullest} may run out of {limit}. {why}."
        return Status.FAILED, f"out of memory: rank {found.fullest} would run out of {limit}"
    if not usage.peak:
        return Status.NOT_CHECKED, "the script put nothing on the device. Does it choose the CPU?"
    steps = max(each.steps for each in found.usages.values())
    if not (steps or usage.flops):
        return (
            Status.NOT_CHECKED,
            "the script ended before it ran a model. Has each rank a whole batch?",
        )
    if unmeasured := found.reasons.keys() - found.usages.keys():
        why = "which did not take the optimizer steps that the others did"
        return Status.NOT_CHECKED, f"the memory of {name_ranks(unmeasured)}, {why}"
    span = f"through {count(steps, 'step')}" if steps else "to the script's end, with no optimizer"
    fits = f", and their tensors fit in {amount(capacity)}" if capacity else ""
    agree = f"the ranks agree on their collectives {span}{fits}"
    return Status.PASSED, f"{agree}. Numbers were not checked, as a dry run does not compute them."


def _roles(found: DryRunResult) -> str:
    nodes = f"on {count(-(-found.size // found.local_size), 'node')} of {found.local_size}"
    if len(found.reasons) == found.size:
        return f"all {found.size}, {nodes}"
    ranks: dict[str, list[int]] = {}
    for rank, reason in sorted(found.reasons.items()):
        ranks.setdefault(reason, []).append(rank)
    listed = "; ".join(f"{name_ranks(each)} ({reason})" for reason, each in ranks.items())
    return f"{len(found.reasons)} of {found.size}, {nodes}: {listed}"


def _gibibytes(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def _memory(found: DryRunResult) -> str:
    usage = found.usages[found.fullest]
    head = f"{_gibibytes(usage.peak)} ({usage.peak:,} bytes) on rank {found.fullest}"
    lines = table([[f"  {kind}", amount(size)] for kind, size in usage.at_peak.items() if size])
    lines += ["  the largest allocations then:"] if usage.largest else []
    lines += table(
        [
            [f"    {amount(size)}", f"in {count(number, 'block')}", f"of {kind}", f"at {line}"]
            for size, number, kind, line in usage.largest
        ]
    )
    peaks: dict[str, list[int]] = {}
    for rank, other in sorted(found.usages.items()):
        peaks.setdefault(amount(other.peak), []).append(rank)
    del peaks[amount(usage.peak)]
    lines += [f"  the peak of {name_ranks(ranks)}: {peak}" for peak, ranks in peaks.items()]
    setting = ", with expandable segments" if usage.has_expandable_segments else ""
    lines += [f"  CUDA's caching allocator would reserve up to {amount(found.reserved)}{setting}"]
    return "\n".join([f"{head}, {usage.moment}".rstrip(", "), *lines])


def _traffic(rank: int, usage: Usage) -> str:
    head = f"in the last step, rank {rank} does {usage.flops:.3e} FLOPs in products and attention"
    if not usage.traffic:
        return f"{head}, and no collective"
    rows = [
        [f"  {op}", group, str(calls), *map(amount, sizes)]
        for op, group, calls, *sizes in usage.traffic
    ]
    titles = ["  collective", "group", "calls", "size", "sent within nodes", "sent between nodes"]
    return "\n".join([f"{head}, and these collectives", *table([titles, *rows])])


def _notes(found: DryRunResult, bounds: list[str]) -> list[str]:
    notes = []
    if reads := dict.fromkeys(read for each in found.usages.values() for read in each.reads):
        notes.append(
            "these lines read values that were not computed, and may branch otherwise in the job. "
            "They got 1 for a float, 0 for an index, and this run's values for absent ranks:"
            + "".join(f"\n  {read}" for read in reads)
        )
    for bound in bounds[:_MOST_BOUNDS]:
        notes.append(f"the peak is an upper bound, as {bound} was given its largest shape")
    usage = found.usages[found.fullest]
    if found.capacity and usage.peak <= found.capacity < found.reserved:
        text = "the allocator's cache would not fit, so it would be emptied now and then"
        if not usage.has_expandable_segments:
            text += (
                ", or run out by fragmentation. "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True reduces that."
            )
        notes.append(text)
    return notes
