"""`check_resume`: a run that is saved and resumed equals one that was never interrupted."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from shardcheck.oracle.batches import Join
from shardcheck.oracle.compare import ParityError
from shardcheck.oracle.passes import Loss
from shardcheck.oracle.sharing import exchange_or_raise, raise_if
from shardcheck.oracle.topology import Topology
from shardcheck.parallelisms.fsdp2.wrapping import default_dimensions
from shardcheck.parity.check import Parity, checking
from shardcheck.parity.program import Optimizer, Program, Shard
from shardcheck.parity.snapshot import Snapshot
from shardcheck.parity.training import Training
from shardcheck.protocol.wording import first_line
from shardcheck.world import World

Checkpointing = Callable[[Any, Any, Path], object]
_REPLACED = (
    "load() replaced the parameter {}, so the optimizer still holds the old one. "
    "Hint: load in place, without assign=True."
)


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
        save: `save(model, optimizer, folder)`, on every rank.
        load: `load(model, optimizer, folder)`, on every rank that resumes.
        resume_size: how many of the ranks resume. It and the other `resume_` arguments are by
            default as before the save.
        steps: how many are taken before the save, and again after the load.
        folder: one that all ranks see. By default a temporary one, on rank 0's machine.
    """
    __tracebackhide__ = True
    program = Program(
        model,
        batch,
        loss,
        shard,
        mesh,
        data_parallel,
        run,
        global_batch,
        optimizer,
        before_step,
        divide_by,
        seed,
    )
    with checking(world, "check_resume", steps):
        if not (callable(save) and callable(load)):
            raise TypeError("save and load must be functions of (model, optimizer, folder)")
        size = world.size if resume_size is None else resume_size
        if type(size) is not int or not 1 <= size <= world.size:
            raise ValueError(
                f"resume_size must be from 1 to the world's {world.size}, not {size!r}"
            )
        program.must_be_parallel = False
        later = replace(program, shard=resume_shard or shard, run=resume_run or run)
        later.mesh = mesh if resume_mesh is None else resume_mesh
        later.data_parallel = resume_data_parallel
        if resume_data_parallel is None:
            later.data_parallel = _within(later.mesh, data_parallel)
        topology = Topology(size, later.mesh, later.data_parallel)  # Here, all ranks can raise.
        if not later.shard:
            default_dimensions(topology)

        first = Training(world, program)
        for step in range(1, steps + 1):
            first.step(step)
        saved = Snapshot(first.parallel, first.update.optimizers)
        with nullcontext(Path(folder)) if folder else _temporary_folder(world) as place:
            save(first.parallel.entry, first.update.optimizers.given, place)
            world.exchange(None)
            resumed: Parity | None = None
            problem = None
            with nullcontext(world) if size == world.size else world.narrowed(size) as some:
                try:
                    if some:
                        resumed = _resume(some, later, first, saved, load, place, steps)
                except ParityError as error:
                    if error.__cause__:  # This rank's alone, and the others may be waiting for it.
                        raise
                    problem = str(error)
            problem = world.exchange(problem)[0]
    if problem:
        raise ParityError(problem)
    return resumed


def _resume(
    world: World,
    program: Program,
    earlier: Training,
    saved: Snapshot,
    load: Checkpointing,
    folder: Path,
    steps: int,
) -> Parity:
    __tracebackhide__ = True
    training = Training(world, program, first_step=steps + 1, built_from=1)
    parallel, optimizers = training.parallel, training.update.optimizers
    load(parallel.entry, optimizers.given, folder)
    replaced = [
        name for p, name in parallel.subject.parameters().items() if p not in parallel.parameters
    ]
    exchange_or_raise(world, _REPLACED.format(replaced[0]) if replaced else None, "after loading")
    if changes := list(Snapshot(parallel, optimizers).changes_from(saved)):
        lines = [changes[0], *(f"also: {first_line(change)}" for change in changes[1:4])]
        lines += [f"and {len(changes) - 4} more"] * (len(changes) > 4)
        raise_if("\n".join(lines), "after loading")
    if saved.left_out:
        training.leave_out(
            "optimizer state that is not shaped like its parameter, but by the next steps"
        )
    training.carry_on_from(earlier)
    for step in range(steps + 1, 2 * steps + 1):
        training.step(step, "after resuming")
    return Parity.of(training)


def _within(mesh: Mapping[str, int] | None, names: str | Sequence[str] | None) -> Any:
    """Those of the names that the mesh has. What is no mesh, or no names, is refused later."""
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
