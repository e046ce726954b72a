"""The `forecast` workload: reading tables in many formats, and making windows from them."""

import codecs
import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch

from deepspeed_trainer.config.deepspeed.translation import translate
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


def open_forecast(folder, contents=CLEAN, **data):
    if isinstance(contents, pd.DataFrame):
        contents = contents.to_csv(index=False)
    (folder / "table.csv").write_bytes(
        contents if isinstance(contents, bytes) else contents.encode()
    )
    return open_workload("forecast", forecast(data=data), folder)


def with_date_format(form):
    return TABLE.to_csv(index=False, date_format=form)


def with_cell(row, column, value):
    table = TABLE.astype(object)
    table.loc[row, column] = value
    return table


def all_tensors(samples):
    return samples.batch(range(len(samples)), 0).tensors


FORMATS = {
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
    "other-spelling": with_cell(0, "wind", unicodedata.normalize("NFD", TABLE["wind"][0].upper())),
    "spreadsheet-serial-days": TABLE.assign(date=45292 + np.arange(400) / 24)[::-1],
    "unicode-minus": TABLE.assign(
        **{"dew point": TABLE["dew point"].astype(str).str.replace("-", "\u2212")}
    ),
    "american": with_date_format("%-m/%-d/%Y %-I:%M %p"),
    "short-years": with_date_format("%m/%d/%y %H:%M"),
    "slashes": with_date_format("%Y/%m/%d %H:%M"),
    "month-names": with_date_format("%d %b %Y %H:%M"),
    "long-dates": with_date_format("%B %-d, %Y %H:%M"),
    "zones": with_date_format("%Y-%m-%dT%H:%M:%S+01:00"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_reads_as_the_clean_table(tmp_path, name):
    assert (
        open_forecast(tmp_path, FORMATS[name]).data_fingerprints()
        == open_forecast(tmp_path).data_fingerprints()
    )


def test_parquet_is_the_same_with_its_time_as_the_index(tmp_path):
    TABLE.set_index("date")[::-1].to_parquet(tmp_path / "table.parquet")
    assert (
        open_forecast(tmp_path, path="table.parquet").data_fingerprints()
        == open_forecast(tmp_path).data_fingerprints()
    )


AMBIGUOUS_DATES = TABLE[:200].to_csv(index=False, date_format="%d/%m/%Y %H:%M")
AMBIGUOUS_NUMBERS = "level;x\n" + "".join(f"1.{n:03d};{n}\n" for n in range(99))
INVALID = {
    "line 26: '02/01/2024 00:00' in the column 'date' may be dayFirst or monthFirst, and no row "
    "settles it. Set forecast.data.dateOrder": (AMBIGUOUS_DATES, {}),
    "line 290: '13.01.2024 00:00' in the column 'date' is not a date that is monthFirst": (
        EUROPEAN,
        {"dateOrder": "monthFirst"},
    ),
    "line 2: '1.000' .* a thousands mark. Set forecast.data.decimal": (AMBIGUOUS_NUMBERS, {}),
    "line 9: '12.x' in the column 'dew point' is not a number$": (
        with_cell(7, "dew point", "12.x"),
        {},
    ),
    "line 9: '1,5' .* not a number with a decimal point": (with_cell(7, "level", "1,5"), {}),
    "line 9: '1e99' .* too large": (with_cell(7, "level", "1e99"), {}),
    "line 9: 'soon' in the column 'date' is not a date": (with_cell(7, "date", "soon"), {}),
    "line 9: '' in the column 'date' is not a time": (with_cell(7, "date", ""), {}),
    "line 9: .* is also the time of line 2": (with_cell(7, "date", TABLE["date"][0]), {}),
    "line 2: .* has no time zone": (with_cell(7, "date", "2024-01-01 07:00Z"), {}),
    "line 402: it has 2 cell": (CLEAN + "2025-01-01,7", {}),
    "line 9: .* forecast.data.missing is refuse": (
        with_cell(7, "level", "NA"),
        {"missing": "refuse"},
    ),
    "line 9: .* follows a gap": (TABLE.drop(7), {"gaps": "refuse"}),
    "too long to fill": (with_cell(399, "date", "2124-01-01"), {"gaps": "fill"}),
    "no column 'levle'; did you mean 'level'": (CLEAN, {"target": "levle"}),
    "no column 'when'": (CLEAN, {"time": "when"}),
    "2 columns named": (CLEAN.replace("dew point", "Level"), {}),
    "'wind' is not a number": (CLEAN, {"target": "wind"}),
    "'id' has 320 categories": (TABLE.assign(id=[f"n{n}" for n in range(400)]), {}),
    "no window to train on": (TABLE[:8], {}),
    "runs from 2024-01-01": (CLEAN, {"validationFrom": "2030-01-01"}),
    "must be a time in the form 2024-01-17": (CLEAN, {"validationFrom": "01/10/2024"}),
    "the file is empty": ("", {}),
    "has no rows": ("date,level\n", {}),
    "line 1: byte 0x00 is not UTF-8 text": (b"\0\1\2", {}),
}


@pytest.mark.parametrize("message", INVALID, ids=range(len(INVALID)))
def test_an_invalid_or_ambiguous_table_is_rejected(tmp_path, message):
    with pytest.raises(JobError, match=message):
        open_forecast(tmp_path, INVALID[message][0], **INVALID[message][1])


def test_a_setting_resolves_an_ambiguous_format(tmp_path):
    clean = open_forecast(tmp_path, TABLE[:200]).data_fingerprints()
    assert (
        open_forecast(tmp_path, AMBIGUOUS_DATES, dateOrder="dayFirst").data_fingerprints() == clean
    )
    for mark, mean in (("point", 1.039), ("comma", 1039)):
        samples = open_forecast(tmp_path, AMBIGUOUS_NUMBERS, decimal=mark).training_samples()
        assert samples.encoding.means[0] == pytest.approx(mean)


def test_a_table_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 1000)
    with pytest.raises(JobError, match="at most"):
        open_forecast(tmp_path)


def test_scaling_is_fitted_on_training_rows_and_the_splits_share_no_target(tmp_path, notices):
    table = with_cell(390, "level", 9000).assign(code=np.arange(400) // 200 * 7)
    workload = open_forecast(tmp_path, table, validationFrom="2024-01-09", categories=["code"])
    training, validation = workload.training_samples(), workload.validation_samples()
    known, level = training.encoding, table["level"].to_numpy(float)
    assert known.means[0] == pytest.approx(level[:192].mean())
    assert known.target_range == pytest.approx(np.ptp(level[:192]))
    assert known.categories == [["0"], ["calm", "föhn", "ne"]]
    assert "200 cell(s)" in notices["UnknownCategories"]

    pairs = np.stack([level[:-1], level[1:]], axis=1)
    for part, expected in ((training, pairs[6:191]), (validation, pairs[192:])):
        future = known.unscaled_target(all_tensors(part)["future"].numpy())
        assert future == pytest.approx(expected, abs=1e-2)
    winds = all_tensors(training)["past"][0, :, -3:]
    assert winds.tolist() == [
        [w.lower() == c for c in known.categories[1]] for w in table["wind"][:6]
    ]


@pytest.mark.parametrize(
    ("table", "settings", "lost"),
    [
        (with_cell(50, "dew point", ""), {}, 0),
        (with_cell(50, "dew point", "n/a"), {"missing": "skip"}, 6),
        (with_cell(50, "dew point", -999), {"missing": "skip", "missingValues": [-999]}, 6),
        (with_cell(50, "level", 0), {"missingTargets": [0]}, 2),
        (with_cell(50, "level", ""), {"missing": "skip"}, 8),
        (with_cell(0, "wind", ""), {}, 1),  # no earlier value to fill it with
        (TABLE.drop(50), {}, 8),
        (TABLE.drop(50), {"gaps": "fill"}, 2),
        (TABLE.drop(50), {"gaps": "ignore"}, 1),
        (TABLE.assign(date=pd.date_range("1990-01-01", periods=400, freq="MS")), {}, 0),
        (TABLE.assign(date=np.arange(400)[::-1]).drop(50), {"time": "date"}, 8),
    ],
)
def test_gaps_and_missing_values_drop_the_expected_windows(tmp_path, table, settings, lost):
    samples = open_forecast(tmp_path, table, validationFraction=0, **settings).training_samples()
    assert len(samples) == 400 - 7 - lost
    assert all(values.isfinite().all() for values in all_tensors(samples).values())


def test_a_filled_input_repeats_the_one_before(tmp_path):
    inputs = open_forecast(tmp_path, with_cell(50, "dew point", "")).training_samples().inputs
    assert inputs[50, 1] == inputs[49, 1] != inputs[51, 1]


@pytest.mark.parametrize(
    ("second", "overlap"),
    [(TABLE[300:], 0), (TABLE[280:], 13), (TABLE[200:300].drop(columns="date"), 93)],
)
def test_overlap_with_a_validation_table_is_reported(tmp_path, notices, second, overlap):
    second.to_csv(tmp_path / "second.csv", index=False)
    workload = open_forecast(tmp_path, TABLE[:300], validationPath="second.csv")
    assert workload.conclude(tmp_path)["windows"]["overlap"] == overlap
    assert ("ValidationOverlaps" in notices) == bool(overlap)


def test_flops_match_pytorchs_counter(tmp_path):
    workload = open_forecast(tmp_path)
    batch = workload.training_samples().batch(range(3), 0)
    assert batch.work.flops == pytest.approx(counted_flops(workload, batch), rel=0.02)


def test_the_default_schedule_is_one_cycle():
    train = Train.model_validate({"forecast": forecast(), "stop": {"steps": 9}})
    assert train.schedule.name == Train.model_validate(train.as_json()).schedule.name == "oneCycle"
    assert (
        translate(train, {"scheduler": {"type": "WarmupLR"}}, 1).train.schedule.name == "constant"
    )


@pytest.mark.skipif(not BEIJING.exists(), reason="the sample is absent")
def test_the_baseline_on_beijing_pm25_matches_the_known_value(tmp_path):
    data = {"path": str(BEIJING), "target": "pollution", "validationFrom": "2014-01-01"}
    workload = open_workload("forecast", {"data": data}, tmp_path)
    validation = workload.validation_samples()
    sums = workload.summed_measures(lambda past: torch.zeros(1), all_tensors(validation))
    measures = workload.final_measures(
        {name: total.item() / len(validation) for name, total in sums.items()}
    )
    assert (len(validation), round(measures["baselineRmseScaled"], 4)) == (8760, 0.0247)
