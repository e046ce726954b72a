"""LoRA with trained token rows under every engine, and its exports through the CLI."""

import contextlib
import json

import peft
import pytest
import torch

from tests.helpers import job
from tests.language_models import CHAT, END, assert_same_logits, load, read_json, save_model
from tests.train_jobs import close_to
from tests.training import on_one_rank

pytestmark = pytest.mark.slow

ENGINES = {
    "torch": {"engine": "torch"},
    **{f"zero{stage}": {"parallel": {"zero": stage}} for stage in range(4)},
    "recompute": {"parallel": {"zero": 3}, "activationCheckpointing": True},
    "pipeline": {"parallel": {"pipeline": 2}},
    "chunked": {"engine": "chunked"},
}
HEADS = ("tied", "untied")


def tuning(head, **changes):
    gpt = {"model": {"pretrained": head}, "lora": {}, "specialTokens": ["<low>"]}
    return {
        "gpt": gpt | {"data": {"path": "tides.jsonl", "sequenceLength": 64}},
        "globalBatchSize": 4,
        "precision": "fp32",
        "optimizer": {"lr": 0.003, "eps": 1e-5},
        "stop": {"steps": 4},
    } | changes


CASES = {
    f"{engine}-{head}": {"train": tuning(head, **settings)}
    for engine, settings in ENGINES.items()
    for head in HEADS
}
IN_BF16 = {f"{engine}-bf16": tuning("tied", precision="bf16", **s) for engine, s in ENGINES.items()}
SECOND = tuning("tied", initFrom="zero3-tied", export={"adapterOnly": True})


def write_inputs(storage):
    for head in HEADS:
        save_model(storage / head, untrained=0.02, tie_word_embeddings=head == "tied")
    answers = [{"role": "assistant", "content": "<low>" * n + "Low"} for n in range(8)]
    lines = (json.dumps({"messages": [CHAT[0], answer]}) + "\n" for answer in answers)
    (storage / "tides.jsonl").write_text("".join(lines))


@pytest.fixture(scope="module")
def runs(module_runner):
    write_inputs(module_runner.storage)
    continued = {
        "second": {"train": SECOND, "needs": ["zero3-tied"]},
        "second-half": {"train": SECOND, "needs": ["zero3-tied"], "stopAt": 2},
        "second-resumed": {"train": SECOND, "copy": "second-half"},
    }
    in_bf16 = {name: {"train": train} for name, train in IN_BF16.items()}
    module_runner.define(CASES | in_bf16 | continued, ranksPerWorker=2)
    return module_runner


def load_adapter(storage, folder):
    with contextlib.chdir(storage):
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("name", CASES)
def test_token_rows_are_trained_as_in_plain_pytorch(runs, name):
    files, reference = runs.files(name), on_one_rank(CASES[name]["train"], runs.storage)
    assert "TokensTrained" in files.seen["notices"]
    assert files.each("loss") == close_to(reference.losses, 1e-5)
    assert files.each("gradientNorm") == pytest.approx(reference.norms, rel=1e-4)
    merged, tokens = load(files.folder / "model"), torch.tensor([[256, 97, 260, END]])
    torch.testing.assert_close(
        merged(tokens).logits, reference.model(tokens).logits, atol=1e-4, rtol=0
    )
    assert_same_logits(load_adapter(runs.storage, files.folder / "model/adapter"), merged, tokens)


@pytest.mark.parametrize("name", IN_BF16)
def test_token_rows_are_trained_in_bf16(runs, name):
    assert runs.files(name).each("loss") == close_to(runs.files("torch-tied").each("loss"), 0.05)


def test_an_adapter_after_init_from_a_checkpoint_resumes_and_is_exported_alone(runs):
    files, merged = runs.files("second-resumed"), runs.storage / "merged"
    assert files.each("loss") == runs.files("second").each("loss")
    runs.dsjob("export", files.folder, merged)
    runs.dsjob("export", files.folder, runs.storage / "alone", "--adapter-only")
    for folder in (files.folder / "model", runs.storage / "alone"):
        assert not (folder / "model.safetensors").exists()
        assert END in read_json(folder / "generation_config.json")["eos_token_id"]
        assert_same_logits(load_adapter(runs.storage, folder), load(merged))


def test_the_summary_and_the_report_name_the_best_export(run):
    write_inputs(run.storage)
    validation = {"holdOut": 0.25, "every": {"steps": 2}}
    train = tuning("tied", engine="torch", validation=validation, export={"best": True})
    output = run(job(train=train))
    best = run.files().result["best"]["model"]
    assert f"exported to {run.files().folder / best}" in output.partition("job succeeded")[2]
    run.dsjob("report", run.files().folder)
    assert f"Best export<dd>{best}" in (run.files().folder / "report.html").read_text()
