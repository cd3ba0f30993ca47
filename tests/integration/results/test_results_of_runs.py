"""Results and expectations in whole runs, and the page in a browser."""

import os
import shutil
from pathlib import Path

import pytest

from result_files import FORMATS, HOSTILE, saved
from shardcheck.cli import main
from shardcheck.results import expectations, files


def test_the_page_plots_bus_bandwidth_and_lists_causes(tmp_path, page):
    main(["report", str(FORMATS / "results-v4.json"), "--html", str(path := tmp_path / "a.html")])

    page.goto(path.as_uri())

    assert "1000000 bytes: 1.50 bus bandwidth, GB/s" in page.locator("circle").all_text_contents()
    assert "is wrong in bfloat16: 2 tests" in page.locator("#sections").inner_text()


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    browser = os.environ.get("BROWSER_PATH") or next(
        filter(None, map(shutil.which, ("chromium", "google-chrome"))), None
    )
    if browser is None:
        pytest.skip("needs Chromium on the PATH, or BROWSER_PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=browser).new_page()


@pytest.mark.parametrize(
    ("version", "moment"), [(5, ""), (6, " in the evaluation after step 9, at train.py:3")]
)
def test_results_with_memory_open_whole_and_their_page_plots_it(tmp_path, page, version, moment):
    [use] = files.read(path := FORMATS / f"results-v{version}.json").memory
    assert (use.rank, use.capacity, use.points[1]) == (7, 2**32, [2**30, 2**31])

    main(["report", str(path), "--html", str(tmp_path / "page.html")])
    page.goto((tmp_path / "page.html").as_uri())

    assert page.locator("#plots h2").inner_text() == "train.py::dry-run <b>, on 512 ranks"
    assert page.locator("#plots summary").inner_text() == f"rank 7: a peak of 3 GiB{moment}"
    assert page.locator("#plots polygon").count() == 2 and page.locator(".limit").count() == 1


def test_the_page_plots_each_error_against_what_is_allowed(tmp_path, page):
    main(["report", str(FORMATS / "results-v3.json"), "--html", str(tmp_path / "m.html")])
    page.goto((tmp_path / "m.html").as_uri())

    assert page.locator("h3").all_inner_texts() == [
        "step 1: 0 of 2 differ",
        "step 2: 2 of 2 differ",
    ]
    limit = float(page.locator(".limit").first.get_attribute("y1"))
    dots = page.locator("circle").all()
    assert [float(dot.get_attribute("cy")) < limit for dot in dots] == [False, False, True, True]
    assert dots[2].text_content().startswith("the gradient of <b>0.weight: off by 5.00e-1")


def test_the_page_filters_and_shows_details_in_a_browser(tmp_path, page):
    paths = [
        saved(tmp_path / "1.json", a="passed", b="failed"),
        saved(tmp_path / "2.json", "cuda", a="skipped"),
    ]
    main(["report", *paths, "--html", str(tmp_path / "m.html")])

    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.goto((tmp_path / "m.html").as_uri())
    rows = page.locator("#tests tbody tr")
    assert page.locator("#matrix tbody tr").nth(1).locator("td").all_inner_texts() == [
        "1 failed",
        "not run",
    ]
    assert rows.count() == 1
    page.click("summary")
    assert page.inner_text("pre") == f"the whole traceback {HOSTILE}"
    page.select_option("#outcome", "")
    page.fill("#search", "TEST_A")
    assert rows.count() == 2
    page.locator("#matrix button").nth(1).click()
    assert rows.count() == 1 and "skipped" in rows.inner_text()
    assert (page.title(), events) == ("shardcheck matrix", [(tmp_path / "m.html").as_uri()])


ENTRY = 'version = 1\n[[xfail]]\ntests = "a.py"\nreason = "café"\n'


def entry(tmp_path, pattern="a.py", more=""):
    (path := tmp_path / "e.toml").write_text(ENTRY.replace("a.py", pattern) + more, "utf-8")
    return expectations.load(path)[0]


def test_a_backend_may_be_named_in_any_case_and_a_misspelt_one_is_reported(tmp_path, project):
    project.write("e.toml", ENTRY.replace("café", "x") + 'backends = ["cdua", "acme"]')
    project.tests("@pytest.mark.skip\ndef test_it(world): pass")

    output = project.dry_pytest("--world-expectations=e.toml").output

    assert entry(tmp_path, more='backends = [" CPU"]').applies("cpu", "2.13.0")
    assert (
        output.count("STALE") == 1 and "'cdua', so it never applies; did you mean 'cuda'" in output
    )


def test_accents_survive_an_ascii_locale(project):
    path = Path(saved(project.folder / "r.json", é="failed"))
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

    report, draft = (project.command(name, path, **ascii_only) for name in ("report", "draft"))

    assert report.status == 0 and r"fsdp2/\xe9" in report.output
    assert draft.status == 0 and 'tests = "fsdp2/test_é.py::é"' in draft.output


def test_a_drafted_file_turns_a_run_green_and_goes_stale_when_tests_are_fixed(project):
    project.tests(
        """
        BROKEN = not os.path.exists("fixed")
        @pytest.mark.parametrize("text", ['"quoted" \\\\ ü', "other"])
        def test_fails(world, text): assert not BROKEN or text == "other"
        def test_crashes(world): BROKEN and os.abort()
        @pytest.mark.world(timeout=1)
        def test_hangs(world): time.sleep(600 * BROKEN)
        def test_imprecise(world):
            print("logged by", world.rank)
            shardcheck.assert_matches(torch.tensor([1 + 1e-4 * BROKEN]), torch.ones(1))
        """
    )
    assert project.pytest("--world-results=r.json", "-k", "not imprecise").status == 1
    assert project.command("draft", "r.json", "-o", "e.toml").status == 0
    assert project.command("draft", "r.json", "-o", "e.toml").status == 2
    with (project.folder / "e.toml").open("a") as file:
        file.write('[[tolerance]]\ntests = "*imprecise"\nfactor = 10\nreason = "a slow kernel"\n')
        file.write('[[skip]]\ntests = "test_it.py::test_gone"\nreason = "old"\n')

    green = project.pytest(
        "--world-expectations=e.toml", "--world-results=r.json", "--world-logs=logs"
    )
    project.write("fixed", "")
    fixed = project.pytest("--world-expectations=e.toml")

    assert green.status == 0 and "2 passed, 3 xfailed" in green.output, green.output
    assert (
        green.output.count("STALE") == 1
        and "(test_it.py::test_gone) matches no test" in green.output
    )
    assert files.read(project.folder / "r.json").tests[-1].worst_error == pytest.approx(
        1e-4, rel=0.01
    )
    assert "logged by 1" in (project.folder / "logs" / "cpu-ws2-rank1.log").read_text()
    assert (
        fixed.status == 1
        and fixed.output.count("now passes") == 3
        and "now pass at the usual tolerance" in fixed.output
    )


@pytest.mark.parametrize(("asked", "stale"), [("ddp", 0), ("fsdp2", 1), (".", 2)])
def test_a_pattern_is_stale_only_if_all_that_it_could_name_was_collected(project, asked, stale):
    skip = "import pytest\n@pytest.mark.skip\n"
    project.write("ddp/test_hooks.py", f"{skip}def test_hook(world): pass")
    project.write("fsdp2/test_casts.py", f"{skip}def test_bfloat16(world): pass")
    project.write("fsdp2/test_plain.py", "def test_plain(): pass")
    project.write("pytest.ini", "")
    patterns = ["*bfloat16*", "fsdp2/*bfloat16", "fsdp2/*gone", "*gone*"]
    project.write("e.toml", f"version = 1\n[[skip]]\ntests = {patterns}\nreason = 'slow'")

    output = project.dry_pytest(asked, "--world-expectations=e.toml").output

    assert output.count("STALE") == output.count("gone") == stale, output


def test_a_report_needs_only_what_the_pipeline_templates_install(project):
    for name in ("torch", "numpy", "psutil", "filelock", "tomli_w", "expecttest", "xdist"):
        project.write(f"{name}.py", "raise ImportError")

    run = project.command("report", saved(project.folder / "r.json", a="passed"), "--html=m.html")

    assert run.status == 0 and "1 passed" in run.output, run.output
