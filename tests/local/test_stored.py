"""Files that releases wrote, in tests/stored, still resume, load and render.

A stored run's folder is a storage root that has the run's data, and:
  run/               a run on two ranks that was stopped midway, without its data cache
  unbroken.jsonl     the metrics.jsonl of the same run without the stop
  export/            that run's final export
  predictions.jsonl  the first rows of `dsjob predict` on that export

Never change these files. Add a folder for a new format, and list its files in SHA256SUMS.
"""

import hashlib
import json
import runpy
import shutil

import pytest
import torch
from safetensors.torch import load_file

from deepspeed_trainer.contracts import Context
from tests.commands import dsjob
from tests.helpers import ROOT
from tests.train_jobs import RunFiles, close_to
from tests.training import predictions

STORED = ROOT / "tests/stored"
RUNS = sorted(path.parent.name for path in STORED.glob("*/run"))
# The input and the options of `dsjob predict`.
PREDICT = {
    "format-1": ("corpus.txt", {"tokens": 2}),
    "format-1-bert": ("masked.txt", {"top": 2}),
    "format-1-forecast": ("sales.csv", {}),
    "format-1-gpt-lora": ("prompts.txt", {"tokens": 3}),
    "format-1-vit": ("stripes/rows", {}),
    "format-1-vlm": ("colors/questions.jsonl", {"tokens": 2}),
}


def read_json(path):
    return json.loads(path.read_text())


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def key_paths(data, prefix=""):
    """Return the dotted path of every key in nested dicts."""
    paths = set()
    for key, value in data.items():
        paths.add(prefix + key)
        if isinstance(value, dict):
            paths |= key_paths(value, f"{prefix}{key}.")
    return paths


def resume(runner, name):
    """Resume a stored run to its end, once per module, and return its files."""
    if name not in runner.cases:
        folder = STORED / name
        outputs = shutil.ignore_patterns("run", "export")
        shutil.copytree(folder, runner.storage, ignore=outputs, dirs_exist_ok=True)
        shutil.copytree(folder / "run", runner.storage / name)
        runner.define({name: {"train": read_json(folder / "run/run.json")["train"]}}, workers=2)
    return runner.files(name)


def predict(name, export):
    given, options = PREDICT[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(STORED / name)  # rows name their input as it was given
        return predictions(export, given, **options)


def assert_rows_match(rows, expected):
    assert expected
    for row, expected_row in zip(rows, expected, strict=True):
        assert list(row) == list(expected_row)
        for key, value in expected_row.items():
            assert row[key] == (pytest.approx(value, rel=1e-3) if type(value) is float else value)


def test_the_stored_files_are_unchanged():
    lines = (STORED / "SHA256SUMS").read_text().splitlines()
    expected = {name: digest for digest, name in map(str.split, lines)}
    actual = {
        str(path.relative_to(STORED)): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in STORED.glob("*/**/*")
        if path.is_file() and ".ruff_cache" not in path.parts
    }
    assert actual == expected


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_to_the_same_losses_and_export(module_runner, name):
    files, export = resume(module_runner, name), STORED / name / "export"
    unbroken = read_lines(STORED / name / "unbroken.jsonl")
    assert "Resumed" in files.seen["notices"]
    assert files.each("loss") == close_to([line["loss"] for line in unbroken], 1e-5)
    for line, expected in zip(files.lines, unbroken, strict=True):
        assert line.get("validation", {}) == close_to(expected.get("validation", {}), 1e-4)

    for stored in filter(lambda path: path.is_file(), export.rglob("*")):
        written = files.folder / "model" / stored.relative_to(export)
        assert written.exists()
        if stored.suffix == ".safetensors":
            torch.testing.assert_close(load_file(written), load_file(stored), atol=1e-4, rtol=0)
    if name in PREDICT:
        assert_rows_match(predict(name, files.folder / "model"), predict(name, export))


@pytest.mark.parametrize("has_metrics", [True, False])
def test_a_stored_run_counts_its_tokens_towards_stop_tokens(module_runner, has_metrics):
    folder, name = STORED / "format-1", f"tokens-{has_metrics}"
    shutil.copy(folder / "corpus.txt", module_runner.storage)
    shutil.copytree(folder / "run", module_runner.storage / name)
    if not has_metrics:
        (module_runner.storage / name / "metrics.jsonl").unlink()
    last = RunFiles(folder / "run").saved_state["position"]["step"] + 2
    lines = read_lines(folder / "unbroken.jsonl")[:last]
    tokens = sum(round(line["tokensPerSecond"] * line["seconds"]) for line in lines)
    train = read_json(folder / "run/run.json")["train"] | {"stop": {"tokens": tokens}}
    module_runner.define({name: {"train": train}}, workers=2)
    files = module_runner.files(name)
    assert (files.result["steps"], files.lines[-1]["tokens"]) == (last, tokens)


def test_written_files_keep_the_released_keys(module_runner):
    files = resume(module_runner, "format-1-custom")
    stopped = RunFiles(STORED / "format-1-custom/run")
    finished = RunFiles(STORED / "format-1-finished/train")
    pairs = [
        (files.checkpoints[-1] / "manifest.json", stopped.checkpoints[-1] / "manifest.json"),
        (files.folder / "run.json", stopped.folder / "run.json"),
        (files.folder / "model/export.json", STORED / "format-1-custom/export/export.json"),
        (files.folder / "result.json", finished.folder / "result.json"),
    ]
    for written, stored in pairs:
        assert key_paths(read_json(written)) >= key_paths(read_json(stored)), stored.name
    assert files.lines[-1].keys() >= finished.lines[-1].keys()


@pytest.mark.parametrize("name", [path.parent.name for path in sorted(STORED.glob("*/predict*"))])
def test_a_stored_export_predicts_as_in_its_release(name):
    expected = read_lines(STORED / name / "predictions.jsonl")
    assert_rows_match(predict(name, STORED / name / "export")[: len(expected)], expected)


def test_a_stored_custom_export_loads_into_its_workload(tmp_path):
    folder = STORED / "format-1-custom"
    options = read_json(folder / "run/run.json")["train"]["custom"]["options"]
    context = Context(seed=0, storage=folder, cache=tmp_path)
    workload = runpy.run_path(folder / "spirals.py")["Spirals"](options, context)
    model = workload.build_model().eval()
    model.load_state_dict(load_file(folder / "export/model.safetensors"))

    samples = workload.validation_samples()
    batch = samples.batch(range(len(samples)), epoch=0)
    loss = workload.summed_loss(model, batch.tensors).item() / len(samples)
    assert loss == close_to(read_lines(folder / "unbroken.jsonl")[-1]["validation"]["loss"], 1e-5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("train", [">6<", ">1.132<", "Succeeded", "step 3 on rank 0"]),
        ("script", [">8<", ">0.125<", "Succeeded", "ProgramError", "ValueError: a bad batch"]),
    ],
)
def test_report_reads_a_stored_run(tmp_path, kind, expected):
    dsjob("report", STORED / "format-1-finished" / kind, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert [text for text in expected if text not in page] == []
    assert "could not be read" not in page
