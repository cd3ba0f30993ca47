"""Turns what the ranks found in one step into one error, the same on all: its cause comes first."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, TypedDict

import torch
from torch import nn

from shardcheck.compat.modules import NormBase
from shardcheck.oracle import shards
from shardcheck.oracle.activations import Activations, Difference
from shardcheck.oracle.compare import Expected, ParityError
from shardcheck.parity.gradients import Gradients
from shardcheck.parity.parallel_model import ParallelModel
from shardcheck.parity.program import Program
from shardcheck.protocol.wording import first_line

NOTHING_SHARDED = (
    "nothing was sharded, and the ranks never communicate. Hint: have shard(model, mesh) "
    "parallelise the model, as with fully_shard(model, mesh=mesh), and return any wrapper."
)


class Findings(TypedDict):
    """What one rank tells the others of a step."""

    hints: list[str]
    served: dict[str, list[str]]
    communicates: bool
    draws: dict[str, list[str]]
    microbatches: int
    gathers: list[str]
    """Where the user's code called `all_gather` on floating-point tensors."""
    loss: float | None
    wrong_activation: Difference | None
    wrong_loss: str | None
    wrong_gradients: dict[str, dict[str, Any]]
    wrong_afterwards: str | None
    """A buffer, or an invariant."""


def with_hints(hints: list[str], problem: str) -> str:
    return "\n".join([*dict.fromkeys(hints), f"What went wrong: {problem}"]) if hints else problem


class Explainer:
    """Every rank must make the same calls."""

    def __init__(
        self,
        program: Program,
        parallel: ParallelModel,
        is_plain: bool,
        when: str,
        ranks: list[Findings],
        activations: Activations,
        loss: Expected,
        accumulation: Callable[[Gradients, int], str | None],
    ) -> None:
        self._accumulation = accumulation
        self._program, self._parallel, self._topology = program, parallel, parallel.subject.topology
        self.when, self._ranks, self._activations, self._loss = when, ranks, activations, loss
        self.communicates = any(rank["communicates"] for rank in ranks)
        self._is_idle = is_plain and not self.communicates and not program.before_step

    def fail(self, rank: int, problem: str, *more_hints: str) -> NoReturn:
        __tracebackhide__ = True
        hints = [*[NOTHING_SHARDED] * self._is_idle, *self._ranks[rank]["hints"], *more_hints]
        raise ParityError(f"{self.when}, rank {rank}: {with_hints(hints, problem)}")

    def _first(self, key: Literal["wrong_loss", "wrong_afterwards"]) -> tuple[int, str] | None:
        return next(((n, text) for n, rank in enumerate(self._ranks) if (text := rank[key])), None)

    def require_forward(self) -> None:
        __tracebackhide__ = True
        if wrong := [rank["wrong_activation"] for rank in self._ranks if rank["wrong_activation"]]:
            _, rank, text = min(wrong)
            self.fail(rank, text)
        if found := self._first("wrong_loss"):
            self._fail_from_forward(*found)
            self.fail(*found)

    def require_the_rest(self) -> None:
        __tracebackhide__ = True
        if found := self._first("wrong_afterwards"):
            self.fail(*found, *self._norm_hints())

    def _fail_from_forward(self, rank: int, consequence: str) -> None:
        __tracebackhide__ = True
        if first := self._activations.first_difference():
            text = f"{first.text}\nand so, on rank {rank}, {first_line(consequence)}"
            self.fail(first.rank, text, *self._norm_hints())

    def fail_on(self, gradients: Gradients) -> NoReturn:
        __tracebackhide__ = True
        rank, text = gradients.explain(self._meanings)
        if self._program.run or self._program.join:  # No loss has vouched for the forward.
            self._fail_from_forward(rank, text)
        lines = [text, self._ranks[rank]["wrong_afterwards"], self._mean_of_losses()]
        if self._program.run and not self._program.join and gradients.are_alike_and_no_multiple():
            lines.append(self._cause_after_forward(gradients))
        self.fail(rank, "\n".join(filter(None, lines)))

    def _cause_after_forward(self, gradients: Gradients) -> str | None:
        count = max(rank["microbatches"] for rank in self._ranks)
        if count > 1 and (mistake := self._accumulation(gradients, count)):
            return mistake
        if gathers := [where for rank in self._ranks for where in rank["gathers"]]:
            return (
                f"no activation was found wrong, and there is an all_gather at {gathers[0]}. "
                "Hint: dist.all_gather passes no gradient back."
            )
        if gradients.are_wrong_from_the_start():
            return (
                "no activation was found wrong, and backward is wrong from its start. Hint: look "
                "at the loss in `run`, and at its labels: shift them before they are split."
            )
        return None

    def fail_after_before_step(self, gradients: Gradients, returned: list[Any]) -> NoReturn:
        __tracebackhide__ = True
        rank, text = gradients.explain(self._meanings)
        lines = [text, *filter(None, [self._differing_norms(returned, gradients.slack)[rank]])]
        if gradients.wrong[next(iter(gradients.wrong))][1]["ratio"]:
            lines.append(
                "Hint: if before_step clips, its norm is wrong. That must count each element once: "
                "over all shards and stages, and not again for each replica."
            )
            lines += self._parallel.ask(lambda each: each.clipping_hints())
        self.fail(rank, "\n".join(lines))

    def require_same_norm(self, returned: list[Any], slack: float) -> None:
        __tracebackhide__ = True
        for rank, text in enumerate(self._differing_norms(returned, slack)):
            if text:
                self.fail(rank, f"{text}, so it reduces the gradients to a wrong scale, and clips")

    def _differing_norms(self, returned: list[Any], slack: float) -> list[str | None]:
        """For each rank."""
        ours, theirs = map(_number, returned)
        text = None
        if ours is not None and theirs is not None and abs(ours - theirs) > slack * abs(theirs):
            text = f"before_step returned {ours:.6g}, and {theirs:.6g} for the unsharded model"
        return self._parallel.subject.world.exchange(text)

    def _meanings(self, ratio: float, slack: float) -> list[str]:
        return self._topology.meanings(
            ratio, max(rank["microbatches"] for rank in self._ranks), slack
        )

    def _mean_of_losses(self) -> str | None:
        if not self._program.join:
            return None
        given = [self._ranks[rank]["loss"] for rank in self._topology.leaders]
        losses = [loss for loss in given if loss is not None]
        advice = (
            "Hint: if the ranks have unequal numbers of tokens, a mean of their means is not the "
            "mean over all; divide each sum by the global count. A loss that pairs samples must "
            "gather them from all ranks, with their gradients."
        )
        if None in given:
            return advice
        mean, wanted = statistics.fmean(losses), float(self._loss.values)
        if abs(mean - wanted) > self._loss.allowed:
            return (
                f"the ranks' mean loss is {mean:.6g}, and one process gets {wanted:.6g}. {advice}"
            )
        return "the ranks' mean loss is right. Hint: dist.all_gather passes no gradient back."

    def _norm_hints(self) -> Iterator[str]:
        norms = [
            m for m in self._parallel.subject.modules() if isinstance(m, NormBase) and m.training
        ]
        norms = [m for m in norms if not type(m).__name__.startswith("Instance")]
        is_synced = [isinstance(norm, nn.SyncBatchNorm) for norm in norms]
        if self._program.join and not all(is_synced):
            yield "batch norm sees this rank's samples alone. Hint: use SyncBatchNorm."
        elif any(is_synced) and not self._program.join:
            yield "SyncBatchNorm sees all ranks' samples. Hint: pass global_batch=True."


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return float(value.full_tensor() if hasattr(value, "full_tensor") else shards.local(value))
    return value if isinstance(value, float) else None
