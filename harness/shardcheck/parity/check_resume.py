"""`check_resume`: a run that is saved and resumed equals one that was never interrupted."""

import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from shardcheck.compat.modules import unsaved_buffers
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.snapshot import Snapshot
from shardcheck.oracle.tensors import NotChecked, ParityError
from shardcheck.oracle.topology import Topology
from shardcheck.parity.batches import Join
from shardcheck.parity.check_parity import checking
from shardcheck.parity.default_shard import default_dimensions
from shardcheck.parity.exchange import exchange_or_raise, raise_if
from shardcheck.parity.program import Loss, Optimizer, Program, Shard
from shardcheck.parity.snapshot import take_snapshot
from shardcheck.parity.training import Parity, Training
from shardcheck.protocol.wording import first_line
from shardcheck.world import World

_Result = TypeVar("_Result")
Checkpointing = Callable[[Any, Any, Path], object]


def check_resume(
    world: World,
    model: Callable[[], nn.Module],
    batch: Callable[[int], Any],
    loss: Loss,
    shard: Shard | None = None,
    *,
    save: Checkpointing,
    load: Checkpointing,
    mesh: Mapping[str, int] | None = None,
    data_parallel: str | Sequence[str] | None = None,
    run: Callable[[Any, Any], object] | None = None,
    save_size: int | None = None,
    resume_shard: Shard | None = None,
    resume_mesh: Mapping[str, int] | None = None,
    resume_size: int | None = None,
    resume_data_parallel: str | Sequence[str] | None = None,
    resume_run: Callable[[Any, Any], object] | None = None,
    global_batch: bool | Join = False,
    optimizer: Optimizer | None = None,
    before_step: Callable[[Any], object] | None = None,
    divide_by: float | Callable[[str], float] | None = None,
    steps: int = 2,
    folder: Path | None = None,
    seed: int = 0,
) -> Parity | None:
    """Train, save, build anew from other values, load, and train on. Every step is checked.

    Raises `ParityError` on every rank if anything was lost or changed. Returns the resumed run,
    or None on a rank that had no part in it. The other arguments are those of `check_parity`.

    Args:
        save: `save(model, optimizer, folder)`, on every rank that trains.
        save_size: how many of the ranks train and save; by default all. Give fewer, to grow.
        load: `load(model, optimizer, folder)`, on every rank that resumes.
        resume_size: how many of the ranks resume. By default all do, and the other `resume_`
            arguments are as before the save.
        steps: how many are taken before the save, and again after the load.
        folder: one that all ranks see. By default a temporary one, on rank 0's machine.
    """
    __tracebackhide__ = True
    functions = model, batch, loss, shard, run, optimizer, before_step
    program = Program(*functions, mesh, data_parallel, global_batch, divide_by, seed)
    with checking(world, "check_resume", steps):
        if not (callable(save) and callable(load)):
            raise TypeError("save and load must be functions of (model, optimizer, folder)")
        first_size = _size(world, "save_size", save_size)
        size = _size(world, "resume_size", resume_size)
        Topology(first_size, mesh, data_parallel)
        later = replace(program, shard=resume_shard or shard, run=resume_run or run)
        later.mesh = mesh if resume_mesh is None else resume_mesh
        later.data_parallel = resume_data_parallel
        if resume_data_parallel is None:
            later.data_parallel = _within(later.mesh, data_parallel)
        topology = Topology(size, later.mesh, later.data_parallel)  # Here, all ranks can raise.
        if not later.shard:
            default_dimensions(topology)

        with nullcontext(Path(folder)) if folder else _temporary_folder(world) as place:
            trained = _on_some(world, first_size, partial(_train, program, save, place, steps))
            first, saved = trained or (None, None)
            history = []
            if size > first_size:
                ours = first and not world.rank and (saved, first.history())
                shared, history = _from_rank_0(world, ours)
                saved = saved or shared
            resume = partial(_resume, later, first or history, saved, load, place, steps)
            return _on_some(world, size, resume)


def _size(world: World, name: str, given: int | None) -> int:
    size = world.size if given is None else given
    if type(size) is not int or not 1 <= size <= world.size:
        raise ValueError(f"{name} must be from 1 to the world's {world.size}, not {size!r}")
    return size


def _on_some(world: World, size: int, work: Callable[[World], _Result]) -> _Result | None:
    """The others wait, and raise what those have found."""
    __tracebackhide__ = True
    result = problem = None
    with nullcontext(world) if size == world.size else world.narrowed(size) as some:
        try:
            result = work(some) if some else None
        except ParityError as error:
            if error.__cause__:  # This rank's alone, and the others may be waiting for it.
                raise
            problem = str(error), isinstance(error, NotChecked)
    if problem := world.exchange(problem)[0]:
        raise (NotChecked if problem[1] else ParityError)(problem[0])
    return result


def _from_rank_0(world: World, value: Any) -> Any:
    data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
    return pickle.loads(world.exchange(data)[0].numpy().tobytes())


def _train(
    program: Program, save: Checkpointing, folder: Path, steps: int, world: World
) -> tuple[Training, Snapshot]:
    __tracebackhide__ = True
    training = Training(world, program)
    for step in range(1, steps + 1):
        training.step(step)
    saved = take_snapshot(training.parallel, training.update.optimizers)
    modules = training.reference.exact.named_modules()
    saved.caches = {each for name, module in modules for each in unsaved_buffers(module, name)}
    save(training.parallel.entry, training.update.optimizers.given, folder)
    return training, saved


def _resume(
    program: Program,
    earlier: Training | list[Any],
    saved: Any,
    load: Checkpointing,
    folder: Path,
    steps: int,
    world: World,
) -> Parity:
    """A rank that had no part before the save has only the history of an `earlier` run."""
    __tracebackhide__ = True
    training = Training(world, program, first_step=steps + 1, built_from=1)
    parallel, optimizers = training.parallel, training.update.optimizers
    load(parallel.entry, optimizers.given, folder)
    replaced = [
        name for p, name in parallel.subject.parameters().items() if p not in parallel.parameters
    ]
    texts = (
        f"load() replaced the parameter {n}, so the optimizer holds the old one" for n in replaced
    )
    found = (Difference(Kind.REPLACED_BY_LOAD, text) for text in texts)
    exchange_or_raise(world, next(found, None), "after loading")
    if changes := list(take_snapshot(parallel, optimizers).changes_from(saved)):
        told = [c.text if c.rank is None else f"on rank {c.rank}, {c.text}" for c in changes[:4]]
        lines = [told[0], *(f"also: {first_line(text)}" for text in told[1:])]
        lines += [f"and {len(changes) - 4} more"] if len(changes) > 4 else []
        raise_if(Difference(changes[0].kind, "\n".join(lines)), "after loading")
    if saved.left_out:
        training.not_compared.append(
            "optimizer state that is not shaped like its parameter, but by the next steps"
        )
    if isinstance(earlier, list):
        training.take_history(earlier)
    training.carry_on_from(training if isinstance(earlier, list) else earlier)
    for step in range(steps + 1, 2 * steps + 1):
        training.step(step, "after resuming")
    return training.finish()


def _within(mesh: Mapping[str, int] | None, names: str | Sequence[str] | None) -> Any:
    """Keeps those of the names that the mesh has.

    What is no mesh, or no names, is refused later.
    """
    if not (isinstance(mesh, Mapping | None) and isinstance(names, Sequence)):
        return names
    return [n for n in ([names] if isinstance(names, str) else names) if n in (mesh or ["shard"])]


@contextmanager
def _temporary_folder(world: World) -> Iterator[Path]:
    folder = world.exchange(None if world.rank else tempfile.mkdtemp(prefix="shardcheck-"))[0]
    try:
        yield Path(folder)
    finally:
        if not world.rank:
            shutil.rmtree(folder, ignore_errors=True)
