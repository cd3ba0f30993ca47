"""`compare` on one job under each library that shardcheck knows, as it is installed."""

from importlib import metadata

import pytest
from packaging.requirements import Requirement

from paths import TESTS
from shardcheck.integrations import INTEGRATIONS

SCRIPT = str(TESTS / "scripts" / "libraries.py")


@pytest.mark.parametrize("integration", INTEGRATIONS, ids=lambda each: type(each).__name__)
def test_the_releases_that_it_declares_are_those_that_ci_installs(integration):
    wanted = Requirement(integration.requirement)
    extra = [
        Requirement(each) for each in metadata.requires("shardcheck") if "integrations" in each
    ]

    assert (wanted.name, wanted.specifier) in [(each.name, each.specifier) for each in extra]
    assert metadata.version(wanted.name) in wanted.specifier


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("accelerate", 0, "agree with the reference"),
        ("lightning", 0, "the reference's trainer had 1 device"),
        ("deepspeed batch-norm", 0, "(?s)clipping norm.*fused Adam ran as plain operators"),
        ("deepspeed stage-3 scaled", 1, "the gradient of module.0.weight is wrong"),
        ("megatron", 0, "agree with the reference"),
    ],
)
def test_a_job_under_the_library(project, words, status, message):
    run = project.command("compare", "--backend=cpu", SCRIPT, *words.split())

    skips = r"reached step 100 and the exit.* ran 1?\d steps in full"
    run.assert_says(status, message, *[skips] * (not status))


def test_the_side_stream_on_which_lightning_builds_ddp_is_not_the_scripts_race(project):
    run = project.command("compare", "--backend=sim", "--steps=2", SCRIPT, "fabric")

    run.assert_says(0, "the host waited for the stream on which Lightning builds DDP")
