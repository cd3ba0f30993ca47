"""Compares the steps after a save with those of the run that resumed from it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise, starmap
from typing import Any

import torch

from shardcheck.oracle import shards
from shardcheck.oracle.snapshot import Snapshot
from shardcheck.oracle.tensors import distance, largest
from shardcheck.oracle.tolerance import rounding
from shardcheck.protocol.resume import Paused
from shardcheck.protocol.wording import count, name_ranks
from shardcheck.resume import generators, samples
from shardcheck.resume.record import StepRecord, Tensors

Ranks = dict[int, StepRecord]
_SUMMARIES = {"parameter": "parameters", "buffer": "buffers", "optimizer's": "optimizer state"}
_NO_STATE = "the optimizer's state was not saved, not loaded, or loaded into another optimizer"
_LEAST_SHARE = 1e-3
"""Of a gradient's norm, by which it may differ. A device need not sum in the same order twice."""


@dataclass
class Run:
    """The recorded steps of one, from its step `start`, and all its pauses."""

    start: int
    records: list[Ranks]
    pauses: list[dict[int, Paused]]


@dataclass
class Findings:
    """A fault for each kind of state."""

    faults: list[str] = field(default_factory=list)
    random: str = ""
    notes: list[str] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    has_other_weights: bool = False


class Comparison:
    """Of a `resumed` run with the `first`, step by step."""

    def __init__(self, first: Run, resumed: Run) -> None:
        self._first, self._resumed, self.found = first, resumed, Findings()
        self._steps = list(zip(first.records, resumed.records, strict=False))
        self._old, self._new = self._steps[0]
        self._is_resized = len(self._old) != len(self._new)

    def findings(self) -> Findings:
        found = self.found
        self._state()
        self._others()
        self._settings()
        self._random_state()
        batches = [
            [{rank: pause.batch for rank, pause in step.items()} for step in run.pauses]
            for run in (self._first, self._resumed)
        ]
        read = samples.compare(
            batches[0], self._first.start, batches[1][: len(self._steps)], bool(found.random)
        )
        if any(batch.digest or batch.indices for batch in batches[1][0].values()):
            found.compared.append("samples")
        else:
            found.not_compared.append("the samples, as no loader or hook saw them")
        found.faults += filter(None, [read.fault])
        if read.note and found.random:
            found.random += f", so {read.note}"
        elif read.note:
            found.notes.append(read.note)
        if not found.faults:
            self._results(read.equal_steps)
        return found

    def _fill_empty_state(self) -> None:
        """With the zeros that the optimizer will start from. Other ranks may have loaded theirs."""
        kept = {w: v for old in self._old.values() for w, v in (old.state | old.values).items()}
        for what in (what for what in kept if what.startswith("the optimizer's")):
            name = what.partition(" of ")[2]
            for record in (record for record in self._new.values() if name in record.stateless):
                shape, part = record.state[f"the parameter {name}"]
                if isinstance(kept[what], tuple):
                    record.state[what] = shape, part | {"values": torch.zeros_like(part["values"])}
                elif isinstance(kept[what], float):
                    record.values[what] = 0.0

    def _state(self) -> None:
        self._fill_empty_state()
        tensors = [{r: record.state for r, record in ranks.items()} for ranks in self._steps[0]]
        saved, loaded = self._snapshots(*tensors)
        for snapshot, ranks in ((saved, self._old), (loaded, self._new)):
            for rank, record in ranks.items():
                for what, value in (record.values | record.loss_scale).items():
                    snapshot.values.setdefault(what, {})[rank] = value
        changed: dict[str, list[tuple[str, list[str]]]] = {}
        for what in saved.tensors | saved.values:
            kind = re.sub(r"^(the (?:parameter|buffer)|the optimizer's \S+) .*", r"\1", what)
            self.found.compared.append(_SUMMARIES.get(kind.split()[1], "loss scale"))
            if texts := [each.text for each in loaded.changes_of(what, saved)]:
                changed.setdefault(kind, []).append((what, texts))
        self.found.has_other_weights = "the parameter" in changed
        for kind, [(what, texts), *rest] in changed.items():
            fault = self._describe(kind, what, texts, len(rest), saved, loaded)
            if fault.endswith(_NO_STATE) and any(_NO_STATE in each for each in self.found.faults):
                fault = fault.partition("\n")[0]
            self.found.faults.append(fault)

    def _snapshots(self, old: dict[int, Tensors], new: dict[int, Tensors]) -> list[Snapshot]:
        """Ranks may hold different tensors under one name, as experts and stages do."""
        own = {what for ranks in old.values() for what in ranks if _is_each_ranks_own(what, old)}
        if own and self._is_resized:
            self.found.not_compared.append(f"what each rank has of its own, such as {min(own)}")
        snapshots = [Snapshot(), Snapshot()]
        for snapshot, ranks in zip(snapshots, (old, new), strict=True):
            for rank, tensors in ranks.items():
                for what, (shape, part) in tensors.items():
                    if not (what in own and self._is_resized):
                        what = f"{what} (rank {rank}'s own)" if what in own else what
                        empty: Any = [[] for _ in ranks]
                        snapshot.tensors.setdefault(what, (shape, empty))[1][rank].append(part)
        return snapshots

    def _describe(
        self, kind: str, what: str, texts: list[str], more: int, saved: Snapshot, loaded: Snapshot
    ) -> str:
        ranks = self._ranks_in(texts)
        where, lines = f"on {name_ranks(ranks)}", [_unplaced(texts[0])]
        is_lost = what not in loaded.tensors and what not in loaded.values
        cause = ""
        if kind.startswith("the optimizer") and (is_lost or _is_zero(loaded, what, ranks)):
            lines = [f"{kind} is zero after resuming, as for {what.partition(' of ')[2]}"]
            cause = _NO_STATE
        elif what in saved.tensors and not is_lost:
            cause = self._cause(saved.tensors[what], loaded.tensors[what][1][min(ranks)])
        elif "scale" in kind:
            cause = "save and load the scaler's state_dict() too"
        if not cause and kind == "the parameter":
            cause = "it was not loaded, was loaded under another name, or is of another step"
        if len(ranks) < len(self._new) and "what was rank" not in texts[0] and not is_lost:
            cause = f"only the other ranks restored it. {cause.capitalize()}".strip()
        lines += [f"the same for {more} more"] if more else []
        return f"{where}, " + "\n  ".join(
            "\n".join([*lines, cause]).strip().replace("\n  ", "\n").split("\n")
        )

    def _cause(self, saved: tuple[torch.Size, Any], parts: list[shards.LocalShard]) -> str:
        whole = shards.assemble([part for rank in saved[1] for part in rank], saved[0])
        for part in (part for part in parts if part["bounds"] is not None):
            old, new = shards.take(whole, part["bounds"]), part["values"]
            for dtype in (torch.bfloat16, torch.half) if old.shape == new.shape else ():
                if new.equal(old.to(dtype).to(new.dtype)):
                    return f"it was rounded to {str(dtype).removeprefix('torch.')} on the way"
            for title, kept in (e for record in self._old.values() for e in record.others.items()):
                if any(new.equal(other["values"].to(new.dtype)) for _, other in kept.values()):
                    return f"it has the values of {title.rpartition(' #')[0]}, such as an average"
        return ""

    def _others(self) -> None:
        for title in self._updated_others():
            kind = title.rpartition(" #")[0]
            self.found.compared.append(kind.removeprefix("the "))
            if change := self._change_of_other(title, *self._steps[0]):
                advice = f"training updates {kind}, so it must be saved and loaded too"
                self.found.faults.append(f"{change}\n  {advice}")

    def _updated_others(self) -> Iterator[str]:
        """A module counts once training has changed it, and a bare copy if every step does."""
        titles = {t: rank for rank, record in self._old.items() for t in record.others}
        for title, rank in titles.items():
            records = [ranks[rank] for ranks in self._first.records]
            seen = (record.others.get(title, {}) for record in records)
            moves = [not _are_equal(*pair) for pair in pairwise(seen)]
            if title.startswith("the module"):
                yield from [title] if any(title in each.updated_others for each in records) else []
            elif moves and all(moves):
                yield title

    def _change_of_other(self, title: str, old: Ranks, new: Ranks) -> str:
        """Of those of its kind in the resumed run, the nearest counts."""
        kind, wanted = title.rpartition(" #")[0], _others_named(title, old)
        titles = {t for record in new.values() for t in record.others if t.startswith(f"{kind} #")}
        names = [own.keys() for own in wanted.values()]
        namesakes = [_others_named(each, new) for each in sorted(titles)]
        namesakes = [
            each for each in namesakes if any(own and own.keys() in names for own in each.values())
        ]
        if not namesakes:
            return f"{kind} is not there after resuming" if kind.startswith("the module") else ""
        changes = min((self._changes_of_other(wanted, each, kind) for each in namesakes), key=len)
        more = f"\n  the same for {len(changes) - 1} more" if changes[1:] else ""
        return "".join(changes[:1]) + more

    def _changes_of_other(
        self, old: dict[int, Tensors], new: dict[int, Tensors], kind: str
    ) -> list[str]:
        named = [
            {r: {f"{n} in {kind}": t for n, t in own.items()} for r, own in ranks.items()}
            for ranks in (old, new)
        ]
        saved, loaded = self._snapshots(*named)
        found = ([each.text for each in loaded.changes_of(w, saved)] for w in saved.tensors)
        return [
            f"on {name_ranks(self._ranks_in(texts))}, {_unplaced(texts[0])}"
            for texts in found
            if texts
        ]

    def _ranks_in(self, texts: list[str]) -> set[int]:
        named = {int(number) for text in texts for number in re.findall(r"^on rank (\d+)", text)}
        return named or set(self._new)

    def _settings(self) -> None:
        self.found.compared.append("settings")
        told: set[str] = set()
        for at, (old, new) in enumerate(self._steps):
            wanted = {name: own for record in old.values() for name, own in record.settings.items()}
            for key, ranks, got, was in _other_settings(old, new, wanted):
                if key in told:
                    continue
                told.add(key)
                name, step = "learning rate (lr)" if key == "lr" else key, self._first.start + at
                text = (
                    f"the optimizer's {name} is {_shown(got)} at step {step}, and was {_shown(was)}"
                )
                ratio = len(self._new) / len(self._old)
                if (
                    self._is_resized
                    and key == "lr"
                    and any(math.isclose(got, was * r, rel_tol=1e-6) for r in (ratio, ratio**0.5))
                ):
                    self.found.notes.append(f"{text}, as the script scales it with the ranks")
                else:
                    cause = self._cause_of_rate(got, step, at) if key == "lr" else ""
                    self.found.faults.append(f"on {name_ranks(ranks)}, {text}{cause}")

    def _cause_of_rate(self, rate: float, step: int, at: int) -> str:
        rates = [next(iter(pauses.values())).rate for pauses in self._first.pauses]
        steps = [
            n for n, old in enumerate(rates, 1) if old and math.isclose(old, rate, rel_tol=1e-9)
        ]
        if at + 1 in steps:
            return f"\n  that is step {at + 1}'s: the schedule starts again; restore the scheduler"
        if steps:
            nearest = min(steps, key=lambda number: abs(number - step))
            return f"\n  that is step {nearest}'s: the schedule has lost its place"
        return "\n  the scheduler, or the count of steps that it follows, was not restored"

    def _random_state(self) -> None:
        if self._is_resized:
            return self.found.not_compared.append("the random state, which is each rank's own")
        self.found.compared.append("random state")
        lost: dict[str, list[int]] = {}
        for rank, record in self._new.items():
            used = {name for ranks in self._first.records for name in ranks[rank].drawn}
            for name in sorted(
                generators.differing(record.generators, self._old[rank].generators) & used
            ):
                lost.setdefault(name, []).append(rank)
        if lost:
            which = ", ".join(f"{name}'s on {name_ranks(ranks)}" for name, ranks in lost.items())
            self.found.random = f"the random state is not restored: {which}"

    def _results(self, steps: int) -> None:
        """With all that equal, something that we do not know of may still differ."""
        done = 0
        for old, new in self._steps[: min(steps, 1) if self._is_resized else steps]:
            if self._is_resized:
                draws_alike = not any(record.draws_inside for record in new.values())
            else:
                draws_alike = all(
                    not r.draws_inside
                    or r.generators_at_the_update == old[n].generators_at_the_update
                    for n, r in new.items()
                )
            if not draws_alike:
                break
            if fault := next(self._other_results(old, new), None):
                step = self._first.start + done
                cause = "state that the checkpoint lacks, such as a counter in the script"
                return self.found.faults.append(
                    f"at step {step}, {fault}\n  all else is equal, which points to {cause}"
                )
            done += 1
            if fault := self._other_averages(done):
                return self.found.faults.append(fault)
        self.found.compared += [f"the results of {count(done, 'step')}"] if done else []
        if not done:
            self.found.not_compared.append("the steps' results, as they read or draw other numbers")

    def _other_averages(self, at: int) -> str:
        """If the model has taken the same steps to the last bit, so must they have."""
        if self._is_resized or at == len(self._steps):
            return ""
        taken = (
            (old[rank].updated, new[rank].updated) for old, new in self._steps[:at] for rank in new
        )
        for title in self._updated_others() if all(starmap(_are_equal, taken)) else ():
            if change := self._change_of_other(title, *self._steps[at]):
                cause = "it was restored, but not what its update depends on, such as a counter"
                return f"after step {self._first.start + at - 1}, {change}\n  {cause}"
        return ""

    def _other_results(self, old: Ranks, new: Ranks) -> Iterator[str]:
        pairs = [
            [{r: getattr(record, name) for r, record in ranks.items()} for ranks in (old, new)]
            for name in ("gradients", "updated")
        ]
        (wanted, got), (updated, ours) = (
            list(map(_wholes, self._snapshots(*pair))) for pair in pairs
        )
        dtype = max((record.dtype for record in new.values()), key=rounding)
        share, floor = (
            max(_LEAST_SHARE, 4 * rounding(dtype)),
            max(map(_norm, wanted.values()), default=0.0),
        )
        for name in wanted.keys() & got.keys():
            error = _norm(got[name].double() - wanted[name].double())
            if error > share * max(_norm(wanted[name]), 0.01 * floor):
                off = error / max(_norm(wanted[name]), 1e-30)
                yield f"the gradient of {name} is off by {off:.1%}"
        for name in wanted.keys() - got.keys():
            yield f"{name} gets no gradient, and had one"
        for name in (
            () if self.found.notes else updated.keys() & ours.keys() & got.keys() & wanted.keys()
        ):
            allowed = rounding(updated[name].dtype) * largest(updated[name])
            if got[name].equal(wanted[name]) and distance(ours[name], updated[name]) > allowed:
                yield f"the update of {name} differs, from the same gradient"


def _others_named(title: str, ranks: Ranks) -> dict[int, Tensors]:
    return {rank: record.others.get(title, {}) for rank, record in ranks.items()}


def _unplaced(text: str) -> str:
    return re.sub(r"^on rank \d+, ", "", text)


def _is_each_ranks_own(what: str, ranks: dict[int, Tensors]) -> bool:
    held = [own[what] for own in ranks.values() if what in own]
    if len({shape for shape, _ in held}) > 1:
        return True
    parts = [part for _, part in held if part["bounds"] is not None and part["values"].numel()]
    first: dict[str, torch.Tensor] = {}
    for part in parts:
        other = first.setdefault(str(part["bounds"]), values := part["values"])
        if other is not values and distance(other, values) > rounding(values.dtype) * largest(
            other
        ):
            return True
    return False


def _is_zero(snapshot: Snapshot, what: str, ranks: Any) -> bool:
    if what in snapshot.values:
        return not any(torch.as_tensor(snapshot.values[what].get(rank, 0)).any() for rank in ranks)
    return not any(
        part["values"].any() for rank in ranks for part in snapshot.tensors[what][1][rank]
    )


def _are_equal(a: Tensors, b: Tensors) -> bool:
    return a.keys() == b.keys() and all(a[n][1]["values"].equal(b[n][1]["values"]) for n in a)


def _other_settings(
    old: Ranks, new: Ranks, wanted: dict[str, Any]
) -> Iterator[tuple[str, list[int], Any, Any]]:
    found: dict[str, tuple[list[int], Any, Any]] = {}
    for rank, record in new.items():
        own = old[rank].settings if len(old) == len(new) else wanted
        for name in record.settings.keys() & own.keys():
            for key in record.settings[name].keys() & own[name].keys():
                got, was = record.settings[name][key], own[name][key]
                is_close = (
                    isinstance(got, float)
                    and isinstance(was, float)
                    and math.isclose(got, was, rel_tol=1e-7)
                )
                if got != was and not is_close:
                    found.setdefault(key, ([], got, was))[0].append(rank)
    yield from (
        (key, sorted({*ranks}), got, was) for key, (ranks, got, was) in sorted(found.items())
    )


def _wholes(snapshot: Snapshot) -> dict[str, torch.Tensor]:
    return {
        name: shards.assemble([part for rank in ranks for part in rank], shape)
        for name, (shape, ranks) in snapshot.tensors.items()
    }


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).norm())


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
