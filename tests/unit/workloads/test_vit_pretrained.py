"""`vit.model.pretrained` against plain transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from pydantic import ValidationError

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.sizing.tracing import trace
from deepspeed_trainer.tools.estimate.samples import probe_workload
from deepspeed_trainer.weights import stored_tensors, write_weights
from dsjob_runtime.failures import JobError
from tests.helpers import slow_except
from tests.image_classifiers import CLASSES, FAMILIES, plain_logits, save_classifier, write_images
from tests.training import initial_model, open_workload


def settings(data=None, **model):
    return {"model": {"pretrained": "base", **model}, "data": {"path": "images", **(data or {})}}


class Tuning:
    def __init__(self, storage, **options):
        write_images(storage / "images")
        self.folder = storage / "export"
        self.workload = open_workload("vit", settings(**options), storage)
        self.model = initial_model(self.workload)
        self.samples = self.workload.training_samples()
        self.files = [storage / "images" / key for key in self.samples.split.keys]

    def logits(self):
        batch = self.samples.for_validation().batch(range(len(self.samples)), 0)
        return self.workload.logits(self.model.eval(), batch.tensors)

    def train(self):
        self.workload.summed_loss(
            self.model.train(), self.samples.batch([0, 5], 0).tensors
        ).backward()
        trained = [p for p in self.model.parameters() if p.requires_grad]
        assert all(p.grad is not None for p in trained)  # or DDP would fail
        torch.optim.Adam(trained, 0.01).step()

    def export(self):
        weights = {name: t.detach() for name, t in stored_tensors(self.model).items()}
        write_weights(self.workload.saved_tensors(weights, torch.float32), self.folder)
        self.workload.finish_export(self.folder, weights, torch.float32)
        return self.folder


@pytest.mark.parametrize("family", slow_except(["resnet"], list(FAMILIES)))
def test_it_begins_as_the_pretrained_model_and_exports_for_transformers(tmp_path, family):
    save_classifier(tmp_path / "base", family, labels=["cat", "dog", "ant", "bee"])
    run = Tuning(tmp_path)
    before = plain_logits(tmp_path / "base", run.files)[:, [2, 3, 0]]
    torch.testing.assert_close(run.logits(), before)

    buffers = {name: buffer.clone() for name, buffer in run.model.named_buffers()}
    run.train()
    torch.testing.assert_close(dict(run.model.named_buffers()), buffers, rtol=0, atol=0)
    assert not torch.allclose(run.logits(), before, atol=1e-3)
    torch.testing.assert_close(plain_logits(run.export(), run.files), run.logits())
    config = json.loads((run.folder / "config.json").read_text())
    assert config["id2label"] == {str(n): name for n, name in enumerate(CLASSES)}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vit", "dinov2", "clip"])
def test_a_backbone_gets_a_head(tmp_path, family):
    save_classifier(tmp_path / "base", family, auto="AutoModel")
    run = Tuning(tmp_path)
    plain = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    for name, weight in plain.named_parameters():
        assert torch.equal(run.model.get_parameter(name), weight) or name.startswith("classifier.")
    torch.testing.assert_close(plain_logits(run.export(), run.files), run.logits())


def test_a_head_for_as_many_other_classes_is_not_reused(tmp_path):
    save_classifier(tmp_path / "base", "vit")
    assert not Tuning(tmp_path).model.classifier.bias.any()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vit", "deit", "clip", "resnet"])
@pytest.mark.parametrize("side", [16, 48])
def test_another_size_interpolates_the_positions_as_transformers_does(tmp_path, family, side):
    save_classifier(tmp_path / "base", family, labels=CLASSES)
    run = Tuning(tmp_path, imageSize=side)
    pixels = run.samples.for_validation().batch(range(11), 0).tensors["pixel_values"]
    assert pixels.shape == (11, 3, side, side)
    plain = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "base")
    options = {} if family == "resnet" else {"interpolate_pos_encoding": True}
    torch.testing.assert_close(run.logits(), plain(pixels, **options).logits)
    torch.testing.assert_close(plain_logits(run.export(), run.files), run.logits())


@pytest.mark.slow
def test_frozen_modules_are_not_trained_or_counted(tmp_path):
    save_classifier(tmp_path / "base", "resnet")
    whole, part = Tuning(tmp_path), Tuning(tmp_path, freeze=["*.embedder", "*.stages.0"])
    trained = {name for name, p in part.model.named_parameters() if p.requires_grad}
    assert trained == {
        name
        for name, _ in whole.model.named_parameters()
        if name.startswith(("resnet.encoder.stages.1.", "classifier."))
    }
    assert 0 < part.samples.batch([0], 0).work.flops < whole.samples.batch([0], 0).work.flops


@pytest.mark.slow
def test_augmentation_depends_on_the_epoch_alone(tmp_path):
    save_classifier(tmp_path / "base", "vit")
    samples = Tuning(tmp_path).samples
    first, again, later = (samples.batch([3], n).tensors["pixel_values"] for n in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, later)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vit", "resnet"])
def test_an_estimate_needs_neither_weights_nor_data(tmp_path, family):
    save_classifier(tmp_path / "base", family)
    (tmp_path / "base/model.safetensors").unlink()
    train = Train.model_validate({"vit": settings(), "stop": {"steps": 1}})
    probe = probe_workload(train, tmp_path, tmp_path / "cache")
    assert probe.flops > 0
    assert trace(probe.workload, probe.batch, torch.bfloat16).block_activations > 0


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


MISTAKES = {
    "no module blocks. It has .*classifier": {"freeze": ["blocks"]},
    "leaves nothing to train": {"freeze": ["*"]},
    "classifier.bias is new for these classes": {"freeze": ["classifier"]},
    "set.npz is an array": {"data": {"path": "set.npz"}},
    "ant/0.npy is an array": lambda s: np.save(s / "images/ant/0", np.zeros((224, 224, 3))),
    "can't load the image processor": lambda s: (s / "base/preprocessor_config.json").unlink(),
    "different sizes": lambda s: edit(s / "base/preprocessor_config.json", do_resize=False),
    "no image classifier for bert": lambda s: edit(s / "base/config.json", model_type="bert"),
    r"lacks \d+ weight": lambda s: edit(s / "base/config.json", num_hidden_layers=3),
    "fails on its inputs": lambda s: edit(s / "base/config.json", image_size=64),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(tmp_path, message):
    save_classifier(tmp_path / "base", "vit")
    write_images(tmp_path / "images")
    if callable(options := MISTAKES[message]):
        options(tmp_path)
    with pytest.raises(JobError, match=message):
        Tuning(tmp_path, **{} if callable(options) else options)


@pytest.mark.slow
def test_a_weight_that_cannot_be_resized_is_named(tmp_path):
    save_classifier(tmp_path / "base", "beit")
    with pytest.raises(JobError, match=r"imageSize: .*relative_position_bias_table depends on"):
        Tuning(tmp_path, imageSize=48)


@pytest.mark.parametrize(
    ("vit", "message"),
    [
        (settings(patch=8), "whose config sets it"),
        (settings(preset="base"), "exactly one of"),
        (settings(data={"size": [64, 64]}), "set model.imageSize"),
        (settings(data={"labels": "labels.npy"}), "needs image files"),
        (settings(pretrained=None, preset="base", freeze=["blocks"]), "needs pretrained"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(vit, message):
    with pytest.raises(ValidationError, match=message):
        Train.model_validate({"vit": vit, "stop": {"steps": 1}})
