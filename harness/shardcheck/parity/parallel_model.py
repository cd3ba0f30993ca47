"""Before the first step: shard a copy of the model, and learn what sharding made of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardcheck.oracle import shards
from shardcheck.oracle.batches import checksum
from shardcheck.oracle.compare import Expected, ParityError, buffers_of, parameters_of
from shardcheck.oracle.copies import ModelCopies
from shardcheck.oracle.layout import Layout, Numbering, Piece, lost_elements
from shardcheck.oracle.names import Names
from shardcheck.oracle.sharing import exchange_each, exchange_or_raise, raise_if
from shardcheck.oracle.topology import Topology
from shardcheck.parallelisms.fsdp2.pitfalls import not_contiguous
from shardcheck.parallelisms.parallelism import Parallelism, Subject
from shardcheck.parallelisms.pipeline import stages_in
from shardcheck.parallelisms.registry import find_parallelisms
from shardcheck.parity import initial_values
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
        if problem:
            raise ParityError(f"{_WHEN}: {differing}" if differing else problem)
        if copies.on_meta:
            unset = initial_values.never_initialised(self.values | self.buffers())
            exchange_or_raise(world, next(unset, None), _WHEN)

    def ask(self, question: Callable[[Parallelism], Any]) -> list[Any]:
        """What all of its parallelisms answer, in one list."""
        return list(chain.from_iterable(map(question, self.parallelisms)))

    def buffers(self) -> dict[str, torch.Tensor]:
        held = self.subject.names.buffers(self.subject.roots)
        return {name: shards.local(buffer).cpu() for buffer, name in held.items()}

    def _apply_shard(self, model: nn.Module) -> None:
        __tracebackhide__ = True
        world, copies = self._world, self._copies
        self.model = model if copies.on_meta else model.to(world.device)
        names = Names(self.model)
        world.backend.seed(self._seed)
        try:
            with (
                initial_values.fresh_memory_is_nan(copies.on_meta or bool(buffers_of(model))),
                _forwards_noted(model) as self._ran,
            ):
                returned = self._shard(model, self._mesh)
        except NotImplementedError as error:
            if "contiguous" in str(error):
                raise_if(not_contiguous(model), _WHEN)
            raise
        self.seeding = "" if copies.on_meta else _seeds(world)
        """How `model` and `shard` have seeded the generators. Values on meta need a seed each."""
        self.parallel = model if returned is None else returned
        """What `run` is given."""
        self.entry = returned if self._takes_its_place(returned) else model
        """What the user's other functions are given."""
        roots = [stage.submod for stage in stages_in(returned)] or [self.entry]
        self.subject = Subject(world, self._topology, names, roots, returned)
        self.parameters = self.subject.parameters()

    def _takes_its_place(self, returned: Any) -> bool:
        """A wrapper does, and so does a stage that `run` is given."""
        if not isinstance(returned, nn.Module):
            return False
        return self.model in returned.modules() or (
            self._has_run and any(map(torch.numel, returned.parameters()))
        )

    def _shard_and_examine(self) -> str | None:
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

    def _wrong_values(self) -> str | None:
        """The same on every rank. It also sets `values`."""
        owners = self.layout.owners()
        strays = [n for p, n in self.parameters.items() if p not in owners and self._is_stray(p)]
        problems = [
            f"{_WHEN}, rank {rank}: {self._stray(names[0])}"
            for rank, names in enumerate(self._world.exchange(strays))
            if names
        ]
        self._is_reshaped = bool(problems)
        for name, ranks in self.layout.gather(lambda name: self.layout.own(name, torch.detach)):
            parts = [part for rank in ranks for part in rank]
            problems += self._wrong_parts(name, ranks)
            if lost := lost_elements(name, self._shapes[name], parts):
                problems.append(f"{_WHEN}: {lost}")
            elif parts:
                self.values[name] = shards.assemble(parts, self._shapes[name])
        return next(iter(problems), None)

    def _is_stray(self, parameter: nn.Parameter) -> bool:
        """An empty shard, or one that is all padding, holds nothing by right."""
        return self.is_declared or bool(shards.local(parameter).any())

    def _stray(self, name: str) -> str:
        if self._copies.on_meta:
            return (
                f"shard() added or reshaped {name}, and on the meta device only a DTensor can say "
                "which part it is. Hint: build the model on the host."
            )
        return (
            f"shard() added or changed {name}: it holds values that are not the model's own. "
            "Hint: make that change in model()."
        )

    def _wrong_parts(self, name: str, ranks: list[list[shards.LocalShard]]) -> Iterator[str]:
        built = self._built[name]
        problem = None
        for number, part in ((n, part) for n, rank in enumerate(ranks) for part in rank):
            if not (built.is_meta or problem):
                dtype = part["values"].dtype
                expected = Expected(shards.local_shard(built)["values"].to(dtype), 0.0, dtype)
                if found := expected.mismatch(f"the freshly sharded {name}", part):
                    problem = f"{_WHEN}, rank {number}: {found}\n{self._origin(name, part)}"
        is_doubted = self.is_declared and (problem or built.is_meta)
        if is_doubted and (repeating := initial_values.repeating_shards(name, ranks)):
            yield f"{_WHEN}: {repeating}"
        yield from filter(None, [problem])

    def _origin(self, name: str, part: shards.LocalShard) -> str:
        values = part["values"]
        alike = {
            n: t for n, t in self._built.items() if t.shape == self._shapes[name] and not t.is_meta
        }
        for other, built in alike.items() if values.unique().numel() > 1 else ():
            whole = shards.local_shard(built)["values"].to(values.dtype)
            if values.equal(shards.take(whole, part["bounds"])):
                return (
                    f"it has the values of {other} instead. Hint: check each stage's offset into "
                    "the layers; one that is off leaves some layers on no rank."
                )
        return "If shard() is meant to set the values, build the model on the meta device."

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


def _seeds(world: World) -> str:
    module = getattr(torch, world.device.type)
    return f"{torch.initial_seed()} {getattr(module, 'initial_seed', int)()}"


def _epsilon(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.to_real().is_floating_point else 2 / 128


@contextmanager
def _forwards_noted(model: nn.Module) -> Iterator[list[bool]]:
    """A trial forward may change buffers by right, as it does running statistics."""
    ran: list[bool] = []
    with ExitStack() as stack:
        for module in model.modules():
            if next(module.buffers(), None) is not None:
                stack.enter_context(module.register_forward_pre_hook(lambda *_: ran.append(True)))
        yield ran
