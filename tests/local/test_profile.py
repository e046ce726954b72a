"""`train.profile`, from a run's settings to its report in a browser."""

import json

import pytest

from tests.helpers import ONE_THREAD
from tests.local.test_report import browse  # noqa: F401 (a fixture)
from tests.train_jobs import spirals


@pytest.mark.slow
def test_chosen_steps_are_profiled_and_drawn(run, browse):  # noqa: F811
    train = spirals(profile={"steps": [2, 99]}) | {"stop": {"steps": 3}}
    chunks = {"engine": "chunked", "chunks": {"hostMemory": "100Ki", "path": "disk"}}
    cases = {"chunked": {"train": train | chunks}, "torch": {"train": train | {"engine": "torch"}}}
    run.many(cases, env=ONE_THREAD)

    for engine in cases:
        folder = run.files(engine).folder
        profile, trace = (json.loads(path.read_text()) for path in sorted(folder.glob("profile/*")))
        assert (profile["formatVersion"], profile["step"], profile["rank"]) == (1, 2, 0)
        assert "aten::addmm" in {event.get("name") for event in trace["traceEvents"]}
        resident = run.files(engine).lines[1]["memoryBytes"]["host_resident"]
        assert max(profile["memory"]["host_resident"]) == pytest.approx(resident, rel=0.3)
        run.dsjob("report", folder)
        browse(folder / "report.html", width=390)
        page = browse(folder / "report.html")
        assert "Profile of step 2 on rank 0" in page.locator("h2").all_inner_texts()
        assert page.get_by_role("img", name="Memory in the step").is_visible()
        assert profile["operators"][0]["name"] in page.locator(".operators").text_content()
        bars = page.get_by_role("img", name="Where each chunk was").locator("rect")
        colours = bars.evaluate_all("all => all.map(stay => getComputedStyle(stay).fill)")
        assert len(set(colours)) == {"chunked": 2, "torch": 0}[engine]  # the host and the disk

    path = run.files("chunked").folder / "profile/step-000000002-rank-00000.json"
    histories = json.loads(path.read_text())["chunks"]
    gradients = [[tier for _, tier in c["places"]] for c in histories if c["kind"] == "gradient"]
    assert gradients
    assert all("host" in tiers and None in tiers for tiers in gradients)
    path.write_text(path.read_text()[:200])
    run.dsjob("report", path.parents[1])
    assert "could not be read" in (path.parents[1] / "report.html").read_text()
