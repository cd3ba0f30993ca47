import logging

import pytest
import torch
from expecttest import assert_expected_inline
from torch.distributed.fsdp import fully_shard

from shardcheck_suites.support import internals
from shardcheck_suites.support.models import MLP
from shardcheck_suites.support.training import (
    by_child,
    is_sharded,
    step,
)


@pytest.mark.covers("test_fully_shard_logging.py::LoggingTests::test_fsdp_logging")
def test_each_hook_is_logged_with_its_unit(world, caplog, monkeypatch):
    logger = logging.getLogger("torch.distributed.fsdp.fully_shard")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    model = MLP()
    by_child()(model, world.mesh())

    with caplog.at_level(logging.DEBUG, logger.name):
        step(world, model)

    assert_expected_inline(
        "".join(f"{message}\n" for message in caplog.messages),
        """\
FSDP::root_pre_forward
FSDP::pre_forward (up)
FSDP::post_forward (up)
FSDP::pre_forward (down)
FSDP::post_forward (down)
FSDP::pre_backward (down)
FSDP::post_backward (down)
FSDP::pre_backward (up)
FSDP::root_post_backward
FSDP::post_backward (up)
""",
    )


@pytest.mark.covers("test_fully_shard_logging.py::LoggingTests::test_fsdp_logging")
@pytest.mark.world(size=1, init_group=False)
def test_fully_shard_starts_the_process_group_from_the_environment(world):
    if torch.accelerator.current_accelerator() not in (None, torch.device(world.device.type)):
        pytest.skip("the default mesh is on the accelerator that torch was built for")
    assert not torch.distributed.is_initialized()

    model = fully_shard(MLP())

    assert torch.distributed.get_world_size() == world.size and is_sharded(model)


@pytest.mark.world(min_size=2)
def test_the_profiler_names_each_stage_and_unit(world):
    model = MLP()
    by_child()(model, world.mesh())
    model.up.set_modules_to_forward_prefetch([model.down])

    with torch.autograd.profiler.profile() as profile:
        step(world, model)

    names = {event.name for event in profile.function_events}
    stages = ["pre_forward", "all_gather", "all_gather_copy_out", "post_forward", "pre_backward"]
    stages += ["post_backward_accumulate", "post_backward_reshard", "post_backward_reduce"]
    assert {f"FSDP::{stage} (down)" for stage in stages} <= names
    assert {"FSDP::forward_prefetch for down", "FSDP::backward_prefetch for up"} <= names


@pytest.mark.covers("test_fully_shard_logging.py::LoggingTests::test_fsdp_logging")
@pytest.mark.world(size=1, fresh=True)
def test_torchs_logging_knows_fsdp2_by_the_name_fsdp(world, capfd):
    model = fully_shard(MLP(), mesh=world.mesh())
    step(world, model)
    assert "FSDP::" not in capfd.readouterr().err

    internals.set_logs(fsdp=logging.DEBUG)  # As TORCH_LOGS=+fsdp does.
    step(world, model)

    assert "FSDP::root_post_backward" in capfd.readouterr().err
