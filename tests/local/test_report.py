"""`dsjob report`, in a real browser."""

import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.helpers import job, python, unavailable
from tests.train_jobs import spirals

MARKUP = "<img src=x onerror=alert(1)> & <b>"


@pytest.fixture
def browse():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        unavailable("It needs Chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:

        def open_page(path, width=1280):
            page, activity = browser.new_page(viewport={"width": width, "height": 800}), []
            page.on("console", lambda message: activity.append(message.text))
            page.on("request", lambda request: activity.append(request.url))
            page.goto(path.as_uri())
            assert len(activity) == 1, activity  # the page itself
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            return page

        yield open_page


def headlines(page):
    titles, values = (page.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(titles, values, strict=True))


@pytest.mark.slow
def test_a_trained_run_is_drawn(run, browse):
    run(job(train=spirals(engine="torch", stop={"epochs": 3}, checkpoint={"every": {"steps": 7}})))
    files = run.files()
    assert run.dsjob("report", files.folder) == f"Wrote {files.folder}/report.html\n"
    browse(files.folder / "report.html", width=390)
    page = browse(files.folder / "report.html")

    shown = headlines(page)
    assert (shown["Steps"], shown["Attempts"]) == ("60", "1")
    assert float(shown["Last loss"]) == pytest.approx(files.result["loss"], rel=1e-3)
    assert page.locator("figcaption b").all_inner_texts() == [
        "Loss",
        "Learning rate",
        "Samples per second",
        "Host resident memory of rank 0, GiB",
        "accuracy",
    ]
    # The curve is the losses, by the chart's own axis.
    chart = page.get_by_role("img", name="Loss")
    first, *_, last = (
        (float(label.text_content()), float(label.get_attribute("y")) - 4)
        for label in chart.locator("text[text-anchor=end]").all()
    )
    heights = chart.locator("polyline").first.evaluate("line => [...line.points].map(p => p.y)")
    drawn = [
        first[0] + (y - first[1]) * (last[0] - first[0]) / (last[1] - first[1]) for y in heights
    ]
    assert drawn == pytest.approx(files.each("loss"), abs=0.002)

    widths = [part.bounding_box()["width"] for part in page.locator("#phases i").all()]
    assert len(widths) == 7
    assert sum(widths) == pytest.approx(page.locator("#phases").bounding_box()["width"], abs=2)


@pytest.mark.slow
def test_a_scripts_attempts_are_drawn_and_its_text_is_escaped(run, browse):
    code = f"""
import os
from dsjob_runtime import job
first = os.environ["DSJOB_ATTEMPT"] == "1"
for step in range(9) if first else range(4, 13):
    job.report(step=step, loss=float("nan") if step > 9 else 1 + first)
if first:
    raise ValueError({MARKUP!r})
"""
    run(job(command=python(code), output="<i>run"))
    folder = run.storage / "<i>run"
    (folder / "metrics.jsonl").write_text('{"step": "the script wrote this"}\n')
    # Give each attempt a fixed duration, so that the timeline does not depend on the machine.
    log = folder / "dsjob-log.jsonl"
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert records == sorted(records, key=lambda record: (record["time"], record["attempt"]))
    for record in records:
        record["time"] = 10 * record["attempt"] + (9 if record["event"] == "ended" else 0)
    log.write_text("".join(json.dumps(record) + "\n" for record in records))
    run.dsjob("report", folder, run.storage / "page.html")
    page = browse(run.storage / "page.html")

    assert (page.locator("h1").inner_text(), headlines(page)["Steps"]) == ("<i>run", "12")
    assert headlines(page)["Last loss"].startswith("not finite since step 1")
    failed, succeeded = page.locator("tr:has(td)").all()
    assert f"ProgramError Rank 0 on worker 0 exited with code 1: ValueError: {MARKUP}" in (
        failed.inner_text()
    )
    one, two = (row.locator("i").bounding_box() for row in (failed, succeeded))
    assert one["width"] > 50 < two["width"]
    assert one["x"] + one["width"] <= two["x"] + 1


def test_a_long_or_damaged_run_is_drawn_and_another_folder_is_rejected(run, browse):
    folder = run.storage
    assert "has no steps to report" in run.dsjob("report", folder, code=2)

    (folder / "run.json").write_text('{"formatVersion": 1}')
    lines = [json.dumps({"step": n, "loss": 90 if n == 777 else 2}) for n in range(1, 50_001)]
    lines[5:8] = ["\0\0", "[]", '{"step": 8, "loss": {}}']
    (folder / "metrics.jsonl").write_text("\r\n".join([*lines, '{"step": 500']))
    run.dsjob("report", folder)
    page = browse(folder / "report.html")
    assert headlines(page) == {"Steps": "50,000", "Last loss": "2"}
    assert "3 line(s) could not be read" in page.locator(".note").last.inner_text()
    assert page.locator("polygon").bounding_box()["height"] > 100  # the one spike
    assert (folder / "report.html").stat().st_size < 30_000

    (folder / "dsjob-log.jsonl").write_text('{"formatVersion": 2}\n')
    assert "newer format" in run.dsjob("report", folder, code=2)


def write_run(folder, losses, **files):
    folder.mkdir(parents=True)
    lines = [{"formatVersion": 1, "step": n, "loss": loss} for n, loss in enumerate(losses, 1)]
    if train := files.get("train"):
        (folder / "run.json").write_text(json.dumps({"formatVersion": 1, "train": train}))
    else:
        lines[-1]["custom"] = {MARKUP: 0.5}
        event = {"formatVersion": 1, "time": 1, "attempt": 1, "event": "settings"}
        (folder / "dsjob-log.jsonl").write_text(json.dumps(event | files) + "\n")
    name = "metrics.jsonl" if train else "dsjob-metrics.jsonl"
    (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def table(page, identifier):
    rows = page.locator(f"#{identifier} tr").all()
    return [row.locator("th, td").all_inner_texts() for row in rows]


@pytest.mark.slow
def test_runs_are_compared_with_the_settings_that_differ(run, browse):
    def train(rate):
        return {"optimizer": {"lr": rate, "name": "adamw"}}

    first = write_run(run.storage / "low", [3, 2, 1.5], train=train(0.001))
    second = write_run(run.storage / "high", [3, 1], train=train(0.01))
    third = write_run(run.storage / "<i>", [4, 3], settings={"command": MARKUP})
    target = run.storage / "page.html"
    assert run.dsjob("report", first, second, third, target) == f"Wrote {target}\n"
    browse(target, width=390)
    page = browse(target)
    assert table(page, "results") == [
        ["", "low", "high", "<i>"],
        ["Steps", "3", "2", "2"],
        ["Last loss", "1.5", "1", "3"],
    ]
    assert table(page, "settings")[1:3] == [
        ["command", "", "", MARKUP],
        ["train.optimizer.lr", "0.001", "0.01", ""],
    ]
    assert page.get_by_role("img", name="Training loss").locator("polyline").count() == 3
    # A run keeps its colour in a chart that the others are missing from.
    assert page.get_by_role("img", name=MARKUP).locator("g").get_attribute("class") == "c2"

    run.dsjob("report", first, second, target)
    assert [row[0] for row in table(browse(target), "settings")] == ["", "train.optimizer.lr"]
    assert "is given twice" in run.dsjob("report", first, first, target, code=2)
    assert "is not a directory" in run.dsjob("report", first, "./gone", second, code=2)
    assert "at most 7 runs" in run.dsjob("report", *[first] * 8, code=2)
