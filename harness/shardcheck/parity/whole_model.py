"""What the reference takes over from the parallel model, of which a rank may have only part."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from shardcheck.oracle.casts import Cast, Casts
from shardcheck.oracle.kinds import Fact
from shardcheck.oracle.tensors import dtype_name
from shardcheck.parity.parallel_model import ParallelModel


class WholeModel:
    """All ranks' descriptions of their parts, put together."""

    def __init__(self, parallel: ParallelModel) -> None:
        self._parallel, self._world = parallel, parallel.subject.world
        owners = {name: pieces[0].owner for name, pieces in parallel.layout.pieces.items()}
        buffers = parallel.buffers()
        ours = {
            "kinds": {
                n: [dtype_name(t.dtype), t.requires_grad] for n, t in (owners | buffers).items()
            },
            "casts": list(map(asdict, parallel.ask(lambda each: each.casts()))),
            "buffers": list(buffers),
            "parallelisms": len(parallel.parallelisms),
            "has units": bool(parallel.ask(lambda each: each.units())),
            "is whole": parallel.is_declared and owners.keys() == parallel.layout.shapes.keys(),
            "is broadcast to": any(
                each.buffers_come_from() is not None for each in parallel.parallelisms
            ),
        }
        self._ranks = ranks = self._world.exchange(ours)
        self.all_have_units = all(rank["has units"] for rank in ranks)
        self.is_plain = all(rank["is whole"] and not rank["parallelisms"] for rank in ranks)
        """Whether `shard` has done nothing that can be seen."""
        self.kinds = {
            n: k
            for rank in (*self._ranks[::-1], self._ranks[self._world.rank])
            for n, k in rank["kinds"].items()
        }
        """For each parameter and buffer, the name of its dtype and whether it needs a gradient."""
        casts: list[dict[str, Any]] = []
        for rank in self._ranks:
            casts += [cast for cast in rank["casts"] if cast not in casts]
        self.casts = Casts([Cast(**cast) for cast in casts])

    def starting_buffers(self) -> dict[str, torch.Tensor]:
        """This rank's own, unless they will be replaced; its peers' for those that it lacks."""
        own, topology = self._parallel.buffers(), self._parallel.subject.topology
        if all(
            r["buffers"] == self._ranks[0]["buffers"] and not r["is broadcast to"]
            for r in self._ranks
        ):
            return own
        ranks = self._world.exchange(own)
        sources = [each.buffers_come_from() for each in self._parallel.parallelisms]
        preferred = [*(r for r in sources if r is not None), self._world.rank]
        preferred += [*topology.along(self._world.rank, topology.others), *range(len(ranks))]
        return {name: buffer for rank in preferred[::-1] for name, buffer in ranks[rank].items()}

    def add_methods(self, model: nn.Module) -> None:
        for parallelism in self._parallel.parallelisms:
            parallelism.add_methods(model)

    @contextmanager
    def studying(self, model: nn.Module, facts: dict[Fact, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            for parallelism in self._parallel.parallelisms:
                stack.enter_context(parallelism.studying(model, facts))
            yield
