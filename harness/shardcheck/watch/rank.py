"""A rank's part in the checks that need no reference. It never waits for another rank."""

import gc
import hashlib
import math
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from shardcheck.compat import ddp, patches, tensors
from shardcheck.compat.modules import is_compiled
from shardcheck.compat.patches import Reason
from shardcheck.oracle import shards
from shardcheck.oracle.findings import Difference
from shardcheck.oracle.kinds import Fact, Kind
from shardcheck.oracle.modes import reads_mode
from shardcheck.oracle.rules import report
from shardcheck.oracle.tensors import checksum, fresh_memory_is_nan
from shardcheck.parallelisms.ddp import facts_of_wrappers
from shardcheck.protocol.scripts import Evaluated, ParameterSummary, Stepped
from shardcheck.scripts.hooks import Listener, OptimizerStep, Step
from shardcheck.scripts.loaders import END, Batch
from shardcheck.scripts.models import LocalParameter
from shardcheck.scripts.session import Session
from shardcheck.scripts.whole_job.events import call_site
from shardcheck.watch import training_loop
from shardcheck.watch.async_reads import AsyncReads
from shardcheck.watch.draws import Draws
from shardcheck.watch.pace import Pace
from shardcheck.watch.summaries import LEAST_TOLERANCE
from shardcheck.watch.untrained import UntrainedParameters
from shardcheck.world.journal import caller

_MOST_READS, _MOST_ELEMENTS = 32, 4096
"""So many reads, and so many elements of each, go into the digest of a step's data."""
_STEPS_WITH_DRAWS = 4
_Fetch = Callable[[torch.Tensor], torch.Tensor]


class StepChecks(Listener):
    """Sends a summary of each optimizer step, for the controller to compare with the others'.

    It is sent once the device has delivered its numbers, which may be a step later.
    """

    def __init__(self, session: Session) -> None:
        reporter, ignored = session.reporter, session.request.ignored
        # A run of a few steps has the time to check each whole.
        self._paces = defaultdict[int, Pace](Pace) if session.request.steps is None else None
        self._reporter, self._devices, self._ignored = reporter, session.devices, ignored
        self._check_device, self._reads = session.check_device, AsyncReads()
        self._draws, self._untrained = Draws(session.loaders), UntrainedParameters()
        self._smallest: LocalParameter | None = None
        self._emptied = [] if "finite" in ignored else _mark_empty_memory()
        self._last_values: dict[str, list[float]] = {}
        self._step, self._loop_faults = Step(0), dict[Kind, Difference]()
        self._fetched: dict[int, int] | None = {}
        """How many batches each dataset has given since the last step, if that ran.

        The dataset that was read last comes last.
        """
        self._evaluated = 0, 0
        self._evaluations, self._trained = Counter[int](), Step(0)
        session.loaders.subscribers.append(self._count)
        self._plateau_metric: float | None = None
        patches.convert(Reason.RECORD, ReduceLROnPlateau, "step", metrics=self._note_metric)
        self._zero_grad: training_loop.ZeroGradCheck | None = None
        if "batches" not in ignored:
            training_loop.watch_order(session.loaders, lambda: self._step.number, self._note)
            training_loop.watch_epochs(lambda: self._step.number, reporter.send)
            training_loop.watch_workers(session.loaders, self._note)
            training_loop.watch_samples(session.loaders, lambda: self._step.number, reporter.send)

    def skipped(self, number: int) -> None:
        self._step, self._fetched = Step(number), None

    def _note(self, found: Difference) -> None:
        self._loop_faults.setdefault(found.kind, found)

    def began(self, step: Step) -> None:
        self._step, self._data, self._is_noise = step, list[torch.Tensor](), False
        self._samples = 0
        self._last_read: Callable[[], object] = lambda: None
        if not self._devices.is_capturing():
            self._reads.look()

    def read(self, stream: str, data: torch.Tensor) -> None:
        self._is_noise |= self._draws.is_placeholder(data)
        self._samples = self._samples or len(data)
        is_new = len(self._data) < _MOST_READS and data is not self._last_read()
        if is_new and not self._devices.is_capturing():
            self._last_read = weakref.ref(data)  # It is often passed down as it is.
            flat = shards.local(data).reshape(-1)
            # An odd stride, so that it does not stay in one column.
            self._data.append(flat[:: len(flat) // _MOST_ELEMENTS | 1].clone())

    def entered(self, module: nn.Module, name: str, args: Any) -> None:
        self._untrained.note(module, name)

    def ran_aside(self, module: nn.Module) -> None:
        self._untrained.note_whole(module)
        is_trained = any(module in model.names for model in self._trained.models)
        if is_trained and not module.training and "replicas" not in self._ignored:
            self._check_evaluated(module)

    def _check_evaluated(self, module: nn.Module) -> None:
        """Replicas must be equal in an evaluation too, as after the best weights are loaded."""
        self._fetched = None
        if (key := (self._step.number, site := call_site())) == self._evaluated:
            return
        self._evaluated, self._evaluations[site] = key, self._evaluations[site] + 1
        if self._evaluations[site].bit_count() > 1 or self._devices.is_capturing():
            return  # Only the first, second, fourth and so on, as a script may evaluate often.
        with torch.no_grad():
            parameters, fill = _summarise(list(self._trained.params()), {}, self._reads.fetch)
        summary = Evaluated(site, self._step.number, caller(), parameters)
        self._reads.then(fill)
        self._reads.then(lambda: self._reporter.send(summary))

    def _note_metric(self, metric: Any) -> Any:
        """The scheduler is about to wait for the device too."""
        self._plateau_metric = float(metric)
        return metric

    def _count(self, batch: Batch) -> None:
        if self._fetched is not None and batch.value is not END:
            dataset = id(batch.source.dataset)
            self._fetched[dataset] = self._fetched.pop(dataset, 0) + 1

    def returned(self, module: nn.Module, name: str, output: Any) -> None:
        if (
            self._zero_grad
            and (not name or module in self._step.calls)
            and not (tensors.in_backward() or self._devices.is_capturing())
        ):
            self._zero_grad.follow(output)

    def before(self, update: OptimizerStep) -> None:
        self._check_device()
        self._reporter.halt_if_asked()
        self._conclude: Callable[[], None] | None = None
        if self._devices.is_capturing():
            return self._reporter.note("steps that are captured in a CUDA graph")
        step, fetch = self._step, self._reads.fetch
        is_first = not step.stepped and not tensors.in_backward()
        pace = Pace() if self._paces is None else self._paces[update.ordinal]
        own, others = update.params, list[LocalParameter]()
        if is_whole := pace.is_due(update.number) or not own:
            others = [h for h in step.params() if is_first and h.tensor not in update.groups]
            others = [param for param in others if param.tensor.requires_grad or step.number == 1]
            mirrors = [each for model in step.models for each in model.mirrors if is_first]
            began = time.perf_counter()
            parameters, fill = _summarise([*own, *others, *mirrors], update.groups, fetch)
            pace.note_check(began, sum(entry.elements for entry in parameters.values()))
        else:  # Most faults show in every parameter, so one of them, in turn, still finds those.
            own = [own[update.number % len(own)]]
            parameters, fill = _summarise(own, update.groups, fetch)
        summary = Stepped(update.ordinal, update.number, caller(), parameters, facts=facts_of(step))
        summary.is_whole, self._trained = is_whole, step
        if is_first:
            if self._fetched is not None:
                # The last batch is for training. One rank may have read others, to evaluate.
                batches = next(reversed(self._fetched.values()), 0)
                summary.microbatches = batches, max(step.calls.values(), default=0)
            self._fetched = {}
        data = list(map(fetch, self._data)) if is_first and not self._is_noise else []
        skips = getattr(update.optimizer, "found_inf", None)  # A scaler lets a fused one decide.
        skips = fetch(skips) if isinstance(skips, torch.Tensor) else skips
        buffers = _buffers(step, fetch) if self._emptied and step.number == 1 else {}
        orphans, idle = self._orphans(update, others)
        faults: list[Iterable[Difference]] = [self._loop_faults.values()]
        if self._zero_grad and not update.ordinal:
            faults.append(self._zero_grad.faults(fetch))
            self._zero_grad = None
        is_joined = any(ddp.is_under_join(each) for model in step.models for each in model.wrappers)
        fill_description = self._describe_step(summary, update) if is_first else lambda: None
        stepped = [param.name for param in own]

        def conclude() -> None:
            fill()
            fill_description()
            for entry in parameters.values() if skips else ():
                entry.gradient = None
            found = (
                []
                if "finite" in self._ignored
                else self._infinities(stepped, parameters, buffers, step.number == 1)
            )
            omissions = self._omissions(orphans, idle, bool(stepped), parameters)
            summary.fault = next(chain(found, omissions, *faults), None)
            if is_joined:
                self._reporter.note("replicas and batches, as ranks may be out of step under Join")
                summary.parameters, summary.modes = {}, {}
            elif data:
                summary.batch_elements = sum(map(len, data))
                digests = " ".join(sorted(map(checksum, data)))
                summary.batch = hashlib.sha256(digests.encode()).hexdigest()[:16]
            summary.communicated = update.communicated
            self._reporter.send(summary)

        self._conclude = conclude

    def after(self, update: OptimizerStep) -> None:
        if not self._conclude:
            return
        self._reads.then(self._conclude)
        if not update.ordinal and "optimizer" not in self._ignored:
            param = self._smallest = self._smallest or _smallest_trained(update)
            if param and param.tensor.grad is not None and param.tensor.requires_grad:
                self._zero_grad = training_loop.ZeroGradCheck(param)

    def closed(self) -> None:
        self._reads.look(is_last=True)

    def _describe_step(self, summary: Stepped, update: OptimizerStep) -> Callable[[], None]:
        """The function fills in what must first come from the device."""
        step, fetch = self._step, self._reads.fetch
        summary.data_parallel = sorted({r for model in step.models for r in model.data_parallel})
        summary.plateau_metric, self._plateau_metric = self._plateau_metric, None
        summary.forward_ops = sorted(step.forward_ops)
        summary.modes = _hidden_modes(step) | step.modes
        if self._is_noise and len(summary.data_parallel) > 1:
            self._reporter.note("whether ranks read the same batch, as it is placeholder noise")
        drawn = {line: fetch(start) for line, start in self._draws.take(self._samples).items()}
        self._draws.is_on = step.number < _STEPS_WITH_DRAWS and "batches" not in self._ignored
        untrained = [] if "replicas" in self._ignored else self._untrained.take(step)
        summary.untrained, fill_untrained = _summarise(untrained, update.groups, fetch)

        def fill() -> None:
            fill_untrained()
            summary.draws = {line: checksum(start) for line, start in drawn.items()}

        return fill

    def _infinities(
        self,
        stepped: list[str],
        parameters: dict[str, ParameterSummary],
        buffers: dict[str, torch.Tensor],
        is_first: bool,
    ) -> Iterator[Difference]:
        """A sum is finite just if all of its terms are."""
        gradients = [
            n for n in stepped[::-1] if not math.isfinite((parameters[n].gradient or [0])[0])
        ]
        unset = [
            name for name, each in parameters.items() if self._emptied and math.isnan(each.value[0])
        ]
        unset += [name for name, is_nan in buffers.items() if gradients and is_nan]
        if unset and is_first:
            text = f"{unset[0]}{_and_more(unset)} got no values after to_empty()"
            yield Difference(Kind.NEVER_INITIALISED, text)
        values = [name for name in stepped if not math.isfinite(parameters[name].value[0])]
        for name in (*values, *(f"the gradient of {name}" for name in gradients)):
            yield Difference(Kind.NOT_FINITE, f"{name} is not finite on this rank")

    def _orphans(
        self, update: OptimizerStep, others: list[LocalParameter]
    ) -> tuple[list[str], int]:
        """Parameters with a gradient and no optimizer, and how many this one holds in vain."""
        if "optimizer" in self._ignored or self._step.stepped or update.number > 2:
            return [], 0
        named = {param.tensor for param in update.params}
        models = (m for m in self._step.models if any(h.tensor in named for h in m.params))
        trained = {param for model in models for param in model.params}
        orphans = [h for h in others if h.tensor.grad is not None and (h in trained or not named)]
        optimised = _optimised() if orphans else set()
        idle = sum(p not in named and p.grad is None for p in update.groups)
        return [param.name for param in orphans if param.tensor not in optimised], idle

    def _omissions(
        self, orphans: list[str], idle: int, has_any: bool, parameters: dict[str, ParameterSummary]
    ) -> list[Difference]:
        """The script may update them by other means, so see whether they stay as they are."""
        last, self._last_values = (
            self._last_values,
            {n: each.value for n, each in parameters.items()},
        )
        moved = {
            name for name, value in self._last_values.items() if last.get(name, value) != value
        }
        if has_any or not idle:
            orphans = [name for name in orphans if moved and name in last and name not in moved]
        if not orphans:
            return []
        text = f"no optimizer holds {orphans[0]}{_and_more(orphans)}, though it gets a gradient"
        if idle:
            text = f"{text}, and the optimizer holds {idle} that are not the model's"
            return [Difference(Kind.STALE_OPTIMIZER, text)]
        self._reporter.warn(report(Difference(Kind.NO_OPTIMIZER, text)))
        return []


def facts_of(step: Step) -> dict[Fact, Any]:
    """Returns what is known of a step's wrappers. DDP's part is known only if hooks saw forward."""
    wrappers = [wrapper for model in step.models for wrapper in model.wrappers if step.calls]
    facts = {name: value for name, value in facts_of_wrappers(wrappers, step.is_synced) if value}
    if not (facts or step.dtypes) and any(each.process_group.size() > 1 for each in wrappers):
        return {Fact.DDP_REDUCED_NOTHING: True}
    return facts


def _smallest_trained(update: OptimizerStep) -> LocalParameter | None:
    """Returns the parameter whose gradient is read in every step.

    It cannot be an optimizer's own copy, since backward adds nothing to that.
    """
    own = (each for each in update.params if each.working is None and each.tensor.grad is not None)
    sizes = {each: shards.local(each.tensor).numel() for each in own}
    return min(filter(sizes.get, sizes), key=sizes.__getitem__, default=None)


def _hidden_modes(step: Step) -> dict[str, bool]:
    """Returns whether each compiled module is in training mode, as no hook sees its calls."""
    names = {module: name for model in step.models for module, name in model.names.items()}
    hidden = (
        (m for outer in filter(is_compiled, names) for m in outer.modules())
        if step.calls
        else names
    )
    return {names[m]: m.training for m in hidden if m in names and reads_mode(m)}


def _optimised() -> set[torch.Tensor]:
    """An optimizer that has not stepped yet is known to no hook."""
    optimizers = (each for each in gc.get_objects() if issubclass(type(each), Optimizer))
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return {parameter for group in groups for parameter in group["params"]}


def _mark_empty_memory() -> list[bool]:
    """Makes `to_empty` fill its memory, so that no verdict depends on what was there.

    The list that it returns stays empty until `to_empty` is used.
    """
    used: list[bool] = []

    def to_empty(original: Callable[..., Any], module: nn.Module, **options: Any) -> Any:
        used[:] = [True]
        with fresh_memory_is_nan(True):
            return original(module, **options)

    patches.wrap(Reason.EMPTY, nn.Module, "to_empty", to_empty)
    return used


def _buffers(step: Step, fetch: _Fetch) -> dict[str, torch.Tensor]:
    """Whether each is all NaN."""
    modules = (entry for model in step.models for entry in model.names.items())
    buffers = (each for module, name in modules for each in module.named_buffers(name, False))
    return {name: fetch(_values(each).isnan().all()) for name, each in buffers if each.numel()}


def _and_more(things: Sized) -> str:
    return f" and {len(things) - 1} more" if len(things) > 1 else ""


def _values(tensor: torch.Tensor) -> torch.Tensor:
    local = shards.local(tensor) if isinstance(tensor, DTensor) else tensor
    local = local.coalesce().values() if local.is_sparse else local
    return torch.view_as_real(local) if local.is_complex() else local


def _summarise(
    params: list[LocalParameter], groups: dict[torch.Tensor, Any], fetch: _Fetch
) -> tuple[dict[str, ParameterSummary], Callable[[], None]]:
    """The function fills in their numbers. Those of one device reach the host in one copy."""
    pending: dict[torch.device, list[tuple[list[float], torch.Tensor]]] = {}
    seen: dict[torch.Tensor, ParameterSummary] = {}
    rates: dict[int, Any] = {}

    def later(tensor: torch.Tensor) -> list[float]:
        values, numbers = _values(tensor), list[float]()
        flat = (values if values.dtype == torch.float32 else values.float()).reshape(-1)
        pending.setdefault(flat.device, []).extend([(numbers, flat.sum()), (numbers, flat @ flat)])
        return numbers

    for each in params:
        if (tensor := each.tensor) not in seen:
            is_float = tensor.is_floating_point()
            tolerance = max(LEAST_TOLERANCE, torch.finfo(tensor.dtype).eps if is_float else 0)
            entry = ParameterSummary(
                each.peers, each.part, tensor.numel(), tolerance, later(tensor)
            )
            seen[tensor] = entry
            if (settings := groups.get(tensor)) is not None:
                if id(settings) not in rates:
                    rate = settings.get("lr")
                    rates[id(settings)] = fetch(rate) if isinstance(rate, torch.Tensor) else rate
                entry.rate = rates[id(settings)]
                entry.gradient = [0.0, 0.0] if tensor.grad is None else later(tensor.grad)
                if getattr(tensor.grad, "placements", None) != getattr(tensor, "placements", None):
                    entry.is_partial = tensor.grad is not None
    lists = [numbers for entries in pending.values() for numbers, _ in entries]
    fetched = [fetch(torch.stack([n for _, n in entries])) for entries in pending.values()]

    def fill() -> None:
        for numbers, number in zip(
            lists, (n for each in fetched for n in each.tolist()), strict=True
        ):
            numbers.append(math.sqrt(number) if numbers else number)
        for entry in parameters.values():
            entry.rate = entry.rate and float(entry.rate)

    parameters = {each.name: seen[each.tensor] for each in params}
    return parameters, fill
