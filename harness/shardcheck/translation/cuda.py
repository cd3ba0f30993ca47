"""What users' code gets from `torch.cuda`, and the count that every device module gives it."""

import inspect
import pkgutil
import secrets
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from shardcheck.compat import builtins, patches
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.translation import host
from shardcheck.translation.devices import Devices
from shardcheck.translation.wrapping import overlay, vendors

_OF_THE_CARD = ("get_device_capability", "get_device_properties", "is_bf16_supported")
"""XPU's and Gaudi's own do not answer in CUDA's terms."""
_PLAIN_ANSWERS: dict[str, Any] = {
    "init": lambda: None,
    **builtins.STARTED,
    "is_available": lambda *_: True,
    "is_initialized": lambda: True,
    "is_current_stream_capturing": lambda: False,
}


def answer_for_cuda(devices: Devices, stand_ins: dict[str, Any], is_script: bool) -> None:
    vendors.extend(f"{name.partition('.')[0]}." for name in devices.backend.imports)
    module = getattr(torch, devices.type)
    counted = {"device_count": lambda: devices.count}
    if devices.is_host:
        counterparts, choose = host.FUNCTIONS, host.set_device
    else:
        counterparts = {
            name: _translating(value, devices) if inspect.isfunction(value) else value
            for name, value in vars(module).items()
        }
        set_device = counterparts["set_device"]

        def choose(device: Any) -> None:
            devices.on_start()
            set_device(device)

        counterparts["set_device"] = choose
    if devices.backend.simulated:  # FSDP1 takes it for the number of ranks on one machine.
        patches.replace(Reason.CUDA, module, "device_count", counted["device_count"])
    # A script may ask the device's own module, as `getattr(torch, device.type)`.
    answers = _PLAIN_ANSWERS | _generators(counterparts) | stand_ins | counterparts | counted
    extra = answers if is_script and devices.type != "cuda" else {}
    lacking = {name: answer for name, answer in extra.items() if name not in vars(module)}
    overlay(module, lacking | counted | {"set_device": choose})
    shared = {name: answer for name, answer in lacking.items() if name in vars(torch.accelerator)}
    overlay(torch.accelerator, shared | counted | _accelerator(devices, answers, choose))
    if devices.is_shared:
        builtins.convert_device_indices(devices.translate)
    if devices.type == "cuda":
        if devices.is_shared:
            overlay(module, {"default_generators": _Generators(devices)})
        return
    answers |= {name: stand_ins[name] for name in _OF_THE_CARD}
    answers |= _built_on(answers, devices)
    if "get_rng_state" in counterparts:  # Megatron switches generators through this list.
        own = SimpleNamespace(
            get_state=counterparts["get_rng_state"], set_state=counterparts["set_rng_state"]
        )
        overlay(torch.cuda, {"default_generators": (own,) * devices.count})

    def answer_for(part: ModuleType) -> None:
        overlay(part, dict(_answers_of(part, answers, devices)))

    answer_for(torch.cuda)
    overlay(torch.cuda, {"has_magma": True})
    for part in pkgutil.iter_modules(torch.cuda.__path__):
        if part.name != "amp":  # That only calls `torch.amp`.
            register_post_import_hook(answer_for, f"torch.cuda.{part.name}")


def _built_on(answers: dict[str, Any], devices: Devices) -> dict[str, Any]:
    """The names that torch itself defines by others, and those with parts that can be answered."""

    def seed() -> None:
        answers["manual_seed"](secrets.randbits(63))

    runtime: Any = missing("torch.cuda.cudart()", devices)
    runtime.cudaProfilerStart = runtime.cudaProfilerStop = lambda: 0
    return {
        "seed": seed,
        "seed_all": seed,
        "StreamContext": answers["stream"],
        "device_of": lambda tensor: answers["device"](tensor.device),
        "cudart": lambda: runtime,
        "check_error": lambda code: None,
    }


class _Generators:
    """CUDA's default generators, of which it has none until it has started."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices

    def __len__(self) -> int:
        return self._devices.count if torch.cuda.default_generators else 0

    def __getitem__(self, index: int) -> torch.Generator:
        return torch.cuda.default_generators[self._devices.translate(range(len(self))[index])]


def _translating(function: Callable[..., Any], devices: Devices) -> Callable[..., Any]:
    takes_device_first = next(iter(inspect.signature(function).parameters), "") in (
        "device",
        "index",
    )

    @wraps(function)
    def translated(*args: Any, **kwargs: Any) -> Any:
        if takes_device_first:
            args = (*map(devices.translate, args[:1]), *args[1:])
        if "device" in kwargs:
            kwargs["device"] = devices.translate(kwargs["device"])
        return function(*args, **kwargs)

    return translated


def _accelerator(
    devices: Devices, cudas: dict[str, Any], choose: Callable[[Any], None]
) -> dict[str, Any]:
    answers: dict[str, Any] = {"set_device_index": choose, "set_device_idx": choose}
    if devices.computes_on_host:
        answers |= {"empty_host_cache": lambda: None, "get_memory_info": cudas["mem_get_info"]}
    if devices.is_host:
        answers |= {
            "is_available": lambda: True,
            "current_accelerator": lambda check_available=False: devices.own,
            **dict.fromkeys(
                ("current_device_index", "current_device_idx"), cudas["current_device"]
            ),
            **{name: cudas[name] for name in ("current_stream", "set_stream", "synchronize")},
        }
    return {name: answer for name, answer in answers.items() if hasattr(torch.accelerator, name)}


def _generators(counterparts: dict[str, Any]) -> dict[str, Any]:
    """A rank has one device, and so one generator."""
    return {
        "get_rng_state_all": lambda: [counterparts["get_rng_state"]()],
        "set_rng_state_all": lambda states: counterparts["set_rng_state"](states[0]),
    }


def _answers_of(module: Any, answers: dict[str, Any], devices: Devices) -> Any:
    for name, value in vars(module).items():
        is_cudas = str(getattr(value, "__module__", "")).startswith("torch.cuda")
        if not (callable(value) and is_cudas) or _is_exception(value):
            continue
        if name in answers:
            yield name, answers[name]
        elif name.endswith("Tensor") and hasattr(torch, name):
            legacy = partial(_legacy_tensor, getattr(torch, name), devices)
            vars(legacy).update(name=f"torch.cuda.{name}", dtype=value.dtype)
            yield name, legacy
        else:
            yield name, missing(f"{module.__name__}.{name}", devices)


def _is_exception(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _legacy_tensor(on_host: Any, devices: Devices, *args: Any) -> Any:
    return on_host(*args).to(devices.type)


def missing(name: str, devices: Devices) -> type:
    """Harmless as an annotation or in `isinstance`. Calling it, or a member, skips the test."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise devices.no_counterpart(name)

    def member(_: object, attribute: str) -> type:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return missing(f"{name}.{attribute}", devices)

    metaclass = type("type", (type,), {"__call__": refuse, "__getattr__": member})
    return metaclass(name.rpartition(".")[2], (), {})
