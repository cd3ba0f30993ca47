"""`watch` and `compare` on one script's many variants, through one fork server."""

import pytest

from paths import TESTS
from shardcheck.cli import scripts, watch
from shardcheck.compare.decision import Agreement
from shardcheck.compare.runs import CompareRuns
from shardcheck.launch.driver import Driver
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.outcome import Status
from shardcheck.protection import scratch
from shardcheck.protocol.scripts import Heading, RunConfig, RunScript
from shardcheck.watch import main

SCRIPT = TESTS / "scripts" / "train.py"


def line(text):
    [number] = [n for n, each in enumerate(SCRIPT.read_text().splitlines(), 1) if text in each]
    return f"train.py:{number}"


class Commands:
    """A variant is the script's arguments, perhaps after `sim` and a number of ranks."""

    def __init__(self, launcher, backends):
        self._launcher, self._backends = launcher, {info.name: info for info in backends}

    def _side(self, variant):
        words = variant.split()
        backend = self._backends[words.pop(0) if words[0] == "sim" else "cpu"]
        return RunConfig(backend, int(words.pop(0)) if words[0].isdecimal() else 2, words)

    def watch(self, variant, **options):
        side = self._side(variant)
        request = RunScript(str(SCRIPT), False, side.arguments, "shardcheck.watch.main", **options)
        return self._launcher.run(side.backend, side.size, request)

    def compare(self, variant, reference=None, script=SCRIPT, trusts=False, **options):
        side, self.progress = self._side(variant), []
        reference = self._side(reference or " ".join(["1", *side.arguments]))
        entry = "shardcheck.compare.main"
        request = RunScript(str(script), False, side.arguments, entry, steps=3, **options)
        with scratch.folder() as folder:
            driver = Driver(self._launcher, folder, self.progress.append)
            self.runs = CompareRuns(driver, request, side, reference, trusts_the_device=trusts)
            return self.runs.compare()

    @property
    def starts(self):
        return sum(text.endswith(": starting") for text in self.progress)


@pytest.fixture(scope="module")
def commands():
    """Its ranks are forked, to save time. test_script_commands.py has fresh ones."""
    with scripts.serving("shardcheck.compare.main", "shardcheck.compare.session") as (server, _):
        options = scripts.parse(["--timeout=120", str(SCRIPT)], watch)
        backends = scripts.backends_of(server, "cpu", "sim")
        request = scripts.request_of(options, main)
        with scripts.launching(server, [], options, backends[0], request) as launcher:
            launcher.is_fresh = False
            yield Commands(launcher, backends)


def assert_has(text, parts):
    assert [part for part in parts if part not in text] == [], text


@pytest.mark.parametrize(
    "variant",
    [
        "ddp accumulate clip evaluate two-optimizers",
        "sim ddp zero",
        "ddp closure compile",
        "ddp compress",
        "ddp statistics reduced",
        "manual trial",
        "plain reduces-in-step",
        "sim fsdp2 meta clip",
        "3 fsdp2 trial --batch-size 2",
        "sim fsdp2 bf16",
        "sim fsdp1",
        "sim fsdp1 views",
        "tp",
        "4 2d",
        "megatron",
        "pipeline",
    ],
)
def test_a_correct_script_agrees_with_its_reference(commands, variant):
    reference = "1 fsdp2 --batch-size 6" if variant[0] == "3" else None
    outcome = commands.compare(variant, reference)
    assert outcome.status == Status.PASSED, outcome.text
    compared = {(point.step, point.measure.kind) for point in outcome.rows}
    assert compared >= {(step, kind) for step in (1, 2, 3) for kind in ("gradient", "update")}
    assert_has(outcome[Heading.COMPARED][0], ["initial value", "loss"])
    assert (outcome.found, outcome[Heading.WARNING]) == ([Agreement.JOINED], [])
    assert commands.starts <= 3
    assert len({p.measure.name for p in outcome.rows if p.measure.kind == "gradient"}) == 15


@pytest.mark.parametrize(
    "variant",
    [
        "sim ddp dropout checkpoint",
        "ddp dropout checkpoint reentrant",
        "tp dropout",
        "ddp dropout masks-by-rank",
        "pipeline dropout",
    ],
)
def test_dropout_is_replayed(commands, variant):
    outcome = commands.compare(variant)
    assert outcome.status == Status.PASSED, outcome.text
    assert "dropout had the same masks in both runs" in outcome[Heading.CHANGED]


def test_an_optimizer_that_reduces_the_gradients_is_judged_by_its_update(commands):
    assert commands.compare("plain reduces-in-step drifts").found == [Kind.UPDATE]


def test_each_sample_gets_its_own_noise_where_the_ranks_draw_the_same(commands):
    outcome = commands.compare("ddp noise two-views")
    assert (outcome.status, outcome.found) == (Status.PASSED, [Agreement.JOINED]), outcome.text


def test_the_reference_is_told_of_one_device(commands):
    outcome = commands.compare("ddp --num-gpus 2")
    assert outcome.status == Status.PASSED, outcome.text
    assert "the reference got --num-gpus 1, for 2" in outcome[Heading.CHANGED]


@pytest.mark.parametrize(("words", "backend"), [("", "sim"), ("too-large", "cpu")])
def test_the_reference_runs_on_a_trusted_device_if_it_fits(commands, words, backend):
    outcome = commands.compare(f"sim ddp dropout {words}", trusts=True)
    assert (outcome.status, commands.runs.reference.backend.name) == (Status.PASSED, backend)


def test_masks_are_joined_from_a_reference_with_more_ranks(commands):
    outcome = commands.compare("ddp dropout", "4 ddp dropout")
    assert outcome.status == Status.PASSED, outcome.text


def test_a_device_is_compared_with_the_host_on_as_many_ranks(commands):
    outcome = commands.compare("sim megatron autocast", "2 megatron autocast")
    assert outcome.status == Status.PASSED, outcome.text


AS_WRITTEN = {
    "ddp --batch-size 4": "",
    "ddp unseeded dropout --batch-size 4": "",
    "fsdp2 seed-by-rank": "",
    "ddp noise masks-by-rank": "",
    "ddp unpicklable": "",
    "manual by-hand": "",
    "sim ddp by-hand": "",
    "ddp inside token-mean ragged": "",
    "ddp batch-norm token-mean ragged": "interact in norm",
    "ddp batch-norm statistics reduced": "interact in",
    "ddp fast-scheduler --batch-size 4 --steps 8": "as its schedule goes by samples",
    "sim ddp noise checkpoint masks-by-rank": "",
    "ddp stream": "",
    "ddp workers by-worker": "",
    "ddp shuffle-by-size": "",
    "ddp windows dropout": "",
    "sim ddp windows in-turn dropout": "",
    "sim ddp windows in-turn evaluates-first": "",
    "sim ddp one-helper": "",
    "ddp spectral unseeded": "",
    "sim fsdp1 sync-states": "",
    "4 2d windows": "",
    "ddp on-device": "a joined one did not work",
    "sim ddp scaler": "",
    "ddp dummy-step": "",
    "manual compile dropout": "",
    "manual flat": "",
    "sim ddp batch-norm synced capturable": "",
    "ddp scripted": "",
    "sim ddp windows two-branches": "",
    "sim ddp windows loads-in-a-thread": "",
    "ddp validates": "",
    "ddp noise two-views masks-by-rank": "",
    "ddp tokenized token-mean dropout": "",
    "ddp progress-bar --batch-size 4": "",
    "sim ddp in-turn one-upload --batch-size 2": "",
    "ddp teacher momentum --batch-size 4": "",
    "megatron own-slices": "",
    "ddp opaque": "a SimpleNamespace in them",
    "ddp rollouts": "a joined one did not work",
    "ddp padded token-mean": "ran each rank's batch by itself",
    "ddp batch-norm clip dropout": "the samples of a batch interact in norm (BatchNorm1d)",
    "ddp batch-norm autocast": "interact in norm",
    "ddp negatives": "the samples of a batch interact in the loss",
    "ddp summed --batch-size 4": "the loss grows with the size of a batch",
    "ddp scaled-rate": "the learning rate is 0.02 on the ranks, and 0.01 in one process",
}


@pytest.mark.parametrize("variant", AS_WRITTEN)
def test_a_script_passes_as_scripts_are_written(commands, variant):
    outcome = commands.compare(variant)
    assert outcome.status == Status.PASSED, outcome.text
    assert (
        len(outcome[Heading.NOTE]) == bool(AS_WRITTEN[variant]) and not outcome[Heading.WARNING]
    ), outcome
    assert AS_WRITTEN[variant] in "".join(outcome[Heading.NOTE])


@pytest.mark.parametrize(
    ("variant", "words"),
    [
        ("ddp forgotten", ["no optimizer holds head.bias"]),
        ("sim ddp on-device-zero", [line("map_location"), "sim:0, which is another rank's"]),
        ("sim ddp hoards epochs set-epoch --batch-size 2 --steps 20", ["memory has grown"]),
        ("ddp shuffle-by-rank", ["are read twice", "are never read"]),
        ("ddp no-sampler epochs --batch-size 16 --steps 6", ["64 of the 64 samples", "twice"]),
    ],
)
def test_watch_warns_of_what_is_often_a_mistake(commands, variant, words):
    run = commands.watch(variant)
    assert run.fault == ""
    assert_has("\n".join(run.under(Heading.WARNING)), words)


@pytest.mark.parametrize(
    ("variant", "kinds"),
    [
        ("ddp noise", [Kind.SAME_NOISE]),
        ("tp noise", []),
        ("ddp half-weights", [Kind.ROUNDED_AWAY]),
        ("ddp dropout all-left-in-eval", [Kind.LEFT_IN_EVAL]),
        ("ddp teacher lone-teacher", [Kind.UNTRAINED_REPLICAS]),
        ("sim ddp teacher", []),
    ],
)
def test_watch_suspects_what_all_ranks_do_alike(commands, variant, kinds):
    run = commands.watch(variant)
    assert [each.kind for each in run.invariants.suspicions.found()] == kinds
    assert (run.outcome().status, len(run.outcome()[Heading.WARNING])) == (
        Status.PASSED,
        len(kinds),
    )


def test_a_script_that_takes_no_step_has_not_passed(commands):
    outcome = commands.watch("ddp --steps 0").outcome()
    assert (outcome.status, outcome.found) == (Status.NOT_CHECKED, [Kind.NOTHING_CHECKED])


def test_what_is_loaded_onto_another_device_and_never_read_gets_no_warning(commands):
    run = commands.watch("sim ddp on-device-zero unread")
    assert (run.fault, run.under(Heading.WARNING)) == ("", [])


def test_watch_never_makes_the_host_wait(commands):
    run = commands.watch("sim ddp no-reads epochs set-epoch --batch-size 2 --steps 20")
    assert (run.fault, run.invariants.steps, run.under(Heading.WARNING)) == ("", 20, [])


DIFFERENCES = {
    "manual sum batch-norm": ["2 times the reference's"],
    "manual sum windows in-turn": ["2 times the reference's"],
    "manual flat sum": ["the gradient of embed.weight", "2 times the reference's"],
    "manual flat accumulate overwrites": ["it follows the last microbatch alone"],
    "ddp padded": ["a mean of unequal means"],
    "ddp ragged inside": ["a mean of unequal means"],
    "ddp ragged inside two-batches autocast": ["a mean of unequal means"],
    "ddp ragged inside two-batches own-mean": ["a mean of unequal means"],
    "ddp ragged batch-norm": ["a mean of unequal means"],
    "ddp batch-norm statistics": ["the buffer blocks.0.mean is wrong", "must be reduced"],
    "ddp faster-scheduler --batch-size 4 --steps 8": ["step 2", "the learning rate of"],
    "ddp scaled-decay --batch-size 4": ["the weight_decay of", line("scaler.step(optimizer)")],
    "manual sum by-hand": ["2 times the reference's"],
    "megatron own-clip": ["a norm of just 0.1", "the clipping norm must count each element once"],
    "ddp negatives detached-gather": [
        "an all_gather at",
        line("logits.detach())"),
        "no gradient back",
    ],
    "sim manual batch-norm synced inside own-scale": ["step 1, rank 1: the gradient of"],
    "ddp summed": ["0.5 times the reference's"],
    "fsdp2 loads-on-rank-0": ["rank 1: the initial value of embed.weight"],
    "ddp fast-scheduler": ["step 2", "the learning rate of"],
    "ddp same-batch": ["read the same batch"],
    "megatron no-forward-reduce": [
        "step 1, rank 0: output 0 of blocks.0 is wrong",
        "all-reduce it",
    ],
    "megatron no-backward-reduce": ["the gradient of blocks.1.norm.weight is wrong"],
    "megatron own-slices no-backward-reduce": ["the gradient of blocks.1.norm.weight is wrong"],
    "manual sum opaque token-mean": ["2 times the reference's"],
    "manual sum dropout": ["step 1, rank 0: the gradient of", "2 is the number of ranks (2)"],
    "fsdp2 factor": [
        "the gradient of embed.weight",
        "0.5 times the reference's",
        line(").backward()"),
    ],
    "manual sum clip": ["the clipping norm", "2 times the reference's", line("clip_grad_norm_")],
    "sim fsdp1 views clip": ["the clipping norm", "count each element once"],
    "pipeline unscaled": ["the gradient of", "the number of microbatches (2)"],
    "ddp ragged": ["a mean of unequal means", "0.576 : 0.424"],
    "ddp by-name never-sync": ["no_sync"],
    "ddp autocast cancels 3%": ["float32 allows", "is 1.03 times the reference's"],
    "ddp bypass": ["the gradient of", "the DDP wrapper's forward never ran"],
    "fsdp2 bf16 3%": ["the gradients are on the whole 1.03"],
    "ddp lone-decay": ["step 2, rank 1: the value of head.weight as the step begins"],
    "ddp crash": ["rank 1 of 2 failed first", "a bad sample"],
    "sim ddp dropout checkpoint new-masks": ["backward recomputes it", "preserve_rng_state"],
    "ddp dropout checkpoint reentrant new-masks": ["backward recomputes it"],
    "sim tp dropout masks-by-rank": ["replicated along the mesh dimension 'tp'"],
    "megatron dropout masks-by-rank": ["would draw different masks", "seed those ranks alike"],
    "ddp dropout other-rate": ["dropout rate of blocks.1.dropout is 0.1", "reference's is 0.3"],
    "ddp dropout eval-in-parallel": ["'blocks.0.dropout' is in eval mode"],
    "ddp dropout left-in-eval": ["step 2", "in eval mode on rank 0", "training mode on rank 1"],
    "ddp budget": ["the ranks take 2 steps, and the reference takes at least 3"],
    "ddp statistics": ["the buffer blocks.0.mean is wrong", "must be reduced"],
    "ddp offset": ["the loss is wrong", "its gradients are right"],
    "ddp forgotten-in-parallel": ["the reference trains head.bias, and no rank does"],
}


@pytest.mark.parametrize("variant", DIFFERENCES)
def test_the_first_difference_is_named(commands, variant):
    outcome = commands.compare(variant)
    assert outcome.status == Status.FAILED, outcome.text
    assert_has(outcome.text, DIFFERENCES[variant])


OBSTACLES = {
    "ddp shifted": ["step 1, rank 1: input 0 of embed is wrong", "what the script does to a batch"],
    "ddp ragged inside accumulate own-mean": ["nothing shows why"],
    "ddp opaque batch-norm synced": ["through all_reduce before backward", "SimpleNamespace"],
    "ddp batch-norm own-clip": ["clips its gradients to a norm of 0.1 by its own code"],
    "ddp no-signal": ["every gradient is zero"],
    "ddp no-rate": ["nothing was trained"],
    "1 ddp": ["the reference is this very run"],
    "ddp --steps 0": ["never steps"],
    "ddp --no-such": ["rejected its arguments", "unrecognized arguments: --no-such"],
}


@pytest.mark.parametrize("variant", OBSTACLES)
def test_what_cannot_be_compared_is_no_fault(commands, variant):
    outcome = commands.compare(variant)
    assert outcome.status == Status.NOT_CHECKED, outcome.text
    assert_has(outcome.text, OBSTACLES[variant])


def test_an_unseeded_script_is_compared_with_a_seed(commands):
    outcome = commands.compare("ddp unseeded", seed=0)
    assert (
        outcome.status == Status.PASSED
        and "every rank was seeded, by --seed" in outcome[Heading.CHANGED]
    )


@pytest.mark.parametrize(
    ("variant", "fault"),
    [
        ("ddp unseeded same-batch", "read the same batch"),
        ("manual unseeded", "the replicas disagree on embed.weight"),
        ("tp dropout unseeded", "the replicas disagree"),
    ],
)
def test_a_seed_hides_no_fault(commands, variant, fault):
    outcome = commands.compare(variant, seed=0)
    assert (outcome.status, fault in outcome.text) == (Status.FAILED, True), outcome.text


def test_a_run_that_is_its_own_reference_is_still_watched(commands):
    assert commands.compare("ddp never-sync", "2 ddp never-sync").status == Status.FAILED


def test_a_pass_names_what_was_changed(commands):
    changed = "\n".join(commands.compare("sim ddp compile")[Heading.CHANGED])
    assert_has(changed, ["torch.compile was off", '"cuda" meant sim'])
    assert "FSDP2 was made to sum" in "".join(commands.watch("fsdp2 factor").under(Heading.CHANGED))


FAULTS = {
    "ddp crash": [
        "rank 1 of 2 failed first",
        line("a bad sample"),
        "wait for rank 1 in all_reduce",
    ],
    "ddp segfault": ["rank 1 of 2 was killed by SIGSEGV", line("os.kill")],
    "ddp mismatch": ["different collectives", line("On one rank only")],
    "ddp leave": ["rank 1 finished while rank 0 waited in"],
    "ddp deadlock logger": ["deadlock", line("Each waits")],
    "sim ddp race": ["Race", line("No stream waits")],
    "sim ddp side-stream": ["Race"],
    "manual flat stale": ["step 2", "the replicas disagree on the model's embed.weight"],
    "ddp never-sync": ["step 1", "disagree on the gradient of embed.weight", "no_sync()"],
    "manual seed-by-rank": ["step 1", "the replicas disagree on embed.weight", "same seed"],
    "manual unseeded": ["step 1", "the replicas disagree on embed.weight"],
    "fsdp2 root-left-out": ["disagree on the gradient of embed.weight", "a plain tensor"],
    "plain": ["disagree on the gradient of embed.weight"],
    "ddp dropout left-in-eval": ["step 2", "'blocks.0.dropout' is in eval mode on rank 0"],
    "fsdp2 dropout left-in-eval": ["step 2", "in eval mode on rank 0", "call train() again"],
    "ddp dropout compile left-in-eval": ["step 2", "in eval mode on rank 0"],
    "ddp lone-scheduler": ["step 2", "learning rate of embed.weight", "0.009, and rank 1 has 0.01"],
    "ddp lone-decay": [
        "step 2",
        line("scaler.step(optimizer)"),
        "the replicas disagree on head.weight",
    ],
    "fsdp2 nan": ["step 3, rank", "the gradient of head.bias is not finite"],
    "fsdp2 early-optimizer": ["step 1", "no optimizer holds embed.weight", "build it after"],
    "sim fsdp2 meta unset": ["embed.weight and 14 more got no values after to_empty()"],
    "ddp same-batch": ["step 2", "ranks 0-1 are data-parallel, and read the same batch"],
    "ddp uncleared": ["step 2", "the gradient of blocks.0.norm.weight still holds", "zero_grad()"],
    "fsdp2 uncleared": ["step 2", "still holds the last step's"],
    "ddp uncleared-later": ["step 4", "still holds the last step's"],
    "plain by-hand": ["disagree on the gradient of embed.weight"],
    "ddp epochs --batch-size 16": ["step 4", "the order of the last one", "set_epoch"],
    "ddp prefetching epochs --steps 8": ["the order of the last one"],
    "ddp workers": ["step 4", "the 2 workers of a DataLoader give the same batches"],
    "ddp own-scale": ["one rank's are all 2 times another's"],
    "sim ddp moved": ["DDP ran, and reduced nothing"],
    "ddp same-batch --batch-size 8": ["step 1", "read the same batch"],
    "manual same-batch": ["read the same batch"],
    "4 2d same-batch": ["are data-parallel, and read the same batch"],
}


@pytest.mark.parametrize("variant", FAULTS)
def test_watch_names_the_fault(commands, variant):
    assert_has(commands.watch(variant).fault, FAULTS[variant])


@pytest.mark.parametrize(
    "variant",
    [
        "ddp late-clearing epochs set-epoch --batch-size 16",
        "ddp left-in-eval",  # No module of it has a mode.
        "ddp workers by-worker",
        "ddp workers constant",
        "manual by-hand",
    ],
)
def test_watch_passes_what_only_resembles_a_fault(commands, variant):
    run = commands.watch(variant)
    assert (run.fault, run.invariants.steps) == ("", 4)


def test_a_check_can_be_left_out(commands):
    run = commands.watch("ddp same-batch", ignored=["batches"])
    assert (run.fault, run.invariants.steps) == ("", 4)
    assert run.invariants.gaps() == ["batches, because of --ignore"]
