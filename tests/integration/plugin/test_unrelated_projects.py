"""A project that does not use shardcheck gets the same results with it installed as without."""

import json
import re

import pytest

# It notes the state of the process as the run ends, and any process that was started.
WITNESS = """
import gc, json, os, sys

started = []
starts = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.exec", "os.system")
sys.addaudithook(lambda event, _: event in starts and started.append(event))

def pytest_unconfigure():
    import multiprocessing
    ours = [
        f"{name}.{key}"
        for name, module in list(sys.modules.items())
        if not name.startswith("shardcheck")
        for key, value in list(getattr(module, "__dict__", {}).items())
        if type(value).__name__ == "function" and value.__module__.startswith("shardcheck")
    ]
    state = {
        "started": started,
        "loaded": sorted({"torch", "numpy", "psutil", "filelock", "expecttest"} & sys.modules.keys()),
        "patched": ours,
        "collector": [gc.isenabled(), gc.get_freeze_count() > 1000],
        "start method": multiprocessing.get_start_method(allow_none=True),
        "environment": sorted(os.environ),
    }
    with open("state.json", "w") as file: json.dump(state, file)
"""
OWN_WORLD = "import pytest\n@pytest.fixture\ndef world(): return 'earth'\n"
NAMED_WORLD = "import pytest\n@pytest.fixture(name='world')\ndef planet(): return 'earth'\n"
OWN_OPTIONS = "def pytest_addoption(parser):\n    parser.addoption('--backend')\n    parser.addoption('--world-size')\n"
USES_IT = "def test_it(world, request): assert (world, request.config.getoption('world_size')) == ('earth', '3')\n"
PROJECTS = {
    "the_word_in_text": {
        "test_it.py": """
            # import shardcheck, @pytest.mark.world
            def test_greet(text="hello world"): assert text
            def test_default(world="earth"): assert world == "earth"
            def test_fails(): assert "world" == "word"
            """
    },
    "fixture_in_a_conftest": {"conftest.py": OWN_WORLD, "test_it.py": USES_IT},
    "fixture_in_the_module": {"test_it.py": OWN_WORLD + USES_IT},
    "fixture_in_a_plugin": {"theirs.py": OWN_WORLD, "test_it.py": USES_IT},
    "renamed_fixture_in_a_plugin": {"theirs.py": NAMED_WORLD, "test_it.py": USES_IT},
    "parameter": {
        "test_it.py": """
            import pytest
            def pytest_generate_tests(metafunc):
                if metafunc.function is test_by_hook: metafunc.parametrize("world", ["cpu-ws2", "mars"])
            def test_by_hook(world): assert world == "mars"
            @pytest.mark.parametrize("world", ["earth"])
            def test_by_mark(world): assert world == "earth"
            """
    },
    "declared_marker": {
        "pytest.ini": "[pytest]\nmarkers = world(name): where it happens",
        "test_it.py": """
            import pytest, unittest
            @pytest.mark.world
            def test_bare(): pass
            @pytest.mark.world("mars", gravity=3)
            def test_arguments(): pass
            @pytest.mark.world("mars")
            class TestOld(unittest.TestCase):
                def test_it(self): pass
            """,
    },
    "marker_and_fixture": {
        "test_it.py": OWN_WORLD + "@pytest.mark.world('earth')\n" + USES_IT,
    },
    "unittest": {
        "test_it.py": """
            import types, unittest
            from unittest import mock

            def given_world(method):
                def run(self): method(self, "earth")
                return run

            class TestIt(unittest.TestCase):
                def __init__(self, name):
                    super().__init__(name)
                    if name == "test_replaced":  # As torch's harness does. It has no signature.
                        self.test_replaced = types.MethodType(self.wrap(self.test_replaced), self)
                def wrap(self, method):
                    def run(self): method()
                    run.__wrapped__ = method
                    return run
                def test_replaced(self): pass
                @mock.patch("os.getcwd")
                def test_patched(self, world): self.assertIsInstance(world, mock.Mock)
                @given_world
                def test_decorated(self, world): self.assertEqual(world, "earth")
                def test_lacks_it(self, world): pass
                @unittest.expectedFailure
                def test_expected(self): self.fail()
                @unittest.skip("not today")
                def test_skipped(self): pass
            """
    },
    "doctests": {
        "greeting.py": '"""\n>>> "hello world"\n\'hello world\'\n"""\ndef wrong(world):\n    """\n    >>> 1\n    2\n    """',
        "test_notes.txt": ">>> world = 1\n>>> world\n1",
    },
}
TORCHS_CLASSES = """
import torch, torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

class TestProcesses(MultiProcessTestCase):
    world_size = 1
    def setUp(self):
        super().setUp()
        self._spawn_processes()
    def test_it(self): self.assertEqual(self.rank, 0)

class TestDTensor(DTensorTestBase):
    world_size = 1
    @with_comms
    def test_with_comms(self): self.assertEqual(dist.get_world_size(), 1)
"""


def observe(project, *options):
    arguments = ["-p", "witness", "-p", "theirs", "-pno:randomly", "--junitxml=junit.xml"]
    arguments += ["--doctest-modules", "--world-size=3", "--backend=sql", "-q", "--tb=no"]
    run = project.finish(project.start("pytest", *arguments, *options, EXPECTTEST_ACCEPT="1"))
    state = json.loads((project.folder / "state.json").read_text())
    return run.status, run.outcomes(), re.sub(r" in [\d.]+s", "", run.output), state


@pytest.mark.parametrize("name", PROJECTS)
def test_nothing_changes(project, name):
    files = {"witness.py": WITNESS + OWN_OPTIONS, "theirs.py": ""} | PROJECTS[name]
    for path, source in files.items():
        project.write(path, source)
    filters = ["-W", "ignore::pytest.PytestUnknownMarkWarning"]  # We declare the marker.

    installed, absent = observe(project, *filters), observe(project, *filters, "-pno:shardcheck")

    _, outcomes, _, state = installed
    assert installed == absent and "passed" in outcomes.values()
    assert (state["started"], state["loaded"], state["patched"]) == ([], [], [])


def test_torchs_own_classes_run(project):
    project.write("test_it.py", TORCHS_CLASSES)

    run = project.finish(project.start("pytest", "--junitxml=junit.xml", GLOO_SOCKET_IFNAME="lo"))

    run.assert_all_passed(2)
    assert "backends" not in run.output


def test_an_option_of_ours_claims_a_marker_that_the_project_has_declared_too(project):
    project.write("pytest.ini", "[pytest]\nmarkers = world: on several ranks")
    project.tests("@pytest.mark.world\ndef test_it(): pass")

    assert "test_it[cpu-ws2]" in project.dry_pytest("--collect-only", "-q").output
