"""`vlm.pretrained` against plain transformers."""

import json

import pytest
import torch
from pydantic import ValidationError

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.sizing.tracing import trace
from deepspeed_trainer.tools.estimate.samples import probe_workload
from deepspeed_trainer.weights import stored_tensors, write_weights
from deepspeed_trainer.workloads.vlm.pretrained.model import MODEL_TYPES
from dsjob_runtime.failures import JobError
from tests.helpers import slow_except
from tests.image_text_models import (
    CONVERSATIONS,
    plain_inputs,
    plain_loss,
    plain_processor,
    save_image_text_model,
    write_records,
)
from tests.media import write_media
from tests.training import initial_model, open_workload, predictions

ALL = range(len(CONVERSATIONS))


def settings(data=None, **options):
    return {"pretrained": "base", "data": {"path": "records.json", **(data or {})}, **options}


class Tuning:
    def __init__(self, storage, family=None, conversations=CONVERSATIONS, **options):
        if family:
            save_image_text_model(storage / "base", family)
        write_records(storage, conversations)
        self.folder = storage / "export"
        self.workload = open_workload("vlm", settings(**options), storage)
        self.model = initial_model(self.workload)
        self.samples = self.workload.training_samples()
        self.trained = {n: p for n, p in self.model.named_parameters() if p.requires_grad}

    def loss(self, indices=ALL):
        batch = self.samples.batch(indices, 0)
        return self.workload.summed_loss(self.model, batch.tensors) / batch.work.weight

    def shown(self, index):
        segments = self.workload.show_sample(self.samples.batch([index], 0).tensors)
        return "".join(f"⟦{text}⟧" if trained else text for text, trained in segments)

    def export(self):
        workload = self.workload
        weights = {name: t.detach() for name, t in stored_tensors(self.model).items()}
        merged = {
            key: workload.exported_weight(name, weights)
            for name in weights
            if (key := workload.exported_name(name))
        }
        write_weights(workload.saved_tensors(merged, torch.float32), self.folder)
        workload.finish_export(self.folder, weights, torch.float32)
        (self.folder / "export.json").write_text(
            json.dumps({"formatVersion": 1, "workload": "vlm"})
        )
        return self.folder


@pytest.mark.parametrize("family", slow_except(["gemma3"], MODEL_TYPES))
def test_a_batch_has_the_loss_and_the_gradients_of_transformers(tmp_path, family):
    run = Tuning(tmp_path, family, freeze=[])
    expected, plain = plain_loss(tmp_path / "base", tmp_path)
    torch.testing.assert_close(loss := run.loss(), expected, rtol=0, atol=1e-5)
    (loss + expected).backward()
    gradients = {name: p.grad for name, p in plain.named_parameters() if p.grad is not None}
    own = {name: parameter.grad for name, parameter in run.trained.items()}
    torch.testing.assert_close(own, gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_TYPES)
def test_a_batch_of_text_uses_every_weight_and_its_loss_is_unchanged(tmp_path, family):
    run = Tuning(tmp_path, family, freeze=[])
    expected, _ = plain_loss(tmp_path / "base", tmp_path, CONVERSATIONS[1::3])
    torch.testing.assert_close(loss := run.loss([1, 4]), expected, rtol=0, atol=1e-5)
    loss.backward()
    assert all(parameter.grad is not None for parameter in run.trained.values())
    assert "image" not in run.shown(1)


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_TYPES)
def test_lora_is_merged_into_an_export_of_the_same_class_and_predict_agrees(tmp_path, family):
    run = Tuning(tmp_path, family, lora={"rank": 2})
    assert not [name for name in run.trained if "lora" in name and "vis" in name]
    (before := run.loss()).backward()
    torch.optim.Adam(run.trained.values(), 0.01).step()
    assert run.loss() < before - 0.01
    loss, model = plain_loss(run.export(), tmp_path)
    torch.testing.assert_close(loss, run.loss(), rtol=0, atol=1e-5)
    base, own = (json.loads((tmp_path / f / "config.json").read_text()) for f in ("base", "export"))
    assert own["architectures"] == base["architectures"]

    processor = plain_processor(run.folder)
    prompt = plain_inputs(processor, tmp_path, ["1.png"], ["<image>?"], add_generation_prompt=True)
    tokens = model.generate(**prompt, max_new_tokens=4, do_sample=False)[0, -4:]
    [row] = predictions(run.folder, tmp_path / "1.png", question="?", tokens=4)
    assert row["answer"] == processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("freeze", "trained"),
    [
        (["vision"], ("model.visual.merger.", "model.language_model.", "lm_head.")),
        (["vision", "language"], ("model.visual.merger.",)),
        (["connector", "language"], ("model.visual.blocks.", "model.visual.patch_embed.")),
    ],
)
def test_frozen_parts_are_not_trained(tmp_path, freeze, trained):
    run = Tuning(tmp_path, "qwen2_5_vl", freeze=freeze)
    assert set(run.trained) == {n for n, _ in run.model.named_parameters() if n.startswith(trained)}


@pytest.mark.slow
def test_truncation_drops_the_images_after_the_last_answer_that_fits(tmp_path):
    run = Tuning(tmp_path, "gemma3", CONVERSATIONS[3:4], data={"sequenceLength": 45})
    assert run.shown(0) == (
        "<bos><start_of_turn>user\n\n\n<start_of_image><4 image tokens><end_of_image>\n\n"
        "<end_of_turn>\n<start_of_turn>model\n⟦One<end_of_turn>⟧"
    )
    expected, _ = plain_loss(tmp_path / "base", tmp_path, [(["2.png"], ["<image>", "One"])])
    torch.testing.assert_close(run.loss([0]), expected)


@pytest.mark.slow
@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("qwen2_vl", {"min_pixels": 64, "max_pixels": 128}),
    ],
)
def test_settings_of_the_image_processor_apply_and_are_exported(
    tmp_path, family, changes, is_nested
):
    usual = Tuning(tmp_path, family)
    if is_nested:  # as transformers 5 saves a processor
        own, images = (tmp_path / f"base/{n}processor_config.json" for n in ("", "pre"))
        nested = {"image_processor": json.loads(images.read_text())}
        own.write_text(json.dumps(json.loads(own.read_text()) | nested))
        images.unlink()
    run = Tuning(tmp_path, imageProcessor=changes)
    assert run.samples.lengths()[0] < usual.samples.lengths()[0]
    torch.testing.assert_close(plain_loss(run.export(), tmp_path)[0], run.loss())


@pytest.mark.slow
@pytest.mark.parametrize("family", MODEL_TYPES)
def test_an_estimate_needs_no_weights(tmp_path, family):
    save_image_text_model(tmp_path / "base", family)
    write_records(tmp_path)
    (tmp_path / "base/model.safetensors").unlink()
    train = Train.model_validate({"vlm": settings(lora={}), "stop": {"steps": 1}})
    probe = probe_workload(train, tmp_path, tmp_path / "cache")
    assert probe.flops > 0
    assert trace(probe.workload, probe.batch, torch.bfloat16).block_activations > 0


TEXT_ONLY = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}<end_of_turn>{% endfor %}"
)
MISTAKES = {
    "is a video": {"data": {"path": "media/records.json"}},
    "model's own <start_of_image>": {"conversations": [([], ["<start_of_image>", "A"])]},
    r"writes 0 placeholder\(s\) for 1 image": {"data": {"chatTemplate": TEXT_ONLY}},
    "has no max_pixel, only": {"imageProcessor": {"max_pixel": 1}},
    "would use False as do_pan_and_scan": {"imageProcessor": {"do_pan_and_scan": True}},
    "is a llama, and not one of": {"pretrained": "llama"},
}


@pytest.mark.slow
@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(tmp_path, message):
    write_media(tmp_path)
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(JobError, match=message):
        Tuning(tmp_path, "gemma3", **MISTAKES[message])


@pytest.mark.parametrize(
    ("vlm", "message"),
    [
        (settings(pretrained=None), "either pretrained, or both"),
        (settings(language={"pretrained": "other"}), "either pretrained, or both"),
        (settings(connector={"type": "linear"}), "can't be used with pretrained"),
        (settings(data={"augment": ["flip"]}), "can't be used with pretrained"),
        (settings(freeze=["queries"]), "can have vision, connector and language"),
        (settings(freeze=["vision", "connector", "language"]), "nothing to train"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(vlm, message):
    with pytest.raises(ValidationError, match=message):
        Train.model_validate({"vlm": vlm, "stop": {"steps": 1}})


def test_stored_settings_are_read_back_unchanged():
    train = Train.model_validate({"vlm": settings(), "stop": {"steps": 1}})
    assert Train.model_validate(train.as_json()).as_json() == train.as_json()
