"""Drawn mixtures of parallelisms: meshes, tensor-parallel plans, schedules, and resuming."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from shardcheck_suites.generated.cases import Drawn
from shardcheck_suites.support import pipelines
from shardcheck_suites.support.layouts import DIMENSIONS, Layout


@dataclass(frozen=True, repr=False)
class Mixed(Drawn):
    layout: Layout = Layout()  # noqa: RUF009
    resumed: Layout | None = None
    hidden: int = 12
    words: int = 24
    has_experts: bool = False
    recomputes: bool = False
    frozen: str = "nothing"
    """A part of the names of the parameters that are."""
    is_async: bool = False

    @classmethod
    def from_json(cls, given: dict[str, Any]) -> "Mixed":
        layouts = {key: given[key] and Layout(**given[key]) for key in ("layout", "resumed")}
        return cls(**given | layouts)

    @property
    def size(self) -> int:
        return self.layout.size

    def needs(self) -> list[str]:
        return sorted({*self.layout.needs(), *(self.resumed or self.layout).needs()})

    def is_valid(self) -> bool:
        """In bfloat16 a router's choice flips too often for a comparison."""
        layouts = (self.layout, self.resumed or self.layout)
        if any(each.bf16 if self.has_experts else each.ep > 1 for each in layouts):
            return False
        return 1 < self.size >= layouts[1].size

    def simpler(self) -> Iterator["Mixed"]:
        yield from super().simpler()
        for key in ("layout", "resumed"):
            for field in fields(Layout) if (layout := getattr(self, key)) else ():
                if getattr(layout, field.name) != field.default:
                    yield replace(self, **{key: replace(layout, **{field.name: field.default})})


def draw(seed: int, size: int) -> Mixed:
    chance = random.Random(f"mixed {seed} {size}")
    has_experts, size = chance.random() < 0.5, max(size, 2)

    def layout(ranks: int) -> Layout:
        degrees = {name: 1 for name in DIMENSIONS if has_experts or name != "ep"}
        while ranks > 1:
            factor = next(number for number in range(2, ranks + 1) if ranks % number == 0)
            degrees[chance.choice([*degrees, "pp", "tp"])] *= factor
            ranks //= factor
        return Layout(
            **degrees,
            schedule=chance.choice(pipelines.SCHEDULES) if degrees["pp"] > 1 else Layout.schedule,
            rounds=chance.choice([1, 1, 2]),
            splits_sequence=degrees["tp"] > 1 and chance.random() < 0.5,
            splits_loss=degrees["tp"] > 1 and chance.random() < 0.5,
            reshards=chance.random() < 0.5,
            bf16=not has_experts and chance.random() < 0.3,
        )

    resumes = chance.random() < 0.35
    return Mixed(
        layout(size),
        layout(chance.randint(1, size)) if resumes else None,
        hidden=chance.choice([12, 12, 1, 3, 5, 7]),
        words=chance.choice([24, 24, 2, 3, 5, 13]),
        has_experts=has_experts,
        recomputes=chance.random() < 0.25,
        frozen=chance.choice(["nothing"] * 6 + ["0", "1", "attention", "feed"]),
        is_async=resumes and chance.random() < 0.3,
    )
