"""Tables as people save them, and the windows that come of them."""

import codecs
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch

from deepspeed_trainer.config.deepspeed.adopting import adopt
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.data import tables
from dsjob_runtime.failures import JobError
from tests.helpers import SAMPLES
from tests.tables import forecast, readings
from tests.training import counted_flops, open_workload

TABLE = readings()
CLEAN = TABLE.to_csv(index=False)
EUROPEAN = TABLE.to_csv(index=False, sep=";", decimal=",", date_format="%d.%m.%Y %H:%M")
BEIJING = SAMPLES.parent / "data" / "beijing-pm25.csv"


def opened(folder, contents=CLEAN, **data):
    if isinstance(contents, pd.DataFrame):
        contents = contents.to_csv(index=False)
    (folder / "table.csv").write_bytes(
        contents if isinstance(contents, bytes) else contents.encode()
    )
    return open_workload("forecast", forecast(data=data), folder)


def dated(form):
    return TABLE.to_csv(index=False, date_format=form)


def changed(row, column, value):
    table = TABLE.astype(object)
    table.loc[row, column] = value
    return table


def everything(samples):
    return samples.batch(range(len(samples)), 0).tensors


SAVED = {
    "european": EUROPEAN,
    "excel-hint": "sep=;\n" + EUROPEAN,
    "bom-crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "utf-16-tabs": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "windows-1252": EUROPEAN.encode("cp1252"),
    "titles": "Level\nMeasured hourly, by the harbour\n,,,\n" + CLEAN,
    "empty-rows": CLEAN.replace("NE\n", "NE\n\n,,,\n") + "\n\n",
    "headers": CLEAN.replace("date,level,dew point", " Date ,LEVEL,Dew_Point"),
    "joined": TABLE[:50].to_csv(index=False) + TABLE[50:].to_csv(index=False),
    "row-numbers": TABLE.to_csv(),
    "last-delimiter": CLEAN.replace("\n", ",\n"),
    "newest-first": TABLE[::-1],
    "other-columns-first": TABLE[TABLE.columns[::-1]],
    "thousands": TABLE.assign(level=TABLE["level"].map("${:,.2f}".format)),
    "thousands-european": TABLE.assign(
        level=TABLE["level"].map(lambda v: f"{v:_.2f}".replace(".", ",").replace("_", "."))
    ).to_csv(index=False, sep=";", decimal=","),
    "spelt-otherwise": changed(0, "wind", unicodedata.normalize("NFD", TABLE["wind"][0].upper())),
    "days-of-a-spreadsheet": TABLE.assign(date=45292 + np.arange(400) / 24)[::-1],
    "true-minus": TABLE.assign(
        **{"dew point": TABLE["dew point"].astype(str).str.replace("-", "\u2212")}
    ),
    "american": dated("%-m/%-d/%Y %-I:%M %p"),
    "short-years": dated("%m/%d/%y %H:%M"),
    "slashes": dated("%Y/%m/%d %H:%M"),
    "month-names": dated("%d %b %Y %H:%M"),
    "long-dates": dated("%B %-d, %Y %H:%M"),
    "zones": dated("%Y-%m-%dT%H:%M:%S+01:00"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_is_the_clean_one(tmp_path, name):
    assert opened(tmp_path, SAVED[name]).data_fingerprints() == opened(tmp_path).data_fingerprints()


def test_parquet_is_the_same_with_its_time_as_the_index(tmp_path):
    TABLE.set_index("date")[::-1].to_parquet(tmp_path / "table.parquet")
    assert (
        opened(tmp_path, path="table.parquet").data_fingerprints()
        == opened(tmp_path).data_fingerprints()
    )


OPEN_DATES = TABLE[:200].to_csv(index=False, date_format="%d/%m/%Y %H:%M")
OPEN_NUMBERS = "level;x\n" + "".join(f"1.{n:03d};{n}\n" for n in range(99))
REFUSED = {
    "line 26: '02/01/2024 00:00' in the column 'date' may be dayFirst or monthFirst, and no row "
    "tells which. Set forecast.data.dateOrder": (OPEN_DATES, {}),
    "line 290: '13.01.2024 00:00' in the column 'date' is not a date that is monthFirst": (
        EUROPEAN,
        {"dateOrder": "monthFirst"},
    ),
    "line 2: '1.000' .* a thousands mark. Set forecast.data.decimal": (OPEN_NUMBERS, {}),
    "line 9: '12.x' in the column 'dew point' is not a number$": (
        changed(7, "dew point", "12.x"),
        {},
    ),
    "line 9: '1,5' .* not a number with a decimal point": (changed(7, "level", "1,5"), {}),
    "line 9: '1e99' .* too large": (changed(7, "level", "1e99"), {}),
    "line 9: 'soon' in the column 'date' is not a date": (changed(7, "date", "soon"), {}),
    "line 9: '' in the column 'date' is no time": (changed(7, "date", ""), {}),
    "line 9: .* is also the time of line 2": (changed(7, "date", TABLE["date"][0]), {}),
    "line 2: .* has no time zone": (changed(7, "date", "2024-01-01 07:00Z"), {}),
    "line 402: it has 2 cell": (CLEAN + "2025-01-01,7", {}),
    "line 9: .* forecast.data.missing is refuse": (
        changed(7, "level", "NA"),
        {"missing": "refuse"},
    ),
    "line 9: .* follows a gap": (TABLE.drop(7), {"gaps": "refuse"}),
    "too long to fill": (changed(399, "date", "2124-01-01"), {"gaps": "fill"}),
    "no column 'levle'; did you mean 'level'": (CLEAN, {"target": "levle"}),
    "no column 'when'": (CLEAN, {"time": "when"}),
    "2 columns named": (CLEAN.replace("dew point", "Level"), {}),
    "'wind' is not a number": (CLEAN, {"target": "wind"}),
    "'id' has 320 categories": (TABLE.assign(id=[f"n{n}" for n in range(400)]), {}),
    "no window to train on": (TABLE[:8], {}),
    "runs from 2024-01-01": (CLEAN, {"validationFrom": "2030-01-01"}),
    "write it as the table's times": (CLEAN, {"validationFrom": "01/10/2024"}),
    "the file is empty": ("", {}),
    "has no rows": ("date,level\n", {}),
    "not text": (b"\0\1\2", {}),
}


@pytest.mark.parametrize("words", REFUSED, ids=range(len(REFUSED)))
def test_what_could_be_misread_is_refused_by_its_cause(tmp_path, words):
    with pytest.raises(JobError, match=words):
        opened(tmp_path, REFUSED[words][0], **REFUSED[words][1])


def test_a_setting_settles_what_the_file_leaves_open(tmp_path):
    clean = opened(tmp_path, TABLE[:200]).data_fingerprints()
    assert opened(tmp_path, OPEN_DATES, dateOrder="dayFirst").data_fingerprints() == clean
    for mark, mean in (("point", 1.039), ("comma", 1039)):
        assert opened(tmp_path, OPEN_NUMBERS, decimal=mark).training_samples().encoding.means[
            0
        ] == pytest.approx(mean)


def test_a_table_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_BYTES", 1000)
    with pytest.raises(JobError, match="at most"):
        opened(tmp_path)


def test_scaling_knows_only_the_training_rows_and_no_target_is_in_both_parts(tmp_path, told):
    table = changed(390, "level", 9000).assign(code=np.arange(400) // 200 * 7)
    workload = opened(tmp_path, table, validationFrom="2024-01-09", categories=["code"])
    training, held = workload.training_samples(), workload.validation_samples()
    known, level = training.encoding, table["level"].to_numpy(float)
    assert known.means[0] == pytest.approx(level[:192].mean())
    assert known.target_range == pytest.approx(np.ptp(level[:192]))
    assert known.categories == [["0"], ["calm", "föhn", "ne"]]
    assert "200 cell(s)" in told["UnknownCategories"]

    pairs = np.stack([level[:-1], level[1:]], axis=1)
    for part, expected in ((training, pairs[6:191]), (held, pairs[192:])):
        future = known.unscaled_target(everything(part)["future"].numpy())
        assert future == pytest.approx(expected, abs=1e-2)
    winds = everything(training)["past"][0, :, -3:]
    assert winds.tolist() == [
        [w.lower() == c for c in known.categories[1]] for w in table["wind"][:6]
    ]


@pytest.mark.parametrize(
    ("table", "settings", "lost"),
    [
        (changed(50, "dew point", ""), {}, 0),
        (changed(50, "dew point", "n/a"), {"missing": "skip"}, 6),
        (changed(50, "dew point", -999), {"missing": "skip", "missingValues": [-999]}, 6),
        (changed(50, "level", 0), {"missingTargets": [0]}, 2),
        (changed(50, "level", ""), {"missing": "skip"}, 8),
        (changed(0, "wind", ""), {}, 1),  # there is none before it to repeat
        (TABLE.drop(50), {}, 8),
        (TABLE.drop(50), {"gaps": "fill"}, 2),
        (TABLE.drop(50), {"gaps": "ignore"}, 1),
        (TABLE.assign(date=pd.date_range("1990-01-01", periods=400, freq="MS")), {}, 0),
        (TABLE.assign(date=np.arange(400)[::-1]).drop(50), {"time": "date"}, 8),
    ],
)
def test_gaps_and_missing_values_cost_the_windows_that_they_should(tmp_path, table, settings, lost):
    samples = opened(tmp_path, table, validationFraction=0, **settings).training_samples()
    assert len(samples) == 400 - 7 - lost
    assert all(values.isfinite().all() for values in everything(samples).values())


def test_a_filled_input_repeats_the_one_before(tmp_path):
    inputs = opened(tmp_path, changed(50, "dew point", "")).training_samples().inputs
    assert inputs[50, 1] == inputs[49, 1] != inputs[51, 1]


@pytest.mark.parametrize(
    ("second", "overlap"),
    [(TABLE[300:], 0), (TABLE[280:], 13), (TABLE[200:300].drop(columns="date"), 93)],
)
def test_overlap_with_a_second_table_is_told(tmp_path, told, second, overlap):
    second.to_csv(tmp_path / "second.csv", index=False)
    workload = opened(tmp_path, TABLE[:300], validationPath="second.csv")
    assert workload.conclude(tmp_path)["windows"]["overlap"] == overlap
    assert ("ValidationOverlaps" in told) == bool(overlap)


def test_flops_are_those_that_pytorch_counts(tmp_path):
    workload = opened(tmp_path)
    batch = workload.training_samples().batch(range(3), 0)
    assert batch.work.flops == pytest.approx(counted_flops(workload, batch), rel=0.02)


def test_the_schedule_is_one_cycle_unless_another_is_named():
    train = Train.model_validate({"forecast": forecast(), "stop": {"steps": 9}})
    assert train.schedule.name == Train.model_validate(train.as_json()).schedule.name == "oneCycle"
    assert adopt(train, {"scheduler": {"type": "WarmupLR"}}, 1).train.schedule.name == "constant"


@pytest.mark.skipif(not BEIJING.exists(), reason="the sample is absent")
def test_the_baseline_on_beijings_air_is_the_known_one(tmp_path):
    data = {"path": str(BEIJING), "target": "pollution", "validationFrom": "2014-01-01"}
    workload = open_workload("forecast", {"data": data}, tmp_path)
    held = workload.validation_samples()
    sums = workload.summed_measures(lambda past: torch.zeros(1), everything(held))
    measures = workload.final_measures(
        {name: total.item() / len(held) for name, total in sums.items()}
    )
    assert (len(held), round(measures["baselineRmseScaled"], 4)) == (8760, 0.0247)
