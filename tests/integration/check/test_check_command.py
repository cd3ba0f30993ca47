"""`shardcheck check`."""

import json

import pytest
from torch import nn

from shardcheck.check.default_inputs import CannotCheck
from shardcheck.check.target import examine, examine_shrunk, find_factory
from shardcheck.check.tensor_parallel import plan_of
from shardcheck.cli import main
from shardcheck.integrations import huggingface_models

MODELS = """
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

def bare():
    return nn.Sequential(nn.Linear(5, 7), nn.Dropout(), nn.Tanh(), nn.Linear(7, 3))

def tied_badly():
    def model():
        layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        layers[1].weight = layers[0].weight
        return layers
    def shard(model, mesh):
        for unit in (*model, model):
            fully_shard(unit, mesh=mesh)
    return {"model": model, "batch": lambda rank: torch.randn(2, 4), "shard": shard}

def raises():
    raise KeyError("no such size")

def huge():
    return nn.Linear(10**6, 10**6)

def wrong_batch():
    return nn.Linear(5, 7), torch.ones(2, 3)

def nothing():
    pass
"""


def test_a_bare_model_goes_through_the_whole_matrix(project):
    project.write("mine/models.py", MODELS)

    run = project.command("check", "mine.models:bare", "--backend", "cpu")

    assert run.status == 0 and "[9/9] resuming on cpu-ws4: passed" in run.output, run.output
    assert run.output.endswith("8 passed, 1 skipped\n") and "the model has no plan" in run.output


def test_a_mistake_is_diagnosed_once(project):
    project.write("models.py", MODELS)

    run = project.command("check", "models.py:tied_badly", "--backend", "cpu", "--world-size", "2")

    assert run.status == 1 and run.output.count("are one tied weight") == 1, run.output
    assert "plain, hsdp, accumulation, resuming:\nbefore step 1" in run.output
    assert "your shard() does not take mp_policy" in run.output


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("modles:bare", "there is no module 'modles'"),
        ("models:baer", "Did you mean 'bare'?"),
        ("models:raises", "KeyError: 'no such size'"),
        ("models:huge", "too large for this host"),
        ("models:wrong_batch", "the unsharded model fails on its batch"),
        ("models:nothing", "the factory returned NoneType"),
    ],
)
def test_a_bad_target_gets_a_clear_message(project, monkeypatch, target, message):
    project.write("models.py", MODELS)
    monkeypatch.syspath_prepend(project.folder)

    with pytest.raises(CannotCheck) as refusal:
        examine(find_factory(target), ranks=4)

    assert message in str(refusal.value) and "Traceback" not in str(refusal.value)


def test_a_python_file_gets_a_pointer_to_the_right_command(capsys):
    assert main(["check", "train.py"]) == 2
    assert "shardcheck check train.py:build" in capsys.readouterr().err


def test_a_plan_is_applied_to_whole_groups_of_modules_or_not_at_all():
    model = nn.ModuleList(nn.ModuleDict({n: nn.Linear(2, 2) for n in ("up", "down")}) for _ in "ab")
    model.add_module("odd", nn.ModuleDict({"up": nn.Linear(2, 2), "down": nn.Linear(2, 2)}))
    model.tp_plan = {"*.up": "colwise", "*.down": "rowwise", "odd.up": "colwise", "odd.down": "new"}

    plan, unknown = plan_of(model)

    assert (list(plan), unknown) == (["0.up", "0.down", "1.up", "1.down"], {"new"})


def test_a_refusal_is_shown_without_a_traceback_and_remote_code_is_never_run(project):
    project.write(
        "theirs/config.json", '{"model_type": "theirs", "auto_map": {"AutoConfig": "code.Config"}}'
    )
    project.write("theirs/code.py", "open('ran', 'w')")

    run = project.command("check", "theirs", HF_HUB_OFFLINE="1")

    assert run.status == 2 and "remote code are not run" in run.output
    assert "Traceback" not in run.output and not (project.folder / "ran").exists()


def test_a_hugging_face_config_is_shrunk_and_passes(project):
    project.write("config.json", '{"model_type": "qwen3"}')
    target = ["config.json", "--architecture", "Qwen3ForSequenceClassification"]
    # The whole matrix takes longer, and only these depend much on the model.
    options = ["--backend", "cpu", "--world-size", "2", "-k", "mixed or checkpointing or tensor"]

    run = project.command("check", *target, *options, HF_HUB_OFFLINE="1")

    assert run.status == 0 and run.output.endswith("3 passed\n"), run.output


def test_other_hugging_face_models_pass_on_one_pool(project):
    project.tests(
        """
        from shardcheck.check import target
        from shardcheck.integrations import huggingface_models
        from shardcheck.check.variants import blocks, check, wrapping
        from shardcheck.check.variants import test_checkpointing, test_mixed_precision

        @pytest.fixture(scope="module", params=["gpt2", "llama", "t5", "bert", "mixtral"])
        def checked(request):
            factory = huggingface_models.factory(huggingface_models.small_config(request.param, None))
            target.examine(factory, 2)
            return target.from_factory(factory)
        """
    )

    run = project.pytest("--world-preload=transformers.modeling_layers", HF_HUB_OFFLINE="1")

    run.assert_all_passed(10)
    assert "LEAK" not in run.output


LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "deepseek_v3"},
        {"model_type": "bamba"},
        {"model_type": "dots1"},
        {
            "model_type": "dinov2",
            "image_size": 518,
            "patch_size": 14,
            "hidden_size": 384,
            "num_attention_heads": 6,
        },
        {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": LONG_ROPE},
    ],
    ids=lambda config: config["model_type"],
)
def test_sizes_that_depend_on_each_other_shrink_together(tmp_path, config):
    (path := tmp_path / "config.json").write_text(json.dumps(config))

    assert examine_shrunk(huggingface_models.small_config(str(path), None), ranks=2) < 10**6


def test_a_config_that_cannot_be_shrunk_is_our_fault():
    config = huggingface_models.small_config("gpt2", None) | {"n_head": 5}

    with pytest.raises(
        CannotCheck, match=r"gap in shardcheck, not a fault of the model.*divisible"
    ):
        examine_shrunk(config, ranks=2)
