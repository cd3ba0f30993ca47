"""A case is plain data, so that it can be drawn from a seed, made smaller, and printed."""

import dataclasses
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, repr=False)
class Drawn:
    def changes(self) -> dict[str, Any]:
        """The fields that differ from the simplest."""
        fields = dataclasses.fields(self)
        return {f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.changes().items())
        return f"{type(self).__name__}({arguments})"

    def simpler(self) -> Iterator[Any]:
        for name in self.changes():
            if name != "layers":
                yield replace(self, **{name: getattr(type(self), name)})


@dataclass(frozen=True, repr=False)
class Layer(Drawn):
    hidden: int = 4
    """Rows of its first weight: odd, fewer than the ranks, or none."""
    wrap: str = "root"
    """Who owns it: the `root`, a `unit`, a `list` with its neighbours, or `nested` units."""
    calls: int = 1
    frozen: str = "none"
    spare: bool = False
    """It has a parameter that nothing uses."""
    tied: bool = False
    container: str = "none"
    """What its argument and output travel in."""
    recomputed: bool = False


@dataclass(frozen=True, repr=False)
class Case(Drawn):
    size: int = 2
    layers: tuple[Layer, ...] = ()
    width: int = 4
    shards: int = 0
    """The size of the mesh's shard dimension; 0 for a mesh of one dimension."""
    reshard: bool | int | None = None
    columns: bool = False
    policy: str = "none"
    offload: str = "none"
    factor: int = 0
    forces_sum: bool = False
    prefetches: bool = False
    first: str = "none"
    """What happens before any training: a forward under `inference`, `no_grad` or `frozen`."""
    accumulates: str = "none"
    evaluates: str = "none"
    """A forward between backward and the step, followed by `reshard` or by `nothing`."""
    thaws: bool = False
    clips: bool = False
    reloads: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Case":
        return cls(**fields | {"layers": tuple(Layer(**layer) for layer in fields["layers"])})

    def needs(self) -> list[str]:
        needs = [] if self.policy == "none" else [self.policy[:4]]
        needs += ["pinned_memory"] if self.offload == "pinned" else []
        return needs + (
            ["reduce_avg", "reduce_premul_sum"] if self.factor and not self.forces_sum else []
        )

    def is_valid(self) -> bool:
        shards = self.shards or self.size
        return self.size % shards == 0 and (
            type(self.reshard) is not int or shards % self.reshard == 0
        )

    def simpler(self) -> Iterator["Case"]:
        for index in range(len(self.layers)):
            yield replace(self, layers=self.layers[:index] + self.layers[index + 1 :])
        yield from super().simpler()
        for index, layer in enumerate(self.layers):
            for other in layer.simpler():
                yield replace(self, layers=(*self.layers[:index], other, *self.layers[index + 1 :]))


def draw(seed: int, size: int) -> Case:
    chance = random.Random(f"{seed} {size}")

    def sometimes(odds: float, default: Any, *others: Any) -> Any:
        return chance.choice(others) if others and chance.random() < odds else default

    def layer() -> Layer:
        return Layer(
            hidden=sometimes(0.05, chance.choice([1, 2, 3, 4, 5, 7, 12]), 0),
            wrap=chance.choice(["root", "unit", "unit", "list", "list", "nested"]),
            calls=sometimes(0.25, 1, 0, 2, 2),
            frozen=sometimes(0.25, "none", "weight", "all"),
            spare=sometimes(0.15, False, True),
            tied=sometimes(0.15, False, True),
            container=sometimes(0.25, "none", "list", "dict", "nest"),
            recomputed=sometimes(0.15, False, True),
        )

    divisors = [number for number in range(1, size + 1) if size % number == 0]
    shards = sometimes(0.4, 0, *divisors)
    factor = sometimes(0.2, 0, 2, 3, size, 2 * size)
    smaller = [number for number in divisors if 1 < number < (shards or size)]
    return Case(
        size=size,
        layers=tuple(layer() for _ in range(chance.randint(1, 4))),
        width=chance.choice([1, 2, 3, 4, 5, 8]),
        shards=shards,
        reshard=chance.choice(
            [None, True, False, *(n for n in smaller if (shards or size) % n == 0)]
        ),
        columns=sometimes(0.15, False, True),
        policy=sometimes(0.3, "none", "bf16", "bf16_wide", "fp16"),
        offload=sometimes(0.15, "none", "pageable", "pinned"),
        factor=factor,
        forces_sum=sometimes(0.6 if factor else 0.2, False, True),
        prefetches=sometimes(0.2, False, True),
        first=sometimes(0.2, "none", "inference", "no_grad", "no_grad", "frozen"),
        accumulates=sometimes(0.3, "none", "synced", "held_sync", "held_all_reduce"),
        evaluates=sometimes(0.2, "none", "reshard", "reshard", "nothing"),
        thaws=sometimes(0.2, False, True),
        clips=sometimes(0.1, False, True),
        reloads=sometimes(0.2, False, True),
    )
