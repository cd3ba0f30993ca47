"""Small faults, generated mechanically from torch's source."""

import ast
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path


def _files(folder: str, names: str) -> list[str]:
    return [f"distributed/{folder}{name}.py" for name in names.split()]


PARTS = {
    "fsdp2": _files("fsdp/_fully_shard/", "_f*"),
    "ddp": [
        "nn/parallel/distributed.py",
        *_files("algorithms/", "join ddp_comm_hooks/*_hook* model_averaging/averagers"),
        *_files("optim/", "zero_redundancy_optimizer post_localSGD_optimizer"),
    ],
    "dtensor": [
        *_files("", "device_mesh"),
        *_files("tensor/", "_api _collective_utils _random _redistribute _utils placement_types"),
    ],
    "tensor_parallel": _files("tensor/parallel/", "api loss style"),
    "pipeline": _files("pipelining/", "_backward microbatch schedules stage"),
    "context_parallel": _files(
        "tensor/experimental/_context_parallel/", "_attention _load_balancer"
    ),
    "checkpoint": _files(
        "checkpoint/",
        "_dedup_save_plans _nested_dict _traverse default_planner filesystem planner_helpers "
        "resharding state_dict state_dict_loader state_dict_saver utils",
    ),
}
"""For each suite, the files of torch that it answers for."""
_SWAPS: dict[type, type] = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.FloorDiv, ast.FloorDiv: ast.Mult},
    **{ast.Div: ast.Mult, ast.Mod: ast.FloorDiv, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is},
    **{ast.In: ast.NotIn, ast.NotIn: ast.In},
}
_WAITS = (
    "wait_event",
    "wait_stream",
    "wait",
    "synchronize",
    "_wait_all_gather_streams_on_event",
    "_wait_for_post_backward",
)


@dataclass(frozen=True)
class Fault:
    part: str
    file: str
    """Relative to `folder()`."""
    line: int
    index: int
    """Which node of the file, in `ast.walk`'s order."""
    kind: str
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line} {self.kind}: {self.code}"


def folder() -> Path:
    torch = find_spec("torch")
    assert torch and torch.origin
    return Path(torch.origin).parent


def paths(part: str) -> list[Path]:
    return sorted(path for pattern in PARTS[part] for path in folder().glob(pattern))


def all_faults(part: str) -> Iterator[Fault]:
    """In function bodies only: a module's top level has run before a rank can change it."""
    for path in paths(part):
        tree, file = ast.parse(path.read_text()), str(path.relative_to(folder()))
        eligible = {
            node
            for function in ast.walk(tree)
            if isinstance(function, ast.FunctionDef)
            for statement in function.body
            for node in _executed(statement)
        }
        for index, node in enumerate(ast.walk(tree)):
            for kind in _kinds(node) if node in eligible else ():
                shown = node.test if kind == "negate" else node
                yield Fault(part, file, shown.lineno, index, kind, ast.unparse(shown)[:110])


def waits() -> list[Fault]:
    """Each statement by which FSDP2 waits for a stream, an event or a collective."""
    calls = tuple(f".{name}(" for name in _WAITS)
    drops = (fault for fault in all_faults("fsdp2") if fault.kind == "drop")
    return [fault for fault in drops if any(call in fault.code for call in calls)]


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for name, value in ast.iter_fields(node):
        if name not in ("annotation", "returns", "args") or isinstance(node, ast.Call):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _executed(child)


def _kinds(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.If | ast.IfExp | ast.While):
        yield "negate"
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    if is_call or isinstance(
        node, ast.Assign | ast.AugAssign | ast.Delete | ast.Raise | ast.Continue
    ):
        yield "drop"
    operator = node.ops[0] if isinstance(node, ast.Compare) else getattr(node, "op", None)
    if type(operator) in _SWAPS:
        yield "swap"
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield "constant"


def mutated(source: str, fault: Fault) -> ast.Module:
    tree = ast.parse(source)
    node = list(ast.walk(tree))[fault.index]
    if fault.kind == "negate":
        node.test = ast.UnaryOp(ast.Not(), node.test)
    elif fault.kind == "constant":
        node.value = not node.value if isinstance(node.value, bool) else node.value + 1
    elif isinstance(node, ast.Compare) and fault.kind == "swap":
        node.ops[0] = _SWAPS[type(node.ops[0])]()
    elif fault.kind == "swap":
        node.op = _SWAPS[type(node.op)]()
    else:
        # Not `pass`: the function must keep its free variables, or its code cannot be swapped.
        dropped = copy.copy(node)
        node.__class__ = ast.If
        node.test, node.body, node.orelse = ast.Constant(False), [dropped], []
    return ast.fix_missing_locations(tree)
