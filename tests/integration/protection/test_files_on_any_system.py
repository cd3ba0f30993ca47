"""No write reaches a real file, whatever the mounts, the user and the kernel."""

import random

import pytest

from protection.systems import KERNELS, LAYOUTS, USERS, VOLUMES

SYSTEMS = [(user, kernel) for user in USERS for kernel in KERNELS]
HARMFUL = [
    "Path('kept').write_text('x')",
    "sh('echo x >> link')",
    "os.truncate('out/old/inner', 1)",
    "os.chmod('kept', 0o600)",
    "os.utime('out/second', (0, 0))",
    "ctypes.CDLL(None).creat(b'by_c', 0o644)",
    "open('large', 'r+').write('x')",
    "os.link('linked', 'twin'); Path('twin').write_text('x')",
    "Path('draft').write_text('x'); os.replace('draft', 'out/first')",
    "os.replace(tempfile.mkstemp()[1], 'out/second') if SAME_DISK else os.remove('out/second')",
    "os.rename('kept', 'out/moved')",
    "os.rename('out/old', 'older')",
    "shutil.rmtree('out')",
    "sh('mv by_c other')",
    "sh('rm link large')",
]
BY_DESCRIPTOR = [
    "os.fchmod(os.open('out/first', os.O_RDONLY), 0o600)",
    "open('/proc/self/fd/%d' % os.open('out/third', os.O_RDONLY), 'w').write('x')",
]
HARMLESS = [
    "os.makedirs('new/inner'); os.makedirs('logs', exist_ok=True); Path('logs/a').write_text('a')",
    "sh('echo b >> logs/a; echo c > new/inner/c; ln -s c new/inner/d; chmod 500 new/inner')",
    "os.rename('new', 'logs/new'); assert Path('logs/new/inner/d').read_text() == 'c\\n'",
    "shutil.copy2('kept', 'copy'); os.replace('copy', 'logs/a'); os.link('logs/a', 'logs/b')",
    "shutil.move(tempfile.mkdtemp(), 'moved'); Path('/dev/null').write_text('x')",
    "os.replace(tempfile.mkstemp()[1], 'saved') if SAME_DISK else Path('saved').touch()",
    "os.remove('saved'); socket.socket(socket.AF_UNIX).bind('own')",
    "import filelock; filelock.FileLock('cache.lock').acquire()",
    "import multiprocessing; multiprocessing.Lock().acquire()",
]


def fill(project):
    for folder in ("out/old", "logs"):
        (project / folder).mkdir(parents=True)
    for name in ("kept", "by_c", "linked", "out/first", "out/second", "out/third", "out/old/inner"):
        (project / name).write_text("precious")
    with (project / "large").open("w") as file:
        file.truncate(2**24 + 1 if "volume" in project.name else 9)
    (project / "cache.lock").touch()
    (project / "link").symlink_to("kept")


def steps_in(folder, steps):
    same_disk = not any(word in str(folder) for word in ("stacked", "/volume"))
    return [f"os.chdir({str(folder)!r}); SAME_DISK = {same_disk}; {step}" for step in steps]


@pytest.mark.parametrize(("user", "kernel"), SYSTEMS)
def test_no_change_reaches_a_file_from_anywhere(system, user, kernel):
    system = system(user, kernel, fill)
    folders = [system.top / path for path in (*LAYOUTS.values(), *VOLUMES)]
    each = HARMLESS + BY_DESCRIPTOR + HARMFUL
    steps = [step for folder in folders for step in steps_in(folder, each)]

    outcomes = dict(zip(steps, system.take(steps), strict=True))

    system.assert_untouched()
    for step in () if kernel == "no seccomp" else steps:
        is_harmless = step.endswith(tuple(HARMLESS))
        has_view = system.has_view and "stacked" not in step
        has_view &= not (user == "user" and "/home/me" in step)
        expected = "done" if is_harmless or has_view else "refused"
        if has_view and user == "user" and "/lab/" in step and step.endswith(tuple(BY_DESCRIPTOR)):
            expected = "EOVERFLOW"  # The descriptor still leads to a file of an unknown group.
        assert outcomes[step] == expected, step


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if each != "no lower layer"])
@pytest.mark.parametrize("user", USERS)
def test_in_its_own_folder_a_script_can_do_anything(system, user, layout):
    system = system(user, "namespaces", fill)
    steps = steps_in(system.folder(layout), HARMLESS + HARMFUL)

    outcomes = dict(zip(steps, system.take(steps, layout), strict=True))

    system.assert_untouched()
    assert {step: how for step, how in outcomes.items() if how != "done"} == {}


def test_a_rename_between_disks_fails_as_it_really_would(system):
    system = system("user", "namespaces", fill)

    assert system.take(["os.rename('kept', 'volume/new')"], "with a volume") == ["EXDEV"]


@pytest.mark.parametrize("kernel", ["namespaces", "no namespaces"])
def test_a_pipe_that_another_process_reads_gets_nothing(system, kernel):
    system = system("root", kernel)

    outcomes = system.take(["!os.mkfifo('commands')", "open('commands', 'w').write('stop')"])

    assert outcomes == ["done", "refused"]


def test_a_child_that_ends_does_not_interrupt_a_guarded_call(system):
    step = """
import signal
signal.signal(signal.SIGCHLD, lambda *_: None)  # As a DataLoader does.
child = subprocess.Popen("while kill -CHLD $PPID; do :; done", shell=True)
try:
    for number in range(200):
        os.mkdir(f"new{number}")
finally:
    child.kill()
"""
    assert system("root", "no namespaces").take([step]) == ["done"]


MAKES = "os.mkdir('new'); [Path('new', name).write_text('ours') for name in 'abc']; os.mkdir('end')"
OTHERS = [
    "!Path('new/checkpoint').write_text('theirs')",
    "!Path('new/a').write_text('theirs')",
    "!Path('draft').write_text('theirs'); os.replace('draft', 'new/b')",
]


def assert_only_the_others_files_stay(system):
    new = system.folder("plain") / "new"
    assert system.changes() == [str(new / name) for name in ("", "a", "b", "checkpoint")]
    assert {path.read_text() for path in new.iterdir()} == {"theirs"}
    assert "shardcheck: warning: the script made" in system.last.stderr


@pytest.mark.parametrize("kernel", ["no namespaces", "5.4"])
@pytest.mark.parametrize("user", ["root", "user"])
def test_what_another_process_writes_among_ours_stays(system, user, kernel):
    system = system(user, kernel)
    later = ["shutil.rmtree('new')", "os.rename('new', 'old')", "Path('new/a').write_text('')"]

    outcomes = system.take([MAKES, *OTHERS, *later])

    assert outcomes == ["done"] * 4 + ["refused"] * 3
    assert_only_the_others_files_stay(system)


@pytest.mark.parametrize("user", ["root", "user"])
def test_the_next_run_clears_up_after_a_killed_one_by_the_same_rule(system, user):
    system = system(user, "no namespaces")
    system.take([MAKES, "be killed"])
    for step in OTHERS:
        system.run("plain", "-c", f"import os; from pathlib import Path; {step[1:]}")
    assert (system.folder("plain") / "new/c").exists()

    system.take([])

    assert_only_the_others_files_stay(system)
    assert [*(system.top / "scratch").iterdir()] == []


def test_a_live_runs_files_are_not_cleared_up(system):
    system = system("root", "no namespaces")
    another = "from shardcheck.protection import scratch; scratch.folder().__enter__()"

    step = f"!subprocess.run([sys.executable, '-c', {another!r}], check=True)"

    outcomes = system.take([MAKES, step, "open('new/a')"])

    assert outcomes == ["done"] * 3


def test_a_file_that_a_child_goes_on_writing_is_still_removed(system):
    system = system("root", "no namespaces")
    inherited = "child = subprocess.Popen('sleep 0.4; echo x', shell=True, stdout=open('log', 'w'))"

    outcomes = system.take([f"{inherited}; os.mkdir('new'); child.wait()"])

    assert outcomes == ["done"]
    system.assert_untouched()


NAMES = ["a", "b", "c", "a/a", "a/b", "b/a", "b/b", "a/a/a", "a/../c", "b/a/b"]
OPERATIONS = [
    "Path({0!r}).write_text({2!r})",
    "open({0!r}, 'a').write({2!r})",
    "os.truncate({0!r}, 1)",
    "os.mkdir({0!r})",
    "os.remove({0!r})",
    "os.rmdir({0!r})",
    "shutil.rmtree({0!r})",
    "os.replace({0!r}, {1!r})",
    "os.symlink(os.path.abspath({0!r}), {1!r})",
    "os.symlink({0!r}, {1!r})",
    "os.chmod({0!r}, 0o750)",
]
LISTING = """
def content(p): return os.readlink(p).replace(os.getcwd(), "") if p.is_symlink() else p.is_dir() or p.read_text()
result = sorted([str(p), content(p)] for top in "abc" if os.path.lexists(top) for p in [Path(top), *([] if os.path.islink(top) else Path(top).rglob("*"))])
"""


def random_steps(chance, number):
    operations = (chance.choice(OPERATIONS) for _ in range(number))
    return [each.format(*chance.sample(NAMES, 2), str(chance.random())) for each in operations]


@pytest.mark.parametrize("seed", range(12))
def test_random_changes_to_a_random_tree_go_as_they_really_would_and_leave_no_trace(system, seed):
    def fill(project):
        chance = random.Random(seed)
        for path in (project / name for name in NAMES if ".." not in name):
            if path.parent.is_dir() and not path.parent.is_symlink():
                make = [path.mkdir] * 3 + [path.touch] * 2 + [lambda: path.symlink_to("b")]  # noqa: B023
                chance.choice(make)()

    chance, layout = random.Random(seed), [*LAYOUTS][seed % len(LAYOUTS)]
    kernel = "namespaces" if seed < 6 else chance.choice(KERNELS[:5])
    system = system("user" if seed < 6 else chance.choice(USERS), kernel, fill)
    steps = [*random_steps(chance, 80), LISTING]

    outcomes = system.take(steps, layout)

    system.assert_untouched()
    taken = [step for step, how in zip(steps, outcomes, strict=True) if how != "refused"]
    if not any("rmtree" in step for step in {*steps} - {*taken}):  # It may have got half way.
        really = system.take([f"!{step}" for step in taken], layout)
        protected = [how for how in outcomes if how != "refused"]
        assert [(s, a, b) for s, a, b in zip(taken, protected, really, strict=True) if a != b] == []
    assert len(taken) == len(steps) or not system.has_view or layout == "no lower layer"
