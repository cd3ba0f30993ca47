"""Rules for the source that no linter checks. import-linter checks the direction of imports."""

import ast
import re

import pytest

from paths import ROOT

SOURCES = sorted(path for top in ("harness", "backends") for path in (ROOT / top).rglob("*.py"))
PUBLIC_ALL_THE_SAME = {
    "_asdict",
    "_replace",
    "_exit",
    "_getframe",
    "_current_frames",
}  # Python documents these.


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls") | ast.Call(ast.Name("super"))):
                names = []
            case ast.Attribute(attr=name):
                names = [name]
            case ast.Import() | ast.ImportFrom():
                names = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr" | "import_module")):
                names = [a.value for a in node.args if isinstance(getattr(a, "value", 0), str)]
            case _:
                names = []
        parts = {part for name in names for part in name.split(".")} - PUBLIC_ALL_THE_SAME
        yield from (part for part in parts if re.match(r"_[^_]", part))


@pytest.mark.parametrize(
    "source", ["a._b", "import a._b", "from _b import c", "from a import _b", "getattr(a, '_b')"]
)
def test_each_way_to_use_a_private_name_is_seen(source):
    assert list(private_names(source)) == ["_b"]


def test_private_names_are_used_in_compat_and_adapters_only():
    # An adapter or an integration is all another library's private names.
    allowed = {"compat", "pytorch", "deepspeed", "integrations"}
    elsewhere = [path for path in SOURCES if allowed.isdisjoint((path.parent.name, path.stem))]

    found = [(path.name, name) for path in elsewhere for name in private_names(path.read_text())]

    assert len(elsewhere) > 100 and found == []


def test_other_libraries_are_named_only_in_their_integrations():
    """A test harness that a library has is its adapter's business."""
    libraries = (
        r"(deepspeed|megatron|(pytorch_)?lightning\w*|transformers|accelerate|wandb|mlflow)(\.\w+)*"
    )
    elsewhere = [p for p in SOURCES if not {"integrations", "adapters"} & {*p.parts}]

    def names(path):
        for node in ast.walk(ast.parse(path.read_text())):
            yield from (getattr(node, field, None) for field in ("value", "name", "module"))

    found = [
        (p.name, n)
        for p in elsewhere
        for n in names(p)
        if isinstance(n, str) and re.fullmatch(libraries, n)
    ]

    assert len(elsewhere) > 100 and found == []
