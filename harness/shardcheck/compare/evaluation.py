"""Warns where an evaluation counts the samples with which a `DistributedSampler` pads its ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Kind
from shardcheck.oracle.rules import report
from shardcheck.protocol.wording import count
from shardcheck.scripts.hooks import Listener, Step
from shardcheck.scripts.loaders import END, Batch
from shardcheck.scripts.session import Session
from shardcheck.world.journal import caller

_MOST_ELEMENTS = 64
"""A larger tensor is not taken for an evaluation's totals."""


class PaddedEvaluations(Listener):
    """A sum over ranks cannot take the padding out again, as a gathered list can.

    A script that leaves it out beforehand is known by a total that is the dataset's length.
    """

    def __init__(self, session: Session) -> None:
        self._reporter = session.reporter
        self._reset()
        session.loaders.subscribers.append(self._take)
        patches.wrap(Reason.RECORD, dist, "all_reduce", self._reduce)

    def _reset(self) -> None:
        self._sampler: Any = None
        self._where, self._totals, self._is_over = "", list[float](), False

    def _take(self, batch: Batch) -> None:
        sampler = batch.source.sampler
        if self._is_over:
            self.closed()
        if isinstance(sampler, DistributedSampler) and batch.source.batches == 1:
            size = len(sampler.dataset)  # type: ignore[arg-type]
            self._sampler = sampler if len(sampler) * sampler.num_replicas > size else None
        self._is_over = batch.value is END and sampler is self._sampler

    def _reduce(self, original: Callable[..., Any], tensor: Any, *args: Any, **options: Any) -> Any:
        work = original(tensor, *args, **options)
        is_total = not (torch.compiler.is_compiling() or work) and type(tensor) is torch.Tensor
        if self._sampler and is_total and tensor.numel() <= _MOST_ELEMENTS:
            self._where = self._where or caller()
            self._totals += tensor.detach().real.flatten().tolist()
        return work

    def began(self, step: Step) -> None:
        """A loader over which the model trains is no evaluation's."""
        self.closed()

    def skipped(self, number: int) -> None:
        self.closed()

    def closed(self) -> None:
        if self._is_over and self._totals:
            size = len(self._sampler.dataset)
            padded = len(self._sampler) * self._sampler.num_replicas
            if size not in self._totals:
                text = (
                    f"the evaluation that is summed at {self._where} counts "
                    f"{count(padded - size, 'sample')} twice, as its DistributedSampler pads "
                    f"{size:,} samples to {padded:,}"
                )
                self._reporter.warn(report(Difference(Kind.PADDING_COUNTED, text)))
        self._reset()
