"""Whether a script raised or left because of a value that a dry run only assumed."""

import ast
import linecache
from collections.abc import Iterable


def depends_on_a_read(where: str, reads: Iterable[str]) -> str:
    """The read, as `file:line`, that a condition around the statement at `where` takes."""
    path, _, number = where.rpartition(":")
    try:
        tree, line = ast.parse("".join(linecache.getlines(path))), int(number)
    except (SyntaxError, ValueError):
        return ""
    branches = (node for node in ast.walk(tree) if isinstance(node, ast.Assert | ast.If))
    tests = [branch.test for branch in branches if _holds(branch, line)]
    names = {name for test in tests for name in _names(test)}
    statements = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)
    simple = [node for node in ast.walk(tree) if isinstance(node, statements)]
    for read in (each for each in reads if each.rpartition(":")[0] == path):
        at = int(read.rpartition(":")[2])
        written = {name for node in simple if _holds(node, at) for name in _written_by(node)}
        if at == line or any(_holds(test, at) for test in tests) or written & names:
            return read
    return ""


def _holds(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _written_by(statement: ast.stmt) -> set[str]:
    match statement:
        case ast.Assign(targets):
            return {name for target in targets for name in _names(target)}
        case ast.AugAssign(target) | ast.AnnAssign(target):
            return _names(target)
        case ast.Expr(ast.Call(ast.Attribute(owner, "append" | "extend"))):
            return _names(owner)
        case ast.Expr(ast.Call(ast.Attribute(_, name), [first, *_])) if name.startswith("all_"):
            return _names(first)  # A collective writes to its first argument.
    return set()
