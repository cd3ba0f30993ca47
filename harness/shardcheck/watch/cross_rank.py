"""The differences that need no reference: between the ranks' summaries of an optimizer step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from shardcheck.oracle.findings import Difference, Evidence, Findings
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.rules import report
from shardcheck.protocol.scripts import (
    LONGEST_INTERVAL,
    PRESUMED,
    Evaluated,
    ParameterSummary,
    Stepped,
)
from shardcheck.protocol.wording import name_ranks, some
from shardcheck.watch.summaries import differ, varies
from shardcheck.watch.suspicions import Suspicions

_MOST_PENDING = 256
"""Steps that wait for a rank, which may never take them."""
_LEAST_ELEMENTS = 32
"""Fewer may be equal by chance."""
_SPLITTING = {"all_to_all", "send", "recv"}
"""The collectives by which data-parallel ranks may each work on a share of one batch."""

_METRICS_APART = 1e-3
"""Ranks that each evaluate the same samples may round that differently."""

_OF_GRADIENTS = (
    Kind.REPLICAS_GRADIENTS,
    Kind.REPLICAS_PLAIN_GRADIENTS,
    Kind.REPLICAS_SCALED_GRADIENTS,
)
_KINDS = {
    "value": Kind.REPLICAS_VALUES,
    "gradient": Kind.REPLICAS_GRADIENTS,
    "rate": Kind.REPLICAS_RATES,
}

Ranks = dict[int, Stepped]


class CrossRankChecks:
    """Compares the summaries that the ranks send at each step.

    `fault` is the first that any step showed.
    """

    def __init__(self, size: int, ignored: Sequence[str] = ()) -> None:
        self._size, self._ignored = size, ignored
        self._pending: dict[tuple[int, int], Ranks] = {}
        self._evaluations: dict[tuple[int, int], Ranks] = {}
        self._leaders: dict[tuple[str, int], int] = {}
        """For a plain tensor on a rank, the first rank of which it is a replica."""
        self._copies: set[tuple[int, int]] = set()
        """The pairs of ranks whose whole models are replicas, with no wrapper to say so."""
        self._streaks: dict[tuple[int, int], int] = {}
        """How many elements of data a pair of ranks has had in common, without a break."""
        self.fault, self.fault_step, self.steps = "", 0, 0
        self.kind: Kind | None = None
        self.suspicions = Suspicions()
        self._has_replicas = False
        self._partial = set[int]()
        """The steps at which some rank checked only one parameter."""

    def take(self, rank: int, stepped: Stepped) -> None:
        self.steps = max(self.steps, stepped.step)
        if not stepped.is_whole:
            self._partial.add(stepped.step)
        if stepped.fault:
            self._fail({rank: stepped}, f", rank {rank}", stepped.fault)
        ranks = self._pending.setdefault(key := (stepped.optimizer, stepped.step), {})
        ranks[rank] = stepped
        if len(ranks) == self._size:
            self._judge(self._pending.pop(key))
        elif len(self._pending) > _MOST_PENDING:
            self._judge(self._pending.pop(next(iter(self._pending))))

    def take_evaluation(self, rank: int, evaluated: Evaluated) -> None:
        """Some ranks may evaluate alone, so each is compared with those that have so far."""
        own = Stepped(0, evaluated.step, evaluated.where, evaluated.parameters)
        ranks = self._evaluations.setdefault((evaluated.place, evaluated.step), {})
        ranks[rank] = own
        for found in self._disagreements(dict(sorted(ranks.items()))):
            text = f"{found.text}\nlook at what has loaded or changed it since that step"
            self._fail(
                {rank: own},
                ", in the evaluation after it",
                replace(found, text=text, kind=Kind.REPLICAS_VALUES),
            )
        if len(ranks) == self._size:
            del self._evaluations[evaluated.place, evaluated.step]

    def finish(self) -> None:
        while self._pending:
            self._judge(self._pending.pop(next(iter(self._pending))))

    def warnings(self) -> list[str]:
        return list(map(report, self.suspicions.found()))

    def gaps(self) -> list[str]:
        """What the run gave no occasion to check."""
        if not self.steps:
            return ["parameters and gradients, as the script trains nothing"]
        gaps = [f"{check}, because of --ignore" for check in self._ignored]
        if self._partial:
            whole = [str(step) for step in range(1, self.steps + 1) if step not in self._partial]
            shown = ", ".join([*whole[:10], "...", *whole[-2:]] if whole[13:] else whole)
            gaps.append(
                f"all but one parameter in {len(self._partial)} of {self.steps} steps, to save "
                f"time. All were checked at least once in {LONGEST_INTERVAL} steps: at {shown}"
            )
        if self._size > 1 and not self._has_replicas and "replicas" not in self._ignored:
            gaps.append("replicas, as no two ranks are known to hold the same elements")
        return gaps

    def _fail(self, ranks: Ranks, who: str, found: Difference) -> None:
        if not self.fault:
            first, *_ = ranks.values()
            facts = [
                Findings(facts=each.facts) for each in ranks.values() if found.kind in _OF_GRADIENTS
            ]
            self.fault = report(found, Evidence(facts), f"step {first.step}{who}, at {first.where}")
            since = next(s for s in range(first.step, 0, -1) if s - 1 not in self._partial)
            if since < first.step:
                self.fault += f"\nit may have begun at step {since}, which was checked in part"
            self.kind, self.fault_step = found.kind, first.step

    def _judge(self, ranks: Ranks) -> None:
        ranks = dict(sorted(ranks.items()))
        self._find_plain_replicas(ranks)
        found = (
            []
            if "replicas" in self._ignored
            else [*self._modes(ranks), *self._disagreements(ranks), *self._plateaus(ranks)]
        )
        found += [] if "batches" in self._ignored else self._same_batches(ranks)
        if found:
            self._fail(ranks, "", found[0])
        pairs = (
            (a, b) for a, b in combinations(ranks, 2) if self._are_data_parallel(a, b, ranks[a])
        )
        has_more = any(each.draws or each.untrained for each in ranks.values())
        has_more |= len({tuple(each.microbatches) for each in ranks.values()}) > 1
        self.suspicions.take(ranks, list(pairs) if has_more else [])

    def _find_plain_replicas(self, ranks: Ranks) -> None:
        """Takes plain tensors for replicas if they were equal when first seen.

        Zeros and ones are equal anywhere, so they count only if the whole model is.
        """
        new = {
            rank: {
                name: entry
                for name, entry in stepped.parameters.items()
                if entry.peers == PRESUMED and (name, rank) not in self._leaders
            }
            for rank, stepped in ranks.items()
        }
        self._leaders |= {(name, rank): rank for rank, own in new.items() for name in own}
        for one, other in combinations([rank for rank, own in new.items() if own], 2):
            if _SPLITTING & {*ranks[one].forward_ops}:  # Experts may start alike, and then part.
                continue
            pairs = {n: (h, new[other][n]) for n, h in new[one].items() if n in new[other]}
            pairs = {name: (a, b) for name, (a, b) in pairs.items() if a.part == b.part}
            telling = {n for n, (a, b) in pairs.items() if a.value == b.value and varies(a)}
            mesh = _mesh_peers(ranks[one], ranks[other])
            are_copies = bool(telling or mesh) and all(
                a.value == b.value for a, b in pairs.values()
            )
            are_copies |= any(any(a.gradient or ()) for a, _ in pairs.values()) and all(
                a.gradient == b.gradient for a, b in pairs.values()
            )
            if are_copies and len(pairs) == len(ranks[one].parameters) == len(
                ranks[other].parameters
            ):
                self._copies.add((one, other))
            for name in pairs if are_copies else telling:
                self._leaders[name, other] = min(self._leaders[name, r] for r in (one, other))

    def _modes(self, ranks: Ranks) -> Iterator[Difference]:
        """Finds a module that trains on one rank and is in eval mode on another.

        Each rank is compared with the first that runs the same modules.
        """
        for other, theirs in ranks.items():
            one = next(r for r in ranks if r == other or self._share_a_model(r, other, ranks))
            for name, is_training in ranks[one].modes.items():
                if theirs.modes.get(name, is_training) != is_training:
                    trains, evaluates = (one, other) if is_training else (other, one)
                    text = f"the module {name!r} is in eval mode on rank {evaluates}"
                    yield Difference(Kind.MODE, f"{text}, and in training mode on rank {trains}")
                    return

    def _plateaus(self, ranks: Ranks) -> Iterator[Difference]:
        """The learning rates part only on the day when one rank sees a plateau and another not."""
        given = {r: s.plateau_metric for r, s in ranks.items() if s.plateau_metric is not None}
        for (one, ours), (other, theirs) in combinations(given.items(), 2):
            is_apart = abs(ours - theirs) > _METRICS_APART * max(abs(ours), abs(theirs))
            if is_apart and self._share_a_model(one, other, ranks):
                text = (
                    "the replicas disagree on the metric by which ReduceLROnPlateau sets the "
                    f"learning rate\n  rank {one} gave it {ours:.7g}, and rank {other} {theirs:.7g}"
                )
                yield Difference(Kind.REPLICAS_RATES, text)

    def _share_a_model(self, one: int, other: int, ranks: Ranks) -> bool:
        are_replicas = other in ranks[one].data_parallel or (one, other) in self._copies
        return are_replicas or _mesh_peers(ranks[one], ranks[other])

    def _disagreements(self, ranks: Ranks) -> Iterator[Difference]:
        replicas: dict[tuple[str, object], dict[int, ParameterSummary]] = {}
        for rank, stepped in ranks.items():
            for name, entry in stepped.parameters.items():
                if entry.peers:
                    group = entry.peers, entry.part, self._leaders.get((name, rank))
                    replicas.setdefault((name, group), {})[rank] = entry
        replicas = {key: copies for key, copies in replicas.items() if len(copies) > 1}
        self._has_replicas |= bool(replicas)
        for field in ("value", "gradient", "rate"):
            if field == "gradient" and any(stepped.communicated for stepped in ranks.values()):
                continue
            wrong = {
                key: text for key, copies in replicas.items() if (text := differ(copies, field))
            }
            if wrong:
                yield self._explain(field, list(wrong), next(iter(wrong.values())), ranks)

    def _explain(
        self, field: str, wrong: list[tuple[str, object]], evidence: str, ranks: Ranks
    ) -> Difference:
        first, *others = dict.fromkeys(name for name, _ in wrong)
        what = {"value": "", "gradient": "the gradient of ", "rate": "the learning rate of "}[field]
        lines = [f"the replicas disagree on {what}{first}", evidence]
        if others and field != "rate":
            lines.append(f"also on: {some(others)}")
        kind = _KINDS[field]
        if field == "value" and next(iter(ranks.values())).step == 1:
            kind = Kind.REPLICAS_START
        elif field == "gradient" and any((first, rank) in self._leaders for rank in ranks):
            kind = Kind.REPLICAS_PLAIN_GRADIENTS
            lines.append(f"{first} is a plain tensor, outside DDP and FSDP")
        elif field == "gradient" and (factor := _common_factor(wrong, ranks)):
            kind = Kind.REPLICAS_SCALED_GRADIENTS
            lines.append(f"one rank's are all {factor:.5g} times another's")
        return Difference(kind, "\n".join(lines))

    def _same_batches(self, ranks: Ranks) -> list[Difference]:
        by_batch: dict[str, list[int]] = {}
        for rank, stepped in ranks.items():
            by_batch.setdefault(stepped.batch, []).append(rank)
        by_batch.pop("", None)
        if not by_batch:
            return []
        pairs = (pair for alike in by_batch.values() for pair in combinations(alike, 2))
        self._streaks = {
            (one, other): self._streaks.get((one, other), 0) + ranks[one].batch_elements
            for one, other in pairs
            if self._are_data_parallel(one, other, ranks[one])
        }
        for (one, _), elements in self._streaks.items():
            # In a long run, one equal batch may be chance.
            is_sure = ranks[one].step == 1 or elements > ranks[one].batch_elements
            if is_sure and elements >= _LEAST_ELEMENTS:
                alike = {one, *(other for first, other in self._streaks if first == one)}
                text = f"{name_ranks(alike)} are data-parallel, and read the same batch"
                return [Difference(Kind.SAME_BATCH, text)]
        return []

    def _are_data_parallel(self, one: int, other: int, stepped: Stepped) -> bool:
        if other in stepped.data_parallel:
            return not _SPLITTING & {*stepped.forward_ops}
        return (one, other) in self._copies and not stepped.forward_ops


def _mesh_peers(one: Stepped, other: Stepped) -> bool:
    """Whether both hold parts of the same declared parameters, and so of one stage."""
    ours, theirs = (
        {name: h.peers for name, h in s.parameters.items() if h.peers not in ("", PRESUMED)}
        for s in (one, other)
    )
    return bool(ours) and (ours == theirs or one.data_parallel == other.data_parallel != [])


def _common_factor(wrong: list[tuple[str, object]], ranks: Ranks) -> float | None:
    """Between the largest and the smallest norm of each of these gradients."""
    factors: list[float] = []
    for name, _ in wrong:
        held = [
            stepped.parameters[name] for stepped in ranks.values() if name in stepped.parameters
        ]
        norms = [
            h.gradient[1]
            for h in held
            if h.gradient and (h.peers, h.part) == (held[0].peers, held[0].part)
        ]
        factors.append(max(norms) / min(norms) if norms and all(norms) else math.nan)
    is_common = all(math.isclose(factor, factors[0], rel_tol=1e-4) for factor in factors)
    return factors[0] if is_common and len(factors) > 1 else None
