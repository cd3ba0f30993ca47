"""Misused, the plugin says why."""

import pytest

from shardcheck.protocol.marker import WorldSpec


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--world-backends=cdua", "unknown backend 'cdua'. Did you mean 'cuda'?"),
        ("--world-backends=cpu,hpu", "hpu is unavailable: no such card"),
        ("--world-sizes=2,zero", "--world-sizes: expected whole numbers"),
        ("--world-sizes=1000000", "cannot fit: this machine's limit is"),
        ("--world-timeout=-1", "--world-timeout: expected a positive number"),
        ("--world-split=3/2", "--world-split: expected JOB/JOBS"),
        ("--world-require=cpu", "--world-require: expected BACKEND=COUNT"),
        ("--world-expectations=none.toml", "none.toml: No such file"),
        ("--world-backends=hpu -n1", "hpu is unavailable"),
    ],
)
def test_a_bad_option_stops_the_run(project, option, message):
    project.write("test_it.py", "def test_it(world): pass")

    run = project.dry_pytest(*option.split())

    assert run.status == pytest.ExitCode.USAGE_ERROR and message in run.output, run.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 0}, "size must be a whole number of 1 or more"),
        ({"size": [2, "4"]}, "not '4'"),
        ({"size": True}, "not True"),
        ({"size": []}, "size is empty"),
        ({"sizes": 2}, "Did you mean 'size'"),
        ({"needs": "bfloat16"}, "unknown capability 'bfloat16'"),
        ({"timeout": "9"}, "positive number of seconds"),
        ({"fresh": 1}, "True or False"),
        ({"size": 3, "multiple_of": 2}, "contradicts"),
    ],
)
def test_a_bad_marker_argument_is_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        WorldSpec.parse([arguments])


def test_the_nearest_marker_wins_but_needs_add_up():
    spec = WorldSpec.parse(
        [{"size": 4, "needs": "bf16"}, {"size": 2, "needs": ["fp16"], "fresh": True}]
    )

    assert spec == WorldSpec(size=(4,), needs=("bf16", "fp16"), fresh=True)


def test_uses_that_cannot_work_are_errors(project):
    project.write(
        "test_marker.py", "import pytest\n@pytest.mark.world(4)\ndef test_it(world): pass"
    )
    project.write(
        "test_it.py",
        """
        import unittest, pytest
        class Old(unittest.TestCase):
            def test_argument(self, world): pass
        def test_late(request): request.getfixturevalue("world")
        @pytest.mark.world(size=1000000)
        def test_huge(world): pass
        """,
    )

    run = project.dry_pytest("--continue-on-collection-errors")

    assert "takes keyword arguments only, as in world(size=4)" in run.output
    assert "Mark it @pytest.mark.world, and use self.world" in run["test_argument"].text
    assert "asked for too late" in run["test_late"].text
    assert "cannot fit" in run["test_huge"].message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-k", "hpu"], "hpu was asked for, but nothing ran on it, because it is unavailable"),
        (["-k", "hpu or ordinary"], "hpu was asked for"),
        (["-k", "sim"], "add --world-backends sim"),
        (["--world-backends=cpu"], "every test for it was skipped"),
        (["--world-require=cpu=2"], "cpu executed 0 tests, and 2 are required"),
        (["-k", "not (hpu or sim)"], None),
    ],
)
def test_a_run_that_did_not_do_what_was_asked_is_not_green(project, options, message):
    project.tests("def test_ordinary(): pass\n@pytest.mark.skip\ndef test_skips(world): pass")

    run = project.dry_pytest("-o", "world_backends=auto", *options)

    assert (run.status == 0) if message is None else (run.status != 0 and message in run.output), (
        run.output
    )


def test_tests_that_pass_do_not_make_up_for_those_that_were_asked_for(project):
    project.tests("def test_runs(world): pass\ndef test_skips(world): pytest.skip()")

    run = project.pytest("-o", "world_backends=auto", "--world-require=cpu=2", "-k", "hpu or test")

    assert list(run.outcomes().values()) == ["passed", "skipped", "error"] and run.status == 1
    assert "cpu executed 1 tests, and 2 are required" in run.output
    assert "hpu was asked for, but nothing ran on it, because it is unavailable" in run.output
