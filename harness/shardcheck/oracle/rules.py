"""Why a difference arose, and what to do: the code behind the table in rules.toml.

Each public function before `pitfalls` decides one of its causes. It gets the difference's measure,
or else its text, and returns what fills the cause's text, or something false.
"""

import math
import re
import sys
from pathlib import Path
from typing import Any

from shardcheck.oracle.differences import common_ratio, is_partial_sum, meaning_of, wrong_loss
from shardcheck.oracle.findings import Difference, Evidence, Measure
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.replicas import disagreement
from shardcheck.protocol.wording import setting_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def _before(measure: Measure, evidence: Evidence) -> Measure:
    """The activation that its rank saw last."""
    own = [each for each in evidence.measures(Kind.ACTIVATION) if each.rank == measure.rank]
    return own[max(own.index(measure) - 1, 0)]


def _type(measure: Measure, evidence: Evidence) -> str:
    return str((evidence.fact(Fact.TYPES) or {}).get(measure.module, ""))


def _own(fact: Fact, measure: Measure, evidence: Evidence) -> Any:
    """Returns a fact's value for the parameter of this measure."""
    values = (rank.facts.get(fact, {}).get(measure.name) for rank in evidence.ranks)
    return next(filter(None, values), None)


def _is_unexplained(measure: Measure, evidence: Evidence) -> bool:
    """Whether neither a reduction nor a division could mend it."""
    return len(measure.sample) > 1 and not (measure.ratio or disagreement(measure, evidence))


def _follows(microbatches: slice, measure: Measure, evidence: Evidence) -> bool:
    """Whether it is a multiple of the sum of these microbatches' own gradients."""
    if not (_is_unexplained(measure, evidence) and (each := evidence.microbatches(measure))):
        return False
    sums = map(sum, zip(*each[microbatches], strict=True))
    pairs = [(got, x) for (_, got, _), x in zip(measure.sample, sums, strict=True)]
    factor = sum(got * x for got, x in pairs) / (sum(x * x for _, x in pairs) or 1)
    allowed = measure.allowed * abs(factor)
    return bool(factor) and all(abs(got - factor * x) <= allowed for got, x in pairs)


def changed_between_steps(measure: Measure, evidence: Evidence) -> object:
    return evidence.ranks[0].step > 1


def batch_size_of_one_rank(text: str, evidence: Evidence) -> object:
    readings = {rank.reading.digest: rank.reading for rank in evidence.ranks if rank.reading}
    return sum(reading.samples for reading in readings.values())


def local_batch_norm(measure: Measure, evidence: Evidence) -> object:
    return evidence.fact(Fact.JOINS_BATCHES) and _type(measure, evidence).startswith("BatchNorm")


def synced_batch_norm(measure: Measure, evidence: Evidence) -> object:
    return not evidence.fact(Fact.JOINS_BATCHES) and _type(measure, evidence) == "SyncBatchNorm"


def missing_sum(measure: Measure, evidence: Evidence) -> object:
    found = disagreement(before := _before(measure, evidence), evidence)
    return found and found.right == "sum" and {"of": before.title, "where": found.where}


def joined_in_another_order(measure: Measure, evidence: Evidence) -> object:
    return measure.is_reordered


def fused_projection(measure: Measure, evidence: Evidence) -> object:
    before = _before(measure, evidence)
    (part, _), (earlier, whole) = measure.shapes, before.shapes
    if before.is_wrong or not (before.is_output and part and earlier):
        return None
    parts = earlier[-1] / part[-1]
    return parts in (2, 3) and earlier[-1] < whole[-1] and {"of": before.title, "parts": parts}


def clipped_on_fsdp1s_shards(measure: Measure, evidence: Evidence) -> object:
    return evidence.fact(Fact.FSDP1) and clipped_by_a_wrong_norm(measure, evidence)


def clipped_by_a_wrong_norm(measure: Measure, evidence: Evidence) -> object:
    """Whether clipping by a wrong norm explains the gradients.

    Each rank's gradients are a multiple, and the norm does not simply follow them.
    """
    norms = evidence.wrong(Kind.CLIPPING_NORM)
    follows = norms and abs((norms[0].ratio or 0) / (measure.ratio or 1) - 1) < 0.02
    return measure.ratio and (evidence.fact(Fact.CHANGED_BY_BEFORE_STEP) or norms) and not follows


def clipped_by_hand(measure: Measure, evidence: Evidence) -> object:
    norm, is_seen = evidence.fact(Fact.GRADIENT_NORM), any(evidence.measures(Kind.CLIPPING_NORM))
    return norm and measure.ratio and not is_seen and clipping_limit(norm)


def clipping_limit(norm: float) -> float:
    """No hook sees clipping by hand, but it leaves a norm that is a round number. Otherwise 0."""
    limit = float(f"{norm:.2g}")
    return limit if math.isclose(norm, limit, rel_tol=2e-5) else 0.0


def partial_taken_as_whole(measure: Measure, evidence: Evidence) -> object:
    """The first place in backward where ranks gave a replicated DTensor different gradients."""
    ranks = [rank.facts.get(Fact.TAKEN_AS_WHOLE, {}) for rank in evidence.ranks]
    for key, (where, ours) in (entry for rank in ranks for entry in rank.items()):
        for _, theirs in (rank[key] for rank in ranks if key in rank):
            gaps = (abs(a - b) for a, b in zip(ours, theirs, strict=False))
            if max(gaps, default=0) > max(map(abs, ours), default=0) / 20:
                return where
    return None


def tied_copies(measure: Measure, evidence: Evidence) -> object:
    aliases = disagreement(measure, evidence) and _own(Fact.ALIASES, measure, evidence)
    return aliases and {"name": measure.name, Fact.ALIASES: aliases}


def partial_gradient(measure: Measure, evidence: Evidence) -> object:
    return is_partial_sum(measure, evidence)


def in_no_unit(measure: Measure, evidence: Evidence) -> object:
    return _own(Fact.IN_NO_UNIT, measure, evidence)


def divide_factor(measure: Measure, evidence: Evidence) -> object:
    return _own(Fact.DIVIDE_FACTOR, measure, evidence)


def communication_hook(measure: Measure, evidence: Evidence) -> object:
    return measure.ratio and evidence.fact(Fact.DDP_HOOK)


def detached_gather(measure: Measure, evidence: Evidence) -> object:
    """A share of the gradient. If all are, each rank must have the whole batch's loss."""
    is_a_share = (measure.ratio or 1) < 1 and meaning_of(measure, evidence)
    losses = [rank.loss for rank in evidence.ranks if rank.loss]
    has_whole_loss = losses and all(math.isclose(*each, rel_tol=1e-2) for each in losses)
    fits = is_a_share and (has_whole_loss or not common_ratio(evidence))
    return fits and evidence.fact(Fact.GATHER)


def one_factor(measure: Measure, evidence: Evidence) -> object:
    return common_ratio(evidence)


def mean_of_microbatches(measure: Measure, evidence: Evidence) -> object:
    return _follows(slice(None), measure, evidence)


def one_microbatch(measure: Measure, evidence: Evidence) -> object:
    ends = {"last": slice(-1, None), "first": slice(1)}
    return next((end for end in ends if _follows(ends[end], measure, evidence)), None)


def gather_with_no_gradient(measure: Measure, evidence: Evidence) -> object:
    return not (meaning_of(measure, evidence) or wrong_loss(evidence)) and evidence.fact(
        Fact.GATHER
    )


def mean_of_ranks(measure: Measure, evidence: Evidence) -> object:
    return evidence.fact(Fact.JOINS_BATCHES) and wrong_from_the_start(measure, evidence)


def wrong_from_the_start(measure: Measure, evidence: Evidence) -> object:
    is_last = measure.order == max(each.order for each in evidence.measures(Kind.GRADIENT))
    has_right_loss = any(rank.loss for rank in evidence.ranks) and not wrong_loss(evidence)
    return is_last and not has_right_loss and _is_unexplained(measure, evidence)


def returned_loss(measure: Measure, evidence: Evidence) -> object:
    return evidence.fact(Fact.RETURNED_LOSS)


def loss_alone(measure: Measure, evidence: Evidence) -> object:
    return not evidence.wrong(Kind.GRADIENT)


def another_optimizer(measure: Measure, evidence: Evidence) -> object:
    return _own(Fact.ANOTHER_OPTIMIZER, measure, evidence)


def another_setting(measure: Measure, evidence: Evidence) -> object:
    for setting in evidence.wrong(Kind.SETTING):
        if setting.name == measure.name:
            _, ours, theirs = setting.sample[0]
            return {"what": setting_name(setting.key), "ours": ours, "theirs": theirs}
    return None


def no_premul_sum(error: str, evidence: Evidence) -> object:
    return "PREMUL_SUM" in error and "gloo" in error.lower()


def host_tensor(error: str, evidence: Evidence) -> object:
    return "No backend type associated with device type cpu" in error


def destroyed_group(error: str, evidence: Evidence) -> object:
    makers = evidence.fact(Fact.DESTROYED_GROUPS) or {}
    names = [name for name in re.findall(r"\w+", error) if name in makers]
    names = names or evidence.fact(Fact.DESTROYED_GROUPS_STILL_HELD)
    is_unknown = re.search(
        r"[Gg]roup .*is not registered|[Ii]nvalid process group|not resolve the process group"
        r"|process group .*not (found|initiali[sz]ed)|ProcessGroup .*not found",
        error,
    )
    return names and is_unknown and makers[names[-1]]


def _fill(text: str, value: Any) -> str:
    return text.format(**value) if isinstance(value, dict) else text.format(value)


def pitfalls(evidence: Evidence) -> list[str]:
    texts = TABLE["pitfalls"].items()
    return [_fill(text, found) for name, text in texts if (found := evidence.fact(Fact(name)))]


def cause(difference: Difference, evidence: Evidence) -> str:
    for name, text in TABLE["causes"].get(difference.kind, {}).items():
        if found := globals()[name](difference.measure or difference.text, evidence):
            return _fill(text, found)
    return f"Hint: {hint}" if (hint := TABLE["hints"].get(difference.kind)) else ""


def _lines_of(difference: Difference, evidence: Evidence) -> str:
    """Says where the script computes what is wrong, in the order in which a step does."""
    known, kind = evidence.fact(Fact.LINES) or {}, difference.kind
    places = {
        Kind.GRADIENT: ("backward", kind in (Kind.LOSS, Kind.GRADIENT, Kind.SLOPE)),
        Kind.CLIPPING_NORM: ("clipping", evidence.wrong(Kind.CLIPPING_NORM)),
        Kind.UPDATE: ("the optimizer's step", kind in (Kind.UPDATE, Kind.SETTING)),
    }
    told = (f"{what} is at {known[k]}" for k, (what, fits) in places.items() if fits and k in known)
    return ", and ".join(told)


def report(difference: Difference, evidence: Evidence | None = None, when: str = "") -> str:
    evidence = evidence or Evidence()
    lines = pitfalls(evidence) if difference.is_fault else []
    lines += [f"What went wrong: {difference.text}" if lines else difference.text]
    text = "\n".join(
        filter(None, [*lines, _lines_of(difference, evidence), cause(difference, evidence)])
    )
    where = [when, "" if difference.rank is None else f"rank {difference.rank}"]
    return ": ".join(filter(None, [", ".join(filter(None, where)), text]))
