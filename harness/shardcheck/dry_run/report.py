"""The verdict of a dry run whose ranks agreed, with its memory and traffic in words."""

import re
from collections import Counter
from dataclasses import dataclass

from shardcheck.dry_run.roles import doubles_of
from shardcheck.oracle.outcome import Outcome, Status
from shardcheck.protocol.dry_run import Usage
from shardcheck.protocol.scripts import Heading
from shardcheck.protocol.wording import amount, count, name_ranks, table

_UNCOUNTED = (
    "what other processes take of the card, and what libraries other than NCCL allocate outside "
    "torch. NCCL takes more for each communicator where it uses NVLink's switches or InfiniBand."
)
_MOST_BOUNDS = 5
_PACKAGES = re.compile(r"\S*/(site|dist)-packages/")


@dataclass
class DryRunResult:
    """What the ranks of a dry run have measured.

    `reasons` has the ranks that ran, each with why.
    """

    size: int
    local_size: int
    reasons: dict[int, str]
    usages: dict[int, Usage]
    capacity: int | None
    notes: dict[Heading, list[str]]
    host_capacity: int | None = None

    @property
    def fullest(self) -> int:
        def fullness(rank: int) -> tuple[bool, int]:
            return bool(self.usages[rank].overflow), self.usages[rank].peak

        return max(sorted(self.usages), key=fullness)

    @property
    def reserved(self) -> int:
        return max(usage.reserved for usage in self.usages.values())

    @property
    def needed(self) -> int:
        """The bytes that a card must have, for the rank that needs most."""
        return max(usage.needed + sum(usage.beside.values()) for usage in self.usages.values())

    def fullest_node(self) -> tuple[int, Counter[str]]:
        """Returns the number of the fullest node, and the sum of its ranks' peaks.

        A rank that did not run counts as much as the one that stands in for it.
        """
        doubles, nodes = doubles_of(self.size, sorted(self.usages)), {}
        for node in {rank // self.local_size for rank in self.usages}:
            ranks = doubles[node * self.local_size :][: self.local_size]
            nodes[node] = sum((Counter(self.usages[rank].host) for rank in ranks), Counter[str]())
        return max(sorted(nodes.items()), key=lambda entry: entry[1].total())


def conclude(found: DryRunResult) -> Outcome:
    if not found.usages:
        return Outcome(Status.NOT_CHECKED, "the script never imports torch")
    usage = found.usages[found.fullest]
    bounds = list(dict.fromkeys(b for each in found.usages.values() for b in each.bounds))
    lists = {
        Heading.RANKS_RUN: [_roles(found)],
        Heading.PEAK_MEMORY: [_memory(found)],
        Heading.DEVICE_MEMORY: [_card(found)] if usage.peak else [],
        Heading.HOST_MEMORY: [_host(found)],
        Heading.TRAFFIC: [_traffic(found.fullest, usage)],
        Heading.NOT_COUNTED: [_UNCOUNTED],
        Heading.NOTE: _notes(found, bounds),
        Heading.NOT_CHECKED: [f"compiled memory, as {why}" for why in _unpredicted(found)],
    }
    for heading, texts in found.notes.items():
        lists[heading] = list(dict.fromkeys([*lists.get(heading, ()), *texts]))
    lists = {heading: [_PACKAGES.sub("", text) for text in each] for heading, each in lists.items()}
    outcome = Outcome(*_verdict(found, bounds), lists=lists)
    return outcome.add(Heading.WARNING, _growth(found) * (outcome.status != Status.FAILED))


def _verdict(found: DryRunResult, bounds: list[str]) -> tuple[Status, str]:
    usage, capacity = found.usages[found.fullest], found.capacity
    if capacity and usage.overflow:
        limit = f"the {amount(capacity)} of its device {usage.overflow}"
        if bounds:
            why = f"The shape of {bounds[0]} depends on values, and was taken at its largest"
            return Status.NOT_CHECKED, f"rank {found.fullest} may run out of {limit}. {why}."
        for why in _unpredicted(found):
            why = f"Compiling might undo that, and {why}"
            return Status.NOT_CHECKED, f"rank {found.fullest} may run out of {limit}. {why}."
        text = f"out of memory: rank {found.fullest} would run out of {limit}"
        return Status.FAILED, "\n".join(filter(None, [text, _growth(found), _advice(found)]))
    for rank, each in sorted(found.usages.items()):
        if each.growth and each.growth.last_step and each.growth.last_step <= each.steps:
            text = f"out of memory: rank {rank} would run out in step {each.growth.last_step:,}"
            return Status.FAILED, f"{text}\n{_growth(found)}"
    node, host = found.fullest_node()
    if found.host_capacity and host.total() > found.host_capacity:
        has = f"{_gibibytes(host.total())} of its {amount(found.host_capacity)}"
        return Status.FAILED, f"out of host memory: the ranks of node {node} would take {has}"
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
    spare = amount(max((capacity or 0) - found.needed, 0))
    fits = f", and they fit in {amount(capacity)} with {spare} to spare" if capacity else ""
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
    return "\n".join([f"{head}, {usage.moment}".rstrip(", "), *lines])


def _card(found: DryRunResult) -> str:
    usage = max(found.usages.values(), key=lambda each: each.needed + sum(each.beside.values()))
    workspaces = usage.at_peak.get("cuBLAS's workspaces", 0)
    parts = {
        "tensors, at the peak": usage.peak - workspaces,
        "cuBLAS's workspaces": workspaces,
        "lost between the allocator's blocks": max(usage.needed - usage.peak, 0),
        **usage.beside,
    }
    lines = table([[f"  {name}", amount(size)] for name, size in parts.items()])
    setting = ", with expandable segments" if usage.has_expandable_segments else ""
    lines += [f"  CUDA's caching allocator would reserve up to {amount(found.reserved)}{setting}"]
    return "\n".join([f"a card must have {_gibibytes(found.needed)}", *lines])


def _host(found: DryRunResult) -> str:
    node, host = found.fullest_node()
    head = f"{_gibibytes(host.total())} on node {node}, for {count(found.local_size, 'rank')}"
    return "\n".join([head, *table([[f"  {name}", amount(size)] for name, size in host.items()])])


def _unpredicted(found: DryRunResult) -> list[str]:
    return list(dict.fromkeys(why for each in found.usages.values() for why in each.unpredicted))


def _growth(found: DryRunResult) -> str:
    for rank in (found.fullest, *sorted(found.usages)):
        usage = found.usages[rank]
        if not (growth := usage.growth):
            continue
        text = f"rank {rank}'s memory grows by {amount(growth.size)} in each step"
        text += f"; it is allocated at {growth.made_at}" * bool(growth.made_at)
        text += f"; it is kept at {growth.kept_at}" * bool(growth.kept_at)
        if (growth.last_step or 0) > usage.steps and not usage.overflow:
            text += f". If that goes on, it runs out in step {growth.last_step:,}"
        return text
    return ""


def _advice(found: DryRunResult) -> str:
    usage = found.usages[found.fullest]
    tensors_fit = usage.peak + sum(usage.beside.values()) < (found.capacity or 0)
    if usage.has_expandable_segments or not tensors_fit:
        return ""
    return (
        "Its tensors alone would fit. PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True loses "
        "less between them."
    )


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
    if usage.retries and not usage.overflow:
        times = count(usage.retries, "time")
        notes.append(f"the allocator would release its cache {times} to make room, which is slow")
    return notes
