"""The reference for a step's gradients: those of all batches on the host, added up."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from shardcheck.oracle import measures
from shardcheck.oracle.findings import Measure
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.pytrees import map_tensors
from shardcheck.oracle.record import Reference, whole_parts
from shardcheck.oracle.tensors import buffers_of, distance, gradients_of, largest
from shardcheck.oracle.tolerance import is_coarse, rounding
from shardcheck.parity.batches import Batch
from shardcheck.parity.exchange import exchange_each
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.program import Program
from shardcheck.parity.reference import HostCopies, HostStep


def reference_of(
    program: Program, parallel: ParallelModel, host: HostCopies, step: HostStep, dtype: str
) -> tuple[Reference, list[Measure]]:
    """Returns a step's reference, with the measures of its rerun.

    Every rank must call it. A batch with no gradient adds zero.
    """
    record = replace(
        step.exact, shapes=dict(parallel.layout.shapes), buffers=buffers_of(host.exact)
    )
    reference, native = Reference([record]), replace(step.native, buffers=buffers_of(host.native))
    rerun = list(measures.buffers(reference, native))
    totals, apart, together = {}, 0.0, 0.0
    for name, total in _totals(program, parallel, host, is_coarse(dtype)):
        totals[name], reference.scales[name] = total["values"], total["scale"]
        allowed = rounding(dtype) * total["scale"]
        rerun.append(Measure(Kind.GRADIENT, name, total["noise"], allowed, total["scale"]))
        if "native" in total:
            reference.native[name] = total["native"]
            apart, together = apart + total["norm"] ** 2, together + float(totals[name].norm()) ** 2
    top = max(reference.scales.values(), default=0.0)
    for measure in rerun:
        if measure.kind == Kind.GRADIENT and measures.vanishes(measure.scale, top, host.wide):
            measure.allowed = rounding(dtype) * top / 10
    # Where the ranks' gradients cancel, the rounding of their sum grows beside what is left.
    reference.slack = rounding(dtype) / 4 * (apart / together) ** 0.5 if together else 0.0
    record.gradients = whole_parts(totals)
    return reference, rerun


def _totals(
    program: Program, parallel: ParallelModel, host: HostCopies, keeps_native: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    world, leaders = parallel.subject.world, parallel.subject.topology.leaders
    exact, native = gradients_of(host.exact), gradients_of(host.native)
    for model in (host.exact, host.native):  # They are as large as the model.
        model.zero_grad()

    def term(name: str) -> dict[str, Any] | None:
        if (values := exact.pop(name, None)) is None:
            return None
        own = native.pop(name, values)
        found = {"values": values, "scale": largest(values), "noise": distance(values, own)}
        return found | ({"norm": float(values.norm()), "native": own} if keeps_native else {})

    sizes = {name: shape.numel() for name, shape in parallel.layout.shapes.items()}
    terms: Iterator[tuple[str, list[Any]]] = ((name, [term(name)]) for name in sizes)
    if not (has_all := program.join or len(leaders) == 1):
        terms = exchange_each(world, sizes, term if world.rank in leaders else lambda name: None)
    for name, given in terms:
        if parts := list(filter(None, given)):
            divisor = program.divide_by(name) if callable(program.divide_by) else program.divide_by
            divisor = (divisor or len(leaders)) / (len(leaders) if has_all else 1)
            for part in parts if keeps_native else ():
                part["native"] = part["native"].to(part["values"].dtype)
            yield name, {key: sum(part[key] for part in parts) / divisor for key in parts[0]}


def microbatch_gradients(
    parallel: ParallelModel, host: HostCopies, batch: Batch, count: int, measure: Measure
) -> list[list[float]]:
    """Returns some elements of a gradient for each microbatch.

    It runs the reference again, so it is only for a step that has failed. Every rank must call it.
    """

    def sample_of(index: int) -> list[float]:
        part = map_tensors(lambda x: x.tensor_split(count)[index] if x.ndim else x, batch.whole)
        host.run(part, batch.whole_seed)
        gradient = gradients_of(host.exact)[measure.name].real
        return [float(gradient[tuple(at)]) for at, *_ in measure.sample]

    try:
        own = list(map(sample_of, range(count)))
    except Exception:  # The user's loss need not work on a batch that is cut in this way.
        own = []
    ranks = parallel.subject.world.exchange(own)
    batches = [ranks[rank] for rank in parallel.subject.topology.leaders]
    return (
        torch.tensor(batches, dtype=torch.float64, device="cpu").mean(0).tolist()
        if all(batches)
        else []
    )
