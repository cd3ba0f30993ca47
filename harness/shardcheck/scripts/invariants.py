"""A rank's part in the checks that need no reference. It never waits for another rank."""

import gc
import hashlib
import math
import weakref
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardcheck.compat import ddp, patches, tensors
from shardcheck.compat.modules import is_compiled
from shardcheck.compat.patches import Reason
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.modes import reads_mode
from shardcheck.oracle.tensors import checksum, fresh_memory_is_nan
from shardcheck.parallelisms.ddp import facts_of_wrappers
from shardcheck.protocol.scripts import PRESUMED, Holding, Stepped
from shardcheck.scripts import habits
from shardcheck.scripts.hooks import Listener, Step, Update
from shardcheck.scripts.models import Held
from shardcheck.scripts.reporter import Reporter
from shardcheck.world.journal import caller

_MOST_READS, _MOST_ELEMENTS = 32, 4096
"""Of a step's data, this much goes into its digest."""
_LEAST_TOLERANCE = 1e-5
"""A device may add in any order, so replicas that compute the same differ by rounding."""


class Invariants(Listener):
    """Sends a summary of each optimizer step, for the controller to hold against the others'."""

    def __init__(self, reporter: Reporter, ignored: list[str]) -> None:
        self._reporter, self._ignored = reporter, ignored
        self._noise = _placeholders()
        self._emptied = [] if "finite" in ignored else _mark_empty_memory()
        self._left_out: dict[str, list[float]] = {}
        """The values, in the last step, of parameters that seem to be in no optimizer."""
        self._last_values: dict[str, list[float]] = {}
        self._step, self._bad_habits = Step(0), dict[str, Difference]()
        self._clearing: habits.Clearing | None = None
        if "batches" not in ignored:
            habits.watch_epochs(lambda: self._step.number, self._note)
            habits.watch_workers(self._note)

    def _note(self, found: Difference) -> None:
        self._bad_habits.setdefault(found.kind, found)

    def began(self, step: Step) -> None:
        self._step, self._data, self._is_noise = step, list[torch.Tensor](), False
        self._last_read: Callable[[], object] = lambda: None

    def read(self, stream: str, data: torch.Tensor) -> None:
        self._is_noise |= self._noise.get(id(data)) is data
        if len(self._data) < _MOST_READS and data is not self._last_read():
            self._last_read = weakref.ref(data)  # It is often passed down as it is.
            flat = shards.local(data).reshape(-1)
            # An odd stride, so that it does not stay in one column.
            self._data.append(flat[:: len(flat) // _MOST_ELEMENTS | 1].clone())

    def returned(self, module: nn.Module, name: str, output: Any) -> None:
        if (
            self._clearing
            and (not name or module in self._step.calls)
            and not tensors.in_backward()
        ):
            self._clearing.follow(output)

    def before(self, update: Update) -> None:
        self._reporter.raise_device_faults()
        step = self._step
        is_first = not step.stepped and not tensors.in_backward()
        others = [h for h in step.held() if is_first and h.tensor not in update.groups]
        others = [held for held in others if held.tensor.requires_grad or step.number == 1]
        holdings = _summarise(update.held, others, update)
        faults = [*self._infinities(update, holdings), *self._omissions(update, others, holdings)]
        faults += self._bad_habits.values()
        if self._clearing and not update.ordinal:
            faults += self._clearing.faults()
            self._clearing = None
        self._summary = summary = Stepped(update.ordinal, update.number, caller(), holdings)
        summary.fault, summary.facts = next(iter(faults), None), facts_of(step)
        wrappers = (wrapper for model in step.models for wrapper in model.wrappers)
        if any(map(ddp.is_under_join, wrappers)):
            self._reporter.note("replicas and batches, as ranks may be out of step under Join")
            summary.holdings = {}
        elif is_first:
            self._describe_batch(summary)

    def after(self, update: Update) -> None:
        self._summary.communicated = update.communicated
        self._reporter.send(self._summary)
        if (update.ordinal, update.number) == (0, 1) and "optimizer" not in self._ignored:
            trained = (
                h for h in update.held if h.tensor.grad is not None and h.tensor.requires_grad
            )
            self._clearing = next(map(habits.Clearing, trained), None)

    def _describe_batch(self, summary: Stepped) -> None:
        step = self._step
        summary.data_parallel = sorted({r for model in step.models for r in model.data_parallel})
        summary.forward_ops, summary.modes = (
            sorted(step.forward_ops),
            _hidden_modes(step) | step.modes,
        )
        if self._is_noise and len(summary.data_parallel) > 1:
            self._reporter.note("whether ranks read the same batch, as it is placeholder noise")
        elif self._data and not self._is_noise:
            summary.batch_elements = sum(map(len, self._data))
            digests = " ".join(sorted(map(checksum, self._data)))
            summary.batch = hashlib.sha256(digests.encode()).hexdigest()[:16]

    def _infinities(self, update: Update, holdings: dict[str, Holding]) -> Iterator[Difference]:
        # A scaler lets a fused optimizer skip the step by itself.
        if "finite" in self._ignored or getattr(update.optimizer, "found_inf", None):
            return
        if self._emptied and self._step.number == 1:
            yield from _never_initialised(self._step, holdings)
        own = [(held, holdings[held.name]) for held in update.held if held.name in holdings]
        suspects = [(h.name, h.tensor) for h, found in own if not _is_finite(found.value)]
        suspects += [
            (f"the gradient of {held.name}", held.tensor.grad)  # type: ignore[misc]
            for held, found in reversed(own)
            if not _is_finite(found.gradient or [])
        ]
        for name, tensor in suspects:
            if wrong := int((~(values := _values(tensor)).isfinite()).sum()):
                text = f"{name} is not finite in {wrong} of this rank's {values.numel()} elements"
                yield Difference("not finite", text)
                return

    def _omissions(
        self, update: Update, others: list[Held], holdings: dict[str, Holding]
    ) -> Iterator[Difference]:
        if "optimizer" in self._ignored or self._step.stepped:
            return
        named = {held.tensor for held in update.held}
        idle = [p for p in update.groups if p not in named and p.grad is None]
        models = (m for m in self._step.models if any(h.tensor in named for h in m.held))
        trained = {held for model in models for held in model.held}
        orphans = [h for h in others if h.tensor.grad is not None and (h in trained or not named)]
        if orphans and update.number <= 2:
            optimised = _optimised()
            orphans = [held for held in orphans if held.tensor not in optimised]
        else:
            orphans = []
        if orphans and idle and not named:
            yield _stale(orphans, len(idle))
        # The script may update them by other means, so see whether they stay as they are.
        values = {name: holding.value for name, holding in holdings.items()}
        has_moved = any(self._last_values.get(name, v) != v for name, v in values.items())
        if has_moved and (
            stuck := [h for h in orphans if self._left_out.get(h.name) == values[h.name]]
        ):
            yield _stale(stuck, len(idle))
        self._left_out, self._last_values = {h.name: values[h.name] for h in orphans}, values


def facts_of(step: Step) -> dict[str, Any]:
    """Where no hook saw the forward, none can tell what DDP did."""
    wrappers = [wrapper for model in step.models for wrapper in model.wrappers if step.calls]
    facts = {name: value for name, value in facts_of_wrappers(wrappers, step.is_synced) if value}
    if not (facts or step.dtypes) and any(each.process_group.size() > 1 for each in wrappers):
        return {"ddp reduced nothing": True}
    return facts


def _hidden_modes(step: Step) -> dict[str, bool]:
    """Of compiled modules, whose calls no hook sees."""
    names = {module: name for model in step.models for module, name in model.names.items()}
    hidden = (
        (m for outer in filter(is_compiled, names) for m in outer.modules())
        if step.calls
        else names
    )
    return {names[m]: m.training for m in hidden if m in names and reads_mode(m)}


def _stale(orphans: list[Held], idle: int) -> Difference:
    text = f"no optimizer holds {orphans[0].name}{_and_more(orphans)}, though it gets a gradient"
    if not idle:
        return Difference("no optimizer", text)
    text = f"{text}, and the optimizer holds {idle} that are not the model's"
    return Difference("stale optimizer", text)


def _optimised() -> set[torch.Tensor]:
    """An optimizer that has not stepped yet is known to no hook."""
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {parameter for group in groups for parameter in group["params"]}


def _placeholders() -> weakref.WeakValueDictionary[int, torch.Tensor]:
    """Examples and benchmarks feed a model what they have just drawn on the device."""
    drawn: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def draw(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        made = original(*args, **options)
        if options.get("device") is not None and options.get("generator") is None:
            drawn[id(made)] = made
        return made

    for name in ("rand", "randn", "randint"):
        patches.wrap(Reason.DATA, torch, name, draw)
    return drawn


def _mark_empty_memory() -> list[bool]:
    """Otherwise a verdict would depend on what it held. The list is empty until it is used."""
    used: list[bool] = []

    def to_empty(original: Callable[..., Any], module: nn.Module, **options: Any) -> Any:
        used[:] = [True]
        with fresh_memory_is_nan(True):
            return original(module, **options)

    patches.wrap(Reason.EMPTY, nn.Module, "to_empty", to_empty)
    return used


def _never_initialised(step: Step, holdings: dict[str, Holding]) -> Iterator[Difference]:
    unset = [name for name, holding in holdings.items() if math.isnan(holding.value[0])]
    if any(not _is_finite(holding.gradient or []) for holding in holdings.values()):
        for module, name in (entry for model in step.models for entry in model.names.items()):
            buffers = module.named_buffers(name, recurse=False)
            unset += [name for name, buffer in buffers if _values(buffer).isnan().all()]
    if unset:
        text = f"{unset[0]}{_and_more(unset)} got no values after to_empty()"
        yield Difference("never initialised", text)


def _and_more(things: Sized) -> str:
    return f" and {len(things) - 1} more" * (len(things) > 1)


def _is_finite(numbers: list[float]) -> bool:
    return all(map(math.isfinite, numbers))


def _values(tensor: torch.Tensor) -> torch.Tensor:
    local = shards.local(tensor) if isinstance(tensor, DTensor) else tensor
    local = local.coalesce().values() if local.is_sparse else local
    return torch.view_as_real(local) if local.is_complex() else local


def _summarise(stepped: list[Held], others: list[Held], update: Update) -> dict[str, Holding]:
    """All sums and norms of one device reach the host in one copy."""
    holdings: dict[str, Holding] = {}
    pending: dict[torch.device, list[tuple[list[float], torch.Tensor]]] = {}
    seen: dict[torch.Tensor, Holding] = {}

    def later(tensor: torch.Tensor) -> list[float]:
        values, numbers = _values(tensor), list[float]()
        values = values if values.dtype == torch.float32 else values.float()
        for number in (values.sum(), torch.linalg.vector_norm(values)):
            pending.setdefault(values.device, []).append((numbers, number))
        return numbers

    for held in (*stepped, *others):
        tensor = held.tensor
        if tensor not in seen:
            is_float = tensor.is_floating_point()
            tolerance = max(_LEAST_TOLERANCE, torch.finfo(tensor.dtype).eps if is_float else 0)
            group = f"{PRESUMED} {list(tensor.shape)}" if held.group == PRESUMED else held.group
            seen[tensor] = holding = Holding(group, tensor.numel(), tolerance, later(tensor))
            if (settings := update.groups.get(tensor)) is not None:
                holding.rate = float(settings.get("lr") or 0)
                holding.gradient = [0.0, 0.0] if tensor.grad is None else later(tensor.grad)
                if getattr(tensor.grad, "placements", None) != getattr(tensor, "placements", None):
                    holding.is_partial = tensor.grad is not None
        holdings[held.name] = seen[tensor]
    for entries in pending.values():
        fetched = torch.stack([number for _, number in entries]).tolist()
        for (numbers, _), number in zip(entries, fetched, strict=True):
            numbers.append(number)
    return holdings
