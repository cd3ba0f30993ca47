"""Why a difference arose, and what to do. Every hint is here, and none can change a verdict.

A report has all `PITFALLS` whose facts the program has, then the difference, and then the first of
`CAUSES` that fits it, or else the hint for its kind.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardcheck.oracle.differences import common_ratio, is_partial_sum, meaning_of, wrong_loss
from shardcheck.oracle.findings import Difference, Evidence, Measure
from shardcheck.oracle.replicas import disagreement

_UNHOOKED = "FSDP2 cannot hook the output of {unit}: "
PITFALLS = {
    "odd parameter": "FSDP2 failed on one parameter: {name} is {is}. Hint: FSDP2 needs a dense, contiguous tensor with a dimension to split and an element in it. Change it, or list it in ignored_params.",
    "odd dtype": "a unit holds parameters of different dtypes: {}. Hint: convert them to one dtype, or put them in separate units.",
    "freed parameter": "a parameter was read after FSDP2 freed it: {}",
    "nothing sharded": "nothing was sharded, and the ranks never communicate. Hint: have shard(model, mesh) parallelise the model, as with fully_shard(model, mesh=mesh), and return any wrapper.",
    "second backward": "a backward with create_graph=True, as for a gradient penalty, passes through {unit}, and FSDP2 frees its parameters before the second backward. Hint: set_reshard_after_backward(False), and reshard() each unit after backward; on an accelerator, also torch.autograd.set_multithreading_enabled(False).",
    "used outside its unit": "{name} is used outside the forward of its unit, {unit}, where it is not gathered. Hint: use it in that forward, let an enclosing unit own it, or name the method in register_fsdp_forward_method().",
    "output changed in place": _UNHOOKED
    + "it is a view, and the caller changes it in place. Hint: change it out of place, or clone it first.",
    "opaque output": _UNHOOKED
    + "it finds no tensor that needs a gradient in the {type} that forward returns. Hint: return the tensors bare, or in a tuple, list or dict.",
    "bypassed output": _UNHOOKED
    + "backward reaches {name} without passing through it, by a tensor that the module keeps or computes after its output. Hint: return that tensor from forward too.",
    "changed in forward": "forward changes {} in place, and FSDP2 discards the gathered copy that was changed. Hint: change it between steps, where it is sharded, or use a buffer.",
    "gradient hook": "{} has a gradient hook, which stays on the parameter that fully_shard replaces. Hint: change the gradient after backward.",
    "sparse gradient": "{} gets a sparse gradient, which FSDP2 cannot reduce. Hint: sparse=False.",
    "kept gathered": "{} has set_reshard_after_backward(False), so it misses the optimizer's update unless reshard() is called.",
    "ddp never ran": "the DDP wrapper's forward never ran, so no gradient is reduced. Hint: call the wrapper, and not the module inside it.",
    "ddp under no_sync": "DDP's last forward ran under no_sync(), so no gradient is reduced. Hint: run the last microbatch's forward and backward outside it.",
    "ddp reduced nothing": "DDP ran, and reduced nothing. Hint: its hooks are lost if a parameter is replaced, or moved to another device, after wrapping. Wrap the model last.",
    "schedule scaled again": "the schedule ran {} times before the optimizer's step, and each time scale_grads divided all that had accumulated by the number of microbatches, the earlier gradients again. Hint: pass scale_grads=False, and scale the loss.",
    "split along batches": "{name} is a DTensor along the mesh dimension {dimension!r}, whose ranks get different batches. Hint: for tensor parallelism, pass data_parallel={others}.",
    "other draws": "the model draws other random numbers than dropout's, at {}. They equal the reference's only if each rank draws them all, whole. Hint: pass them in the batch.",
}
"""By the name of a fact, whose value fills the text. Some are false leads, so none fails a step."""

_DRAW = "draw with torch.rand, torch.randn or torch.nn.functional.dropout from torch's default generator, or pass the draws in the batch."
_SEED = "build the model from the same seed on every rank"
_UNUSED = "set_reduce_scatter_unused_params(True)"
_IDLE = "on a batch with nothing to learn from, return the model's output times zero, and not a new zero."
_COUNT_ONCE = "the clipping norm must count each element once: over all shards and stages, and not again for each replica. Clip after the gradients are averaged."
_AVERAGE = "look at what the loss and the gradients are divided by, and whether the ranks sum where they should average."
HINTS = {
    # The values that a model starts from.
    "left on meta": "in shard(), after sharding, call to_empty(device=...) and then give it its value.",
    "never initialised": "initialise or load every parameter and buffer, those of inner modules too; a state dict has no non-persistent buffer.",
    "lost buffer": "to_empty() clears every buffer, and a state dict does not hold those with persistent=False. Set it again.",
    "built apart": f"{_SEED}, or load one checkpoint.",
    "replicas initialised apart": "seed them alike, or broadcast.",
    "shards initialised alike": "initialise the whole tensor and load it, or give each shard its own seed.",
    "lost parameter": "if shard() removes or replaces it, do that in model().",
    "lost elements": "check each rank's offset, and what becomes of the remainder of a division.",
    "reshaped on meta": "build the model on the host.",
    "new parameter": "make that change in model().",
    "another's values": "check each stage's offset into the layers; one that is off leaves some layers on no rank.",
    "changed by shard": "if shard() is meant to set the values, build the model on the meta device.",
    "unmatched parameter": "build the whole model from one seed, and then split it.",
    "initial value": f"{_SEED}.",
    # What a wrapper cannot do.
    "left gathered": "call reshard() after the trial forward.",
    "tied across units": "put both modules in one unit, as in fully_shard([a, b]), or leave both to the unit around them.",
    "unit on some ranks": f"run it on every rank, or leave it to the unit around it and call {_UNUSED} there.",
    "gradient on some ranks": f"call {_UNUSED} on that unit (torch 2.13), or use the parameter on every rank, times zero if need be.",
    "order of units": "give every rank the same order of units, prefetches and reshards.",
    "still gathered": "if a forward came after them, call reshard().",
    "idle rank": _IDLE,
    "unused parameter": "pass find_unused_parameters=True, or freeze it.",
    # Randomness.
    "mode": "call train() again after evaluating, on every rank that called eval().",
    "dropout rate": "give the parallel model the rate that it was built with.",
    "recomputation": "recomputation must start from the random state that forward had, or backward uses other masks. Keep preserve_rng_state=True, and restore any generator, mode or counter of your own.",
    "masks": "seed those ranks alike, and fork the generator only for dropout on a split activation.",
    "unreplayable": _DRAW,
    "lost mask": "its mask is found by the values of its input. Set that dropout's rate to 0 to check the rest.",
    "other draws": "draw for the whole batch, and take each rank's share.",
    # Precision.
    "copied by the cast": "return what a layer adds, keep it in an object of another kind, or use MixedPrecisionPolicy(cast_forward_inputs=False).",
    "rounded input": "pass it as an integer, or use MixedPrecisionPolicy(cast_forward_inputs=False).",
    "too noisy": "look for code that depends on the dtype, or that subtracts nearly equal numbers.",
    "fails in float64": "the reference runs in float64. Look for code that depends on the dtype.",
    # Data.
    "input": "the ranks must together read the reference's samples, in any order.",
    "share of samples": "check each rank's offset, and what becomes of the remainder of a division.",
    "same batch": "give each its own share, as with a DistributedSampler, or seed the data by rank.",
    "same order": "call sampler.set_epoch(epoch) before each.",
    "same workers": "split the IterableDataset by get_worker_info().",
    "shuffling": "shuffle with a seed that does not depend on the number of ranks.",
    "stream": "give the reference the same samples, with the script's own options in --reference-args.",
    # The step.
    "loss": "its gradients are right, so look for a term that has none, or for what is done to the loss after backward.",
    "weighted loss": "that is no fault if the ranks weigh their gradients after backward. Weigh their losses instead, and it can be checked.",
    "slope": _AVERAGE,
    "clipping norm": f"clipping hides a wrong scale. If the gradients are reduced rightly, {_COUNT_ONCE}",
    "buffer": "a buffer that follows the data must be reduced over the ranks, as a gradient is.",
    "setting": "look at how it depends on the number of ranks, and at the scheduler.",
    "update": "its gradient was right, so look at the optimizer.",
    "steps": "look at how the number of steps depends on the number of ranks.",
    "uncleared": "call zero_grad() after each step.",
    "no optimizer": "add it to the optimizer, or freeze it with requires_grad_(False).",
    "stale optimizer": "build it after whatever replaces parameters, such as fully_shard, to_empty or a new layer.",
    "replicas' start": f"{_SEED}, or broadcast it.",
    "replicas' values": "they were equal before the last step. Look for an update, a skipped step or a load on only some ranks, or for optimizers whose settings or state differ.",
    "replicas' plain gradients": "wrap the whole model, or all-reduce its gradient before the step.",
    "replicas' scaled gradients": "look for a loss scale, or a clipping norm, that differs between ranks.",
    "replicas' gradients": "look for what keeps a gradient from being reduced, or changes it afterwards, as clipping does.",
    "replicas' rates": "every rank must step its scheduler, and on the same numbers.",
    # Checkpoints.
    "replaced by load": "load in place, without assign=True.",
    "another rank's values": "a plain tensor is taken to be the same on all ranks. Save a part as a DTensor, or under a name or file of its own.",
    # Comparisons that show nothing.
    "zero gradients": "give it a loss and data from which the model can learn.",
    "nothing trained": "set a learning rate above 0, or compare more steps than a warm-up keeps it there.",
    "same run": "use more ranks than the reference has, or another backend.",
    "never steps": "`shardcheck watch` checks the rest.",
    "no reference": "if it needs other arguments there, give them in --reference-args.",
    "unrepeatable": "seed it, or pass --seed 0; and keep it from resuming what an earlier run has saved.",
}
"""By the kind of difference, for when no rule knows more."""


class Rule(NamedTuple):
    """`applies` gives what fills the text, or else something false."""

    name: str
    kind: str
    applies: Callable[[Any, Evidence], object]
    """Gets the difference's measure, or its text if it has none."""
    text: str


def _before(measure: Measure, evidence: Evidence) -> Measure:
    """The activation that its rank saw last."""
    own = [each for each in evidence.measures("activation") if each.rank == measure.rank]
    return own[max(own.index(measure) - 1, 0)]


def _follows_a_partial_sum(measure: Measure, evidence: Evidence) -> object:
    found = disagreement(before := _before(measure, evidence), evidence)
    return found and is_partial_sum(before, evidence) and {"of": before.title, "where": found.where}


def _follows_a_fused_projection(measure: Measure, evidence: Evidence) -> object:
    before = _before(measure, evidence)
    (part, _), (earlier, whole) = measure.shapes, before.shapes
    if before.is_wrong or not (before.name.startswith("output") and part and earlier):
        return None
    parts = earlier[-1] / part[-1]
    return parts in (2, 3) and earlier[-1] < whole[-1] and {"of": before.title, "parts": parts}


def _type(measure: Measure, evidence: Evidence) -> str:
    return str((evidence.fact("types") or {}).get(measure.module, ""))


def _is_local_batch_norm(measure: Measure, evidence: Evidence) -> object:
    return evidence.fact("joins batches") and _type(measure, evidence).startswith("BatchNorm")


def _is_synced_batch_norm(measure: Measure, evidence: Evidence) -> object:
    return not evidence.fact("joins batches") and _type(measure, evidence) == "SyncBatchNorm"


def _of_parameter(fact: str) -> Callable[[Measure, Evidence], object]:
    """For a fact that has a value for each of some parameters."""
    return lambda measure, evidence: next(
        (found for r in evidence.ranks if (found := r.facts.get(fact, {}).get(measure.name))), None
    )


def _taken_as_whole(measure: Measure, evidence: Evidence) -> object:
    """The first place in backward where ranks gave a replicated DTensor different gradients."""
    ranks = [rank.facts.get("taken as whole", {}) for rank in evidence.ranks]
    for key, (where, ours) in (entry for rank in ranks for entry in rank.items()):
        for _, theirs in (rank[key] for rank in ranks if key in rank):
            gaps = (abs(a - b) for a, b in zip(ours, theirs, strict=False))
            if max(gaps, default=0) > max(map(abs, ours), default=0) / 20:
                return where
    return None


def _tied(measure: Measure, evidence: Evidence) -> object:
    aliases = disagreement(measure, evidence) and _of_parameter("aliases")(measure, evidence)
    return aliases and {"name": measure.name, "aliases": aliases}


def _is_clipped_wrongly(measure: Measure, evidence: Evidence) -> object:
    """Each rank's gradients are a multiple, and the norm does not simply follow them."""
    norms = evidence.wrong("clipping norm")
    follows = norms and abs((norms[0].ratio or 0) / (measure.ratio or 1) - 1) < 0.02
    return measure.ratio and (evidence.fact("changed by before_step") or norms) and not follows


def _follows(pick: Callable[[list[list[float]]], list[float]]) -> Callable[..., object]:
    """For a gradient that is a multiple of what `pick` makes of the microbatches' own."""

    def applies(measure: Measure, evidence: Evidence) -> bool:
        if not (_is_unexplained(measure, evidence) and (each := evidence.microbatches(measure))):
            return False
        pairs = [(got, x) for (_, got, _), x in zip(measure.sample, pick(each), strict=True)]
        factor = sum(got * x for got, x in pairs) / (sum(x * x for _, x in pairs) or 1)
        allowed = measure.allowed * abs(factor)
        return bool(factor) and all(abs(got - factor * x) <= allowed for got, x in pairs)

    return applies


def _is_unexplained(measure: Measure, evidence: Evidence) -> bool:
    """Whether neither a reduction nor a division could mend it."""
    return len(measure.sample) > 1 and not (measure.ratio or disagreement(measure, evidence))


def _is_wrong_from_the_start(measure: Measure, evidence: Evidence) -> object:
    is_last = measure.order == max(each.order for each in evidence.measures("gradient"))
    has_right_loss = any(rank.loss for rank in evidence.ranks) and not wrong_loss(evidence)
    return is_last and not has_right_loss and _is_unexplained(measure, evidence)


def _wrong_setting(measure: Measure, evidence: Evidence) -> object:
    own = [m for m in evidence.wrong("setting") if m.name.endswith(f" of {measure.name}")]
    return own and {
        "what": own[0].name.removeprefix("the ").removesuffix(f" of {measure.name}"),
        "ours": own[0].sample[0][1],
        "theirs": own[0].sample[0][2],
    }


def _destroyed_group(error: str, evidence: Evidence) -> object:
    makers = evidence.fact("destroyed groups") or {}
    names = [name for name in re.findall(r"\w+", error) if name in makers]
    names = names or evidence.fact("destroyed groups still held")
    is_unknown = re.search(
        r"[Gg]roup .*is not registered|[Ii]nvalid process group|not resolve the process group"
        r"|process group .*not (found|initiali[sz]ed)|ProcessGroup .*not found",
        error,
    )
    return names and is_unknown and makers[names[-1]]


_LOCAL_NORM = "batch norm sees this rank's samples alone. Hint: use SyncBatchNorm."
_SYNCED_NORM = "SyncBatchNorm sees all ranks' samples. Hint: pass global_batch=True."
_MEANS = "a mean of their means is not the mean over all; divide each sum by the global count."
_ONLY = "microbatch alone. Hint: look for what clears or overwrites the gradients between backward passes, or reduces them too early."
_RIGHT = "its gradient was right, but "
CAUSES = [
    Rule(
        "changed between steps",
        "initial value",
        lambda _, evidence: evidence.ranks[0].step > 1,
        "The optimizer's update was right. Hint: look at what else changes the parameters.",
    ),
    Rule(
        "batch size",
        "batch size",
        lambda text, _: re.findall(r"\d+", text)[0],
        'That is no bug, if the batch size is that of one rank. Give the reference the whole batch with the script\'s own option, as in --reference-args "--batch-size {}".',
    ),
    Rule("local batch norm", "activation", _is_local_batch_norm, _LOCAL_NORM),
    Rule("synced batch norm", "activation", _is_synced_batch_norm, _SYNCED_NORM),
    Rule(
        "missing sum",
        "activation",
        _follows_a_partial_sum,
        "just before it, {of} is only this rank's term of a sum {where}. Hint: all-reduce it.",
    ),
    Rule(
        "joined in another order",
        "activation",
        lambda measure, _: measure.is_reordered,
        "it has the right values in another order. Hint: check how the ranks' shares are joined; a fused projection is joined part by part.",
    ),
    Rule(
        "fused projection",
        "activation",
        _follows_a_fused_projection,
        "just before it, {of} is right, is split by columns, and is {parts:g} times as wide. Hint: a fused projection must be split part by part, so that each rank has its share of each.",
    ),
    Rule(
        "clipped on FSDP1's shards",
        "gradient",
        lambda m, e: e.fact("fsdp1") and _is_clipped_wrongly(m, e),
        f"Hint: {_COUNT_ONCE} Under FSDP1, call the wrapper's clip_grad_norm_, which sees all shards.",
    ),
    Rule("clipped by a wrong norm", "gradient", _is_clipped_wrongly, f"Hint: {_COUNT_ONCE}"),
    Rule(
        "partial taken as whole",
        "gradient",
        _taken_as_whole,
        "the gradient that reaches {} is partial: each rank has only its own term, which is taken as whole. Hint: if the ranks use the result differently, pass grad_placements=[Partial()].",
    ),
    Rule(
        "tied copies",
        "gradient",
        _tied,
        "{name} is tied to {aliases}, and each copy has only the gradient of its own use. Hint: sum the copies' gradients.",
    ),
    Rule(
        "partial gradient",
        "gradient",
        is_partial_sum,
        "the gradient is partial on each rank, and is taken as whole. Hint: a replicated weight that is applied to a split activation, as a norm is to each head or under sequence parallelism, needs its gradient summed.",
    ),
    Rule(
        "in no unit",
        "gradient",
        _of_parameter("in no unit"),
        "{} is in no unit, so nothing averages its gradient. Hint: shard the root.",
    ),
    Rule(
        "divide factor",
        "gradient",
        _of_parameter("divide factor"),
        "{unit} has the divide factor {factor:g}; if that is meant, pass divide_by.",
    ),
    Rule(
        "communication hook",
        "gradient",
        lambda m, e: m.ratio and e.fact("ddp hook"),
        "DDP has a communication hook, which must itself divide by the number of ranks.",
    ),
    Rule(
        "one factor",
        "gradient",
        lambda _, evidence: common_ratio(evidence),
        f"All are off by one factor. Hint: {_AVERAGE}",
    ),
    Rule(
        "mean of microbatches",
        "gradient",
        _follows(lambda each: [sum(x) for x in zip(*each, strict=True)]),
        f"it follows the mean of the microbatches' own losses. Hint: if they have unequal numbers of tokens, {_MEANS}",
    ),
    Rule(
        "last microbatch",
        "gradient",
        _follows(lambda each: each[-1]),
        f"it follows the last {_ONLY}",
    ),
    Rule(
        "first microbatch",
        "gradient",
        _follows(lambda each: each[0]),
        f"it follows the first {_ONLY}",
    ),
    Rule(
        "gather with no gradient",
        "gradient",
        lambda m, e: not (meaning_of(m, e) or wrong_loss(e)) and e.fact("gather"),
        "no activation or loss was found wrong, and there is an all_gather at {}. Hint: dist.all_gather passes no gradient back.",
    ),
    Rule(
        "mean of ranks",
        "gradient",
        lambda m, e: e.fact("joins batches") and _is_wrong_from_the_start(m, e),
        f"Hint: look at the labels and the loss. If the ranks have unequal numbers of tokens, {_MEANS} A loss that pairs samples must gather them from all ranks, with their gradients.",
    ),
    Rule(
        "wrong from the start",
        "gradient",
        _is_wrong_from_the_start,
        "no activation was found wrong, and backward is wrong from its start. Hint: look at the loss, and at its labels: shift them before they are split.",
    ),
    Rule(
        "returned loss",
        "loss",
        lambda _, evidence: evidence.fact("returned loss"),
        "Hint: its gradients are right, so look at what `run` returns: the loss of this rank's whole batch, or None.",
    ),
    Rule("local statistics", "buffer", _is_local_batch_norm, _LOCAL_NORM),
    Rule(
        "another optimizer",
        "update",
        _of_parameter("another optimizer"),
        _RIGHT + "its optimizer is {ours}, and the reference's is {theirs}",
    ),
    Rule(
        "another setting",
        "update",
        _wrong_setting,
        _RIGHT + "its {what} is {ours:.7g}, and the reference's is {theirs:.7g}",
    ),
    Rule(
        "no PREMUL_SUM",
        "error",
        lambda error, _: "PREMUL_SUM" in error and "gloo" in error.lower(),
        'Hint: gloo has no PREMUL_SUM, which FSDP2 uses for a custom divide factor. Call set_force_sum_reduction_for_comms(True), or mark the test world(needs="reduce_premul_sum").',
    ),
    Rule(
        "host tensor",
        "error",
        lambda error, _: "No backend type associated with device type cpu" in error,
        'Hint: NCCL refuses host tensors, and so does sim. Move the tensor to world.device, or use a group made by dist.new_group(backend="gloo").',
    ),
    Rule(
        "destroyed group",
        "error",
        _destroyed_group,
        "Hint: shardcheck destroyed the groups that {} made when that test ended, and something, such as a module's global, still holds one. Make the group or mesh in a module- or session-scoped fixture, or anew in each test.",
    ),
]
"""In order of precedence."""


def _fill(text: str, value: Any) -> str:
    return text.format(**value) if isinstance(value, dict) else text.format(value)


def pitfalls(evidence: Evidence) -> Iterator[str]:
    return (_fill(text, found) for name, text in PITFALLS.items() if (found := evidence.fact(name)))


def cause(difference: Difference, evidence: Evidence) -> str:
    for rule in (rule for rule in CAUSES if rule.kind == difference.kind):
        if found := rule.applies(difference.measure or difference.text, evidence):
            return _fill(rule.text, found)
    return f"Hint: {HINTS[difference.kind]}" if difference.kind in HINTS else ""


def report(difference: Difference, evidence: Evidence | None = None, when: str = "") -> str:
    evidence = evidence or Evidence()
    lines = list(pitfalls(evidence)) if difference.is_fault else []
    lines += [f"What went wrong: {difference.text}" if lines else difference.text]
    text = "\n".join(filter(None, [*lines, cause(difference, evidence)]))
    where = [when, "" if difference.rank is None else f"rank {difference.rank}"]
    return ": ".join(filter(None, [", ".join(filter(None, where)), text]))
