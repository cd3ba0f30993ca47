"""What is often a mistake and may be meant, in the summaries of many steps. It only warns."""

from collections import Counter
from collections.abc import Iterator

from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.protocol.scripts import ParameterSummary, Stepped
from shardcheck.protocol.wording import name_ranks, some
from shardcheck.watch.summaries import LEAST_TOLERANCE, differ, varies

_LEAST_UPDATES = 2
Ranks = dict[int, Stepped]


class Suspicions:
    """Takes each optimizer's step once all ranks have reported it."""

    def __init__(self) -> None:
        self._found: dict[Kind, Difference] = {}
        self._first_values: dict[tuple[str, int], list[float]] = {}
        self._updates, self._moved = Counter[tuple[str, int]](), set[str]()
        self._trained: dict[tuple[int, int], set[str]] = {}
        self._in_eval = Counter[tuple[int, int]]()
        """The modules that have trained, and the steps since, by optimizer and rank."""
        self._shared_draws: dict[tuple[str, int, int], str] = {}
        self._were_equal: dict[tuple[str, int, int], bool] = {}

    def take(self, ranks: Ranks, data_parallel: list[tuple[int, int]]) -> None:
        """`data_parallel` has pairs of ranks."""
        found: list[Difference] = []
        for rank, stepped in ranks.items():
            self._note_values(rank, stepped)
            found += self._left_in_eval(rank, stepped)
        for one, other in data_parallel:
            found += [*self._same_noise(one, other, ranks), *self._drifts(one, other, ranks)]
            found += _skipped_microbatch(one, other, ranks)
        for each in found:
            self._found.setdefault(each.kind, each)

    def found(self) -> list[Difference]:
        stepped = (name for (name, _), times in self._updates.items() if times > _LEAST_UPDATES)
        if not (still := [name for name in dict.fromkeys(stepped) if name not in self._moved]):
            return list(self._found.values())
        text = f"these parameters are stepped in half precision, and never change: {some(still)}"
        return [*self._found.values(), Difference(Kind.ROUNDED_AWAY, text)]

    def _note_values(self, rank: int, stepped: Stepped) -> None:
        for name, entry in stepped.parameters.items():
            if entry.tolerance > LEAST_TOLERANCE and name not in self._moved:
                if self._first_values.setdefault((name, rank), entry.value) != entry.value:
                    self._moved.add(name)
                self._updates[name, rank] += _should_move(entry)

    def _left_in_eval(self, rank: int, stepped: Stepped) -> Iterator[Difference]:
        """A script that freezes its batch norms on purpose leaves some other module training."""
        trained = self._trained.setdefault(key := (stepped.optimizer, rank), set())
        training = {name for name, is_training in stepped.modes.items() if is_training}
        trained |= training
        stopped = sorted(trained & stepped.modes.keys()) if not training else []
        self._in_eval[key] = self._in_eval[key] + 1 if stopped else 0
        if self._in_eval[key] > 1:
            text = (
                f"from step {stepped.step - 1} on, the model trains in eval mode, and it began in "
                f"training mode: {some(stopped)}"
            )
            yield Difference(Kind.LEFT_IN_EVAL, text)

    def _same_noise(self, one: int, other: int, ranks: Ranks) -> Iterator[Difference]:
        """Noise that is the same in every step is a fixed input."""
        for line, digest in ranks[one].draws.items():
            is_same = (
                ranks[other].draws.get(line) == digest and ranks[one].batch != ranks[other].batch
            )
            if is_same and self._shared_draws.setdefault((line, one, other), digest) != digest:
                text = (
                    f"{name_ranks([one, other])} are data-parallel and read different samples, "
                    f"but draw the same noise for them, at {line}"
                )
                yield Difference(Kind.SAME_NOISE, text)

    def _drifts(self, one: int, other: int, ranks: Ranks) -> Iterator[Difference]:
        for name, ours in ranks[one].untrained.items():
            if (theirs := ranks[other].untrained.get(name)) is None:
                continue
            were_equal = ours.value == theirs.value and varies(ours)
            were_equal = self._were_equal.setdefault((name, one, other), were_equal)
            if were_equal and differ({one: ours, other: theirs}, "value"):
                text = (
                    f"by step {ranks[one].step}, {name_ranks([one, other])} disagree on {name}, "
                    "which takes part in the steps, gets no gradient, and was equal at first"
                )
                yield Difference(Kind.UNTRAINED_REPLICAS, text)


def _skipped_microbatch(one: int, other: int, ranks: Ranks) -> Iterator[Difference]:
    """A rank that leaves one out takes fewer forwards, or fetches more batches for as many."""
    for rank, peer in ((one, other), (other, one)):
        (fetched, ran), (usual, wanted) = ranks[rank].microbatches, ranks[peer].microbatches
        if ran and wanted and (ran < wanted or (ran == wanted and fetched > usual > 0)):
            text = (
                f"in step {ranks[rank].step}, rank {rank} skips a microbatch: it trains on "
                f"{ran} of {max(fetched, wanted)}, and rank {peer} on {wanted} "
                f"of {max(usual, wanted)}"
            )
            yield Difference(Kind.SKIPPED_MICROBATCH, text)


def _should_move(entry: ParameterSummary) -> bool:
    """An optimizer whose rate is not seen has None."""
    return bool(entry.gradient and entry.gradient[1] and entry.rate != 0)
