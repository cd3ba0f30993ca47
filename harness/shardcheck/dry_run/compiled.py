"""`torch.compile` in a dry run. Each graph allocates what Inductor's code for it would.

The graph's operators run first, outside the log, for their shapes, small values, FLOPs and
collectives. Then Inductor's plan of buffers is played into the log.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardcheck.backend.interface import DryDevice
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.wording import first_line
from shardcheck.translation import Devices
from shardcheck.world.journal import caller


class CompiledGraphs:
    """Takes Inductor's place. `unpredicted` says where and why a graph allocated as eager code."""

    def __init__(
        self, devices: Devices, device: DryDevice, compiles: bool, on_use: Callable[[], object]
    ) -> None:
        self._devices, self._device = devices, device
        self.unpredicted: dict[str, None] = {}

        def disabled(given: bool) -> bool:
            if not (given or compiles):
                self.unpredicted[f"the code compiled at {caller()} could not be traced"] = None
            elif not given:
                on_use()
            return given or not compiles

        def planner(graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
            """A copy of a compiled model shares a function, but would copy a method's object."""
            return self._compile(graph, inputs, **options)

        def chosen(backend: Any) -> Any:
            return planner if backend in (None, "inductor") else backend

        patches.convert(Reason.COMPILE, torch, "compile", backend=chosen, disable=disabled)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any], **options: Any) -> Any:
        from shardcheck.compat import inductor  # It takes seconds to import.

        if options.get("mode") in ("reduce-overhead", "max-autotune"):
            self.unpredicted["the pools of CUDA graphs were not counted"] = None
        inductor.lower_as_for_a_gpu(self._devices.type, self._devices.card)
        with self._device.unlogged():
            return inductor.compile_with(graph, inputs, self._finish)

    def _finish(self, graph: torch.fx.GraphModule, plan: Callable[[], Any]) -> Callable[..., Any]:
        run = torch.fx.Interpreter(graph).boxed_run
        try:
            with self._device.unlogged():
                return partial(self._play, graph, plan())
        except Exception as error:
            why = first_line(f"{type(error).__name__}: {error}")[:200]
            self.unpredicted[f"a graph at {caller()} could not be planned: {why}"] = None
            return run

    def _play(self, graph: torch.fx.GraphModule, plan: Any, arguments: list[Any]) -> Any:
        with self._device.unlogged():
            results = graph(*arguments)
        size_of, live = plan.bytes_for(arguments), dict(zip(plan.inputs, arguments, strict=True))
        arguments.clear()
        for kernel in plan.kernels:
            for name, size in kernel.allocates.items():
                live[name] = torch.empty(size_of(size), dtype=torch.uint8, device=self._devices.own)
            live |= {name: live.get(source) for name, source in kernel.overwrites.items()}
            for name in kernel.frees:
                live.pop(name, None)
        for name, result in zip(plan.outputs, results, strict=True):
            if isinstance(result, Tensor) and isinstance(planned := live.get(name), Tensor):
                self._device.hand_over(planned, result)
        return results
