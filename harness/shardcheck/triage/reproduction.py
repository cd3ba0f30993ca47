"""Writes programs that fail where an operator is wrong. They import torch and the vendor only."""

import base64
import inspect
import math
import textwrap
import zlib
from typing import Any

import torch

from shardcheck.backend.interface import Backend
from shardcheck.triage import attention, collective_cases, contracts
from shardcheck.triage.calls import Operand, OperatorCall, buffers
from shardcheck.triage.host_comparison import Mismatch
from shardcheck.triage.report import MARK
from shardcheck.triage.shrinking import MOST_LISTED, drawn

_OPERATOR = """
def run(device, in_float64=False):
    def precision(dtype):
        return torch.float64 if in_float64 and dtype.is_floating_point else dtype

    def place(values, dtype, device=device):
        return torch.as_tensor(values, dtype=dtype).to(device, precision(dtype), copy=True)

{body}


for _ in range({tries}):
{check}
print("it is right here")
"""
_CLOSE = """\
    got, expected = run({device!r}), run("cpu", in_float64={is_wide})
    torch.testing.assert_close(
        got, expected, rtol={rtol:.3g}, atol={atol:.3g}, equal_nan=True, check_dtype={is_exact}
    )"""
_SLOPE = """\
    got, expected = run({device!r}).double(), run("cpu", in_float64=True)
    factor = (got * expected).sum() / expected.square().sum()
    assert abs(factor - 1) <= {slope:.3g}, f"it is {{factor:.3f}} times the host's result\""""
_COLLECTIVE = """

def main(rank, file):
    getattr(torch, {kind!r}).set_device(index := rank % getattr(torch, {kind!r}).device_count())
    dist.init_process_group({library!r}, f"file://{{file}}", rank=rank, world_size={size})
    case = {case!r}
    for smaller in case.attempts():
        if error := smaller.attempt(dist.group.WORLD, torch.device({kind!r}, index)):
            raise AssertionError(f"in pieces of {{smaller.unit}} elements: {{error}}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(main, [f"{{folder}}/store"], nprocs={size})
    print("it is right here")
"""


def _heading(cause: str, backend: Backend, *modules: str) -> str:
    """Returns the start of a reproduction, which loads the vendor's software as a rank does."""
    lines = [f'"""{MARK}: {cause} on {backend}. It exits with 0 where that is right."""', ""]
    lines += [f"import {module}" for module in ("os", *modules)] + ["", "import torch", ""]
    variables = dict(backend.environment)
    lines += [f"os.environ.update({variables!r})"] if variables else []
    if backend.collectives == "gloo":
        lines.append('os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")')
    if type(backend).load.__module__.startswith(("shardcheck.", "shardcheck_backends.")):
        lines += [f"import {module}" for module in backend.imports]
    else:
        kind = type(backend)
        lines += [f"from {kind.__module__} import {kind.__name__}", ""]
        lines.append(f"{kind.__name__}({backend.name!r}).load()")
    return "\n".join(lines) + "\n\n"


def _copy_of(module: Any) -> str:
    return inspect.getsource(module).split('"""', 2)[2].lstrip() + "\n"


def of_collective(cause: str, backend: Backend, case: collective_cases.CollectiveCase) -> str:
    main = _COLLECTIVE.format(
        kind=backend.device_type, library=backend.group_backend(), size=len(case.inputs), case=case
    )
    return _heading(cause, backend, "tempfile") + _copy_of(collective_cases) + main


def of_operator(
    cause: str, backend: Backend, call: OperatorCall, mismatch: Mismatch, tries: int
) -> str:
    lines, views = _tensors(call)
    for name, value in call.arguments.items():
        lines.append(f"{name} = {_source(value, views, call.device)}")
    names = list(call.arguments)
    given = [*names[: call.positional], *(f"{name}={name}" for name in names[call.positional :])]
    lines.append(f"result = torch.ops.{call.op}({', '.join(given)})")
    if is_attention := contracts.is_attention(call):
        plain = f"attention({', '.join(f'{name}={name}' for name in names)})"
        lines[-1:] = ['if device == "cpu":', f"    result = {plain}", "else:", f"    {lines[-1]}"]
    if mismatch.label:
        lines.append(f"return torch.as_tensor({mismatch.label}).cpu()")
    device = f"{call.device.type}:0"
    check = _SLOPE if mismatch.slope else _CLOSE if mismatch.label else "    run({device!r})"
    check = check.format(device=device, is_wide=not mismatch.is_exact, **vars(mismatch))
    body = textwrap.indent("\n".join(lines), "    ")
    heading = _heading(cause, backend, *(["base64", "zlib"] if "zlib" in body else []))
    program = _OPERATOR.format(body=body, tries=tries, check=check)
    return heading + (_copy_of(attention) if is_attention else "") + program


def _tensors(call: OperatorCall) -> tuple[list[str], dict[Operand, str]]:
    """The lines that make the buffers that several share, and an expression for each operand."""
    lines, views, operands = list[str](), {}, call.operands
    for flat, start, places in buffers(call.tensors):
        where = "" if operands[places[0]].is_on_device else ', "cpu"'
        made = f"place({_values(flat)}, {flat.dtype}{where})"
        if len(places) > 1:
            lines.append(f"shared{len(lines)} = {made}")
            made = f"shared{len(lines) - 1}"
        for at in places:
            tensor = operands[at].tensor
            shape, offset = tuple(tensor.shape), tensor.storage_offset() - start
            is_plain = tensor.is_contiguous() and tensor.numel() == len(flat)
            view = (
                f"view({shape})"
                if is_plain
                else f"as_strided({shape}, {tensor.stride()}, {offset})"
            )
            views[operands[at]] = f"{made}.{view}"
    return lines, views


def _values(flat: torch.Tensor) -> str:
    if len(flat) <= MOST_LISTED:
        return _source(flat.tolist(), {}, flat.device)
    data = flat.view(torch.uint8)
    if flat.is_floating_point() and drawn(flat).view(torch.uint8).equal(data):
        return f"torch.randn({len(flat)}, generator=torch.Generator().manual_seed({len(flat)}))"
    packed = base64.b64encode(zlib.compress(data.numpy().tobytes()))
    unpacked = f"bytearray(zlib.decompress(base64.b64decode({packed!r})))"
    return f"torch.frombuffer({unpacked}, dtype={flat.dtype})"


def _source(value: Any, views: dict[Operand, str], device: torch.device) -> str:
    match value:
        case Operand():
            return views[value]
        case list() | tuple():
            return f"[{', '.join(_source(item, views, device) for item in value)}]"
        case torch.device():
            return "device" if value.type == device.type else repr(str(value))
        case torch.dtype():
            return f"precision({value})"
        case float() if not math.isfinite(value):
            return f"float({str(value)!r})"
    return repr(value)
