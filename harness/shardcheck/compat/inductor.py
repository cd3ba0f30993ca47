"""Inductor's plan of a graph's buffers. torch has no public way to get it without building kernels.

The graph is lowered and scheduled as for a GPU, with Triton's rules of fusion, and no further.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._dynamo import device_interface
from torch._functorch import config as functorch_config
from torch._inductor import compile_fx, config, debug, ir, scheduler, utils
from torch._inductor.codegen import common, cpu_device_op_overrides
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.protocol.cards import CARDS

_NO_TUNING = {
    **dict.fromkeys(("max_autotune", "max_autotune_gemm", "max_autotune_pointwise"), False),
    **dict.fromkeys(("coordinate_descent_tuning", "shape_padding", "benchmark_fusion"), False),
    "triton.cudagraphs": False,
    "fx_graph_cache": False,
}
"""Each of these would run a kernel, or keep what we make for a real compiler to find."""


@dataclass
class Kernel:
    """What happens to the buffers around one kernel. Sizes may have the graph's symbols."""

    allocates: dict[str, Any] = field(default_factory=dict)
    overwrites: dict[str, str] = field(default_factory=dict)
    """For each result that is computed in place, the input whose memory it takes."""
    frees: list[str] = field(default_factory=list)


@dataclass
class Plan:
    """The buffers that Inductor's code for one graph would allocate and free.

    `inputs` and `outputs` name the buffers of the graph's arguments and results.
    """

    inputs: list[str]
    outputs: list[str | None]
    kernels: list[Kernel]
    symbols: dict[Any, tuple[int, int | None]]
    """For each symbolic size, the argument and the dimension that give its value."""

    def bytes_for(self, arguments: list[Any]) -> Callable[[Any], int]:
        values = {
            symbol: arguments[at] if dim is None else arguments[at].size(dim)
            for symbol, (at, dim) in self.symbols.items()
        }
        return lambda size: size if isinstance(size, int) else int(size.xreplace(values))


@cache
def lower_as_for_a_gpu(device_type: str, card: str) -> None:
    (major, minor), count = CARDS[card].capability, CARDS[card].multiprocessors
    properties = SimpleNamespace(major=major, multi_processor_count=count)

    class Interface(device_interface.DeviceInterface):
        """The little that scheduling asks of a card."""

        get_device_properties = staticmethod(lambda device=None: properties)
        get_compute_capability = staticmethod(lambda device=None: 10 * major + minor)
        current_device = staticmethod(torch.accelerator.current_device_index)
        is_available = staticmethod(lambda: True)

    def interface_for(original: Callable[..., Any], device: Any) -> Any:
        return Interface if str(device).startswith(device_type) else original(device)

    utils.get_gpu_type()  # It asserts that there is at most one kind of GPU, and remembers.
    utils.GPU_TYPES.append(device_type)
    common.init_backend_registration()
    common.register_backend_for_device(device_type, TritonScheduling, PythonWrapperCodegen)
    common.register_device_op_overrides(device_type, cpu_device_op_overrides.CpuDeviceOpOverrides())
    patches.wrap(Reason.DRY_RUN, device_interface, "get_interface_for_device", interface_for)
    patches.replace(Reason.DRY_RUN, scheduler, "has_triton", lambda: True)


def compile_with(
    graph: torch.fx.GraphModule,
    inputs: list[Any],
    finish: Callable[[torch.fx.GraphModule, Callable[[], Plan]], Callable[[list[Any]], Any]],
) -> Any:
    """Inductor's passes and partitioner, with `finish` in the place of its code generator.

    That is given the forward or the backward, and a function that plans it. What it returns is
    called with a list of arguments, from which it takes those that may be freed.
    """

    def inner(part: torch.fx.GraphModule, examples: list[Any], **options: Any) -> Any:
        whole = torch.fx.GraphModule(part, copy.deepcopy(part.graph))  # Planning changes `part`.
        run = finish(whole, lambda: _plan(part, examples, options))

        def boxed(arguments: list[Any]) -> Any:
            return run(arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    with functorch_config.patch(enable_autograd_cache=False):
        return compile_fx.compile_fx(graph, inputs, inner, config_patches=_NO_TUNING)


def _plan(part: torch.fx.GraphModule, examples: list[Any], options: dict[str, Any]) -> Plan:
    kinds = {name: options.get(name, False) for name in ("is_inference", "is_backward")}
    given = [node.meta.get("val") for node in part.graph.find_nodes(op="placeholder")]
    with config.patch(_NO_TUNING), torch.no_grad(), debug.DebugContext():
        compile_fx.view_to_reshape(part)
        mode = compile_fx.fake_tensor_prop(part, examples)
        compile_fx.record_original_output_strides(part)
        with V.set_fake_mode(mode):
            compile_fx._recursive_post_grad_passes(part, is_inference=kinds["is_inference"])
            graph = GraphLowering(part, examples, mode.shape_env, **kinds)
            with V.set_graph_handler(graph):
                graph.run(*examples)
                graph.init_wrapper_code()
                graph._update_scheduler()
                outputs = [_name_of(each) for each in graph.graph_outputs]
                kernels = list(_kernels(graph))
    return Plan(list(graph.graph_input_names), outputs, kernels, dict(_symbols(given)))


def _name_of(node: Any) -> str | None:
    is_tensor = isinstance(node, ir.IRNode) and node.has_tensor_output()
    return node.get_name() if is_tensor else None


def _symbols(values: list[Any]) -> Iterator[tuple[Any, tuple[int, int | None]]]:
    for at, value in enumerate(values):
        sizes = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
        for dim, size in sizes:
            if isinstance(size, torch.SymInt) and isinstance(size.node.expr, sympy.Symbol):
                yield size.node.expr, (at, dim)


def _bytes(buffer: Any) -> Any:
    size = V.graph.sizevars.simplify(sympy.sympify(V.graph.get_allocation_storage_size(buffer)))
    if torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(size):
        raise NotImplementedError("the size of a buffer depends on values")
    size *= buffer.get_dtype().itemsize
    return int(size) if size.is_number else size


def _kernels(graph: GraphLowering) -> Iterator[Kernel]:
    """Yields a graph's kernels, in the code generator's order.

    A buffer that stays inside one kernel is never made.
    """
    order, kept = graph.scheduler, {*graph.get_output_names(), *graph.never_reuse_buffers}
    for fused in order.nodes:
        kernel, inside = Kernel(), fused.get_operation_names()
        for node in fused.get_nodes():
            is_generated = isinstance(node, scheduler.SchedulerNode)
            for output in node.get_outputs():
                name, buffer = output.get_name(), output.node
                if is_generated and order.can_buffer_be_removed_through_fusion(name, inside):
                    continue
                if not _has_own_memory(buffer):
                    continue
                taken = {*kept, *kernel.overwrites.values()}
                if is_generated and (dead := _overwritten(order, fused, node, buffer, taken)):
                    kernel.overwrites[name] = dead
                else:
                    kernel.allocates[name] = _bytes(buffer)
        kernel.frees = list(fused.last_usage)
        yield kernel


def _has_own_memory(buffer: Any) -> bool:
    """The results of a library's kernel count where they are unpacked."""
    layout = buffer.get_output_spec()
    is_plain = type(layout) in (ir.FixedLayout, ir.FlexibleLayout) and layout.device.type != "cpu"
    source: Any = buffer.inputs[0] if isinstance(buffer, ir.MultiOutput) else buffer
    return is_plain and not (source.get_inputs_that_alias_output() or buffer.get_mutation_names())


def _overwritten(order: Any, fused: Any, node: Any, result: Any, taken: set[str]) -> str | None:
    """An input of the same size that is read in step with the result's writing, and never again."""
    for read in node.read_writes.reads:
        source = order.name_to_donated_buffer.get(read.name) or order.name_to_buf.get(read.name)
        if not source or read.name in taken or read.name not in fused.last_usage:
            continue
        is_from_outside = read.name not in fused.get_buffer_names()
        is_plain = not isinstance(source.node, ir.FallbackKernel) and not source.get_aliases()
        is_alike = source.node.get_dtype() == result.get_dtype() if is_plain else False
        is_alike = is_alike and _bytes(source.node) == _bytes(result)
        if is_from_outside and is_alike and node.can_inplace(read):
            return str(read.name)
    return None
