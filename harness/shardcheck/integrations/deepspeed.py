"""DeepSpeed. It has no public way to say which elements of a parameter its optimizer holds."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

from shardcheck.compat import patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.integrations.interface import Integration, Master

if TYPE_CHECKING:
    from shardcheck.translation import Devices


class DeepSpeed(Integration):
    """Adapts DeepSpeed, which compiles CUDA kernels and steps float32 copies in flat partitions."""

    requirement = "deepspeed>=0.18"

    def translate(self, devices: "Devices") -> None:
        import torch

        def adapt(module: Any) -> None:
            def load(original: Any, builder: Any, *args: Any, **options: Any) -> Any:
                if builder.name == "fused_adam":
                    devices.changes["DeepSpeed's fused Adam ran as plain operators"] = None
                    return SimpleNamespace(multi_tensor_adam=torch.no_grad()(_adam))
                if isinstance(builder, module.CUDAOpBuilder) and "cpu" not in builder.name:
                    raise devices.no_counterpart(f"DeepSpeed's kernel {builder.name}")
                return original(builder, *args, **options)

            patches.wrap(Reason.CUDA, module.OpBuilder, "load", load)

        if devices.computes_on_host:
            register_post_import_hook(adapt, "deepspeed.ops.op_builder.builder")

    def skip_updates(self, is_skipping: Callable[[], bool], stepped: Callable[[Any], Any]) -> None:
        def backward(original: Any, engine: Any, loss: Any, *args: Any, **options: Any) -> Any:
            return loss if is_skipping() else original(engine, loss, *args, **options)

        def take_step(original: Any, engine: Any, *args: Any, **options: Any) -> None:
            if not is_skipping():
                return original(engine, *args, **options)  # type: ignore[no-any-return]
            own, idle = engine.optimizer, mock.Mock(overflow=False, _global_grad_norm=0.0)
            engine.optimizer, idle.param_groups = idle, own.param_groups
            try:
                original(engine, *args, **options)  # For its counters and its scheduler.
            finally:
                engine.optimizer = own
            stepped(None)

        def adapt(module: Any) -> None:
            patches.wrap(Reason.SKIPPING, module.DeepSpeedEngine, "backward", backward)
            patches.wrap(Reason.SKIPPING, module.DeepSpeedEngine, "_take_model_step", take_step)

        register_post_import_hook(adapt, "deepspeed.runtime.engine")

    def report_clipping(self, clipped: Callable[[Any, float], object]) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        def take_step(original: Any, engine: Any, *args: Any, **options: Any) -> None:
            @cache  # ZeRO steps once for each group.
            def report() -> None:
                norm = getattr(engine.optimizer, "_global_grad_norm", None)
                if norm is not None and engine.gradient_clipping() > 0:
                    clipped(norm, engine.gradient_clipping())

            with register_optimizer_step_pre_hook(lambda *_: report()):
                original(engine, *args, **options)

        def adapt(module: Any) -> None:
            patches.wrap(Reason.RECORD, module.DeepSpeedEngine, "_take_model_step", take_step)

        register_post_import_hook(adapt, "deepspeed.runtime.engine")

    def masters(self, parameters: Sequence[Any]) -> Iterator[tuple[Any, Master]]:
        for each in parameters:
            if zero := getattr(each, "_z3_optimizer", None):
                yield from [(each, _of_stage_3(each, zero))] if each.requires_grad else ()
            elif hasattr(each, "_hp_mapping"):
                yield each, _of_stage_2(each)


def _adam(chunk: int, overflow: Any, lists: list[list[Any]], *settings: Any) -> None:
    rate, beta1, beta2, eps, step, is_decoupled, corrects, decay = settings
    first, second = (1 - beta**step if corrects else 1 for beta in (beta1, beta2))
    for gradient, value, mean, square in zip(*lists, strict=True):
        gradient = gradient if is_decoupled else gradient + decay * value
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        change = mean / first / ((square / second).sqrt() + eps)
        value.sub_(change + decay * value if is_decoupled else change, alpha=rate)


def _of_stage_2(parameter: Any) -> Master:
    import torch.distributed as dist

    from shardcheck.compat.fsdp1 import Span

    ranks = dist.get_process_group_ranks(parameter._dp_group)
    if (mapping := parameter._hp_mapping) is None:
        return Master(None, Span(parameter.shape, 0, 0, 0), parameter, ranks)
    own, flat = mapping.lp_fragment_address, mapping.hp_fragment_address
    span = Span(parameter.shape, own.start, own.numel, flat.start)
    return Master(mapping.hp_fragment._base, span, parameter, ranks)


def _of_stage_3(parameter: Any, zero: Any) -> Master:
    import torch.distributed as dist

    from shardcheck.compat.fsdp1 import Span

    group, offset, size = zero.grad_position[zero.get_param_id(parameter)]
    start = dist.get_rank(zero.dp_process_group) * size
    span = Span(parameter.ds_shape, start, max(min(size, parameter.ds_numel - start), 0), offset)
    ranks = dist.get_process_group_ranks(zero.dp_process_group)
    return Master(zero.fp32_partitioned_groups_flat[group], span, parameter.ds_tensor, ranks)
