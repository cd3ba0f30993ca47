"""`shardcheck resume`, on `scripts/resumes.py`."""

import tempfile

import pytest

from paths import ROOT, TESTS
from shardcheck.protection.interception import available_method
from shardcheck.results import files

SCRIPT = str(TESTS / "scripts" / "resumes.py")


FROM = ["--resume-args", "--from {checkpoint}"]


def resume(project, words, *options, backend="sim"):
    return project.command("resume", f"--backend={backend}", *options, SCRIPT, *words.split())


def test_a_right_script_passes_with_all_that_was_compared_and_leaves_only_its_result(project):
    project.write("out/notes.txt", "mine")

    run = resume(project, "dropout norm average scaler", "--exact", "--interrupt")

    compared = (
        "parameters, optimizer state, loss scale, buffers, module Sequential, settings, schedulers"
    )
    run.assert_says(0, "passed: it resumes from out.*after step 4", compared, "results of 3 steps")
    run.assert_says(0, "note: killed as it wrote out/", "\\A(shardcheck: .*\n)+\\Z")
    left = {str(path.relative_to(project.folder)) for path in project.folder.rglob("*")}
    assert left == {"out", "out/notes.txt", "shardcheck-resume.json"}
    assert files.read(project.folder / "shardcheck-resume.json").tests[0].outcome == "passed"
    project.assert_nothing_is_left()


def test_every_kind_of_lost_state_is_named(project):
    lost = "no_optimizer no_scheduler no_place no_average no_scaler no_random"

    run = resume(project, f"dropout average scaler prefix {lost}")

    run.assert_says(
        1,
        "on ranks 0-1, the parameter 0.weight is wrong",
        "the optimizer's exp_avg is zero after resuming",
        "the optimizer's step is zero after resuming",
        r"learning rate .lr. is 0.01 at step 5, and was 0.002\n.*\n.*the schedule starts again",
        "the loss scale is 65536.0, and was 131072.0",
        "0.weight in the module Sequential is wrong",
        "step 5 reads the batch of step 1",
        "the random state is not restored: sim's on ranks 0-1",
    )
    assert "exp_avg" in files.read(project.folder / "shardcheck-resume.json").tests[0].detail


def test_a_late_save_and_faults_of_one_rank_of_rounding_and_of_a_bare_copy(project):
    run = resume(project, "thread wrapped one_optimizer rounds shadow no_average", backend="cpu")

    on_one = "on rank 1, the optimizer's exp_avg is zero"
    run.assert_says(1, "after step 4", on_one, "rounded to bfloat16", "in a copy of the weights")


def test_state_that_no_checkpoint_has_shows_in_the_next_step(project):
    resume(project, "no_counter safetensors").assert_says(
        1,
        "at step 5, the gradient of .* is wrong",
        "every element is 0.71429 times",
    )


@pytest.mark.parametrize("is_exact", [False, True])
def test_the_random_state_alone_is_a_note(project, is_exact):
    run = resume(project, "dropout no_random", *(["--exact"] if is_exact else []))

    more = "FAILED" if is_exact else "results of 3 steps.*\nshardcheck: note: the random"
    run.assert_says(int(is_exact), "the random state is not restored", more)


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (
            "never_saves",
            ["--save-within=12"],
            "saved nothing within 12 steps. Raise --save-within",
        ),
        ("at_the_end", [], "saved only at its end, after 10 steps. Have it save"),
        ("never_loads", [], "the second run loaded nothing.*\n.*--resume-args"),
    ],
)
def test_what_cannot_be_checked_says_what_to_change(project, words, options, message):
    resume(project, words, *options).assert_says(2, message)


@pytest.mark.parametrize(("words", "size"), [("sharded async", 4), ("sharded", 1)])
def test_a_distributed_checkpoint_resumes_on_other_ranks(project, words, size):
    run = resume(project, words, *FROM, f"--resume-size={size}")

    run.assert_says(0, f"from out/4, saved after step 4, on {size} rank", "results of 1 step")


def test_a_checkpoint_is_found_beside_its_copy(project):
    resume(project, "two_folders", *FROM).assert_says(0, "it resumes from kept/4,")


def test_every_rank_may_resume_with_the_first_ranks_average(project):
    resume(project, "average own_average").assert_says(0, "module Sequential")


def test_other_ranks_must_read_the_same_samples(project):
    run = resume(project, "no_place", "--resume-size=1")

    run.assert_says(1, "step 5 reads the samples of step 1")


@pytest.mark.skipif(not available_method(), reason="needs seccomp")
def test_with_no_private_view_a_script_that_spawns_its_ranks_is_checked_too(project):
    project.write(
        "no_view.py",
        """
        import contextlib, sys
        from shardcheck import cli, protection
        protection.view.private_view = lambda *_: contextlib.nullcontext()
        sys.exit(cli.main(sys.argv[1:]))
        """,
    )
    project.write(
        "train.py",
        f"""
        import os, runpy, torch.multiprocessing as mp
        def main(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
            runpy.run_path({SCRIPT!r})
        if __name__ == "__main__":
            mp.spawn(main, nprocs=2)
        """,
    )

    run = project.finish(
        project.start("no_view", "resume", "--backend=cpu", "train.py", "no_place")
    )

    run.assert_says(1, "on 2 ranks of cpu\non ranks 0-1, step 5 reads the batch of step 1")
    assert not [*project.folder.rglob("*.pt"), *project.folder.glob("out")]


@pytest.mark.parametrize(
    ("word", "status", "message"),
    [("right", 0, "results of 3 steps"), ("forgets", 1, "exp_avg is zero after resuming")],
)
def test_two_models_that_take_turns_after_a_mock_batch(project, word, status, message):
    project.write(
        "gan.py",
        """
        import os, sys, torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        data, rank = torch.randn(20, 2, 8, 4), torch.distributed.get_rank()
        G, D = (torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)) for _ in "GD")
        parts = [G, D, *(torch.optim.Adam(model.parameters()) for model in (D, G))]
        start, *states = torch.load("gan.pt") if os.path.exists("gan.pt") else [0]
        for part, state in zip(parts[: 3 if "forgets" in sys.argv else 4], states):
            part.load_state_dict(state)
        D(torch.ones(8, 4)).sum().backward()
        for step in range(start, 20):
            with torch.no_grad():
                fake = G(data[step, rank])
            for optimizer, loss in zip(parts[2:], (lambda: D(fake), lambda: -D(G(data[step, rank])))):
                optimizer.zero_grad()
                loss().tanh().mean().backward()
                optimizer.step()
            if step == 4 and not rank:
                torch.save([step + 1, *(part.state_dict() for part in parts)], "gan.pt")
        """,
    )

    project.command("resume", "--backend=cpu", "gan.py", word).assert_says(status, message)


def test_the_lost_buffer_of_a_second_model_is_named(project):
    project.write(
        "two.py",
        """
        import os, torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        data, rank = torch.randn(20, 2, 8, 4), torch.distributed.get_rank()
        encoder, net = torch.nn.Linear(4, 4).requires_grad_(False), torch.nn.Linear(4, 4)
        shift = torch.randn(4, generator=torch.Generator().manual_seed(os.getpid()))
        net.register_buffer("shift", shift, persistent=False)
        net.register_forward_pre_hook(lambda _, args: args[0] + net.shift)
        model = torch.nn.parallel.DistributedDataParallel(net)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        start, state = torch.load("two.pt") if os.path.exists("two.pt") else (0, net.state_dict())
        net.load_state_dict(state)
        for step in range(start, 20):
            model(encoder(data[step, rank])).tanh().mean().backward()
            optimizer.step(), optimizer.zero_grad()
            if step == 4 and not rank:
                torch.save([step + 1, net.state_dict()], "two.pt")
        """,
    )

    project.command("resume", "--backend=cpu", "two.py").assert_says(1, "buffer .*shift")


def test_the_example(project):
    run = project.command("resume", "--backend=cpu", str(ROOT / "examples/resume.py"))

    run.assert_says(1, "after step 10", "exp_avg is zero", "the schedule starts again")


def test_a_save_over_the_only_checkpoint_fails_when_it_is_cut_short(project):
    run = resume(project, "in_place", "--interrupt")

    run.assert_says(1, r"killed as it wrote out/last\d.pt, the script cannot start again")
    project.assert_nothing_is_left()


SEEDED_AGAIN = """
import os, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("nccl")
torch.manual_seed(0)

class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, y):
        loss = (y - self.centre).square().mean()
        self.centre = self.centre.lerp(y.detach().mean(0), 0.5)
        return loss

class Timed(torch.nn.Linear):
    def forward(self, times, x):
        return super().forward(x) * times

def cropped(batch):
    return torch.stack(batch) + torch.rand(4)

torch.cuda.set_device(rank := dist.get_rank())
model, loss = torch.nn.parallel.DistributedDataParallel(Timed(4, 4).cuda()), Centred().cuda()
optimizer, data = torch.optim.SGD(model.parameters(), 0.1), list(torch.randn(16, 4))
loader = DataLoader(data, 2, sampler=DistributedSampler(data), collate_fn=cropped, num_workers=1)
start, *states = torch.load(f"{rank}.pt") if os.path.exists(f"{rank}.pt") else [0]
for owner, state in zip([model] if sys.argv[1:] else [model, loss], states):
    owner.load_state_dict(state)
for epoch in range(start, 2):
    loader.sampler.set_epoch(epoch)
    for x in loader:
        loss(model(torch.rand(2, 1, device="cuda"), x.cuda())).backward()
        optimizer.step(), optimizer.zero_grad()
    torch.save([epoch + 1, model.state_dict(), loss.state_dict()], f"{rank}.pt")
"""


@pytest.mark.parametrize("forgets", [False, True])
def test_a_script_that_is_seeded_again_is_judged_by_what_it_saved(project, forgets):
    project.write("train.py", SEEDED_AGAIN)

    # The path of pytest's own folder is too long for the socket of a loader's worker.
    with tempfile.TemporaryDirectory() as short:
        words = ["forgets"] * forgets
        run = project.command("resume", "--backend=sim", "train.py", *words, TMPDIR=short)

    said = "centre in the module Centred is wrong" if forgets else "note: the random state is not"
    run.assert_says(int(forgets), said)
