"""`vit.model.pretrained` and `vlm.pretrained` on two ranks, against plain PyTorch on one."""

import pytest
import torch

from tests import image_classifiers, image_text_models
from tests.helpers import ONE_THREAD
from tests.local.test_simulated_gpu import RELEASING, assert_within_budgets, finished
from tests.simulated_gpu.budgets import TWO_GPUS
from tests.train_jobs import close_to
from tests.training import on_one_rank, predictions

pytestmark = pytest.mark.slow


def vit(family, **model):
    data = {"path": "images", "validationPath": "images"}
    return {"vit": {"model": {"pretrained": family, **model}, "data": data}}


def vlm(family, **options):
    data = {"path": "records.json", "validationPath": "records.json"}
    return {"vlm": {"pretrained": family, "data": data, **options}}


def zero(stage, **changes):
    return {"parallel": {"zero": stage}, **changes}


# The ranks get different numbers of samples, and some micro-batches have no image.
COMMON = {
    "globalBatchSize": 5,
    "microBatchSize": 2,
    "precision": "fp32",
    "optimizer": {"lr": 0.003, "eps": 1e-4},
    "schedule": {"name": "constant"},
    "stop": {"steps": 3},
}
CASES = {
    "resnet-torch": vit("resnet") | {"engine": "torch"},
    "resnet-zero0": vit("resnet", freeze=["resnet.embedder"]) | zero(0),
    "resnet-zero3": vit("resnet") | zero(3, activationCheckpointing=True),
    "resnet-chunked": vit("resnet") | {"engine": "chunked"},
    "resnet-bf16": vit("resnet") | zero(3, precision="bf16"),
    "dinov2-torch": vit("dinov2") | {"engine": "torch"},
    "vit-zero1": vit("vit", imageSize=16) | zero(1),
    "clip-zero2": vit("clip") | zero(2),
    "qwen2_vl-zero0": vlm("qwen2_vl") | zero(0),
    "qwen2_5_vl-zero3": vlm("qwen2_5_vl", freeze=[]) | zero(3, activationCheckpointing=True),
    "qwen3_vl-zero3": vlm("qwen3_vl", lora={}) | zero(3),
    "qwen3_5-zero1": vlm("qwen3_5", lora={}) | zero(1),
    "gemma3-torch": vlm("gemma3", freeze=[]) | {"engine": "torch"},
    "gemma3-bf16": vlm("gemma3", lora={}) | zero(3, precision="bf16"),
    "gemma4-zero3": vlm("gemma4", freeze=[]) | zero(3),
    "idefics3-chunked": vlm("idefics3") | {"engine": "chunked"},
    "smolvlm-zero2": vlm("smolvlm", lora={}, freeze=[]) | zero(2),
    "smolvlm-zero3": vlm("smolvlm") | zero(3),
}
# Gemma builds its masks under vmap, which the simulation can't follow.
SIMULATED = ["resnet-zero0", "clip-zero2", "qwen2_5_vl-zero3", "smolvlm-zero2"]


@pytest.fixture(scope="module")
def runs(module_runner):
    storage = module_runner.storage
    image_classifiers.write_images(storage / "images")
    image_text_models.write_records(storage)
    for family in sorted({name.partition("-")[0] for name in CASES}):
        if family in image_classifiers.FAMILIES:
            image_classifiers.save_classifier(storage / family, family)
        else:
            image_text_models.save_image_text_model(storage / family, family)
    cases = {}
    for name, train in CASES.items():
        is_partitioned = train.get("parallel") == {"zero": 3}
        case = {"train": COMMON | train} | ({"deepspeed": RELEASING} if is_partitioned else {})
        cases[name], cases[f"{name}-half"] = case, case | {"stopAt": 2}
        cases[f"{name}-resumed"] = case | {"copy": f"{name}-half"}
    for name in ("resnet-zero0", "smolvlm-zero3"):
        again = COMMON | CASES[name] | {"initFrom": name, "optimizer": {"lr": 1e-9}}
        cases[f"{name}-again"] = {"train": again, "needs": [name]}
    module_runner.define(cases, ranksPerWorker=2, env=ONE_THREAD)
    module_runner.define({f"{name}-gpu": cases[name] for name in SIMULATED}, **TWO_GPUS)
    return module_runner


def loss_of_export(runs, name):
    """Return the validation loss of a run's export, in plain transformers."""
    folder = runs.files(name).folder / "model"
    if "vlm" in CASES[name]:
        return image_text_models.plain_loss(folder, runs.storage)[0].item()
    files = sorted(runs.storage.glob("images/*/*"))
    labels = torch.tensor([image_classifiers.CLASSES.index(file.parent.name) for file in files])
    logits = image_classifiers.plain_logits(folder, files)
    return torch.nn.functional.cross_entropy(logits, labels).item()


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_on_one_rank_resumes_and_exports_what_it_validated(runs, name):
    files, resumed = runs.files(name), runs.files(f"{name}-resumed")
    tolerance = 2e-2 if "bf16" in name else 1e-5
    expected = on_one_rank(COMMON | CASES[name], runs.storage)
    assert files.each("loss") == close_to(expected.losses, tolerance)
    assert "Resumed" in resumed.seen["notices"]
    assert resumed.each("loss") == files.each("loss")
    assert resumed.result["validation"] == files.result["validation"]
    assert loss_of_export(runs, name) == close_to(files.result["validation"]["loss"], tolerance)


@pytest.mark.parametrize("name", ["resnet-zero0", "smolvlm-zero3"])
def test_another_run_starts_from_its_checkpoint(runs, name):
    files, before = runs.files(f"{name}-again"), runs.files(name).result["validation"]
    assert "PartialInit" not in files.seen["notices"]
    assert files.result["validation"] == close_to(before, 1e-5)


def test_predict_gives_the_probabilities_of_transformers(runs):
    folder, file = runs.files("resnet-torch").folder, runs.storage / "images/bee/1.png"
    expected = image_classifiers.plain_logits(folder / "model", [file])[0].softmax(dim=0)
    rows = {row["label"]: row["probability"] for row in predictions(folder, file, top=3)}
    assert [rows[name] for name in image_classifiers.CLASSES] == close_to(expected.tolist(), 1e-5)


@pytest.mark.parametrize("name", SIMULATED)
def test_it_has_the_same_losses_on_the_simulated_gpu(runs, name):
    files = finished(runs, f"{name}-gpu")
    assert files.each("loss") == close_to(runs.files(name).each("loss"), 1e-5)
    if "vit" in CASES[name]:  # transformers' image-text models read values on the host
        assert_within_budgets(files)
