"""On a rank, Python, pytest and torch behave as in a plain process."""

import json

import pytest

# The same observations are made in a run with no shardcheck, and on ranks.
OBSERVER = """
import gc, importlib.metadata, inspect, json, logging, sys, tempfile, tokenize, traceback, weakref
import pytest, torch

root, apart, rejoined, cleared = map(logging.getLogger, ("", "apart", "a.rejoined", "cleared"))
apart.propagate = rejoined.propagate = cleared.propagate = False

@pytest.fixture
def rejoin(monkeypatch): monkeypatch.setattr(rejoined, "propagate", True)

def logs(caplog):
    cleared.handlers.clear()
    for logger in (root, apart, rejoined, cleared):
        logger.debug("too low")
        logger.info(logger.name)
    caplog.set_level(logging.DEBUG, "apart")
    apart.debug("lowered")
    kinds = [type(handler) for handler in (*apart.handlers, *rejoined.handlers)]
    return [caplog.messages, root.level, kinds.count(type(caplog.handler))]

def refuses(call):
    try: call()
    except ValueError: return True
    return False

def origins():
    import _pytest.assertion.rewrite, _pytest.logging, dataclasses, xdist
    owners = [inspect, tokenize, dataclasses, importlib.metadata, tempfile.TemporaryDirectory, traceback]
    owners += [_pytest.assertion.rewrite, _pytest.logging, torch.nn.Module, torch.jit, torch.optim.Adam]
    names = {f"{owner.__name__}.{name}": getattr(getattr(value, "__code__", None), "co_filename", None)
             for owner in owners for name, value in vars(owner).items() if callable(value)}
    return names | {"traceback": torch.cuda.traceback is traceback, "doc": xdist.__doc__}

def observe(caplog, name):
    seen = {
        "logs": logs(caplog),
        "validation": refuses(lambda: torch.distributions.Normal(0.0, -1.0)),
        "origins": origins(),
        "collector": gc.isenabled(),
        "options": [sys.flags.bytes_warning, sys._xoptions],
    }
    with open(name, "a") as file: file.write(json.dumps(seen) + "\\n")
"""
ON_RANKS = """
import atexit, gc, tempfile, warnings, weakref, imported
from observer import observe, rejoin

@pytest.mark.parametrize("turn", range(2))
def test_observe(world, caplog, rejoin, turn): observe(caplog, f"rank{world.rank}")

class Cycle:
    def __init__(self): self.me = self
KEPT = []

def test_a_cycle_is_kept(world): KEPT.append(Cycle())
def test_a_later_test_can_free_it(world):
    reference = weakref.ref(KEPT.pop())
    gc.collect()
    assert reference() is None

@pytest.mark.parametrize("pool", range(2))
@pytest.mark.world(fresh=True)
def test_folders_kept_until_exit(world, pool):
    atexit.register(os.mkdir, f"exited{pool}{world.rank}")
    for name in ("preloaded", "imported", "conftest"):
        assert os.path.isdir(sys.modules[name].folder.name)
    with tempfile.TemporaryDirectory() as later:
        assert os.path.dirname(later) == os.environ["TMPDIR"]

class Mine(UserWarning): pass

def test_warns(world):
    warnings.warn("my own class", Mine)
    warnings.warn("unknown to pytest", type("Local", (FutureWarning,), {}))
"""
KEEPER = "import tempfile\nfolder = tempfile.TemporaryDirectory()\n"
CONFTEST = """
import shardcheck

def pytest_warning_recorded(warning_message):
    if not shardcheck.on_rank():
        with open("warned", "a") as file:
            print(warning_message.category.__name__, warning_message.message, file=file)

def pytest_report_to_serializable(report):
    report.user_properties.append(("sent", "by the hook"))

def pytest_report_from_serializable(data):
    data["user_properties"].append(("received", "by the hook"))

def pytest_runtest_logreport(report):
    if not shardcheck.on_rank() and report.when == "teardown":
        with open("properties", "w") as file:
            print(sorted(report.user_properties), file=file)
"""


@pytest.fixture(scope="module")
def run(shared_project):
    project = shared_project
    project.write("observer.py", OBSERVER)
    project.write(
        "plain.py",
        "from observer import *\ndef test_it(caplog, rejoin): observe(caplog, 'plain')",
    )
    project.write("conftest.py", KEEPER + CONFTEST)
    project.write("site/preloaded.py", KEEPER)
    project.write("site/imported.py", KEEPER)
    project.install("keepers")
    project.tests(ON_RANKS)
    options = {"python": ["-b", "-Xutf8"]}
    plain = ["plain.py", "--log-level=INFO", "--noconftest", "-pno:shardcheck", "-pno:randomly"]
    assert project.finish(project.start("pytest", *plain, **options)).status == 0
    return project.pytest("--log-level=INFO", "--world-preload=preloaded", **options)


def test_the_ranks_run_their_tests(run):
    run.assert_all_passed(7)


@pytest.mark.parametrize("what", ["logs", "validation", "origins", "collector", "options"])
def test_a_rank_sees_what_a_plain_process_sees(run, shared_project, what):
    def seen(name):
        lines = (shared_project.folder / name).read_text().splitlines()
        return [json.loads(line)[what] for line in lines]

    [plain] = seen("plain")
    assert plain and seen("rank0") + seen("rank1") == [plain] * 4


def test_exit_handlers_run_and_folders_that_modules_keep_go_with_the_run(run, shared_project):
    assert len(list(shared_project.folder.glob("exited*"))) == 4
    shared_project.assert_nothing_is_left()


def test_a_warning_keeps_its_class_or_else_its_nearest_base(run, shared_project):
    warned = (shared_project.folder / "warned").read_text().splitlines()

    assert warned == ["Mine my own class", "FutureWarning Local: unknown to pytest"]


def test_reports_cross_through_pytests_own_hooks(run, shared_project):
    properties = (shared_project.folder / "properties").read_text()

    assert properties == "[('received', 'by the hook'), ('sent', 'by the hook')]\n"
