"""Which ranks of a job must run, so that each way in which ranks can differ is seen."""

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

from shardcheck.protocol.dry_run import NeedsRanks

_MOST_STAGES, _FEW = 32, 16
_NAMES = {
    "local_rank": r"(ddp_)?local_(rank|process_index)",
    "rank": r"(ddp_|global_|world_|my_|get_)?(rank|process_index)",
    "node": r"(node|group)_rank",
    "size": r"(ddp_|get_)?(world(_size)?|num_processes)",
}
_Condition = Callable[[dict[str, int]], object]
_ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.BitAnd)


class Roles:
    """The ranks to run, each with the reason. `most` can run at once."""

    def __init__(self, size: int, local_size: int, sources: Iterable[ast.AST], most: int) -> None:
        self._size, self._local_size, self._most = size, local_size, most
        self.reasons = {0: "the first"}
        self.reasons.setdefault(size - 1, "the last")
        self._essential = set(self.reasons)
        self._add(size - local_size, "the first of the last node")
        self._add(1, "the second of the first node")
        for rank in range(size) if size <= 4 else ():
            self._add(rank, "")
        for text, holds in dict(_conditions(sources)).items():
            self._cover(text, holds)

    def _add(self, rank: int, reason: str) -> None:
        if rank < self._size and len(self.reasons) < self._most:
            self.reasons.setdefault(rank, reason)

    def _cover(self, text: str, holds: _Condition) -> None:
        def answer(rank: int) -> bool:
            node, local_rank = divmod(rank, self._local_size)
            return bool(holds(dict(zip(_NAMES, (local_rank, rank, node, self._size), strict=True))))

        with suppress(ArithmeticError, TypeError):
            if len(seen := set(map(answer, self.reasons))) == 1:
                for rank in (rank for rank in range(self._size) if answer(rank) not in seen):
                    self._essential.add(rank)
                    return self._add(rank, f"for `{text}`")

    def extend(self, needs: dict[int, NeedsRanks]) -> bool:
        """Returns whether anything changed. A lesser role is dropped if it needs many more."""
        before = set(self.reasons)
        for rank in sorted(needs, key=lambda rank: rank not in self._essential):
            new = [other for other in needs[rank].ranks if other not in self.reasons]
            if rank in self._essential:
                self._essential.update(needs[rank].ranks)
            elif len(self.reasons) + len(new) > min(_FEW, self._most):
                if len(new) > 1:
                    del self.reasons[rank]
                continue
            for other in new:
                self._add(other, needs[rank].why)
        return set(self.reasons) != before


def doubles_of(size: int, running: list[int]) -> list[int]:
    """The nearest running member, but not the first, which scripts often treat apart."""
    ordinary = [member for member in running if member] or running
    return [
        member if member in running else min(ordinary, key=lambda other: abs(other - member))
        for member in range(size)
    ]


def needs_for(op: str, rank: int, peer: int, members: list[int]) -> NeedsRanks:
    """A send or receive is taken for a pipeline's, whose other stages would be asked for next."""
    if op not in ("send", "recv"):
        return NeedsRanks([peer], f"the root of a {op}")
    start, stride = members.index(rank), members.index(peer) - members.index(rank)
    chain = members[start % abs(stride) :: abs(stride)]
    if len(chain) <= _MOST_STAGES:
        return NeedsRanks(chain, "pipeline stages")
    return NeedsRanks([peer], "peers of a send or receive")


def _conditions(sources: Iterable[ast.AST]) -> Iterator[tuple[str, _Condition]]:
    """The comparisons that take nothing but a rank's place and numbers."""
    for node in (node for source in sources for node in ast.walk(source)):
        if isinstance(node, ast.Compare):
            with suppress(LookupError):
                plain = ast.fix_missing_locations(ast.Expression(_in_our_names(node)))
                yield ast.unparse(node), partial(eval, compile(plain, "<condition>", "eval"), {})


def _in_our_names(node: ast.expr) -> ast.expr:
    """Raises `LookupError` for anything but arithmetic on whole numbers and `_NAMES`."""
    match node:
        case ast.Constant(int()):
            return node
        case ast.Compare(left, ops, others) if not isinstance(ops[0], ast.Is | ast.IsNot):
            return ast.Compare(_in_our_names(left), ops, list(map(_in_our_names, others)))
        case ast.BinOp(left, op, right) if isinstance(op, _ARITHMETIC):
            return ast.BinOp(_in_our_names(left), op, _in_our_names(right))
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return ast.Set(list(map(_in_our_names, items)))
        case ast.Call(ast.Name("int"), [inner]) | ast.Call(inner, [], []):
            return _in_our_names(inner)
        case ast.Attribute(ast.Attribute(_, "shape"), _):  # A shape's rank is no process's.
            pass
        case (
            ast.Name(word)
            | ast.Attribute(_, word)
            | ast.Subscript(_, ast.Constant(str(word)))
            | ast.Call(ast.Attribute(_, "getenv" | "get"), [ast.Constant(str(word)), *_])
        ):
            for name, pattern in _NAMES.items():
                if re.fullmatch(pattern, word, re.IGNORECASE):
                    return ast.Name(name, ast.Load())
    raise LookupError
