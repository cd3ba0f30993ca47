"""Each rule of the oracle, on findings that are made by hand. No process starts, and no torch."""

import ast
import re
from pathlib import Path

import pytest

from shardcheck.oracle import rules
from shardcheck.oracle.findings import Difference, Evidence, Findings, InputSamples, Measure
from shardcheck.oracle.kinds import Fact, Kind

WANTED = [1.0, 2.0, 4.0]


def measure(kind="gradient", name="w", got=(3.0, 1.0, 5.0), **more):
    sample = [[[n], ours, theirs] for n, (ours, theirs) in enumerate(zip(got, WANTED, strict=True))]
    is_right = list(got) == WANTED
    options = {"title": name, "module": "m", "shapes": [[4, 2], [4, 2]]} | more
    return Measure(kind, name, float(not is_right), 1e-4, 4.0, sample=sample, **options)


def evidence(*measures, step=1, loss=(), microbatches=(), **facts):
    facts = {name.replace("_", " "): value for name, value in facts.items()}
    ranks = [
        Findings(rank, step, [m for m in measures if m.rank == rank], facts=facts, loss=list(loss))
        for rank in (0, 1)
    ]
    return Evidence(ranks, lambda measure: list(microbatches))


PLAIN, ACTIVATION = measure(), measure("activation", "output 0 of m")
DOUBLED = measure(got=(2.0, 4.0, 8.0), ratio=2.0)
HALVED = measure(got=(0.5, 1.0, 2.0), ratio=0.5)
RIGHT = measure(name="v", got=WANTED, order=1)
OTHER_TERM = measure(got=(-2.0, 1.0, -1.0), rank=1)
TERMS = [
    measure("activation", "input 0 of m"),
    measure("activation", "input 0 of m", (-2.0, 1.0, -1.0), rank=1),
]
FUSED = measure("activation", "output 0 of qkv", WANTED, shapes=[[4, 6], [4, 12]], is_output=True)
REORDERED = measure("activation", is_reordered=True)
NORM = measure("clipping norm", "the clipping norm", ratio=0.7)
UPDATE = measure("update")
RATE = measure("setting", "w", (0.5, 2.0, 4.0), key="lr")
BATCH = "the ranks together read 16 samples, and the reference 8"


def gradients_taken_as_whole(theirs):
    found = evidence(PLAIN, RIGHT)
    for rank, values in zip(found.ranks, ([1.0], theirs), strict=True):
        rank.facts = {"taken as whole": {"[0, 1] 1": ["to_local() at a.py:3", values]}}
    return found


# For each cause: its subject, evidence that it fits, evidence that it does not, and what it says.
CAUSES = {
    "changed_between_steps": (PLAIN, evidence(step=2), evidence(), "what else changes"),
    "batch_size_of_one_rank": (
        BATCH,
        Evidence([Findings(reading=InputSamples(d, 8, 8, 8, 8)) for d in "aab"]),
        None,
        '"--batch-size 16"',
    ),
    "local_batch_norm": (
        ACTIVATION,
        evidence(ACTIVATION, joins_batches=True, types={"m": "BatchNorm2d"}),
        evidence(ACTIVATION, types={"m": "BatchNorm2d"}),
        "use SyncBatchNorm",
    ),
    "synced_batch_norm": (
        ACTIVATION,
        evidence(ACTIVATION, types={"m": "SyncBatchNorm"}),
        evidence(ACTIVATION, joins_batches=True, types={"m": "SyncBatchNorm"}),
        "global_batch=True",
    ),
    "missing_sum": (
        ACTIVATION,
        evidence(*TERMS, ACTIVATION),
        evidence(TERMS[0], ACTIVATION),
        "input 0 of m is only this rank's term of a sum between ranks",
    ),
    "joined_in_another_order": (REORDERED, evidence(REORDERED), None, "in another order"),
    "fused_projection": (
        ACTIVATION,
        evidence(FUSED, ACTIVATION),
        evidence(ACTIVATION),
        "output 0 of qkv is right, is split by columns, and is 3 times as wide",
    ),
    "clipped_on_fsdp1s_shards": (
        DOUBLED,
        evidence(DOUBLED, NORM, fsdp1=True),
        evidence(DOUBLED, fsdp1=True),
        "the wrapper's clip_grad_norm_",
    ),
    "clipped_by_a_wrong_norm": (
        DOUBLED,
        evidence(DOUBLED, NORM),
        evidence(DOUBLED, measure("clipping norm", ratio=2.0)),
        "count each element once",
    ),
    "partial_taken_as_whole": (
        PLAIN,
        gradients_taken_as_whole([3.0]),
        gradients_taken_as_whole([1.0]),
        "reaches to_local() at a.py:3 is partial",
    ),
    "clipped_by_hand": (
        DOUBLED,
        evidence(DOUBLED, gradient_norm=0.9999999),
        evidence(DOUBLED, gradient_norm=1.0123),
        "a norm of just 1,",
    ),
    "detached_gather": (
        HALVED,
        evidence(HALVED, gather="a.py:7", sizes={"the number of ranks": 2}, loss=(1, 1)),
        evidence(HALVED, gather="a.py:7", sizes={"the number of ranks": 2}, loss=(1, 2)),
        "there is an all_gather at a.py:7",
    ),
    "tied_copies": (
        PLAIN,
        evidence(PLAIN, OTHER_TERM, aliases={"w": "head.w"}),
        evidence(PLAIN, aliases={"w": "head.w"}),
        "w is tied to head.w",
    ),
    "partial_gradient": (PLAIN, evidence(PLAIN, OTHER_TERM), evidence(PLAIN), "is taken as whole"),
    "in_no_unit": (
        PLAIN,
        evidence(PLAIN, in_no_unit={"w": "w"}),
        evidence(PLAIN, in_no_unit={"v": "v"}),
        "w is in no unit",
    ),
    "divide_factor": (
        DOUBLED,
        evidence(DOUBLED, divide_factor={"w": {"unit": "the root", "factor": 4.0}}),
        evidence(DOUBLED),
        "the root has the divide factor 4",
    ),
    "communication_hook": (DOUBLED, evidence(DOUBLED, ddp_hook=True), evidence(DOUBLED), "hook"),
    "one_factor": (DOUBLED, evidence(DOUBLED), evidence(DOUBLED, RIGHT), "off by one factor"),
    "mean_of_microbatches": (
        PLAIN,
        evidence(PLAIN, microbatches=[[1, 1, 1], [5, 1, 9]]),
        evidence(PLAIN, microbatches=[[1, 1, 1], [5, 2, 9]]),
        "a mean of their means",
    ),
    "one_microbatch": (
        PLAIN,
        evidence(PLAIN, microbatches=[[1, 1, 1], [6, 2, 10]]),
        evidence(PLAIN, microbatches=[[1, 1, 1], [6, 3, 10]]),
        "it follows the last microbatch alone",
    ),
    "gather_with_no_gradient": (
        PLAIN,
        evidence(PLAIN, gather="a.py:7"),
        evidence(PLAIN),
        "there is an all_gather at a.py:7",
    ),
    "mean_of_ranks": (
        PLAIN,
        evidence(PLAIN, joins_batches=True),
        evidence(PLAIN, RIGHT, joins_batches=True),
        "unequal numbers of tokens",
    ),
    "wrong_from_the_start": (PLAIN, evidence(PLAIN), evidence(PLAIN, loss=(1, 1)), "its labels"),
    "returned_loss": ("wrong", evidence(returned_loss=True), evidence(), "what `run` returns"),
    "loss_alone": ("wrong", evidence(RIGHT), evidence(PLAIN), "a term that has none"),
    "another_optimizer": (
        UPDATE,
        evidence(another_optimizer={"w": {"ours": "SGD", "theirs": "Adam"}}),
        evidence(),
        "its optimizer is SGD, and the reference's is Adam",
    ),
    "another_setting": (
        UPDATE,
        evidence(RATE),
        evidence(measure("setting", "v", key="lr")),
        "its learning rate is 0.5, and the reference's is 1",
    ),
    "no_premul_sum": ("Cannot use ReduceOp.PREMUL_SUM with Gloo", evidence(), None, "gloo has no"),
    "host_tensor": ("No backend type associated with device type cpu", evidence(), None, "NCCL"),
    "destroyed_group": (
        "Group 7 is not registered",
        evidence(destroyed_groups={"7": "test_a"}),
        evidence(destroyed_groups={"8": "test_a"}),
        "the groups that test_a made",
    ),
}
KIND_OF = {name: kind for kind, causes in rules.TABLE["causes"].items() for name in causes}
SOURCE = "\n".join(path.read_text() for path in Path(rules.__file__).parents[1].rglob("*.py"))


@pytest.mark.parametrize("name", KIND_OF)
def test_a_cause_is_given_just_where_it_fits(name):
    subject, fits, does_not_fit, words = CAUSES[name]
    is_text = isinstance(subject, str)
    found = Difference(
        KIND_OF[name], subject if is_text else "", measure=None if is_text else subject
    )

    assert words in rules.cause(found, fits)
    if does_not_fit:
        assert not getattr(rules, name)(subject, does_not_fit)


def test_an_unknown_error_gets_no_cause():
    assert rules.cause(Difference("error", "division by zero"), evidence()) == ""


@pytest.mark.parametrize(("fact", "text"), rules.TABLE["pitfalls"].items())
def test_a_pitfall_opens_the_report_of_a_fault(fact, text):
    fields = re.findall(r"\{(\w+)", text)
    known = Evidence([Findings(facts={fact: dict.fromkeys(fields, "X") or "X"})])

    first, second = rules.report(Difference("other", "it differs"), known).splitlines()

    assert "{" not in first and first.count("X") >= len(fields)
    assert second == "What went wrong: it differs"
    assert rules.report(Difference("other", "unknown", is_fault=False), known) == "unknown"
    assert f"Fact.{Fact(fact).name}" in SOURCE, "nothing states this fact"


@pytest.mark.parametrize(("kind", "hint"), rules.TABLE["hints"].items())
def test_a_hint_ends_the_report_of_its_kind(kind, hint):
    found = Difference(kind, "it differs", 1, PLAIN)

    report = rules.report(found, evidence(PLAIN), "step 2")

    assert report == f"step 2, rank 1: it differs\nHint: {hint}"
    assert Kind(kind)


@pytest.mark.parametrize("member", [*Kind, *Fact], ids=repr)
def test_no_kind_or_fact_is_stale(member):
    assert re.search(rf"{type(member).__name__}\.{member.name}\b", SOURCE)


@pytest.mark.parametrize(
    "package", ["oracle", "parity", "parallelisms", "compare", "resume", "watch", "rank"]
)
def test_no_check_holds_a_hint_of_its_own(package):
    paths = (Path(rules.__file__).parents[1] / package).rglob("*.py")
    nodes = (n for p in paths if p.name != "rules.py" for n in ast.walk(ast.parse(p.read_text())))
    texts = [node.value for node in nodes if isinstance(getattr(node, "value", None), str)]

    assert texts and [text for text in texts if re.search(r"\b[Hh]int:", text)] == []
