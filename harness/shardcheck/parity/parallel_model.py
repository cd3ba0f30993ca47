"""Before the first step: shard a copy of the model, and learn what sharding made of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.names import Names
from shardcheck.oracle.randomness import device_seed
from shardcheck.oracle.shards import Piece
from shardcheck.oracle.tensors import (
    Expected,
    buffers_of,
    checksum,
    fresh_memory_is_nan,
    parameters_of,
)
from shardcheck.oracle.topology import Topology
from shardcheck.parallelisms.parallelism import Parallelism, ShardedModel
from shardcheck.parallelisms.pipeline import stages_in
from shardcheck.parallelisms.registry import find_parallelisms
from shardcheck.parity import initial_values
from shardcheck.parity.copies import ModelCopies
from shardcheck.parity.exchange import errors_explained, exchange_each, exchange_or_raise, raise_if
from shardcheck.parity.layout import Layout, Numbering, lost_elements
from shardcheck.parity.program import Shard
from shardcheck.world import World

_WHEN = "before step 1"


class ParallelModel:
    """The model under test, as the user's `shard` function left it."""

    def __init__(
        self,
        world: World,
        topology: Topology,
        copies: ModelCopies,
        shard: Shard,
        seed: int,
        has_run: bool,
    ) -> None:
        __tracebackhide__ = True
        self._world, self._topology, self._copies = world, topology, copies
        self._shard, self._seed, self._mesh = shard, seed, world.mesh(**topology.sizes)
        self._built = {name: p.detach() for name, p in parameters_of(copies.original).items()}
        self._shapes = {name: tensor.shape for name, tensor in self._built.items()}
        self.values: dict[str, torch.Tensor] = {}
        """The whole parameters, as the ranks last held them."""
        self._has_run, self._is_reshaped = has_run, False

        differing = self._shard_and_examine()
        self.layout = Layout.declared(world, self._shapes, self.parameters)
        self.is_declared = True
        """Whether names, shapes and placements say what each rank holds."""
        problem, was_reshaped = self._wrong_values(), self._is_reshaped
        if problem and not copies.on_meta and (was_reshaped or not differing):
            self.layout = self._learned_layout()
            found = self._wrong_values()
            # Where every shape was kept, what is wrong by the placements is the plainer account.
            problem = problem if found and not was_reshaped else found
        raise_if(problem and (differing or problem), _WHEN)
        if copies.on_meta:
            unset = initial_values.never_initialised(self.values | self.buffers())
            exchange_or_raise(world, next(unset, None), _WHEN)

    def ask(self, question: Callable[[Parallelism], Any]) -> list[Any]:
        """What all of its parallelisms answer, in one list."""
        return list(chain.from_iterable(map(question, self.parallelisms)))

    def facts(self, step: int) -> dict[Fact, Any]:
        names, found = self.subject.names, self._topology.facts(self._world.rank)
        tied = {name: " and ".join(names.aliases(name)) for name in self.layout.pieces}
        return found | {Fact.ALIASES: tied} | dict(self.ask(lambda each: each.facts(step)))

    def buffers(self) -> dict[str, torch.Tensor]:
        held = self.subject.names.buffers(self.subject.roots)
        return {name: shards.local(buffer).cpu() for buffer, name in held.items()}

    def _apply_shard(self, model: nn.Module) -> None:
        __tracebackhide__ = True
        world, copies = self._world, self._copies
        self.model = model if copies.on_meta else model.to(world.device)
        names = Names(self.model)
        world.backend.seed(self._seed)
        with (
            errors_explained(world, _WHEN, lambda error: {}),
            fresh_memory_is_nan(copies.on_meta or bool(buffers_of(model))),
            _forwards_noted(model) as self._ran,
        ):
            returned = self._shard(model, self._mesh)
        self.seeding = (
            "" if copies.on_meta else f"{torch.initial_seed()} {device_seed(world.device)}"
        )
        """How `model` and `shard` have seeded the generators. Values on meta need a seed each."""
        self.parallel = model if returned is None else returned
        """What `run` is given."""
        self.entry = returned if self._takes_its_place(returned) else model
        """What the user's other functions are given."""
        roots = [stage.submod for stage in stages_in(returned)] or [self.entry]
        self.subject = ShardedModel(world, self._topology, names, roots, returned)
        self.parameters = self.subject.parameters()

    def _takes_its_place(self, returned: Any) -> bool:
        """A wrapper does, and so does a stage that `run` is given."""
        if not isinstance(returned, nn.Module):
            return False
        return self.model in returned.modules() or (
            self._has_run and any(map(torch.numel, returned.parameters()))
        )

    def _shard_and_examine(self) -> Difference | None:
        """Returns how the ranks' models differed as they were built. A broadcast may mend that."""
        __tracebackhide__ = True
        self._apply_shard(self._copies.make())
        self.parallelisms = find_parallelisms(self.subject)
        buffers = self.subject.names.buffers(self.subject.roots)
        built = {} if self._ran else buffers_of(self._copies.original)
        now, modules = {name: b for b, name in buffers.items()}, {*self.subject.modules().values()}
        if len(self.parameters) < len(self._built):  # A stage may drop the others' buffers too.
            built = {name: buffer for name, buffer in built.items() if name in now}
        problems = chain(
            initial_values.left_on_meta("parameter", self.parameters),
            initial_values.left_on_meta("buffer", buffers),
            self.ask(lambda each: each.faults_at_start()),
            initial_values.changed_buffers(built, now, modules),
        )
        checksums = {name: checksum(p) for name, p in self._built.items() if not p.is_meta}
        ranks = exchange_or_raise(self._world, next(problems, None), _WHEN, checksums)
        if differing := initial_values.differing_initialisation(ranks):
            raise_if(differing if any(r.keys() != ranks[0].keys() for r in ranks) else None, _WHEN)
            sizes = {name: self._shapes[name].numel() for name in checksums}
            firsts = exchange_each(self._world, sizes, self._built.get)
            self._built |= {name: values[0].clone() for name, values in firsts}
        return differing

    def _wrong_values(self) -> Difference | None:
        """The same on every rank. It also sets `values`."""
        owners = self.layout.owners()
        strays = [n for p, n in self.parameters.items() if p not in owners and self._is_stray(p)]
        problems = [
            self._stray(names[0], rank)
            for rank, names in enumerate(self._world.exchange(strays))
            if names
        ]
        self._is_reshaped = bool(problems)
        for name, ranks in self.layout.gather(lambda name: self.layout.own(name, torch.detach)):
            parts = [part for rank in ranks for part in rank]
            problems += self._wrong_parts(name, ranks)
            if lost := lost_elements(name, self._shapes[name], parts):
                problems.append(lost)
            elif parts:
                self.values[name] = shards.assemble(parts, self._shapes[name])
        return next(iter(problems), None)

    def _is_stray(self, parameter: nn.Parameter) -> bool:
        """An empty shard, or one that is all padding, holds nothing, and that is no fault."""
        return self.is_declared or bool(shards.local(parameter).any())

    def _stray(self, name: str, rank: int) -> Difference:
        if self._copies.on_meta:
            text = (
                f"shard() added or reshaped {name}, and on the meta device only a DTensor can say "
                "which part it is"
            )
            return Difference(Kind.RESHAPED_ON_META, text, rank, is_fault=False)
        text = f"shard() added or changed {name}: it holds values that are not the model's own"
        return Difference(Kind.NEW_PARAMETER, text, rank)

    def _wrong_parts(self, name: str, ranks: list[list[shards.LocalShard]]) -> Iterator[Difference]:
        built, problem = self._built[name], None
        for rank, part in ((n, part) for n, own in enumerate(ranks) for part in own):
            if not (built.is_meta or problem):
                dtype = part["values"].dtype
                expected = Expected(built.to("cpu", dtype), 0.0, dtype)
                if text := expected.mismatch(f"the freshly sharded {name}", part):
                    problem = Difference(Kind.CHANGED_BY_SHARD, text, rank)
                    if other := self._origin(name, part):
                        text = f"{text}\nit has the values of {other} instead"
                        problem = Difference(Kind.ANOTHERS_VALUES, text, rank)
        if self.is_declared and (problem or built.is_meta):
            yield from initial_values.repeating_shards(name, ranks)
        yield from filter(None, [problem])

    def _origin(self, name: str, part: shards.LocalShard) -> str | None:
        values = part["values"]
        for other, built in self._built.items() if values.unique().numel() > 1 else ():
            is_alike = built.shape == self._shapes[name] and not built.is_meta
            if is_alike and values.equal(shards.take(built, part["bounds"]).to(values)):
                return other
        return None

    def _learned_layout(self) -> Layout:
        """Shard copies that hold their elements' numbers, and see where those go."""
        __tracebackhide__ = True
        dtypes = {tensor.dtype for tensor in (*self._built.values(), *self.parameters)}
        epsilon = max(self._world.exchange(max(map(_epsilon, {*dtypes, torch.float32}))))
        numbering, digits = Numbering(self._shapes, epsilon), []
        for place in range(numbering.digits):
            parameters = parameters_of(model := self._copies.make())
            for name, digit in numbering.digit(place):
                parameters[name].detach().copy_(digit)
            self._apply_shard(model)
            digits.append([shards.local_shard(p)["values"] for p in self.parameters])
        self._shard_and_examine()  # Last, as `run` may use what `shard` has left in a closure.
        self.is_declared = False
        pieces: dict[str, list[Piece]] = {}
        for (parameter, own), *held in zip(self.parameters.items(), *digits, strict=True):
            found = numbering.read(parameter, held)
            if found is None and parameter.shape == self._shapes.get(own):
                found = {own: Piece(parameter)}
            for name, piece in (found or {}).items():
                pieces.setdefault(name, []).append(piece)
        return Layout(self._world, self._shapes, pieces)


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.to_real().is_floating_point else 2 / 128


@contextmanager
def _forwards_noted(model: nn.Module) -> Iterator[list[bool]]:
    """A trial forward may change buffers, as it does running statistics."""
    ran: list[bool] = []
    with ExitStack() as stack:
        for module in model.modules():
            if next(module.buffers(), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: ran.append(True)))
        yield ran
