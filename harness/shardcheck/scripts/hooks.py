"""Turns torch's global hooks into the events of a training step."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardcheck.compat import ddp, pipelining, tensors
from shardcheck.compat.modules import unsaved_buffers
from shardcheck.oracle import shards
from shardcheck.oracle.measures import is_users_gather
from shardcheck.oracle.modes import reads_mode
from shardcheck.oracle.pytrees import tensors_in
from shardcheck.protocol.journal import Call
from shardcheck.scripts.hand_written import ParameterWrites
from shardcheck.scripts.models import LocalParameter, Model, Models


@dataclass
class Step:
    """A training step: from a forward that records gradients, through the optimizers' steps."""

    number: int
    models: list[Model] = field(default_factory=list)
    calls: Counter[nn.Module] = field(default_factory=Counter)
    """How often each outermost module, and each of DDP's wrappers, was called."""
    is_synced: dict[nn.Module, bool] = field(default_factory=dict)
    """For each of DDP's wrappers that ran, whether its last forward asked for a reduction."""
    forward_ops: set[str] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)
    """The dtypes in which the step's collectives reduce."""
    gather: Call | None = None
    """The script's own first all_gather. It learns its line only as it is issued."""
    modes: dict[str, bool] = field(default_factory=dict)
    stepped: set[torch.Tensor] = field(default_factory=set)
    goes_on: bool = False
    """A listener sets it to have the script take another step, past its limit."""

    def params(self) -> Iterator[LocalParameter]:
        return (param for model in self.models for param in model.params)

    def buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """This rank's part of the models' buffers, by name."""
        for module, own in (entry for model in self.models for entry in model.names.items()):
            for name, buffer in module.named_buffers(own, recurse=False):
                if buffer.layout == torch.strided and not buffer.is_meta:
                    yield name, shards.local(buffer)

    def unsaved_buffers(self) -> set[str]:
        """The names of the models' buffers that have `persistent=False`."""
        modules = (entry for model in self.models for entry in model.names.items())
        return {name for module, own in modules for name in unsaved_buffers(module, own)}


@dataclass
class OptimizerStep:
    """One call of an optimizer's `step`."""

    optimizer: Optimizer
    ordinal: int
    number: int
    groups: dict[torch.Tensor, dict[str, Any]]
    """Each parameter's."""
    params: list[LocalParameter]
    """The same parameters, with their names."""
    has_gradients: bool = False
    communicated: bool = False


class Listener:
    """Is told of each event of a training step. Commands override those that they need."""

    def began(self, step: Step) -> None: ...
    def found(self, params: list[LocalParameter]) -> None:
        """Called before these parameters are first used in the step."""

    def read(self, stream: str, data: torch.Tensor) -> None:
        """Data entered a model, at an argument that `stream` names."""

    def entered(self, module: nn.Module, name: str, args: Any) -> Any:
        """A module's forward begins, perhaps as a checkpoint's recomputation.

        A result other than None replaces its arguments.
        """

    def returned(self, module: nn.Module, name: str, output: Any) -> Any:
        """Anything but None takes the output's place."""

    def ran_aside(self, module: nn.Module) -> None:
        """An outermost module ran that is no part of a step, as one under `no_grad` is not."""

    def communicated(self, call: Call) -> None: ...
    def before(self, update: OptimizerStep) -> None: ...
    def after(self, update: OptimizerStep) -> None: ...
    def ended(self) -> None: ...
    def skipped(self, number: int) -> None:
        """Called for a step that was skipped, of which no other event tells."""

    def before_idle_step(self, optimizer: Optimizer) -> None:
        """An optimizer is about to step in a step that is skipped."""

    def stepped_idly(self, optimizer: Optimizer) -> None: ...
    def closed(self) -> None:
        """The rank is about to report its end, good or bad."""


class TrainingHooks:
    """Tells its listeners what the script does."""

    def __init__(
        self,
        listeners: list[Listener],
        last_step: int | None,
        stop: Callable[[], object],
        stops_at_once: bool,
    ) -> None:
        """Calls `stop` after the last step if it `stops_at_once`, or at the next forward."""
        self._listeners, self._last_step, self._stop = listeners, last_step, stop
        self._stops_at_once, self.has_stepped = stops_at_once, False
        self.is_skipping = False
        """This is true from a skipped forward to the next one that runs."""
        self._writes, self._has_communicated = ParameterWrites(self._before_write), False
        self._models = Models()
        self._step, self._is_open = Step(0), False
        self._depth = 0
        self._model: Model | None = None
        """The one whose forward is running, if that trains."""
        self._entering: list[nn.Module] = []
        """The modules from the outermost down to the first that has parameters of its own."""
        self._has_entered = False
        self._update: OptimizerStep | None = None
        self._nested_steps = 0
        self._ordinals, self._next_ordinal = weakref.WeakKeyDictionary[Optimizer, int](), count()
        self._counts = Counter[int]()
        module_hooks.register_module_forward_pre_hook(self._before_forward)
        module_hooks.register_module_forward_hook(
            self._after_forward, with_kwargs=True, always_call=True
        )
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))

    def note_collective(self, call: Call) -> None:
        for listener in self._listeners:
            listener.communicated(call)
        if self._update and self._update.has_gradients:
            self._update.communicated = True
        if self._model and not call.unit:
            self._step.forward_ops.add(call.op)
        if call.op in ("all_reduce", "reduce_scatter"):
            self._step.dtypes.add(call.dtype)
        if not self._step.gather and is_users_gather(call):
            self._step.gather = call

    def skip_step(self) -> None:
        self._end_step()
        self._step, self._is_open = Step(self._step.number + 1), False
        for listener in self._listeners:
            listener.skipped(self._step.number)

    def close(self) -> None:
        self._end_writes()
        self._end_step()

    def _before_write(self) -> None:
        if not self._update:
            self._before_step(self._writes.optimizer, (), {})  # type: ignore[arg-type]
        self._has_communicated = bool(self._update and self._update.communicated)

    def _end_writes(self) -> None:
        """A hand-written update is over by the next forward, and ended with its last write."""
        self._writes.stop()
        if (update := self._update) and update.optimizer is self._writes.optimizer:
            update.communicated, self._writes.has_gradients = self._has_communicated, False
            self._after_step(update.optimizer, (), {})

    def _end_step(self) -> None:
        if self._is_open and self._step.stepped:
            self._is_open = False
            for listener in self._listeners:
                listener.ended()

    def _before_forward(self, module: nn.Module, args: Any) -> Any:
        if torch.compiler.is_compiling():
            return
        if tensors.in_backward():
            self._tell("entered", self._step.models, module, args)
            return
        self._depth += 1
        if self._depth == 1:
            self._begin_forward(module)
            for listener in () if self._model else self._listeners:
                listener.ran_aside(module)
        if not self._model:
            return
        is_wrapper = any(module is each for each in self._model.wrappers)
        if self._depth == 1 or is_wrapper:
            self._step.calls[module] += 1
        if wrapper := module if is_wrapper else self._depth == 1 and ddp.running_wrapper():
            self._step.is_synced[wrapper] = bool(wrapper.require_backward_grad_sync)
        if not self._has_entered:
            self._entering.append(module)
            self._has_entered = next(module.parameters(recurse=False), None) is not None
        if module in self._model.names and reads_mode(module):
            self._step.modes[self._model.names[module]] = module.training
        return self._tell("entered", [self._model], module, args)

    def _tell(self, event: str, models: list[Model], module: nn.Module, value: Any) -> Any:
        for model in models:
            if module in model.names and module not in model.only_wrapping:
                told = [
                    getattr(each, event)(module, model.names[module], value)
                    for each in self._listeners
                ]
                return next((answer for answer in told if answer is not None), None)
        return None

    def _begin_forward(self, module: nn.Module) -> None:
        self._model, self._entering, self._has_entered = None, [], False
        self._end_writes()
        if self._step.stepped and self._step.number == self._last_step:
            self._finish()
        is_within_step = self._update and self._update.has_gradients  # As L-BFGS's later trials.
        trains = torch.is_grad_enabled() and not (is_within_step or self.is_skipping)
        if trains and not pipelining.is_inferring_shapes():
            if not self._counts:  # A trial forward may come before the model is parallelised.
                self._drop_if_outdated()
            model = self._models.around(module)
            if model.params:
                self._end_step()
                self._take_in(model)
            self._model = model if self._is_open and not self._step.stepped else None

    def _drop_if_outdated(self) -> None:
        def state(model: Model) -> list[object]:
            return [len(model.names), *(id(param.tensor) for param in model.params)]

        self._models.forget()
        for model in self._step.models:
            if state(self._models.around(next(iter(model.names)))) != state(model):
                self._step, self._is_open = Step(0), False

    def _take_in(self, model: Model) -> None:
        if not self._is_open:
            self._step, self._is_open = Step(self._step.number + 1), True
            for listener in self._listeners:
                listener.began(self._step)
        if all(known.params[0].name != model.params[0].name for known in self._step.models):
            self._step.models.append(model)
            for listener in self._listeners:
                listener.found(model.params)

    def _after_forward(self, module: nn.Module, args: Any, *rest: Any) -> Any:
        """The hook at the end of each forward.

        After an exception, torch passes no keyword arguments.
        """
        if torch.compiler.is_compiling():
            return None
        if tensors.in_backward():
            return self._tell("returned", self._step.models, module, rest[1]) if rest[1:] else None
        self._depth = max(self._depth - 1, 0)
        model, self._model = self._model, self._model if self._depth else None
        output = self._note_output(model, module, args, *rest) if model and rest[1:] else None
        is_training = self._is_open and not (self._depth or self._step.stepped or self._update)
        if is_training and rest[1:] and self._writes.is_needed:
            self._writes.start((param.tensor for param in self._step.params()), rest[1])
        return output

    def _note_output(self, model: Model, module: nn.Module, args: Any, *rest: Any) -> Any:
        if (name := model.names.get(module)) is None:
            return None
        if self._entering and self._entering[-1] is module:
            self._entering.pop()
            if not any(model.names.get(outer) == name for outer in self._entering):
                self._read(name, args, rest[0])
        return self._tell("returned", [model], module, rest[1])

    def _read(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        given = {str(n): tensor for n, tensor in enumerate(tensors_in(args))}
        for key, value in kwargs.items():
            given |= {f"{key}[{n}]" if n else key: t for n, t in enumerate(tensors_in(value))}
        for key, tensor in given.items():
            is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
            if is_dense and tensor.ndim and tensor.numel() and not tensor.requires_grad:
                for listener in self._listeners:
                    listener.read(f"{key} of {name or 'the model'}", tensor)

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if optimizer is not self._writes.optimizer:  # It was made after the first forward.
            self._writes.is_needed = False
            self._writes.stop()
        self._nested_steps += 1
        if self._nested_steps > 1:  # A wrapper's own optimizer, or a base class's step.
            return None
        if optimizer not in self._ordinals:
            self._ordinals[optimizer] = next(self._next_ordinal)
        ordinal = self._ordinals[optimizer]
        groups = {p: group for group in optimizer.param_groups for p in group["params"]}
        self._update = OptimizerStep(optimizer, ordinal, self._counts[ordinal] + 1, groups, [])
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._run_closure, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._run_closure, args[1]), *args[2:]), kwargs
        self._gradients_are_ready()
        return None

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._gradients_are_ready()
        return loss

    def _gradients_are_ready(self) -> None:
        update = self._update
        if not update or update.has_gradients:
            return
        if self.is_skipping:
            for listener in self._listeners:
                listener.before_idle_step(update.optimizer)
            return
        if not self._step.stepped.isdisjoint(update.groups):  # No hook has seen the forward.
            self._end_step()
            if self._step.number == self._last_step:
                self._finish()
        if not any(p.grad is not None for p in update.groups) and not self._is_open:
            return
        if not self._counts[update.ordinal] and self._is_a_dummy(update):
            return
        self._name_parameters(update)
        self._counts[update.ordinal] += 1
        with torch.no_grad():
            for listener in self._listeners:
                listener.before(update)
        update.has_gradients = True

    def _is_a_dummy(self, update: OptimizerStep) -> bool:
        """A first step on gradients that are set to zero by hand, to fill the optimizer's state."""
        has_no_rate = all(
            isinstance(g.get("lr"), int | float) and not g["lr"] for g in update.groups.values()
        )
        if self._is_open and not self._step.stepped and not has_no_rate:
            return False
        gradients = (shards.local(p.grad) for p in update.groups if p.grad is not None)
        return not any(gradient.to_dense().any() for gradient in gradients)

    def _name_parameters(self, update: OptimizerStep) -> None:
        def unnamed() -> set[torch.Tensor]:
            named = {param.tensor for param in self._step.params()} if self._is_open else set()
            return {p for p in update.groups if p not in named and p.grad is not None}

        for model in self._models.holding(left) if (left := unnamed()) else ():
            self._take_in(model)
        if left := unnamed():
            name = f"parameter {{}} of optimizer {update.ordinal + 1}"
            places = enumerate(update.groups)
            loose = [LocalParameter(name.format(n), p) for n, p in places if p in left]  # type: ignore[arg-type]
            self._take_in(Model({}, loose))
        update.params = [param for param in self._step.params() if param.tensor in update.groups]

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._nested_steps -= 1
        if self._nested_steps:
            return
        update, self._update = self._update, None
        if self.is_skipping:
            self._counts[self._ordinals[optimizer]] += 1
            for listener in self._listeners:
                listener.stepped_idly(optimizer)
        if not update or not update.has_gradients:
            return
        self._step.stepped.update(update.groups)
        self.has_stepped = True
        with torch.no_grad():
            for listener in self._listeners:
                listener.after(update)
        if self._step.goes_on and self._step.number == self._last_step:
            self._last_step += 1
        if (
            self._stops_at_once
            and self._step.number == self._last_step
            and not tensors.in_backward()
        ):
            trained = {
                param.tensor for param in self._step.params() if param.tensor.grad is not None
            }
            if trained <= self._step.stepped:
                self._finish()

    def _finish(self) -> None:
        self._end_step()
        self._stop()
        self._last_step = self._step.number + 1  # It was told to go on.
