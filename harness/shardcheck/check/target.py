"""What is to be checked: a model with a batch and a loss, from as little as a factory."""

import importlib
import runpy
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardcheck.check.default_inputs import CannotCheck, any_loss, call, guess_batch
from shardcheck.integrations import huggingface_models
from shardcheck.launch.limits import available_memory
from shardcheck.oracle.randomness import seed_host
from shardcheck.parallelisms.fsdp2.host import add_fsdp_methods
from shardcheck.protocol.wording import unknown
from shardcheck.verdict.stacks import is_harness


@dataclass
class Target:
    """The arguments of `check_parity` that a factory gave, with the missing ones guessed."""

    model: Callable[[], nn.Module]
    batch: Callable[[int], Any]
    loss: Callable[[Any, Any], torch.Tensor]
    shard: Callable[..., Any] | None = None
    optimizer: Callable[..., Any] | None = None


def is_factory(target: str) -> bool:
    return ":" in target and not Path(target).exists()


def find_factory(target: str) -> Callable[[], Any]:
    where, _, name = target.rpartition(":")
    try:
        if where.endswith(".py"):
            namespace = runpy.run_path(where)
        else:
            namespace = vars(importlib.import_module(where))
    except Exception as error:
        absent = error.name if isinstance(error, ModuleNotFoundError) else None
        missing = absent and f"{where}.".startswith(f"{absent}.")
        if missing or not where or (where.endswith(".py") and not Path(where).exists()):
            raise CannotCheck(
                f"there is no module {where!r}. Give package.module:factory or file.py:factory, "
                "from the folder in which it can be imported."
            ) from None
        raise CannotCheck(f"importing {where} raised:\n{_trace(error)}") from None
    if not callable(namespace.get(name)):
        public = [key for key, value in namespace.items() if callable(value) and key[0] != "_"]
        raise CannotCheck(f"in {where}: {unknown('factory', name, public)}")
    return namespace[name]


def from_factory(factory: Callable[[], Any]) -> Target:
    def parts() -> dict[str, Any]:
        made = factory()
        if isinstance(made, tuple) and len(made) in (2, 3):
            return dict(zip(("model", "batch", "loss"), made, strict=False))
        given = dict(made) if isinstance(made, Mapping) else {"model": made}
        for key in given.keys() - (keys := [field.name for field in fields(Target)]):
            raise CannotCheck(f"the factory returned an {unknown('key', key, keys)}")
        if not callable(given.get("model")):
            raise CannotCheck(
                f"the factory returned {type(made).__name__}. It must return a model, a tuple "
                "(model, batch, loss), or a dict of check_parity's arguments."
            )
        return given

    seed_host(0)
    given = parts()
    build = (lambda: parts()["model"]) if isinstance(given["model"], nn.Module) else given["model"]
    sample = given["model"] if isinstance(given["model"], nn.Module) else build()
    batch, loss = given.get("batch"), given.get("loss")
    if batch is None and huggingface_models.is_pretrained_model(sample):
        batch = huggingface_models.batch_for(sample)
    elif batch is None:
        batch = guess_batch(sample)
    elif not callable(batch):  # Called again under each rank's seed, it draws other data.
        batch = lambda rank: parts()["batch"]  # noqa: E731
    loss = loss or (lambda model, batch: any_loss(call(model, batch)))
    return Target(build, batch, loss, given.get("shard"), given.get("optimizer"))


def examine(factory: Callable[[], Any], ranks: int) -> int:
    """Checks that a model fits, builds and runs, and returns its number of parameters.

    This is done before any rank starts.
    """
    try:
        with torch.device("meta"):
            model = _model_in(factory())
    except Exception:
        pass  # Not everything can be built on the meta device. The real build will tell.
    else:
        _require_room(model, ranks)
    try:
        target = from_factory(factory)
        model = target.model()
    except CannotCheck:
        raise
    except Exception as error:
        raise CannotCheck(f"the factory raised:\n{_trace(error)}") from None
    _require_room(model, ranks)
    if not any(parameter.is_meta for parameter in model.parameters()) and not target.shard:
        try:
            add_fsdp_methods(model)
            target.loss(model, target.batch(0))
        except Exception as error:
            raise CannotCheck(
                f"the unsharded model fails on its batch:\n{_trace(error)}\n"
                "If the batch was guessed, return (model, batch, loss) from the factory."
            ) from None
    return sum(parameter.numel() for parameter in model.parameters())


def examine_shrunk(config: dict[str, Any], ranks: int) -> int:
    """Does what `examine` does, for a Hugging Face config.

    There the user wrote no factory to blame.
    """
    try:
        return examine(huggingface_models.factory(config), ranks)
    except CannotCheck as error:
        cause = str(error.__context__ or error).strip()[:500]
        raise CannotCheck(
            f"shardcheck could not shrink this config to a {config['architectures'][0]} that runs. "
            f"That is a gap in shardcheck, not a fault of the model. What went wrong: {cause}\n"
            "Write a factory that builds it with few and narrow layers, and give module:factory."
        ) from None


def _model_in(made: Any) -> nn.Module:
    if isinstance(made, tuple):
        made = made[0]
    elif isinstance(made, Mapping):
        made = made["model"]
    return made if isinstance(made, nn.Module) else made()


def _require_room(model: nn.Module, ranks: int) -> None:
    # Each rank holds several copies and optimizer state in float64: see benchmarks/parity.py.
    parameters = sum(parameter.numel() for parameter in model.parameters())
    needed, free = parameters * ranks * 130, available_memory()
    if needed > free:
        raise CannotCheck(
            f"the model is too large for this host: checking {parameters:,} parameters on {ranks} "
            f"ranks takes about {needed / 2**30:,.0f} GiB, and {free / 2**30:.0f} GiB are free. "
            "Build it with fewer and narrower layers; sharding faults do not depend on size."
        )


def _trace(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not is_harness(f.filename) and not f.filename.startswith("<")]
    return "".join(
        [*traceback.format_list(theirs[-4:]), *traceback.format_exception_only(error)]
    ).rstrip()
