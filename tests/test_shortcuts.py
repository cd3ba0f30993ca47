"""What makes a run start quickly changes nothing else."""

import dataclasses
import functools
import inspect
import subprocess
import sys
from contextlib import closing

import pytest

from shardcheck.launch import imports
from shardcheck.launch.crew import Crew
from shardcheck.launch.host import LocalHost


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDCHECK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(cache, monkeypatch):
    """Makes a dataclass as the template would, checks it, and counts what was compiled for it."""

    def make(field="x", default=1):
        sources = []

        def counting(source, *arguments):
            sources.append(source)
            return compile(source, *arguments)

        monkeypatch.setattr(imports, "compile", counting, raising=False)
        with imports.dataclasses_compiled_once(saves=True):
            point = dataclasses.make_dataclass("Point", [(field, int, default)], frozen=True)
        assert "exec" not in vars(dataclasses)
        assert repr(point()) == f"Point({field}={default})"
        assert point(5) == point(**{field: 5}) != point(6)
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(point(), field, 2)
        return len(sources)

    return make


def test_a_dataclass_is_compiled_once_and_never_mistaken_for_another(compilations):
    assert compilations() > 0
    assert compilations() == 0
    assert compilations(default=7) == 0
    assert compilations(field="y") > 0
    assert compilations() == 0


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda content: b"", id="empty"),
        pytest.param(lambda content: bytes(4), id="zeros"),
        pytest.param(lambda content: content[:-9], id="torn"),
        pytest.param(lambda content: content.replace(b"<string>", b"<strong>"), id="altered"),
    ],
)
def test_a_damaged_cache_is_rebuilt(compilations, cache, damage):
    cold = compilations()
    [path] = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))

    assert (compilations(), compilations()) == (cold, 0)


def test_a_cache_that_cannot_be_written_is_done_without(compilations, cache):
    cache.write_text("a file where the folder should be")

    assert compilations() == compilations() > 0


def test_a_real_run_takes_each_shortcut_and_leaves_no_patch(project, cache):
    project.tests(
        """
        import dataclasses, inspect, resource, tokenize

        @dataclasses.dataclass
        class Mine:
            private_field: int

        def assert_unpatched():
            assert "exec" not in vars(dataclasses) and tokenize.tokenize.__module__ == "tokenize"
            assert inspect.getmodule.__module__ == inspect.getframeinfo.__module__ == "inspect"

        def descend(depth): return depth and descend(depth - 1)

        def test_on_ranks(world):
            assert_unpatched()
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            for _ in range(1000): descend(400)
            assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 500

        def test_remembered_stacks_are_short_and_end_at_the_caller(world):
            stack = torch._subclasses.FakeTensorMode().stack
            assert stack.count('  File "') == 5
            assert "stack = torch._subclasses" in stack.split('  File "')[-2]
            *_, caller, last = (lambda: torch.cuda.traceback.format_stack())()
            assert __file__ in caller and last.endswith("in <lambda>\\n")

        def test_in_pytest():
            assert_unpatched()
            assert "@pytest_ar" in globals()
            assert "@pytest_ar" not in vars(sys.modules["shardcheck.plugin.dispatch"])
        """
    )

    project.pytest(SHARDCHECK_CACHE=str(cache)).assert_all_passed(3)

    [path] = cache.iterdir()
    assert b"reduce_dtype" in path.read_bytes() and b"private_field" not in path.read_bytes()


def test_torch_learns_the_same_as_it_loads_with_the_shortcuts_as_without(cache):
    program = """if True:
        import contextlib, inspect, io, sys, tokenize
        from shardcheck.launch.imports import quick_imports

        with quick_imports(saves=True) if sys.argv[1:] else contextlib.nullcontext():
            import torch._dynamo, torch._inductor.config, torch._functorch.config

            frame = sys._getframe()
            print(inspect.getframeinfo(frame).code_context, inspect.getmodule(frame))
            print(len([*tokenize.tokenize(io.BytesIO(b"x = 1").readline)]))
        for config in (torch._dynamo.config, torch._inductor.config, torch._functorch.config):
            print(sorted(config._compile_ignored_keys))
        for name, entry in sorted(torch._library.simple_registry.singleton._data.items()):
            print(name, entry.fake_impl.kernel and entry.fake_impl.kernel.source)
    """
    script = cache.with_name("script.py")
    script.write_text(program)

    plain, quick = (
        subprocess.check_output([sys.executable, script, *flag], text=True) for flag in ([], ["-q"])
    )

    assert quick == plain and "'verbose'" in plain and "custom_ops.py:" in plain


def test_a_patch_that_an_import_lays_over_a_shortcut_stays(cache, monkeypatch):
    monkeypatch.setattr(inspect, "getmodule", inspect.getmodule)  # Undone after this test.

    with imports.quick_imports(saves=False):
        theirs = inspect.getmodule = functools.partial(inspect.getmodule)

    assert inspect.getmodule is theirs and theirs(pytest.main).__name__ == "_pytest.config"


def test_a_pass_that_waits_for_another_report_is_not_held_for_ever(tmp_path, monkeypatch):
    (tmp_path / "member.py").write_text(
        "def main(endpoints, reports):\n"
        "    if reports: endpoints.channel.send('report', report={'outcome': 'passed'})\n"
        "    endpoints.channel.receive()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    with closing(LocalHost()) as host:
        crew = Crew([host, host], "member", [{"reports": False}, {"reports": True}])
        member, message = crew.receive(60)
        crew.kill()

    assert (member, message["report"]) == (1, {"outcome": "passed"})


def test_folders_that_modules_keep_until_exit_go_with_the_run(project):
    """torch 2.8 keeps one."""
    keeper = "import tempfile\nfolder = tempfile.TemporaryDirectory()\n"
    for name in ("site/preloaded.py", "site/imported.py", "conftest.py"):
        project.write(name, keeper)
    project.install("keepers")
    project.tests(
        """
        import tempfile, imported

        def test_it(world):
            for name in ("preloaded", "imported", "conftest"):
                assert os.path.isdir(sys.modules[name].folder.name)
            with tempfile.TemporaryDirectory() as later:
                assert os.path.dirname(later) == os.environ["TMPDIR"]
        """
    )

    project.pytest("--world-preload=preloaded").assert_all_passed(1)

    project.assert_nothing_is_left()


def test_ranks_capture_the_logs_that_pytest_itself_would(project):
    project.tests(
        """
        import json, logging

        root, apart, rejoined, cleared = map(logging.getLogger, ("", "apart", "a.rejoined", "cleared"))
        apart.propagate = rejoined.propagate = cleared.propagate = False

        @pytest.fixture
        def rejoin(monkeypatch): monkeypatch.setattr(rejoined, "propagate", True)

        def observe(caplog):
            cleared.handlers.clear()
            for logger in (root, apart, rejoined, cleared):
                logger.debug("too low")
                logger.info(logger.name)
            caplog.set_level(logging.DEBUG, "apart")
            apart.debug("lowered")
            kinds = [type(handler) for handler in (*apart.handlers, *rejoined.handlers)]
            seen = [caplog.messages, root.level, kinds.count(type(caplog.handler))]
            with open("seen", "a") as file: file.write(json.dumps(seen) + "\\n")

        def test_in_pytest(caplog, rejoin): observe(caplog)

        @pytest.mark.parametrize("turn", range(2))
        def test_on_ranks(world, caplog, rejoin, turn): observe(caplog)
        """
    )

    project.pytest("--log-level=INFO").assert_all_passed(3)

    in_pytest, *on_ranks = (project.folder / "seen").read_text().splitlines()
    assert "a.rejoined" in in_pytest and on_ranks == [in_pytest] * 4
